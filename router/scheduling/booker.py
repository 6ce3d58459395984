"""Books a chosen route on its workers."""

from typing import NamedTuple

from relay_protocol.messages import Keep
from relay_protocol.settings import ModelSettings
from relay_protocol.views import Route
from router.scheduling.bookings import Booking, Bookings
from router.scheduling.claims import Claim, ClaimBook
from router.scheduling.cost_model import CostEstimate, CostModel
from router.scheduling.kv_index import KvIndex
from router.workers.registry import WorkerInfo
from router.workers.speeds import SpeedTracker


class RoutePreview(NamedTuple):
    route: Route
    plan: CostEstimate
    decode: WorkerInfo
    costs: CostModel
    is_retry: bool


class BookedRoute(NamedTuple):
    route: Route
    plan: CostEstimate
    decode: Booking
    prefill: Booking | None
    keep: Keep
    keeper: WorkerInfo  # If two workers will have the prompt, only this one keeps it for long.
    waiting_cost: float  # the part of the plan's cost that is for its own first token

    def keep_on(self, worker: WorkerInfo) -> Keep:
        return self.keep if worker is self.keeper else Keep()


class RouteBooker:
    def __init__(
        self,
        settings: ModelSettings,
        index: KvIndex,
        bookings: Bookings,
        claims: ClaimBook,
        speeds: SpeedTracker,
    ) -> None:
        self._predicts_reuse = settings.routing == "auto"
        self._index, self._bookings, self._claims, self._speeds = index, bookings, claims, speeds

    def book(self, preview: RoutePreview, now: float) -> BookedRoute:
        route, plan, decode, costs, _ = preview
        self._record_residents(preview)
        decoding = self._claims.book(plan.worker, costs.prompt, self._computing(preview), now)
        prefill = None
        if plan.worker is not decode:
            prefill = decoding
            decoding = self._claims.book(decode, costs.prompt, _receiving(preview), now)
        # The two roles keep conversations in proportion to their pools.
        keep, lot = self._bookings.reuse.predict(costs.prompt.hashes)
        keeper = plan.worker if lot < self._bookings.prefill_share else decode
        keep = keep if self._predicts_reuse else Keep()
        waiting_cost = costs.waiting_cost(plan.first_token)
        return BookedRoute(route, plan, decoding, prefill, keep, keeper, waiting_cost)

    def release(self, booked: BookedRoute, now: float) -> None:
        self._bookings.release(booked.decode, now)
        if booked.prefill:
            self._bookings.release(booked.prefill, now)

    def _record_residents(self, preview: RoutePreview) -> None:
        plan, prompt, resident = preview.plan, preview.costs.prompt, self._index.resident
        if prompt.adapter:
            for worker in plan.worker, preview.decode:
                resident.add(worker, [prompt.adapter.key])
        if prompt.images:
            images = preview.costs.holdings.images_to_encode(plan.worker, plan.reused)
            resident.add(plan.worker, [image.key for image in images])

    def _computing(self, preview: RoutePreview) -> Claim:
        claim, length = _claim(preview.plan, preview.costs), preview.costs.prompt.length
        if preview.is_retry:  # The planner must not count its own drains as traffic.
            return claim
        step = self._speeds.last_measured_step(preview.plan.worker)
        return claim._replace(demand=step.arithmetic(length - claim.tokens, length))


def _receiving(preview: RoutePreview) -> Claim:
    if rest := preview.plan.rest:
        return _claim(rest, preview.costs)._replace(is_incoming=True)
    return Claim(0, 0.0, _new_blocks(preview.decode, preview.costs), is_incoming=True)


def _claim(part: CostEstimate, costs: CostModel) -> Claim:
    tokens = max(1, costs.prompt.length - part.reused * costs.prompt.block_size)
    due = (part.pace.due, costs.ttft_target) if part.pace else None
    return Claim(tokens, part.seconds, _new_blocks(part.worker, costs), due=due)


def _new_blocks(worker: WorkerInfo, costs: CostModel) -> int:
    return worker.groups.held(costs.holdings.missing_blocks(worker))
