"""A worker's end of its stream to the router."""

import contextlib
import queue
from collections.abc import Callable

import grpc
import msgspec

from relay_protocol import link
from relay_protocol.errors import SettingsError
from relay_protocol.messages import Command, Hello, Report


class RouterLink:
    def __init__(self, address: link.LinkAddress, hello: Hello) -> None:
        """Join the cluster, or raise the router's reason for refusing."""
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.send(hello)
        self._channel = grpc.insecure_channel(address.target, link.OPTIONS)
        attach: grpc.StreamStreamMultiCallable[bytes, list[Command]] = self._channel.stream_stream(
            f"/{link.SERVICE}/{link.METHOD}",
            response_deserializer=msgspec.msgpack.Decoder(list[Command]).decode,
        )
        self._stream = attach(
            iter(self._outbox.get, None), metadata=((link.SECRET_KEY, address.secret),)
        )
        try:
            self._welcome = next(self._stream)
        except grpc.RpcError as error:
            self.close()
            raise SettingsError(f"{hello.worker} could not join: {error.details()}") from None

    def send(self, message: Hello | Report) -> None:
        self._outbox.put(msgspec.msgpack.encode(message))

    def run(self, deliver: Callable[[list[Command]], None]) -> None:
        """Deliver commands until either end closes the stream."""
        deliver(self._welcome)
        with contextlib.suppress(grpc.RpcError):
            for commands in self._stream:
                deliver(commands)

    def close(self) -> None:
        self._outbox.put(None)
        self._channel.close()
