"""A whole cluster on a virtual clock. The routers and the schedulers are the production ones."""

import math
import random
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from load_test.outcomes import LatencyTargets, RequestOutcome
from load_test.simulator.clock import VirtualClock
from load_test.simulator.counted_rows import TokenRun
from load_test.simulator.hardware import Device, Hardware, idle_prefill_seconds
from load_test.simulator.shared_cores import SharedCores
from load_test.simulator.virtual_routers import VirtualRouters
from load_test.simulator.virtual_worker import (
    Surroundings,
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
from relay_protocol.views import Role
from router.requests.state import RequestState

_STARTING_S = 60.0  # assumed for a new worker
_REFUSALS = {InvalidRequestError: "the prompt is too long", OverloadedError: "the queue is full"}


def targets_of(settings: Settings, hardware: Hardware) -> LatencyTargets:
    """By the first device, so that they are the same however the workers are split."""
    device, overheads = hardware.first, hardware.overheads

    def unloaded(tokens: int) -> float:
        outside = overheads.before_routing(tokens) + 2 * overheads.per_message
        return outside + idle_prefill_seconds(device, tokens)

    return LatencyTargets.of(settings.model.ttft_target, settings.worker.itl_target, unloaded)


class Simulation:
    """One run. The same arguments give the same outcomes."""

    def __init__(
        self, settings: Settings, hardware: Hardware, seed: int = 0, counts_rows: bool = True
    ) -> None:
        self.clock, self._settings, self._hardware = VirtualClock(), settings, hardware
        message = hardware.overheads.per_message
        self._routers = VirtualRouters(settings, self.clock, seed, self._record_progress, message)
        self.router = self._routers.cores[0]  # the one that leads
        self.workers: dict[str, VirtualWorker] = {}  # by incarnation
        self.replica_history = [(0.0, self.router.reconciler.wanted)]  # (time, counts)
        self.targets = targets_of(settings, hardware)
        self.outcomes: list[RequestOutcome] = []  # in order of arrival
        self.on_arrival: Callable[[RequestOutcome], None] = lambda outcome: None
        self.on_end: Callable[[RequestOutcome], None] = lambda outcome: None
        shared = self.workers, self._routers.handle_report, seed, hardware.drafting, counts_rows
        self._around = Surroundings(settings, self.clock, *shared)
        self._balancer = random.Random(seed)  # It sends each request to any router.
        self._started = set(self.router.reconciler.replicas)
        self._placed_gpus = 0  # Workers fill the machines in turn.
        self._sharing = sharing = hardware.ranks_sharing_cores
        self._cores = defaultdict[int, SharedCores](lambda: SharedCores(self.clock, sharing))
        self._running: dict[RequestState, tuple[SampleRequest, RequestOutcome, list[int]]] = {}
        self._samples: Iterator[SampleRequest] = iter(())
        self._prompts: PromptBuilder[list[int]] = PromptBuilder([], list, seed)
        for name in self.router.reconciler.replicas:
            self._start(name)
        self.clock.run()
        self.clock.now = 0.0  # The workers joined before the run began.

    def add_worker(self, name: str, role: Role, device: Device) -> None:
        model, lockstep = self._settings.model, VirtualLockstep()
        ranks = model.dp(role)
        is_new = rank_ids(name, ranks)[0] not in self.workers
        incarnation = name if is_new else f"{name}/{len(self.workers)}"
        for ids in zip(rank_ids(name, ranks), rank_ids(incarnation, ranks), strict=True):
            hello = hello_of(*ids, role, device.profile, self._settings)
            machine = math.floor(self._placed_gpus / self._hardware.gpus_per_machine)
            cores = self._cores[self._placed_gpus // self._sharing] if self._sharing > 1 else None
            self._placed_gpus += model.tp(role)
            self.workers[hello.incarnation] = worker = VirtualWorker(
                hello, device, self._around, machine, lockstep if hello.in_lockstep else None, cores
            )
            self._routers.connect(worker)

    def run(
        self,
        samples: list[SampleRequest],
        track: Callable[[list[SampleRequest]], Iterable[SampleRequest]] = iter,
    ) -> list[RequestOutcome]:
        """Open loop: each request is sent when it is due. It returns early if the clock stops."""
        self._samples = iter(track(samples))
        self._prompts = PromptBuilder(samples, list, self._around.seed)
        self._schedule_next()
        self._supervise(samples[-1].at)
        self.clock.run()
        return self.outcomes

    def _start(self, name: str) -> None:
        reconciler = self.router.reconciler
        if reconciler.replicas.get(name) and name not in self.router.registry.by_replica:
            role, index = reconciler.wanted.replicas()[name], int(name.partition("-")[2])
            self.add_worker(name, role, self._hardware.device(role, index))

    def _supervise(self, until: float) -> None:
        now, reconciler = self.clock.now, self.router.reconciler
        self._routers.tick()
        if reconciler.wanted != self.replica_history[-1][1]:
            self.replica_history.append((now, reconciler.wanted))
        for name in sorted(reconciler.replicas.keys() - self._started):
            self.clock.after(_STARTING_S, self._start, name)
        self._started = set(reconciler.replicas)
        if now < until or any(not reply for _, _, reply in self._running.values()):
            self.clock.after(BEAT_SECONDS, self._supervise, until)

    def _schedule_next(self) -> None:
        if sample := next(self._samples, None):
            self.clock.at(sample.at, self._arrive, sample)

    def _arrive(self, sample: SampleRequest) -> None:
        self._schedule_next()
        self.outcomes.append(outcome := RequestOutcome(sample.at, sample.prompt_tokens))
        prompt: list[int] = []
        for part in self._prompts.prompt(sample):
            prompt += part
        sampling = SamplingParams(max_tokens=sample.output_tokens)
        call = Request(str(len(self.outcomes)), prompt, sampling), sample, outcome
        self.clock.after(self._hardware.overheads.before_routing(len(prompt)), self._submit, call)
        self.on_arrival(outcome)

    def _submit(self, call: tuple[Request, SampleRequest, RequestOutcome]) -> None:
        request, sample, outcome = call
        router = self._routers.cores[index := self._balancer.randrange(len(self._routers.cores))]
        try:
            self._running[router.submit(request, Placement(), self.clock.now)] = sample, outcome, []
        except KvRelayError as error:
            outcome.error = _REFUSALS.get(type(error), str(error))
            self.on_end(outcome)
        self._routers.flush(index)

    def _record_progress(self, req: RequestState) -> None:
        sample, outcome, reply = self._running[req]
        new: list[int] = []
        for token in req.unread:
            new += (*token.earlier, token.id) if isinstance(token, TokenRun) else [token.id]
        req.unread.clear()
        self._record_times(outcome, new)
        reply += new
        if req.ended:
            del self._running[req]
            outcome.cached_tokens, outcome.path = req.receipt.cached_tokens, req.receipt.path
            outcome.queue_seconds = (req.receipt.queue_ms or 0.0) / 1000
            self._prompts.record_reply(sample, reply)
            self.on_end(outcome)

    def _record_times(self, outcome: RequestOutcome, tokens: list[int]) -> None:
        """A token reaches its caller one message after the step that its id names."""
        made = np.fromiter(map(self.clock.stamps.__getitem__, tokens), float, len(tokens))
        if len(times := made + self._hardware.overheads.per_message):
            outcome.record_tokens(float(times[0]))
            outcome.gaps += array("f", np.diff(times).astype(np.float32).tobytes())
            outcome.last_token = float(times[-1])
            outcome.output_tokens += len(times) - 1
