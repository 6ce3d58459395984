"""A whole cluster on a virtual clock. The routers and the schedulers are the production ones."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from load_test.outcomes import LatencyTargets, RequestOutcome
from load_test.search import allowed_misses
from load_test.simulator.virtual_routers import VirtualRouters
from load_test.simulator.virtual_worker import (
    VirtualClock,
    VirtualLockstep,
    VirtualWorker,
    hello_of,
)
from load_test.workloads.traffic import PromptBuilder, SampleRequest
from relay_protocol.errors import InvalidRequestError, KvRelayError, OverloadedError
from relay_protocol.link import BEAT_SECONDS
from relay_protocol.requests import Placement, Request, SamplingParams
from relay_protocol.settings import Settings
from relay_protocol.shard import rank_ids
from relay_protocol.views import Profile, Role
from router.requests.state import RequestState

_STARTING_S = 60.0  # assumed for a new worker
_REFUSALS = {InvalidRequestError: "the prompt is too long", OverloadedError: "the queue is full"}


def targets_of(settings: Settings, profiles: Mapping[str, Profile]) -> LatencyTargets:
    """By the first profile, so that they are the same however the workers are split."""
    first = next(iter(profiles.values()))
    unloaded = partial(first.step.prefill, 0, chunk=first.limits.max_prefill_tokens)
    return LatencyTargets.of(settings.model.ttft_target, settings.worker.itl_target, unloaded)


class Simulation:
    """One run. The same arguments give the same outcomes."""

    def __init__(self, settings: Settings, profiles: Mapping[str, Profile], seed: int = 0) -> None:
        """Each role cycles through the profiles named after it, or else through all of them."""
        self.clock = VirtualClock()
        self._routers = VirtualRouters(settings, self.clock, seed, self._record_progress)
        self.router = self._routers.cores[0]  # the one that leads
        self._balancer = random.Random(seed)  # It sends each request to any router.
        self.workers: dict[str, VirtualWorker] = {}  # by incarnation
        self.replica_history = [(0.0, self.router.reconciler.wanted)]  # (time, counts)
        self._profiles = profiles
        self._started = set(self.router.reconciler.replicas)
        self._settings = settings
        self._seed = seed
        self._running: dict[RequestState, tuple[SampleRequest, RequestOutcome]] = {}
        self._outcomes: list[RequestOutcome] = []
        self._samples: Iterator[SampleRequest] = iter(())
        self._prompts: PromptBuilder[list[int]] = PromptBuilder([], list, seed)
        self._missed: set[int] = set()  # the ids of outcomes
        self._max_missed = 0.0
        for name in self.router.reconciler.replicas:
            self._start(name)
        self.clock.run()
        self.targets = targets_of(settings, profiles)

    def add_worker(self, name: str, role: Role, profile: Profile) -> None:
        ranks, lockstep = self._settings.model.dp(role), VirtualLockstep()
        is_new = rank_ids(name, ranks)[0] not in self.workers
        incarnation = name if is_new else f"{name}/{len(self.workers)}"
        for ids in zip(rank_ids(name, ranks), rank_ids(incarnation, ranks), strict=True):
            hello = hello_of(*ids, role, profile, self._settings)
            self.workers[hello.incarnation] = worker = VirtualWorker(
                hello,
                profile,
                self._settings,
                self.clock,
                self.workers,
                self._routers.handle_report,
                self._seed,
                lockstep if hello.in_lockstep else None,
            )
            self._routers.connect(worker)

    def run(
        self,
        samples: list[SampleRequest],
        track: Callable[[list[SampleRequest]], Iterable[SampleRequest]] = iter,
    ) -> list[RequestOutcome]:
        """Open loop: each request is sent when it is due. Outcomes are in the same order."""
        self._play(samples, track(samples), len(samples))
        return self._outcomes

    def sustains(self, samples: list[SampleRequest]) -> bool:
        """Whether enough requests meet their targets. It stops as soon as too many have not."""
        self._play(samples, samples, allowed_misses(len(samples)))
        return len(self._missed) <= self._max_missed

    def _play(
        self, samples: list[SampleRequest], due: Iterable[SampleRequest], max_missed: float
    ) -> None:
        self._samples, self._max_missed = iter(due), max_missed
        self._prompts = PromptBuilder(samples, list, self._seed)
        self._schedule_next()
        if self._settings.model.planner:
            self._supervise(samples[-1].at)
        self.clock.run()

    def _start(self, name: str) -> None:
        reconciler = self.router.reconciler
        if reconciler.replicas.get(name) and name not in self.router.registry.by_replica:
            role, index = reconciler.wanted.replicas()[name], int(name.partition("-")[2])
            own = [profile for key, profile in self._profiles.items() if key.startswith(role)]
            turns = own or list(self._profiles.values())
            self.add_worker(name, role, turns[index % len(turns)])

    def _supervise(self, until: float) -> None:
        now, reconciler = self.clock.now, self.router.reconciler
        self._routers.tick()
        if reconciler.wanted != self.replica_history[-1][1]:
            self.replica_history.append((now, reconciler.wanted))
        for name in sorted(reconciler.replicas.keys() - self._started):
            self.clock.at(now + _STARTING_S, self._start, name)
        self._started = set(reconciler.replicas)
        if now < until:
            self.clock.at(now + BEAT_SECONDS, self._supervise, until)

    def _schedule_next(self) -> None:
        if sample := next(self._samples, None):
            self.clock.at(sample.at, self._arrive, sample)

    def _arrive(self, sample: SampleRequest) -> None:
        self._schedule_next()
        self._outcomes.append(outcome := RequestOutcome(sample.at, sample.prompt_tokens))
        prompt: list[int] = []
        for part in self._prompts.prompt(sample):
            prompt += part
        request = Request(
            str(len(self._outcomes)), prompt, SamplingParams(max_tokens=sample.output_tokens)
        )
        router = self._routers.cores[index := self._balancer.randrange(len(self._routers.cores))]
        try:
            self._running[router.submit(request, Placement(), sample.at)] = sample, outcome
        except KvRelayError as error:
            outcome.error = _REFUSALS.get(type(error), str(error))
        self.clock.at(sample.at + self.targets.ttft(len(prompt)), self._check_deadline, outcome)
        self._routers.flush(index)

    def _check_deadline(self, outcome: RequestOutcome) -> None:
        """Count the request as missed if it has no token by its first-token deadline."""
        if len(self._missed) > self._max_missed:
            self.clock.stop()
        elif outcome.first_token is None:
            self._missed.add(id(outcome))

    def _record_progress(self, req: RequestState) -> None:
        sample, outcome = self._running[req]
        outcome.record_tokens(self.clock.now, req.generated - outcome.output_tokens)
        if not req.outputs:
            del self._running[req]
            outcome.cached_tokens, outcome.path = req.receipt.cached_tokens, req.receipt.path
            outcome.queue_seconds = (req.receipt.queue_ms or 0.0) / 1000
            if not self.targets.met_by(outcome):
                self._missed.add(id(outcome))
            if sample.reply_id is not None:
                self._prompts.record_reply(sample, [token.id for token in req.unread])
