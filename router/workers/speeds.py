"""The router's estimates of step times and link bandwidths, from what the workers measure."""

from collections import defaultdict
from itertools import chain
from typing import NamedTuple

from relay_protocol.step_time import (
    LONE_STEP,
    OPTIMISTIC_BANDWIDTH,
    TYPICAL_ON_CPU,
    TYPICAL_ON_GPU,
    MeasuredSpeeds,
    StepTime,
    StepWork,
)
from relay_protocol.views import Profile
from router.workers.registry import WorkerInfo

# A measurement goes stale after this many rounds without use. A round is one booking per worker.
_WORKER_ROUNDS, _LINK_ROUNDS = 8, 256
_MEDIANS_PER_ROUND = 8  # The median is recomputed this often while every worker reports once.
_REFERENCE_STEP = StepWork(rows=8, context=4096).with_chunk(0, 128)  # for ranking workers
_TOKEN_TIMING_NOISE = 1.5  # the factor by which two equal engines' fits may differ


class _Bandwidth(NamedTuple):
    bytes_per_second: float
    booking: int  # the number of bookings when it was measured


class SpeedTracker:
    """A worker or a link with no fresh measurement is assumed to have the median speed.

    So a worker that was once slow, and has been avoided since, gets another chance.
    """

    def __init__(self) -> None:
        self._bookings = 0
        self._last_booking: dict[WorkerInfo, int] = {}  # for each connected worker
        self._timings: dict[
            int, MeasuredSpeeds
        ] = {}  # by index, so that a lost worker keeps its profile
        self._links: dict[WorkerInfo, dict[WorkerInfo, _Bandwidth]] = {}  # by sender and receiver
        self.median_step = TYPICAL_ON_GPU
        self._medians: dict[tuple[int, int], StepTime] = {}  # among the workers of each shape
        self._median_link: _Bandwidth | None = None
        self._new_timings = self._new_bandwidths = 0  # reports since each median was computed

    def add(self, worker: WorkerInfo, is_first: bool) -> None:
        if is_first and worker.hello.device == "cpu":
            self.median_step = TYPICAL_ON_CPU
        self._last_booking[worker] = self._bookings
        self._timings.pop(worker.index, None)

    def remove(self, worker: WorkerInfo) -> None:
        del self._last_booking[worker]
        self._links.pop(worker, None)
        for bandwidths in self._links.values():
            bandwidths.pop(worker, None)
        self._update_median_step()

    def step(self, worker: WorkerInfo) -> StepTime:
        timing = self._timings.get(worker.index)
        typical = self._medians.get(_shape(worker), self.median_step)
        if not (timing and self._is_fresh(self._last_booking[worker], _WORKER_ROUNDS)):
            return typical
        is_distinct = worker.capabilities.own_scheduler or _stands_out(timing.step, typical)
        return timing.step if is_distinct else typical

    def idle_prefill(self, tokens: int, chunk: int) -> float:
        """The seconds that a prompt takes on an idle worker of the fastest shape."""
        steps = self._medians.values() or [self.median_step]
        return min([step.prefill(0, tokens, chunk) for step in steps])

    def last_measured_step(self, worker: WorkerInfo) -> StepTime:
        timing = self._timings.get(worker.index)
        return timing.step if timing else self.median_step

    def per_image_token(self, worker: WorkerInfo) -> float:
        """The seconds to encode an image, for each of its tokens. Any worker's figure will do."""
        loads = (each.load for each in chain([worker], self._last_booking))
        measured = (x.encode_seconds / x.encoded_tokens for x in loads if x and x.encoded_tokens)
        return next(measured, self.median_step.per_token)

    def bandwidth(self, sender: WorkerInfo, receiver: WorkerInfo) -> float:
        """The link's speed, in bytes a second."""
        own = self._links.get(sender)
        for measured in (own and own.get(receiver), self._median_link):
            if measured and self._is_fresh(measured.booking, _LINK_ROUNDS):
                return measured.bytes_per_second
        return OPTIMISTIC_BANDWIDTH

    def profile(self, worker: WorkerInfo) -> Profile | None:
        hello, timing = worker.hello, self._timings.get(worker.index)
        if timing is None:
            return None
        return Profile(
            device=hello.device,
            step=timing.own_cores_step or timing.usual_step or timing.step,
            link_bytes_per_second=timing.link_bytes_per_second,
            kv_bytes_per_token=hello.format.block_bytes // hello.format.block_size,
            kv_tokens=hello.blocks * hello.format.block_size,
            max_context=hello.max_context,
            limits=hello.limits,
            windows=hello.format.windows,
            state_bytes=hello.format.state_bytes,
            states=hello.endpoint.states,
            tp=hello.ranks,
            dp=hello.dp_ranks,
            shares_experts=hello.in_lockstep or worker.experts is not None,
            core_multiple=timing.core_multiple,
        )

    def record_booking(self, worker: WorkerInfo) -> None:
        self._last_booking[worker] = self._bookings = self._bookings + 1

    def record_timing(self, worker: WorkerInfo, timing: MeasuredSpeeds) -> None:
        self._timings[worker.index] = timing
        self._new_timings += 1
        if self._new_timings * _MEDIANS_PER_ROUND >= len(self._last_booking):
            self._update_median_step()

    def record_bandwidth(self, sender: WorkerInfo, receiver: WorkerInfo, speed: float) -> None:
        self._links.setdefault(sender, {})[receiver] = _Bandwidth(speed, self._bookings)
        self._new_bandwidths += 1
        if self._new_bandwidths * _MEDIANS_PER_ROUND >= sum(map(len, self._links.values())):
            self._new_bandwidths = 0
            known = (each for own in self._links.values() for each in own.values())
            fresh = sorted(each for each in known if self._is_fresh(each.booking, _LINK_ROUNDS))
            self._median_link = _Bandwidth(fresh[len(fresh) // 2].bytes_per_second, self._bookings)

    def _is_fresh(self, booking: int, rounds: int) -> bool:
        return self._bookings - booking <= rounds * len(self._last_booking)

    def _update_median_step(self) -> None:
        self._new_timings = 0
        by_shape = defaultdict[tuple[int, int], list[StepTime]](list)
        for worker in self._last_booking:
            if timing := self._timings.get(worker.index):
                by_shape[_shape(worker)].append(timing.usual_step or timing.step)
        if by_shape:
            self._medians = {shape: _median(steps) for shape, steps in by_shape.items()}
            self.median_step = _median(list(chain(*by_shape.values())))


def _shape(worker: WorkerInfo) -> tuple[int, int]:
    return worker.hello.ranks, worker.hello.dp_ranks


def _median(steps: list[StepTime]) -> StepTime:
    return sorted(steps, key=lambda step: step.predict(_REFERENCE_STEP))[(len(steps) - 1) // 2]


def _stands_out(step: StepTime, typical: StepTime) -> bool:
    """Whether a fit to token times is further from the median than its noise explains.

    Noise moves time between prefill and decode, but a slower engine is slower at both.
    """
    ratios = [step.predict(work) / typical.predict(work) for work in (_REFERENCE_STEP, LONE_STEP)]
    return min(ratios) > _TOKEN_TIMING_NOISE or max(ratios) < 1 / _TOKEN_TIMING_NOISE
