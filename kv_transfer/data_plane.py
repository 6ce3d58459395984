"""The thread that moves blocks, so that no step ever waits for a peer."""

import contextlib
import queue
import time
from collections.abc import Callable

from msgspec import structs

from kv_transfer.events import (
    Checksum,
    ChecksumMismatch,
    CloseAgent,
    ExpectWrites,
    OpenAgent,
    TransferCommand,
    TransferEvent,
    Write,
    WriteComplete,
    WriteError,
    WriteTimed,
)
from kv_transfer.link_checker import LinkChecker
from kv_transfer.sender import Sender
from kv_transfer.transport import Transport
from relay_protocol.messages import (
    AgentClosed,
    Disconnected,
    Hello,
    PeerLost,
    StopSending,
)

# NIXL has nothing to block on, so writes and notifications are polled: often while any is due,
# and otherwise just enough to drain the notifications of abandoned transfers.
_WRITING_POLL_S = 0.0001
_EXPECTING_POLL_S = 0.0005
IDLE_POLL_S = 1.0
# A write to a lost peer gets this long to end by itself, as it will if only a router has gone.
_GRACE_S = 1.0


class DataPlane:
    def __init__(
        self,
        agent: Transport,
        me: Hello,
        emit: Callable[[TransferEvent], None],
        verify: bool = False,
    ) -> None:
        self.agent = agent
        self._me = me
        self._sender = Sender(me)
        self.emit = emit
        self._verify = verify
        self._commands: queue.Queue[TransferCommand | None] = queue.Queue()
        self._pending: dict[int, Write] = {}  # by handle
        self._stale: set[str] = set()  # connections to drop once no write on them is pending
        self._give_up_at: dict[str, float] = {}  # on the pending writes to each lost peer
        self._checker = LinkChecker(me, self._sender, self)
        self._links = self._checker.links
        self._expecting = False
        self._timed_from = 0.0
        self.last_progress = time.monotonic()  # when it last finished a write, or polled with none

    @property
    def is_writing(self) -> bool:
        return bool(self._pending)

    def submit(self, command: TransferCommand) -> None:
        """Any thread may call this. Commands run in the order given."""
        self._commands.put(command)

    def close(self) -> None:
        self._commands.put(None)

    def run(self) -> None:
        self.agent.bind_thread()
        while True:
            with contextlib.suppress(queue.Empty):
                command = self._commands.get(timeout=self._poll_interval())
                if command is None:
                    return
                self.execute(command, time.monotonic())
            self.poll(time.monotonic)
            self.last_progress = self._timed_from if self._pending else time.monotonic()

    def execute(self, command: TransferCommand, now: float) -> None:
        match command:
            case ExpectWrites():
                self._expecting = command.expecting
            case OpenAgent():
                self.emit(self.agent.open_inbound())
            case CloseAgent(agent):
                self.agent.close_inbound(agent)
                self.emit(AgentClosed(self._me.incarnation, agent))
            case Hello():
                self._sender.add_peer(command)
                self._links.add_peer(command)
                self._give_up_at.pop(command.endpoint.agent, None)
            case AgentClosed() | PeerLost() | Disconnected():
                known = set(self._sender.peers)
                self._sender.handle(command)
                for agent in sorted(known - self._sender.peers.keys()):
                    self.disconnect(agent)
                    self._checker.forget(agent)
                    self._give_up_at[agent] = now + _GRACE_S
            case StopSending(attempt, receiver) if receiver is not None:
                # Only an abandoned transfer loses its held writes. A preempted one goes on later.
                self._sender.handle(command)
                for write in self._links.take_held_of(attempt):
                    self._sender.record_finished(write)
            case _:
                for write in self._sender.handle(command):
                    self.post(write, now)

    def poll(self, clock: Callable[[], float]) -> None:
        for handle in list(self._pending):
            try:
                if self.agent.poll(handle):
                    self._finish(self._pending.pop(handle), clock())
            except WriteError as error:
                self.fail(self._pending.pop(handle), error)
        for name in sorted(self._stale - {write.agent for write in self._pending.values()}):
            self._stale.remove(name)
            self._give_up_at.pop(name, None)
            self._checker.require_check(name)
            self.agent.disconnect(name)
        if self._is_fence_due(clock):
            self._fence_when_quiet()
        if not self._is_fence_due(clock):
            if self._commands.empty():
                self._checker.probe_next(clock)
            self._checker.advance(clock)
        for event in (
            *map(self._verify_checksum, self.agent.notices()),
            *self._sender.take_events(),
        ):
            self.emit(event)

    def post(self, write: Write, now: float) -> None:
        if not self._pending:
            self._timed_from = now
        try:
            if not self._links.admit(write):
                return
            if self._verify:
                checksum = Checksum(
                    write.destinations, self.agent.checksum(write.sources, write.agent)
                )
                write = structs.replace(
                    write, notice=structs.replace(write.notice, checksum=checksum)
                )
            self._pending[self.agent.post(write)] = write
        except WriteError as error:
            self.fail(write, error)

    def fail(self, write: Write, error: WriteError) -> None:
        self.disconnect(write.agent)
        self._sender.record_failed(write, str(error), error.posted)

    def disconnect(self, agent: str) -> None:
        """Drop the connection once no write on it is pending. The next check makes a new one."""
        self._stale.add(agent)

    def _is_fence_due(self, clock: Callable[[], float]) -> bool:
        return self._sender.needs_fence or any(at <= clock() for at in self._give_up_at.values())

    def _fence_when_quiet(self) -> None:
        """Replace the agent that writes, which is the only way to end a write to a silent peer.

        Writes that a receiver still wants finish first. New ones wait for their links' next checks,
        so steady traffic cannot put this off.
        """
        for name in self._sender.peers:
            self._checker.require_check(name)
        if not any(map(self._sender.is_wanted, self._pending.values())):
            self.agent.fence()
            self._sender.record_fenced(self._pending.values())
            self._pending.clear()
            self._give_up_at.clear()

    def _poll_interval(self) -> float:
        if self._pending or self._checker.checking:
            return _WRITING_POLL_S
        usual = _EXPECTING_POLL_S if self._expecting or self._checker.unprobed else IDLE_POLL_S
        return min(usual, max(0.0, self._links.next_due - time.monotonic()))

    def _finish(self, write: Write, now: float) -> None:
        began, self._timed_from = self._timed_from, now
        peer = self._sender.peers.get(write.agent)
        size = self._me.bytes_of(write.sources)
        self.emit(WriteTimed(size, now - began, peer.incarnation if peer else None))
        self._sender.record_finished(write)

    def _verify_checksum(self, notice: WriteComplete) -> WriteComplete | ChecksumMismatch:
        if notice.checksum and notice.checksum.digests != self.agent.checksum(
            notice.checksum.blocks
        ):
            return ChecksumMismatch(notice.attempt)
        return notice
