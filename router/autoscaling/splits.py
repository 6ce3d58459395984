"""Estimates how loaded the cluster would be under other splits of its workers, none among them."""

import math
from collections.abc import Iterator

from relay_protocol.settings import Settings
from relay_protocol.step_time import SLOWDOWN
from router.autoscaling.capacity import Prompt, RankPool, RoleModel, Traffic, split_capacity
from router.autoscaling.demand import Demand
from router.autoscaling.reconciler import ReplicaCounts
from router.scheduling.bookings import Bookings
from router.workers.registry import WorkerRegistry
from router.workers.speeds import SpeedTracker

SplitLoads = dict[ReplicaCounts, float]  # the traffic's rate, as a share of what each sustains

_MIN_PROMPTS = 32
_OVERLOADED = 1000.0  # the load of a split that meets the targets at no rate


class SplitSurvey:
    """Each call estimates one split, so that no call holds up the router's streams."""

    def __init__(self, registry: WorkerRegistry, bookings: Bookings, speeds: SpeedTracker) -> None:
        self._registry, self._bookings, self._speeds = registry, bookings, speeds
        self._round: Iterator[SplitLoads] = iter(())

    @staticmethod
    def applies_to(settings: Settings) -> bool:
        """Only under `auto` do decode workers take whichever prompts prefill cannot."""
        model = settings.model
        can_choose = settings.runs_own_engine and model.can_change_roles and not model.attach
        return can_choose and model.disagg == model.routing == "auto"

    def advance(
        self, settings: Settings, demand: Demand, counts: ReplicaCounts, now: float
    ) -> SplitLoads | None:
        """The result is empty until a round is complete, or None with too little traffic."""
        if len(self._bookings.recent) < _MIN_PROMPTS:
            return None
        if (loads := next(self._round, None)) is None:
            self._round, loads = self._survey(settings, demand, counts, now), {}
        return loads if counts in loads else {}

    def _survey(
        self, settings: Settings, demand: Demand, counts: ReplicaCounts, now: float
    ) -> Iterator[SplitLoads]:
        recent, total = self._bookings.recent, sum(counts)
        if not self._registry.ready["decode"]:
            return
        traffic, rate = self._traffic(settings), recent.rate(now)
        pool, loads = self._pool(traffic), {}
        balanced = round(total * demand.prefill / (sum(demand) or 1))
        nearby = counts.prefill - 1, counts.prefill, counts.prefill + 1
        for prefill in {0, balanced // 2, balanced - 1, *nearby} & set(range(total)):
            yield {}
            decode = RoleModel(pool._replace(ranks=total - prefill), traffic, decodes=True)
            others = RoleModel(pool._replace(ranks=prefill), traffic, decodes=False)
            most = split_capacity(others.capacity if prefill else None, decode.capacity, traffic)
            loads[ReplicaCounts(prefill, total - prefill)] = rate / most if most else _OVERLOADED
        yield loads

    def _traffic(self, settings: Settings) -> Traffic:
        recent, output = self._bookings.recent, self._bookings.mean_output_tokens
        chunk = self._registry.ready["decode"][0].hello.limits.max_prefill_tokens
        given, idle = settings.model.ttft_target, self._speeds.idle_prefill
        prompts = (
            Prompt(new, length - new, given / 1000 if given else SLOWDOWN * idle(length, chunk))
            for _, length, new, _ in recent
        )
        gap = settings.worker.itl_target / 1000
        return Traffic.of(prompts, output, recent.mean_length + output / 2, gap)

    def _pool(self, traffic: Traffic) -> RankPool:
        worker, step = self._registry.ready["decode"][0], self._speeds.median_step
        hello, limits = worker.hello, worker.hello.limits
        held = worker.groups.held(math.ceil(traffic.context / hello.format.block_size))
        rows = min(limits.max_batch_size, hello.blocks / held)
        return RankPool(1, lambda works: step.predict(works[0]), rows, limits.max_prefill_tokens)
