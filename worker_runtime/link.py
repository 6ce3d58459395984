"""A worker's end of its stream to the router."""

import logging
import queue
import threading
from collections.abc import Callable, Iterator

import grpc
import msgspec

from relay_protocol import link
from relay_protocol.errors import SettingsError
from relay_protocol.messages import (
    ChangeRole,
    Command,
    Disconnected,
    DrainRequest,
    Exit,
    Hello,
    Report,
)
from relay_protocol.settings import WorkerSettings
from worker_runtime.packing import packed

log = logging.getLogger(__name__)

_CHANGING_S = 0.01  # between checks of whether the role has changed
_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.FAILED_PRECONDITION)
_decode_commands = msgspec.msgpack.Decoder(list[Command]).decode

_ReportQueue = queue.Queue[Report | DrainRequest | None]


class RouterLink:
    """Heartbeats have their own thread. They continue in a long step, and stop in a hung one."""

    def __init__(
        self,
        hello: Callable[[], Hello],
        submit: Callable[[list[Command]], object],
        settings: WorkerSettings,
        hang: Callable[[], str | None],
    ) -> None:
        """The link calls the three functions on its own threads. `hang` names any hung part."""
        self._hello, self._submit, self._hang = hello, submit, hang
        self._settings = settings
        self._outbox = _ReportQueue()  # Each stream gets a new one.
        self._last_stream = threading.Event()

    def send(self, report: Report) -> None:
        self._outbox.put(report)

    def leave(self) -> None:
        """Ask the router to drain this worker, which ends `run`. Any thread may call this."""
        self._last_stream.set()
        self._outbox.put(DrainRequest())

    def rejoin(self) -> None:
        """End this stream and open another. The router moves all of this worker's attempts."""
        self._outbox.put(None)

    def close(self) -> None:
        self._last_stream.set()
        self._outbox.put(None)

    def run(self, address: link.LinkAddress) -> None:
        """Deliver commands, and join again whenever the stream breaks. A refusal raises."""
        while not self._last_stream.is_set():
            last_command = None
            try:
                last_command = self._run_stream(address)
            except grpc.RpcError as error:
                if error.code() in _REFUSALS:
                    name = self._hello().worker
                    raise SettingsError(f"{name} could not join: {error.details()}") from None
            if isinstance(last_command, Exit):
                return
            broken, self._outbox = self._outbox, _ReportQueue()
            broken.put(None)
            self._submit([Disconnected()])
            pause = _CHANGING_S if last_command else link.BEAT_SECONDS
            while not self._last_stream.wait(pause) and not self._can_join(last_command):
                pass

    def _can_join(self, change: ChangeRole | None) -> bool:
        return not self._hang() and (not change or change.role == self._hello().role)

    def _run_stream(self, address: link.LinkAddress) -> Exit | ChangeRole | None:
        """Run one stream until it breaks, or until the command that ends a drain."""
        with grpc.insecure_channel(address.target, self._options()) as channel:
            attach: grpc.StreamStreamMultiCallable[bytes, list[Command]] = channel.stream_stream(
                f"/{link.SERVICE}/{link.METHOD}", response_deserializer=_decode_commands
            )
            secret = ((link.SECRET_KEY, address.secret),)
            for commands in attach(self._messages(self._outbox), metadata=secret):
                for count, command in enumerate(commands, 1):
                    if isinstance(command, Exit | ChangeRole):
                        self._submit(commands[:count] if isinstance(command, ChangeRole) else [])
                        return command
                self._submit(commands)
        return None

    def _messages(self, outbox: _ReportQueue) -> Iterator[bytes]:
        """Reports that gather while one message is being written leave together, up to a size."""
        yield msgspec.msgpack.encode(self._hello())
        while not (cause := self._hang()):
            try:
                reports = [
                    outbox.get(timeout=link.BEAT_SECONDS) for _ in range(outbox.qsize() or 1)
                ]
            except queue.Empty:
                reports = []
            if None in reports:
                return
            yield from packed(filter(None, reports))
        log.error("%s: giving up all requests", cause)

    def _options(self) -> tuple[tuple[str, int], ...]:
        """Pings detect a router that has gone without closing the connection."""
        timeout = int(2000 * self._settings.worker_timeout)
        return (
            *link.OPTIONS,
            ("grpc.keepalive_time_ms", timeout),
            ("grpc.keepalive_timeout_ms", timeout),
            ("grpc.http2.ping_timeout_ms", timeout),
            ("grpc.use_local_subchannel_pool", 1),  # A new channel must not inherit a backoff.
        )
