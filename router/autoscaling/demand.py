"""Measures how many workers of each role the traffic needs."""

import math
from collections import deque
from typing import NamedTuple

from relay_protocol.settings import ModelSettings
from router.autoscaling.reconciler import ReplicaCounts
from router.scheduling.bookings import Bookings
from router.workers.registry import WorkerInfo, WorkerRegistry
from router.workers.speeds import SpeedTracker

# Demand is averaged over the shortest window that has this many requests, within these bounds.
_REQUESTS, _MIN_WINDOW_S, _MAX_WINDOW_S = 100, 2.0, 120.0


class _Totals(NamedTuple):
    """The traffic from the router's start until `at`. Work is in seconds of one rank."""

    at: float
    requests: int
    prefill: float
    decode: float


class Demand(NamedTuple):
    """The number of workers that each role would keep fully busy."""

    prefill: float
    decode: float

    def utilization(self, counts: ReplicaCounts, pooled: bool = False) -> float:
        """The load on the busier role. `pooled` means that decode workers also take prompts."""
        if pooled or not counts.prefill:
            return max(sum(self) / sum(counts), self.decode / counts.decode)
        return max(self.prefill / counts.prefill, self.decode / counts.decode)


class DemandMeter:
    def __init__(
        self,
        settings: ModelSettings,
        registry: WorkerRegistry,
        bookings: Bookings,
        speeds: SpeedTracker,
    ) -> None:
        self._settings = settings
        self._registry, self._bookings, self._speeds = registry, bookings, speeds
        self._history: deque[_Totals] = deque()

    def read(self, itl_target: float, now: float) -> Demand | None:
        """Call this several times a second. It returns None until it has seen enough traffic."""
        bookings, history, decode = self._bookings, self._history, 0.0
        if history:
            busy = sum(self._busy_share(w, itl_target) for w in self._registry.connected.values())
            decode = history[-1].decode + busy * (now - history[-1].at)
        last = _Totals(now, bookings.total_prompts, bookings.total_prefill_seconds, decode)
        history.append(last)
        while len(history) > 1 and _is_enough(history[1], last):
            history.popleft()
        if not _is_enough(first := history[0], last):
            return None
        seconds = last.at - first.at
        return Demand(
            (last.prefill - first.prefill) / seconds / self._settings.prefill_dp,
            (decode - first.decode) / seconds / self._settings.decode_dp,
        )

    def _busy_share(self, worker: WorkerInfo, itl_target: float) -> float:
        """A decode worker's tokens a second, as a share of its best rate within the target."""
        hello, load = worker.hello, self._bookings.loads[worker.index]
        running = load.sequences - load.incoming
        if worker.role != "decode" or running <= 0:
            return 0.0
        step = self._speeds.last_measured_step(worker)
        context = load.context / load.sequences + self._bookings.mean_output_tokens / 2
        per_row = max(step.per_row + step.per_context * context, 1e-9)
        room = hello.blocks / worker.groups.held(math.ceil(context / hello.format.block_size))
        on_time = max(itl_target - step.base, step.base) / per_row
        max_rows = max(1.0, min(hello.limits.max_batch_size, room, on_time))
        step_now = step.base + per_row * min(running, max_rows)
        return running / step_now / (max_rows / (step.base + per_row * max_rows))


def _is_enough(first: _Totals, last: _Totals) -> bool:
    seconds, requests = last.at - first.at, last.requests - first.requests
    return seconds >= _MAX_WINDOW_S or (seconds >= _MIN_WINDOW_S and requests >= _REQUESTS)
