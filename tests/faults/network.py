"""A virtual cluster with any number of routers, whose streams and gossip can be broken."""

import math
from collections import deque
from dataclasses import dataclass, field

from relay_protocol import messages as m
from relay_protocol.control import PoolUpdate
from router.core import RouterCore
from tests.support.virtual import VirtualCluster, VirtualWorker
from worker_runtime.streams import RouterStreams


@dataclass(eq=False)
class Stream:
    """A stream between two live ends is ordered, as gRPC's are, and loses only its tail."""

    worker: VirtualWorker
    index: int
    router: RouterCore
    commands: deque = field(default_factory=lambda: deque([[]]))  # The first accepts the worker.
    reports: deque = field(default_factory=deque)
    is_broken: bool = False
    is_delayed: bool = False  # Its commands are held up.
    is_lost: bool = False  # The router has found out.


class NetworkedCluster(VirtualCluster):
    """`router` is the first of `routers`."""

    def __init__(self, seed, **settings):
        self.routers, self.frozen_routers = [], set()
        self.gossip = {}  # the messages on their way, by speaker and listener
        self.heartbeats_awaited = 0
        super().__init__(seed, **settings)

    def update_router(self):
        for router in self.routers:
            update = PoolUpdate(self.dead, {}, math.inf, leads=router is self.router)
            router.handle_update(update, self.now)

    def flush(self):
        for index, router in self._running_routers():
            commands, changed, *_ = router.take_actions(self.now)
            self.endings.update(req for req in changed if req.ended)
            for worker in self.workers.values() if commands else ():
                stream = worker.streams[index]
                if (sent := commands.get(worker.hello.incarnation)) and not stream.is_broken:
                    self._send(stream, sent)
        for worker in self.workers.values():
            while worker.outbox:
                worker.mux.send(worker.outbox.popleft())
            for index, message in worker.mux.take_outgoing():
                if not worker.streams[index].is_broken:
                    worker.streams[index].reports.append(message)

    def connect(self, worker, index):
        router = self.routers[index]
        worker.streams[index] = Stream(worker, index, router)
        router.add_worker(worker.core.hello, self.now)

    def open_gossip(self, speaker, listener):
        self._publish(speaker)
        self.routers[listener].gossip.lose_peer(speaker, self.now)
        self.gossip[speaker, listener] = deque([self.routers[speaker].gossip.snapshot(self.now)])

    def _join(self, worker):
        if not self.routers:
            others = range(1, self.settings.server.routers)
            self.routers = [self.router, *(RouterCore(self.settings, index=i) for i in others)]
            indexes = range(len(self.routers))
            self.gossip = {(a, b): deque() for a in indexes for b in indexes if a != b}
        worker.mux, worker.streams = RouterStreams(len(self.routers)), {}
        for index in range(len(self.routers)):
            self.connect(worker, index)

    def _running_routers(self):
        return [(i, each) for i, each in enumerate(self.routers) if each not in self.frozen_routers]

    def _possible_moves(self):
        moves = super()._possible_moves()
        for index, router in self._running_routers() if self.routers[1:] else ():
            if router.gossip.has_news:
                moves.append((self._publish, index))
            heard = (pair for pair, news in self.gossip.items() if news and pair[1] == index)
            moves += [(self._hear_gossip, pair) for pair in heard]
        return moves

    def _moves_of_link(self, worker):
        for stream in worker.streams.values():
            is_heard = stream.router not in self.frozen_routers
            if stream.reports and is_heard:
                yield self._hear, stream
            if stream.commands and worker.agent.running and not stream.is_delayed:
                yield self._receive, stream
            if worker.agent.running and is_heard and not stream.is_broken:
                info = stream.router.registry.connected[worker.hello.incarnation]
                if info.is_suspect or worker.mux.has_unsent(stream.index):
                    yield self._beat, stream

    def _send(self, stream, commands):
        stream.commands.append(commands)

    def _receive(self, stream):
        self._pass_on(
            stream.worker, stream.worker.mux.receive(stream.index, stream.commands.popleft())
        )

    def _pass_on(self, worker, commands):
        worker.commands += commands
        if worker.mux.dismissal:
            self._exit(worker)

    def _beat(self, stream):
        self.heartbeats_awaited += bool(stream.router._dispatcher.waiting)
        stream.worker.mux.flush(stream.index)
        stream.router.handle_heartbeat(stream.worker.hello.incarnation)

    def _hear(self, stream):
        message, router = stream.reports.popleft(), stream.router
        if isinstance(message, m.DrainRequest):
            info = router.registry.connected[stream.worker.hello.incarnation]
            router.drain_worker(info, self.now, message)
        else:
            router.handle_report(message, self.now)

    def _publish(self, speaker):
        news = self.routers[speaker].gossip.take_news()
        for pair, messages in self.gossip.items():
            if pair[0] == speaker:
                messages.append(news)

    def _hear_gossip(self, pair):
        self.routers[pair[1]].gossip.hear(pair[0], self.gossip[pair].popleft(), self.now)
