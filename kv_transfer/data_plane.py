"""The thread that moves blocks, so that no step ever waits for a peer."""

import contextlib
import logging
import queue
import time
from collections.abc import Callable
from typing import Protocol

from msgspec import structs

from kv_transfer.links import Links
from kv_transfer.sender import Sender
from kv_transfer.writes import (
    Landed,
    Listen,
    PlaneNews,
    PlaneOrder,
    Renew,
    Retire,
    Seal,
    Spoiled,
    Verdict,
    Write,
    WriteError,
    Wrote,
)
from relay_protocol.logs import fields
from relay_protocol.messages import (
    Disconnected,
    Endpoint,
    Hello,
    LinkFailed,
    PeerLost,
    Probed,
    Retired,
    Stop,
)

log = logging.getLogger(__name__)

# NIXL has nothing to block on, so writes and notifications are polled: often while any is due,
# and otherwise just enough to drain the notifications of abandoned transfers.
_WRITING_POLL_S = 0.0001
_EXPECTING_POLL_S = 0.0005
IDLE_POLL_S = 1.0
_PROBES = 3
_QUIET_TRIES = 3  # at checking a link, after which an unreachable peer is logged


class Transport(Protocol):
    """`Agent` says what each of these means."""

    def bind_thread(self) -> None: ...
    def connect(self, peer: Endpoint) -> None: ...
    def disconnect(self, name: str) -> None: ...
    def post(self, write: Write) -> int: ...
    def poll(self, handle: int) -> bool: ...
    def notices(self) -> list[Landed]: ...
    def checksum(self, blocks: list[int], sent_to: str | None = None) -> frozenset[int]: ...
    def start_check(self, name: str) -> None: ...
    def poll_check(self) -> Verdict | None: ...
    def cancel_check(self) -> None: ...
    def crosses_tcp(self, name: str) -> bool: ...
    def renew(self) -> Endpoint: ...
    def retire(self, name: str) -> None: ...
    def fence(self) -> None: ...


