"""A threaded cluster whose workers have data-parallel ranks, with real gloo, NIXL and sockets."""

import contextlib
import secrets
import threading

from load_test.simulator.virtual_worker import ROLES
from model_engine.engine import load_engine
from model_engine.loader.config import load_spec
from model_engine.step import RankResources
from relay_protocol.shard import Shard, rank_ids
from tests.support.threaded import ThreadedCluster
from tests.support.waiting import wait_for
from worker_runtime.collectives import join_collectives
from worker_runtime.peer_ranks import PeerRanks
from worker_runtime.ranks import FollowerGroup, FollowerRank
from worker_runtime.worker import Worker, WorkerIdentity, open_agent


class LocalRendezvous(dict):
    host = "127.0.0.1"

    @contextlib.contextmanager
    def announcing(self, name, port):
        self[name] = self.host, port
        yield
        del self[name]

    def find(self, name):
        return wait_for(lambda: self.get(name))


class DataParallelCluster(ThreadedCluster):
    """`engines` has every rank's, by the id of its data-parallel rank and its place in that."""

    def __init__(self, weights, **settings):
        super().__init__(load_engine, **settings)
        self.weights, self.engines, self.serving = weights, {}, {}
        self._loading = threading.Lock()

    def join_all(self):
        model = self.settings.model
        for role in ROLES:
            for index in range(getattr(model, role)):
                self.start_ranks(f"{role}-{index}", role)
        wait_for(lambda: self.view().ready and all(w.blocks.total for w in self.view().workers))

    def start_ranks(self, name, role):
        count, rendezvous = self.settings.model.dp(role), LocalRendezvous()
        ids = zip(rank_ids(name, count), rank_ids(secrets.token_hex(6), count), strict=True)
        loading = [
            self._threads.submit(self._lead, WorkerIdentity(*me, role), Shard(r, count), rendezvous)
            for r, me in enumerate(ids)
        ]
        for each in loading:
            each.result()

    def _lead(self, me, dp, rendezvous):
        settings, ranks = self.settings.worker, self.settings.model.tp(me.role)
        shares = load_spec(self.weights, "auto").shares_experts(self.settings.model)

        def load(tp, meeting):
            collective = join_collectives(settings, tp, dp, shares, None, meeting, rendezvous)
            engine = load_engine(self.weights, settings, RankResources(), collective)
            self.engines[me.name, tp.rank] = engine
            return engine

        def follow(tp):
            follower = FollowerRank(me.incarnation, tp.rank, "secret")
            engine = load(tp, follower.meeting)
            follower.serve(engine, open_agent(me.incarnation, engine, tp, settings), settings)

        self._serving += [self._threads.submit(follow, Shard(r, ranks)) for r in range(1, ranks)]
        followers = FollowerGroup(me.incarnation, ranks, "secret") if ranks > 1 else None
        peers = PeerRanks(dp, shares, rendezvous, "secret", 60) if dp.ranks > 1 else None
        engine = load(Shard(0, ranks), followers and followers.meeting)
        parts = followers, self.grammar_backend
        self.workers[me.name] = Worker(me, ROLES, engine, settings, *parts, peers=peers)
        with self._loading:
            self.start(self.workers[me.name])
            self.serving[me.name] = self._serving[-1]
