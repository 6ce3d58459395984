"""Chooses a request's workers and path: filter the workers, score their plans, and pick one."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs
from xxhash import xxh3_64_intdigest

from relay_protocol.requests import Path, Placement
from relay_protocol.settings import Settings
from relay_protocol.views import Candidate, Role, Route
from router.scheduling import disagg, explanations
from router.scheduling.booker import BookedRoute, RouteBooker, RoutePreview
from router.scheduling.bookings import Bookings
from router.scheduling.claims import ClaimBook
from router.scheduling.cost_model import CostEstimate, CostModel
from router.scheduling.disagg import Reason
from router.scheduling.holdings import Holdings
from router.scheduling.kv_index import KvIndex
from router.scheduling.prefix_index import HashedPrompt
from router.workers.breakers import Circuit, CircuitBreakers
from router.workers.links import PeerLinks
from router.workers.registry import WorkerInfo, WorkerRegistry
from router.workers.speeds import SpeedTracker

# A role with more workers than this gets a shortlist, so that a decision's time stays constant.
_MAX_SCORED = 8
_SHORTLIST = 2  # workers of each kind: best cache hit, least prefill to do, least context
_LOAD_SAMPLE = 32  # The last two kinds come from a rotating sample of this size.
_HOLDER_SAMPLE = 8  # Workers with equal cache hits are sampled too.
_HOST_CREDIT, _DISK_CREDIT = 0.75, 0.25  # the worth of a swapped block under `--routing kv`

_Workers = list[WorkerInfo]


class RetryContext(NamedTuple):
    """Why a request is being routed again, and where it may not go."""

    reason: Reason
    failed: WorkerInfo | None  # This worker is avoided if there is another.
    excluded: frozenset[WorkerInfo] = frozenset()
    local_only: bool = False


class _BestPlan(NamedTuple):
    """The best plan on one path, with the scores of all the workers that could compute it."""

    estimate: CostEstimate  # Its worker computes the prompt.
    decode: WorkerInfo
    chosen: Candidate
    candidates: list[Candidate]


class _Obstacle(NamedTuple):
    """Why there is no remote plan, although a prefill worker is serving."""

    reason: Reason
    explanation: str


class Routing:
    def __init__(
        self,
        settings: Settings,
        registry: WorkerRegistry,
        index: KvIndex,
        bookings: Bookings,
        claims: ClaimBook,
        speeds: SpeedTracker,
        breakers: CircuitBreakers,
        links: PeerLinks,
        seed: int,
    ) -> None:
        self.settings = settings
        self._registry, self._index, self._bookings = registry, index, bookings
        self._speeds, self._breakers, self._links = speeds, breakers, links
        self._booker = RouteBooker(settings.model, index, bookings, claims, speeds)
        self._policy, self._seed = settings.model.routing, seed
        self._turns: dict[Role, int] = {"prefill": 0, "decode": 0}  # bookings so far

    def preview(
        self, prompt: HashedPrompt, pins: Placement, now: float, retry: RetryContext | None = None
    ) -> RoutePreview:
        """Decide where the prompt would go. Nothing changes until `book` is called."""
        costs = self._cost_model(prompt, retry, now)
        decodes, prefills = self._filter(costs, pins, retry)
        local = self._score(decodes, costs, costs.local)
        remote, obstacle = self._score_remote(decodes, prefills, local, costs, pins)
        return self._pick(local, remote, obstacle, costs, pins, retry)

    def follow(self, prompt: HashedPrompt, route: Route, now: float) -> RoutePreview:
        """Plan the prompt on the workers that another router has chosen and counted."""
        decode = self._registry.find_ready(route.decode_worker, "decode")
        costs = self._cost_model(prompt, None, now)
        plan = costs.local(decode)
        if route.prefill_worker is not None:
            prefill = self._registry.find_ready(route.prefill_worker, "prefill")
            plan = costs.remote(prefill, receive := costs.receive(decode))
            if route.reason == Reason.HANDED_OVER:
                plan = costs.with_early_handover(plan, receive)
        route = structs.replace(route, prefix_source=plan.source.name if plan.source else None)
        return RoutePreview(route, plan, decode, costs, is_retry=True)

    def book(self, preview: RoutePreview, now: float) -> BookedRoute:
        for worker in {preview.plan.worker, preview.decode}:
            self._turns[worker.role] += 1
        return self._booker.book(preview, now)

    def release(self, booked: BookedRoute, now: float) -> None:
        self._booker.release(booked, now)

    def _cost_model(
        self, prompt: HashedPrompt, retry: RetryContext | None, now: float
    ) -> CostModel:
        chunk = self._registry.ready["decode"][0].hello.limits.max_prefill_tokens
        holdings = Holdings(self._index, self._bookings, prompt)
        state = self._bookings, self._speeds, self._breakers.resting(now)
        costs = CostModel(self.settings, holdings, *state, chunk, now)
        if self._policy == "auto":
            failed = 1 << retry.failed.index if retry and retry.failed else 0
            mask = self._registry.fetch_mask & ~failed
            holders = self._best_holders(costs, mask) + self._swap_holders(costs, mask)
            costs.allow_fetch_from(holders)
        return costs

    # Filter

    def _filter(
        self, costs: CostModel, pins: Placement, retry: RetryContext | None
    ) -> tuple[_Workers, _Workers]:
        decodes = self._eligible("decode", pins.decode_worker, costs, retry)
        prefills = self._eligible("prefill", pins.prefill_worker, costs, retry)
        if pins.prefill_worker is not None:
            decodes = self._reachable(_receivers(decodes) or decodes, prefills)
        return decodes, prefills

    def _eligible(
        self, role: Role, pin: str | None, costs: CostModel, retry: RetryContext | None
    ) -> _Workers:
        if pin is not None:
            return self._registry.find_ready_ranks(pin, role)
        workers, mask = self._registry.ready[role], self._registry.ready_masks[role]
        if retry or costs.resting:
            workers = self._healthy(role, costs.resting, retry)
            mask = sum(1 << worker.index for worker in workers)
        if self._policy != "auto" or len(workers) <= _MAX_SCORED:
            return workers
        loads, turn = self._bookings.loads, self._turns[role]
        start = turn * _LOAD_SAMPLE % len(workers)
        sample = workers[start : start + _LOAD_SAMPLE] + workers[: min(start, _LOAD_SAMPLE)]
        by_context = sorted(sample[:_LOAD_SAMPLE], key=lambda worker: loads[worker.index].context)
        by_prefill = sorted(by_context, key=self._prefill_tokens)
        holders = self._best_holders(costs, mask) + self._swap_holders(costs, mask)
        for needed in filter(None, (costs.prompt.adapter, *costs.prompt.images[-1:])):
            resident = self._index.resident.holders(needed.key)
            holders += self._registry.sample(resident & mask, _SHORTLIST, turn)
        return list(dict.fromkeys(holders + by_prefill[:_SHORTLIST] + by_context[:_SHORTLIST]))

    def _healthy(self, role: Role, resting: set[Circuit], retry: RetryContext | None) -> _Workers:
        """If no decode worker is healthy, this returns them all, since a request needs one."""
        workers = self._registry.ready[role]
        if retry:
            if retry.local_only and role == "prefill":
                return []
            workers = [worker for worker in workers if worker not in retry.excluded]
            resting = resting | {retry.failed} if retry.failed else resting
        healthy = [worker for worker in workers if worker not in resting]
        return healthy if healthy or role == "prefill" else workers

    def _reachable(self, decodes: _Workers, prefills: _Workers) -> _Workers:
        """The decode workers that some prefill worker has a sound link to, or else all of them."""
        fault = self._links.fault
        return [d for d in decodes if any(fault(p, d) is None for p in prefills)] or decodes

    def _best_holders(self, costs: CostModel, mask: int) -> _Workers:
        """A few of the workers in `mask` that have the most of the prompt cached."""
        found: _Workers = []
        for _, workers in costs.holdings.cached.levels:
            equals = self._registry.sample(workers & mask, _HOLDER_SAMPLE, self._turns["decode"])
            found += sorted(equals, key=self._prefill_tokens)
            if len(found) >= _SHORTLIST:
                break
        return found[:_SHORTLIST]

    def _swap_holders(self, costs: CostModel, mask: int) -> _Workers:
        holders = costs.holdings.swap_holders() & mask
        return self._registry.sample(holders, _SHORTLIST, self._turns["decode"]) if holders else []

    def _prefill_tokens(self, worker: WorkerInfo) -> int:
        return self._bookings.loads[worker.index].prefill_tokens

    # Score

    def _score(
        self, workers: _Workers, costs: CostModel, estimate: Callable[[WorkerInfo], CostEstimate]
    ) -> _BestPlan:
        """Score workers of one role by the `--routing` policy, and keep the best."""
        role = workers[0].role
        estimates = [estimate(worker) if self._policy == "auto" else None for worker in workers]
        candidates = [
            self._candidate(*each, costs) for each in zip(workers, estimates, strict=True)
        ]
        if self._policy == "round-robin":
            best = self._turns[role] % len(workers)
        else:
            best = self._cheapest([each.cost for each in candidates], role)
        plan = estimates[best] or estimate(workers[best])
        return _BestPlan(plan, workers[best], candidates[best], candidates)

    def _score_remote(
        self,
        decodes: _Workers,
        prefills: _Workers,
        local: _BestPlan,
        costs: CostModel,
        pins: Placement,
    ) -> tuple[_BestPlan | None, _Obstacle | None]:
        """The best remote plan, if there is one."""
        if not prefills:
            return None, None
        # A fixed policy would send every prompt to the workers that can receive, and idle the rest.
        compares_costs = self._policy == self.settings.model.disagg == "auto"
        decodes = _receivers(decodes)
        if not decodes or not (compares_costs or local.decode in decodes):
            return None, _Obstacle(Reason.CANNOT_RECEIVE, explanations.of_no_handoff(local.decode))
        if self._policy == "auto":  # Only `auto` may give the two paths different decode workers.
            reachable = self._reachable(decodes, prefills) if costs.resting else decodes
            options = list(map(costs.receive, reachable))
            totals = [_ms(each.cost + costs.best_link(prefills, each.worker)) for each in options]
            receive = options[self._cheapest(totals, "decode")]
        else:
            receive = costs.receive(local.decode)
        decode, link_fault = receive.worker, None
        if costs.resting:
            faults = ((each, self._links.fault(each, decode)) for each in prefills)
            link_fault = next(
                (explanations.of_failed_link(p, decode, f) for p, f in faults if f is not None),
                None,
            )
            if pins.prefill_worker is None:
                prefills = [each for each in prefills if (each, decode) not in costs.resting]
            elif link_fault:  # A pin overrides a circuit breaker, but not a failed self-check.
                prefills = []
        if not prefills:
            return None, _Obstacle(Reason.LINK_FAILED, link_fault) if link_fault else None
        best = self._score(prefills, costs, lambda prefill: costs.remote(prefill, receive))
        if compares_costs and pins.prefill_worker is None and self._passes_gate(decode, local):
            best = best._replace(estimate=costs.with_early_handover(best.estimate, receive))
        return best._replace(decode=decode), None

    def _passes_gate(self, decode: WorkerInfo, local: _BestPlan) -> bool:
        candidate = next(each for each in local.candidates if each.worker == decode.name)
        return disagg.decide(self.settings.model, True, candidate) not in disagg.REMOTE

    def _candidate(
        self, worker: WorkerInfo, estimate: CostEstimate | None, costs: CostModel
    ) -> Candidate:
        """Without an estimate, the cost is that of `--routing kv`, counted in blocks."""
        holdings, size = costs.holdings, costs.prompt.block_size
        cached, active = holdings.cached.of(worker.index), holdings.active_blocks(worker)
        host, disk, *_ = holdings.swapped(worker, cached)
        usable = cached * size
        if costs.prompt.images and (images := holdings.images_to_encode(worker, cached)):
            usable = min(usable, images[0].start)  # Encoding is most of what an image costs.
        if estimate:
            cost = _ms(estimate.cost)
        else:
            credit = usable / size + _HOST_CREDIT * host + _DISK_CREDIT * disk
            cost = max(0.0, (self._prefill_tokens(worker) + costs.prompt.length) / size - credit)
            cost += active if worker.role == "decode" else 0
            if (adapter := costs.prompt.adapter) and holdings.lacks_adapter(worker):
                cost += adapter.size / worker.hello.format.block_bytes
        return Candidate(
            worker=worker.name,
            role=worker.role,
            cached_tokens=usable,
            overlap_blocks=cached,
            active_blocks=active,
            capacity_blocks=worker.load.blocks.total if worker.load else 0,
            cost=cost,
            host_blocks=host,
            disk_blocks=disk,
            dp_rank=worker.dp_rank,
        )

    def _cheapest(self, costs: list[float], role: Role) -> int:
        """A hash of the turn breaks ties, so a preview gives the same answer until a booking."""
        lowest = min(costs)
        tied = [index for index, cost in enumerate(costs) if cost == lowest]
        return tied[xxh3_64_intdigest(self._turns[role].to_bytes(8), self._seed) % len(tied)]

    # Pick

    def _pick(
        self,
        local: _BestPlan,
        remote: _BestPlan | None,
        obstacle: _Obstacle | None,
        costs: CostModel,
        pins: Placement,
        retry: RetryContext | None,
    ) -> RoutePreview:
        reason, why = self._decide(local, remote, costs.prompt, pins)
        best = remote if remote and reason in disagg.REMOTE else local
        path: Path = "local" if best is local else "remote"
        if rest := best.estimate.rest:
            reason = Reason.HANDED_OVER if reason is Reason.DECLINED else reason
            why += explanations.of_handover(best.decode, costs.prompt, rest.reused)
        if retry:
            is_own = best is local or retry.reason is Reason.REPRICED
            reason = retry.reason if is_own else Reason.RETRIED
            why = explanations.of_retry(retry.reason, retry.failed)
        elif obstacle and reason is Reason.PREFILL_RESTING:
            reason, why = obstacle
        plan = best.estimate
        route = Route(
            path=path,
            reason=reason.value,
            prompt_tokens=costs.prompt.length,
            prefill_worker=None if best is local else plan.worker.name,
            decode_worker=best.decode.name,
            candidates=local.candidates + (remote.candidates if remote else []),
            prefix_source=plan.source.name if plan.source else None,
            local_cost_ms=_ms(local.estimate.cost),
            remote_cost_ms=_ms(remote.estimate.cost) if remote else None,
            predicted_ttft_ms=_ms(plan.first_token),
            explanation=f"{path}: {why}",
            prefill_dp_rank=None if best is local else plan.worker.dp_rank,
            decode_dp_rank=best.decode.dp_rank,
        )
        return RoutePreview(route, plan, best.decode, costs, bool(retry))

    def _decide(
        self, local: _BestPlan, remote: _BestPlan | None, prompt: HashedPrompt, pins: Placement
    ) -> tuple[Reason, str]:
        """Choose between the paths by the `--disagg` policy, and explain the choice."""
        model, has_prefill = self.settings.model, bool(self._registry.ready["prefill"])
        if forced := disagg.forced(
            model, has_prefill, bool(remote), pins.prefill_worker is not None
        ):
            return forced, explanations.FORCED[forced]
        assert remote is not None
        if model.disagg == "auto":
            bypass = local.estimate.cost <= remote.estimate.cost
            why = explanations.of_costs(_ms(local.estimate.cost), _ms(remote.estimate.cost), bypass)
        else:
            prefill = remote.estimate.worker
            booked = self._prefill_tokens(prefill)
            is_busy = disagg.is_prefill_busy(model, prefill, booked)
            bypass = disagg.wants_bypass(model, prompt.length, local.chosen.cached_tokens, is_busy)
            why = explanations.of_thresholds(model, prompt.length, local.chosen, prefill, booked)
        reason = disagg.decide(model, bypass, local.chosen)
        return reason, explanations.of_decode_gate(reason, model, local.chosen) or why


def _receivers(decodes: _Workers) -> _Workers:
    return [worker for worker in decodes if worker.capabilities.handoff != "none"]


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 3)