class DataPlane:
    def __init__(
        self, agent: Transport, me: Hello, tell: Callable[[PlaneNews], None], verify: bool = False
    ) -> None:
        self.agent = agent
        self._me = me
        self._sender = Sender(me)
        self._tell = tell
        self._verify = verify
        self._orders: queue.Queue[PlaneOrder | None] = queue.Queue()
        self._pending: dict[int, Write] = {}  # by handle
        self._stale: set[str] = set()  # connections to drop once no write on them is pending
        self._links = Links(me.incarnation)
        self._checking: str | None = None  # the agent whose link's self-check is under way
        self._unprobed: dict[
            str, None
        ] = {}  # agents whose links have passed, on an unknown transport
        self._unreachable: set[str] = set()  # agents that the log has called so
        self._expecting = False
        self._timed_from = 0.0
        self.moved = time.monotonic()  # when it last finished a write, or came round with none

    def order(self, order: PlaneOrder) -> None:
        """From any thread. Orders are carried out in the order given."""
        self._orders.put(order)

    def close(self) -> None:
        self._orders.put(None)

    def run(self) -> None:
        self.agent.bind_thread()
        while True:
            with contextlib.suppress(queue.Empty):
                order = self._orders.get(timeout=self._pause())
                if order is None:
                    return
                self.carry_out(order, time.monotonic())
            self.poll(time.monotonic)
            self.moved = self._timed_from if self._pending else time.monotonic()

    def carry_out(self, order: PlaneOrder, now: float) -> None:
        match order:
            case Listen():
                self._expecting = order.expecting
            case Renew():
                self._tell(self.agent.renew())
            case Retire(agent):
                self.agent.retire(agent)
                self._tell(Retired(self._me.incarnation, agent))
            case Hello():
                self._sender.meet(order)
                self._links.meet(order)
            case Retired() | PeerLost() | Disconnected():
                known = set(self._sender.peers)
                self._sender.obey(order)
                for agent in sorted(known - self._sender.peers.keys()):
                    self._forget(agent)
            case Stop(job):
                self._sender.obey(order)
                for write in self._links.take_held_of(job):
                    self._sender.finished(write)
            case _:
                for write in self._sender.obey(order):
                    self._post(write, now)

    def poll(self, clock: Callable[[], float]) -> None:
        for handle in list(self._pending):
            try:
                if self.agent.poll(handle):
                    self._finish(self._pending.pop(handle), clock())
            except WriteError as error:
                self._fail(self._pending.pop(handle), error)
        for name in sorted(self._stale - {write.agent for write in self._pending.values()}):
            self._stale.remove(name)
            self._void_check(name)
            self.agent.disconnect(name)
        if self._sender.needs_fence and not self._pending:
            for name in self._sender.peers:
                self._void_check(name)
            self.agent.fence()
            self._sender.fenced()
        if self._unprobed and not (self._pending or self._checking) and self._orders.empty():
            self._probe(next(iter(self._unprobed)), clock)
        self._check_links(clock)
        for news in (*map(self._checked, self.agent.notices()), *self._sender.take_news()):
            self._tell(news)

    def _pause(self) -> float:
        if self._pending or self._checking:
            return _WRITING_POLL_S
        usual = _EXPECTING_POLL_S if self._expecting or self._unprobed else IDLE_POLL_S
        return min(usual, max(0.0, self._links.next_due - time.monotonic()))

    def _forget(self, agent: str) -> None:
        self._void_check(agent)
        self._stale.add(agent)
        self._unreachable.discard(agent)
        for write in self._links.forget(agent):
            self._fail(write, WriteError(f"{agent} has gone", posted=False))

    def _void_check(self, agent: str) -> None:
        """The connection to this agent is about to end, and the next one needs its own check."""
        if self._checking == agent:
            self._checking = None
            self.agent.cancel_check()
        self._unprobed.pop(agent, None)
        self._links.require_check(agent)

    def _check_links(self, clock: Callable[[], float]) -> None:
        """Advance one link's self-check. It never waits, so writes on other links go on."""
        if (agent := self._checking or self._links.pick(clock())) is None:
            return
        try:
            if self._checking is None:
                self.agent.connect(self._sender.peers[agent].endpoint)
                self.agent.start_check(agent)
                self._checking = agent
            verdict = self.agent.poll_check()
        except WriteError as error:
            self._checking = None
            self._note_unreachable(agent, str(error), clock())
            for write in self._links.take_held_for(agent):
                self._fail(write, error)
        else:
            if verdict is not None:
                self._checking = None
                for write in self._conclude(agent, verdict, clock):
                    self._post(write, clock())

    def _conclude(self, agent: str, verdict: Verdict, clock: Callable[[], float]) -> list[Write]:
        """Returns the writes that have no more reason to wait."""
        match verdict.outcome:
            case "passed":
                held, self._unprobed[agent] = self._links.passed(agent), None
                if not self._pending:
                    self._probe(agent, clock)
                return held
            case "failed":
                self._tell(LinkFailed(self._sender.peers[agent].incarnation, verdict.cause))
                return self._links.failed(agent, verdict.cause)
            case "undecided":
                self._links.postpone(agent, clock())
            case "unanswered":
                self._note_unreachable(agent, verdict.cause, clock())
        return []

    def _note_unreachable(self, agent: str, cause: str, now: float) -> None:
        self._stale.add(agent)
        if self._links.postpone(agent, now) >= _QUIET_TRIES and agent not in self._unreachable:
            self._unreachable.add(agent)
            peer = self._sender.peers[agent].worker
            log.warning("cannot reach a peer", extra=fields(peer=peer, cause=cause))

    def _probe(self, agent: str, clock: Callable[[], float]) -> None:
        """Find what carries a link, while no other write could be mistaken for this one."""
        del self._unprobed[agent]
        peer = self._sender.peers[agent]
        if self._links.has_failed(agent):
            return  # Another agent of the same peer has failed since this one passed.
        try:
            # A long report to the router, sent just then, could pass for one trial write.
            tcp = all(self.agent.crosses_tcp(agent) for _ in range(_PROBES))
        except WriteError as error:
            self._note_unreachable(agent, str(error), clock())
        else:
            self._links.probed(agent)
            self._unreachable.discard(agent)
            self._tell(Probed(peer.incarnation, "tcp" if tcp else self._direct_way_to(peer)))

    def _direct_way_to(self, peer: Hello) -> str:
        if peer.machine.address != self._me.machine.address:
            return "rdma"
        return "cuda-ipc" if peer.device.startswith("cuda") else "shared-memory"

    def _post(self, write: Write, now: float) -> None:
        if not self._pending:
            self._timed_from = now
        try:
            if not self._links.admit(write):
                return
            if self._verify:
                seal = Seal(write.destinations, self.agent.checksum(write.sources, write.agent))
                write = structs.replace(write, notice=structs.replace(write.notice, seal=seal))
            self._pending[self.agent.post(write)] = write
        except WriteError as error:
            self._fail(write, error)

    def _finish(self, write: Write, now: float) -> None:
        began, self._timed_from = self._timed_from, now
        peer = self._sender.peers.get(write.agent)
        self._tell(Wrote(len(write.sources), now - began, peer.incarnation if peer else None))
        self._sender.finished(write)

    def _fail(self, write: Write, error: WriteError) -> None:
        self._stale.add(write.agent)
        self._sender.failed(write, str(error), error.posted)

    def _checked(self, notice: Landed) -> Landed | Spoiled:
        if notice.seal and notice.seal.checksum != self.agent.checksum(notice.seal.blocks):
            return Spoiled(notice.job)
        return notice
