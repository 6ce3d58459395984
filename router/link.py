"""The router's end of the workers' streams."""

import asyncio
import hmac
import secrets
from collections.abc import AsyncIterator

import grpc
import msgspec

from relay_protocol import link
from relay_protocol.errors import SettingsError
from relay_protocol.messages import Command, Hello, Report
from router.relay import Relay

_decode_hello = msgspec.msgpack.Decoder(Hello).decode
_decode_reports = msgspec.msgpack.Decoder(list[Report]).decode

# A router that falls behind leaves reports with the worker, which then sends them in one message.
# So a backlog makes each token cheaper, where a large buffer would only make it later.
_SMALL_WINDOW = (("grpc.http2.lookahead_bytes", 4096), ("grpc.http2.bdp_probe", 0))

Context = grpc.aio.ServicerContext[bytes, bytes]


class LinkServer:
    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        attach: grpc.RpcMethodHandler[bytes, bytes]
        attach = grpc.stream_stream_rpc_method_handler(self._attach)
        handler = grpc.method_handlers_generic_handler(link.SERVICE, {link.METHOD: attach})
        self._server = grpc.aio.server(handlers=[handler], options=link.OPTIONS + _SMALL_WINDOW)
        port = self._server.add_insecure_port("127.0.0.1:0")
        self.address = link.LinkAddress(f"127.0.0.1:{port}", secrets.token_hex(32))

    async def start(self) -> None:
        await self._server.start()

    async def close(self) -> None:
        await self._server.stop(None)

    async def _attach(self, messages: AsyncIterator[bytes], context: Context) -> None:
        offered = dict(tuple(context.invocation_metadata() or ())).get(link.SECRET_KEY, "")
        if not hmac.compare_digest(str(offered).encode(), self.address.secret.encode()):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong cluster secret")
        messages = aiter(messages)
        hello = _decode_hello(await anext(messages))
        outbox = _Outbox()
        try:
            self._relay.join(hello, outbox.send)
        except SettingsError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        writer = asyncio.create_task(outbox.write_to(context))
        try:
            async for message in messages:
                self._relay.hear(_decode_reports(message))
        finally:
            writer.cancel()
            self._relay.lose(hello.incarnation)


class _Outbox:
    """Commands that gather while one message is being written all leave in the next."""

    def __init__(self) -> None:
        self._commands: list[Command] = []
        self._filled = asyncio.Event()

    def send(self, commands: list[Command]) -> None:
        self._commands += commands
        self._filled.set()

    async def write_to(self, context: Context) -> None:
        while True:
            self._filled.clear()
            commands, self._commands = self._commands, []
            await context.write(msgspec.msgpack.encode(commands))
            await self._filled.wait()
