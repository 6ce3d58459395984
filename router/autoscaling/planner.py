"""Decides from the measured demand when to change roles, add workers or remove them."""

import math

from relay_protocol.settings import ModelSettings
from router.autoscaling.demand import Demand
from router.autoscaling.reconciler import ReplicaCounts
from router.autoscaling.splits import SplitLoads

# These are levels of utilization. The gaps between them keep one change from causing its opposite.
_LOW, _TARGET, _HIGH = 0.55, 0.7, 0.85
_WORTHWHILE, _CERTAIN = 0.9, 0.7  # utilization after a change of roles, as a share of that before
_DECODE_WEIGHT = 2.0  # Decode workers are worth more in a split when they can prefill too.
_COOLDOWN_S = 1.0
_REVERSAL_DELAY_S = 30.0  # A small gain must last this long to undo the last change of roles.
_SCALE_DOWN_DELAY_S = 60.0  # Utilization must stay low this long for each worker that is removed.


class Planner:
    """It changes roles if that is enough, and only then adds workers.

    Only estimates of the other splits' loads can make it empty the prefill role, or fill it again.
    """

    def __init__(self, settings: ModelSettings, is_surveyed: bool = False) -> None:
        self._is_surveyed = is_surveyed
        self._pooled = settings.disagg == "auto"
        self._can_change_roles = settings.can_change_roles
        self._min_workers, self._max_workers = settings.worker_bounds
        self._changed_at = -math.inf
        self._busy_at = self._balanced_at = math.inf  # The first decision sets these.
        self._last_move = 0  # the last change in the number of prefill workers

    def decide(
        self, demand: Demand, counts: ReplicaCounts, now: float, loads: SplitLoads | None = None
    ) -> ReplicaCounts:
        """Without `loads`, the split follows each role's demand. Empty ones are not ready yet."""
        self._busy_at, self._balanced_at = min(self._busy_at, now), min(self._balanced_at, now)
        resized = self._resize(demand, counts, now)
        if loads is None:
            weighted = self._weighted(demand)
            splits = counts, self._best_split(weighted, counts, sum(counts))
            loads = {each: weighted.utilization(each) for each in splits}
        wanted = (self._rebalance(loads, counts, now) or resized) if loads else counts
        if wanted == counts or now < self._changed_at + _COOLDOWN_S:
            return counts
        self._changed_at = self._busy_at = self._balanced_at = now
        self._last_move = wanted.prefill - counts.prefill
        return wanted

    def _rebalance(
        self, loads: SplitLoads, counts: ReplicaCounts, now: float
    ) -> ReplicaCounts | None:
        """A better split, or None if there is none. It is `counts` while the gain is uncertain."""
        best = min(loads, key=loads.__getitem__)
        before, after = loads[counts], loads[best]
        if before <= _HIGH or after > _WORTHWHILE * before:
            self._balanced_at = now
            return None
        reverses = (best.prefill - counts.prefill) * self._last_move < 0
        has_lasted = now >= self._balanced_at + _REVERSAL_DELAY_S
        return best if not reverses or has_lasted or after <= _CERTAIN * before else counts

    def _resize(self, demand: Demand, counts: ReplicaCounts, now: float) -> ReplicaCounts:
        def of_size(total: int) -> ReplicaCounts:
            return self._best_split(self._weighted(demand), counts, total)

        total, maximum, pooled = sum(counts), self._max_workers, self._pooled
        smaller = of_size(total - 1) if total > self._min_workers else counts
        if demand.utilization(smaller, pooled) > _LOW:
            self._busy_at = now
        if demand.utilization(counts, pooled) <= _HIGH or total >= maximum:
            return smaller if now >= self._busy_at + _SCALE_DOWN_DELAY_S else counts
        larger = map(of_size, range(total + 1, maximum))
        return next(
            (s for s in larger if demand.utilization(s, pooled) <= _TARGET), of_size(maximum)
        )

    def _best_split(self, demand: Demand, old: ReplicaCounts, total: int) -> ReplicaCounts:
        """Ties go to the split nearest the present one. A role that has workers keeps one."""
        if not old.prefill or (total == 1 and self._is_surveyed):
            return ReplicaCounts(0, total)
        splits = [ReplicaCounts(prefill, total - prefill) for prefill in range(1, total)]
        if not self._can_change_roles:  # One role may then not grow while the other shrinks.
            splits = [s for s in splits if (s.prefill - old.prefill) * (s.decode - old.decode) >= 0]
        return min(
            splits, key=lambda s: (demand.utilization(s), abs(s.prefill - old.prefill)), default=old
        )

    def _weighted(self, demand: Demand) -> Demand:
        return Demand(demand.prefill, demand.decode * _DECODE_WEIGHT) if self._pooled else demand
