"""A cluster's production router cores, with their streams and their gossip on a virtual clock."""

from collections.abc import Callable
from functools import partial

from load_test.simulator.clock import VirtualClock
from load_test.simulator.counted_rows import TokenRun
from load_test.simulator.virtual_worker import VirtualWorker
from relay_protocol.link import BEAT_SECONDS
from relay_protocol.messages import ChangeRole, Command, Exit, Report
from relay_protocol.peers import GOSSIP_SECONDS, PoolGossip
from relay_protocol.settings import Settings
from router.core import RouterCore
from router.requests.state import RequestState
from worker_runtime.streams import RouterStreams

_CHANGING_S = 0.25  # assumed for a change of role
_GOSSIP_DELAY_S = 0.001  # assumed for a message between two routers


class VirtualRouters:
    def __init__(
        self,
        settings: Settings,
        clock: VirtualClock,
        seed: int,
        on_change: Callable[[RequestState], None],
        message_seconds: float = 0.0,
    ) -> None:
        """`on_change` is told of each request that has new tokens, or has ended."""
        indexes = range(settings.server.routers)
        self.cores = [RouterCore(settings, 1 + abs(seed), index=index) for index in indexes]
        self._clock, self._on_change, self._message_seconds = clock, on_change, message_seconds
        self._linked: dict[str, tuple[VirtualWorker, RouterStreams]] = {}  # by incarnation
        self._beats_due: set[tuple[str, int]] = set()
        self._is_pausing = [False for _ in indexes]  # Each has gossiped a moment ago.

    def connect(self, worker: VirtualWorker) -> None:
        streams = RouterStreams(len(self.cores))
        self._linked[worker.hello.incarnation] = worker, streams
        for index, core in enumerate(self.cores):
            core.add_worker(worker.hello, self._clock.now)
            self._send(worker, streams.receive(index, []))
        self._flush_all()

    def handle_report(self, report: Report) -> None:
        self._clock.after(self._message_seconds, self._receive, report)

    def tick(self) -> None:
        """The first router leads, and the others follow its targets."""
        for core in self.cores:
            core.merge_targets(self.cores[0].targets, self._clock.now)
            core.tick(self._clock.now)
        for incarnation, info in self.cores[0].registry.connected.items():
            if info.state == "draining":
                self._linked[incarnation][0].report_every_token()
        self._flush_all()

    def flush(self, index: int) -> None:
        commands, changed, *_ = self.cores[index].take_actions(self._clock.now)
        for req in changed:
            self._on_change(req)
        for incarnation, sent in commands.items():
            worker, streams = self._linked[incarnation]
            self._send(worker, streams.receive(index, sent))
            if isinstance(sent[-1], Exit | ChangeRole) and streams.dismissal:
                self._clock.at(self._clock.now, self._leave, incarnation)
            self._post(incarnation)
        if self.cores[1:] and not self._is_pausing[index]:
            self._gossip(index)

    def _send(self, worker: VirtualWorker, commands: list[Command]) -> None:
        self._clock.after(self._message_seconds, worker.submit, commands)

    def _receive(self, report: Report) -> None:
        if linked := self._linked.get(report.incarnation):
            linked[1].send(report)
            self._post(report.incarnation)

    def _flush_all(self) -> None:
        for index in range(len(self.cores)):
            self.flush(index)

    def _post(self, incarnation: str) -> None:
        streams, now = self._linked[incarnation][1], self._clock.now
        outgoing = streams.take_outgoing()
        for index, message in outgoing:
            core = self.cores[index]
            if isinstance(message, Report):
                _unpack_runs(core, message)
                core.handle_report(message, now)
            else:
                core.drain_worker(core.registry.connected[incarnation], now, message)
        for index, _ in outgoing:
            self.flush(index)
        for index in range(len(self.cores)):
            if streams.has_unsent(index) and (beat := (incarnation, index)) not in self._beats_due:
                self._beats_due.add(beat)
                self._clock.at(now + BEAT_SECONDS, self._beat, beat)

    def _beat(self, beat: tuple[str, int]) -> None:
        self._beats_due.remove(beat)
        if linked := self._linked.get(beat[0]):
            linked[1].flush(beat[1])
            self._post(beat[0])

    def _gossip(self, index: int) -> None:
        exchange, now = self.cores[index].gossip, self._clock.now
        self._is_pausing[index] = exchange.has_news
        if exchange.has_news:
            self._clock.at(now + _GOSSIP_DELAY_S, partial(self._hear, index), exchange.take_news())
            self._clock.at(now + GOSSIP_SECONDS, self._gossip, index)

    def _hear(self, speaker: int, news: PoolGossip) -> None:
        for index, core in enumerate(self.cores):
            if index != speaker:
                core.gossip.hear(speaker, news, self._clock.now)
                self.flush(index)

    def _leave(self, incarnation: str) -> None:
        (worker, streams), now = self._linked.pop(incarnation), self._clock.now
        for core in self.cores:
            core.lose_worker(incarnation, now)
            for other in core.registry.connected:  # Simulated workers never die together.
                core.handle_heartbeat(other)
        if isinstance(change := streams.dismissal, ChangeRole):
            self._send(worker, [change])
            self._clock.at(now + _CHANGING_S, partial(self._rejoin, worker), change)
        self._send(worker, streams.close_all())
        self._flush_all()

    def _rejoin(self, worker: VirtualWorker, change: ChangeRole) -> None:
        if worker.hello.role == change.role:
            self.connect(worker)
        else:
            self._clock.at(self._clock.now + _CHANGING_S, partial(self._rejoin, worker), change)


def _unpack_runs(core: RouterCore, report: Report) -> None:
    """Give each request the tokens that come before the one which the router will see."""
    for token in report.tokens:
        if isinstance(token, TokenRun):
            req = core.requests.get(token.request)
            if req and req.attempt_id == token.attempt:
                req.append_ids(token.choice, token.earlier)
