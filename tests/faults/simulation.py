"""One seed's run: a random cluster, requests and faults, then calm, with checks throughout."""

from collections import Counter

from msgspec.structs import replace

from relay_protocol.requests import FinishReason, Placement, Request, Resumption, SamplingParams
from tests.faults.checks import check_blocks, check_drained, check_request
from tests.faults.cluster import FaultyCluster
from tests.support.scenarios import moving_always_pays, random_request, random_settings

OF_WORKERS = (
    *("crash", "freeze", "cut_off", "drain", "fail_step", "fail_disk"),
    *("repeat_command", "repeat_event", "drop_kv_events"),
)
OF_STREAMS = "cut_stream", "delay_commands"
OF_WRITES = "hold_write", "break_write", "crash_in_write", "garble_write", "power_off_receiver"
OF_CLUSTER = (
    "clear_caches",
    *("restart_router", "freeze_router", "cut_gossip", "restart_controller", "crash_machine"),
    *("partition_writes", "lose_notice", "repeat_notice"),
)
FAULTS = (*OF_WORKERS, *OF_STREAMS, *OF_WRITES, *OF_CLUSTER)
_TURNS = 60


class Simulation:
    def __init__(self, seed, say=lambda line: None):
        settings = random_settings(seed) | {"routers": (1, 2, 3)[seed % 3]}
        if seed % 7 == 6:
            settings |= {"prefill_dp": 1 + seed % 2, "decode_dp": 2}
        self.tenants = ["a", "a", "a", "b"] if seed % 4 == 3 else [""]
        self.cluster = FaultyCluster(seed, **settings)
        self.random, self.say = self.cluster.random, say
        # Each seed has only some kinds, so that rare ones get to pile up.
        self.kinds = self.random.sample(FAULTS, self.random.choice([2, 4, 8, len(FAULTS)]))
        self.reqs, self.cancelled = {}, set()  # each request with its router
        self.earlier = {}  # the tokens that each request's client had from lost routers
        self.resumed = set()
        self.seen = Counter()
        say(f"{settings}\non {'tcp' if self.cluster.fabric.tcp else 'cma'}, with {self.kinds}")

    def run(self):
        """Returns how often each thing of interest happened."""
        with moving_always_pays():
            for _ in range(_TURNS):
                self._turn()
            self._calm()
        cluster = self.cluster
        for req, router in self.reqs.items():
            orphaned, endings = router not in cluster.routers, cluster.endings[req]
            check_request(req, endings, req in self.cancelled, orphaned, self.earlier[req])
            self.seen["resumed"] += bool(req.inherited)
            self.seen.update(attempt.route.reason for attempt in req.attempts[1:])
            self.seen["handed over"] += any("the last" in x.route.explanation for x in req.attempts)
            self.seen["struck out"] += req.error is not None
        check_drained(cluster)
        self.seen["new agents"] += len(cluster.fabric.agents) - len(cluster.dead)
        self.seen["new agents"] -= len(cluster.workers)
        self.seen["waited for a heartbeat"] += cluster.heartbeats_awaited
        return +self.seen

    def _turn(self):
        cluster, chance = self.cluster, self.random.random
        router = self.random.choice(cluster.routers)
        if router.registry.has_started:
            self._resume_orphans(router)
            if chance() < 0.35:
                request = random_request(self.random, str(len(self.reqs)))
                self._submit(router, replace(request, tenant=self.random.choice(self.tenants)))
            router.tick(cluster.now)
        if chance() < 0.08 and router.requests:
            self._cancel(router, self.random.choice(list(router.requests.values())))
        if chance() < 0.25:
            self._fault(self.random.choice(self.kinds))
        for stages in list(cluster.stages):
            if chance() < 0.5 and stages in cluster.stages:
                cluster.advance(stages)
        if chance() < 0.3:
            cluster.elapse(self.random.choice([0.1, 0.1, 0.1, 6]))
        cluster.run(self.random.choice([0, 3, 10, 40]))
        for worker in cluster.workers.values():
            check_blocks(worker)

    def _submit(self, router, request, earlier=(), **pins):
        self.say(f"{self.cluster.now:8.3f} {request} after {len(earlier)} tokens")
        req = router.submit(request, Placement(**pins), self.cluster.now, _resumption(earlier))
        self.reqs[req], self.earlier[req] = router, earlier

    def _resume_orphans(self, router):
        """A client that has lost its router goes on from the tokens that had reached it."""
        for req, lost in list(self.reqs.items()):
            if lost not in self.cluster.routers and not (req.ended or req in self.resumed):
                self.resumed.add(req)
                arrived = req.unread[: self.random.randint(0, len(req.unread))]
                sampling = replace(req.request.sampling, prompt_logprobs=None)
                request = replace(req.request, sampling=sampling, priority=0)
                self._submit(router, request, [*self.earlier[req], *arrived])

    def _cancel(self, router, req):
        self.say(f"{self.cluster.now:8.3f} cancel {req.request.id}")
        self.cancelled.add(req)
        if self.random.random() < 0.7:
            router.abort(req, FinishReason.CANCELLED, self.cluster.now)
        elif req.unread:
            router.end_choice(req, 0, self.cluster.now)
        self.cluster.flush()

    def _fault(self, kind):
        cluster, subjects, where = self.cluster, [], ""
        if kind in OF_WORKERS:
            subjects = [self.random.choice(list(cluster.workers.values()))]
            where = subjects[0].hello.incarnation
        elif kind in OF_STREAMS:
            worker = self.random.choice(list(cluster.workers.values()))
            subjects = [self.random.choice(list(worker.streams.values()))]
            where = f"{worker.hello.incarnation} to router {subjects[0].index}"
        elif kind in OF_WRITES:
            cluster.run(60, until=lambda: cluster.fabric.flows)
            if not cluster.fabric.flows:
                return
            subjects = [self.random.choice(cluster.fabric.flows)]
            where = subjects[0].write
        elif kind.endswith("notice"):
            cluster.run(60, until=lambda: cluster.fabric.notices)
        self.say(f"{cluster.now:8.3f} {kind} {where}")
        self.seen[kind] += 1
        cluster.begin(getattr(cluster, kind), *subjects)

    def _calm(self):
        """Every fault runs its course. Then each worker must take one more request."""
        cluster = self.cluster
        self.say(f"{cluster.now:8.3f} no more faults")
        waits = iter(range(1, 100))
        while True:
            while cluster.stages:
                cluster.advance()
                cluster.run(10)
            is_busy = any(x.requests for x in cluster.routers) and next(waits, None)
            cluster.settle(rounds=1 if is_busy else 8, seconds=6)
            if not (is_busy or cluster.stages):  # A drain that has just ended leaves stages.
                break
        length = cluster.router.registry.max_context - 1
        for name, worker in cluster.workers.items():
            request = Request(
                name, [7] * min(length, 63), SamplingParams(max_tokens=1), cache_salt=name
            )
            router = self.random.choice(cluster.routers)
            self._submit(router, request, **{f"{worker.hello.role}_worker": name})
            cluster.settle(rounds=1)
        cluster.settle(seconds=6)
        for worker in cluster.workers.values():
            check_blocks(worker)


def _resumption(tokens):
    outputs = {}
    for token in tokens:
        outputs.setdefault(token.choice, []).append(token.id)
    finished = frozenset(token.choice for token in tokens if token.finish)
    runs = {token.choice: token.confident_run for token in tokens}
    return Resumption(outputs, finished, runs) if tokens else None
