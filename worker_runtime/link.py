"""A worker's end of its stream to the router."""

import contextlib
import queue
from collections.abc import Callable, Iterator

import grpc
import msgspec

from relay_protocol import link
from relay_protocol.errors import SettingsError
from relay_protocol.messages import Command, Hello, Report


class RouterLink:
    def __init__(self, address: link.LinkAddress, hello: Hello) -> None:
        """Join the cluster, or raise the router's reason for refusing."""
        self._outbox: queue.SimpleQueue[Report | None] = queue.SimpleQueue()
        self._channel = grpc.insecure_channel(address.target, link.OPTIONS)
        attach: grpc.StreamStreamMultiCallable[bytes, list[Command]] = self._channel.stream_stream(
            f"/{link.SERVICE}/{link.METHOD}",
            response_deserializer=msgspec.msgpack.Decoder(list[Command]).decode,
        )
        self._stream = attach(self._messages(hello), metadata=((link.SECRET_KEY, address.secret),))
        try:
            self._welcome = next(self._stream)
        except grpc.RpcError as error:
            self.close()
            raise SettingsError(f"{hello.worker} could not join: {error.details()}") from None

    def send(self, report: Report) -> None:
        self._outbox.put(report)

    def run(self, deliver: Callable[[list[Command]], None]) -> None:
        """Deliver commands until either end closes the stream."""
        deliver(self._welcome)
        with contextlib.suppress(grpc.RpcError):
            for commands in self._stream:
                deliver(commands)

    def close(self) -> None:
        self._outbox.put(None)
        self._channel.close()

    def _messages(self, hello: Hello) -> Iterator[bytes]:
        """Reports that gather while one message is being written all leave in the next."""
        yield msgspec.msgpack.encode(hello)
        while True:
            reports = [self._outbox.get() for _ in range(self._outbox.qsize() or 1)]
            if None in reports:
                return
            yield msgspec.msgpack.encode(reports)
