"""Finds queued prompts whose plans have gone stale."""

from collections.abc import Iterator, Mapping
from functools import cache

from relay_protocol.requests import Placement
from router.requests.attempts import Attempt, AttemptPhase
from router.requests.failover import PlacementQueue
from router.scheduling.backlog import PrefillBacklog
from router.scheduling.booker import RoutePreview
from router.scheduling.disagg import Reason
from router.scheduling.routing import RetryContext, Routing
from router.workers.registry import WorkerRegistry

_MIN_WAIT = 0.25  # A prompt that should start within this many seconds stays where it is.
_MIN_GAIN = 0.25  # of its first-token target
_MAX_PRICED = 16  # at one time
_QUEUED = AttemptPhase.REMOTE_PREFILL, AttemptPhase.LOCAL_PREFILL


class Repricer:
    """A worker may be slower than predicted, and another may have joined or finished early.

    A request is moved in this way only once, and only before a worker has begun to compute it.
    """

    def __init__(self, registry: WorkerRegistry, routing: Routing, waiting: PlacementQueue) -> None:
        self._registry, self._routing, self._waiting = registry, routing, waiting

    def better_plans(
        self, running: Mapping[int, Attempt], now: float
    ) -> Iterator[tuple[Attempt, RoutePreview]]:
        """The caller must book each plan before it asks for the next."""
        unstarted = cache(PrefillBacklog.unstarted)
        queued = []
        for attempt in (
            filter(_may_move, running.values()) if self._registry.ready["decode"] else ()
        ):
            booking = attempt.booked.prefill or attempt.booked.decode
            start, end = unstarted(booking.load.backlog, now).get(booking, (0.0, 0.0))
            if start > _MIN_WAIT:
                queued.append((end, attempt.id))
        for end, id in sorted(queued, reverse=True)[:_MAX_PRICED]:
            if preview := self._better_plan(running[id], end, now):
                yield running[id], preview

    def _better_plan(self, attempt: Attempt, left: float, now: float) -> RoutePreview | None:
        req, old = attempt.req, attempt.booked.plan
        prompt = req.prompt._replace(waited=now - req.attempts[0].routed)
        retry = RetryContext(Reason.REPRICED, old.worker)
        preview = self._routing.preview(prompt, Placement(), now, retry)
        new, costs = preview.plan, preview.costs
        if new.worker is old.worker or not self._waiting.is_open(preview.decode, prompt.priority):
            return None
        # The request's own worker was left out, which a fixed policy must not take for a failure.
        is_free = self._routing.settings.model.disagg == "auto"
        if preview.decode.is_suspect or not (is_free or preview.route.path == req.receipt.path):
            return None
        staying = old.cost - attempt.booked.waiting_cost + costs.waiting_cost(left)
        is_better = new.first_token < left and new.cost < staying - _MIN_GAIN * costs.ttft_target
        return preview if is_better else None


def _may_move(attempt: Attempt) -> bool:
    req = attempt.req
    return (
        attempt.phase in _QUEUED
        and attempt.booked.plan.pace is not None
        and len(req.attempts) == 1
        and req.attempts[0].prefilled is None
        and not req.ended
        and req.pins == Placement()
    )
