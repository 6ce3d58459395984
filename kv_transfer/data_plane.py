"""The thread that moves blocks, so that no step ever waits for a peer."""

import logging
import queue
import time
from collections.abc import Callable

from kv_transfer.agent import Agent, WriteError
from kv_transfer.sender import Sender
from kv_transfer.writes import Listen, PlaneNews, PlaneOrder, Write, Wrote
from relay_protocol.logs import fields
from relay_protocol.messages import Hello, PeerLost

log = logging.getLogger(__name__)

# NIXL has nothing to block on, so writes and notifications are polled: often while any is due,
# and otherwise just enough to drain the notifications of abandoned transfers.
_WRITING_POLL_S = 0.0001
_EXPECTING_POLL_S = 0.0005
_IDLE_POLL_S = 1.0


class DataPlane:
    def __init__(self, agent: Agent, me: Hello, tell: Callable[[PlaneNews], None]) -> None:
        self.agent = agent
        self._sender = Sender(me)
        self._tell = tell
        self._orders: queue.SimpleQueue[PlaneOrder | None] = queue.SimpleQueue()
        self._pending: dict[int, Write] = {}  # by handle
        self._agents: dict[str, str] = {}  # of peers, by incarnation
        self._leaving: set[str] = set()  # agents to drop once no write to them is pending
        self._expecting = False
        self._timed_from = 0.0

    def order(self, order: PlaneOrder) -> None:
        """From any thread. Orders are carried out in the order given."""
        self._orders.put(order)

    def close(self) -> None:
        self._orders.put(None)

    def run(self) -> None:
        self.agent.bind_thread()
        while True:
            pause = _EXPECTING_POLL_S if self._expecting else _IDLE_POLL_S
            try:
                order = self._orders.get(timeout=_WRITING_POLL_S if self._pending else pause)
            except queue.Empty:
                pass
            else:
                if order is None:
                    return
                self._carry_out(order)
            self._poll()

    def _carry_out(self, order: PlaneOrder) -> None:
        match order:
            case Listen():
                self._expecting = order.expecting
                return
            case Hello():
                self._connect(order)
            case PeerLost(incarnation) if incarnation in self._agents:
                self._leaving.add(self._agents.pop(incarnation))
        for write in self._sender.obey(order):
            self._post(write)

    def _connect(self, peer: Hello) -> None:
        self._agents[peer.incarnation] = peer.endpoint.agent
        try:
            self.agent.connect(peer.endpoint)
        except WriteError as error:
            log.warning("cannot reach a peer", extra=fields(peer=peer.worker, cause=str(error)))

    def _post(self, write: Write) -> None:
        if not self._pending:
            self._timed_from = time.monotonic()
        try:
            self._pending[self.agent.post(write)] = write
        except WriteError as error:
            self._sender.failed(write, str(error), error.posted)

    def _finish(self, write: Write) -> None:
        began, self._timed_from = self._timed_from, time.monotonic()
        self._tell(Wrote(len(write.sources), self._timed_from - began))
        self._sender.finished(write)

    def _poll(self) -> None:
        for handle in list(self._pending):
            try:
                if self.agent.poll(handle):
                    self._finish(self._pending.pop(handle))
            except WriteError as error:
                self._sender.failed(self._pending.pop(handle), str(error), error.posted)
        for name in self._leaving - {write.agent for write in self._pending.values()}:
            self._leaving.remove(name)
            self.agent.disconnect(name)
        for news in (*self.agent.notices(), *self._sender.take_news()):
            self._tell(news)
