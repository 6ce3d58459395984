"""Requests that wait for a decode worker, and the rules that isolate one which kills workers."""

import math
from collections.abc import Callable, Iterator

from relay_protocol.requests import Placement
from relay_protocol.shard import worker_of
from router.requests.state import RequestState
from router.scheduling.booker import BookedRoute
from router.scheduling.bookings import Bookings
from router.scheduling.claims import ClaimBook
from router.scheduling.disagg import Reason
from router.scheduling.routing import RetryContext, Routing
from router.workers.registry import WorkerInfo, WorkerRegistry

SUSPECT_STRIKES = 2  # A request with this many is a suspect, and is retried in a trial.
MAX_STRIKES = 3  # One more fails the request, so that it cannot kill every worker.
MAX_UNEXPLAINED = 31  # failures in which a request got no strike, and no other was found guilty
_REPLACEMENT_S = 30.0  # A suspect waits this long for a new worker, rather than risk the last one.

_Queue = dict[RequestState, RetryContext | None]  # A first attempt has no context.
_Booked = Iterator[tuple[RequestState, BookedRoute]]


def blame(reqs: list[RequestState]) -> None:
    """Give strikes to the requests that a worker was computing when it died or failed a step.

    Only requests that were making no tokens get one, and making tokens clears them. A suspect gets
    one only if it was the sole such request. Each request that is spared records who was struck
    instead. At its third strike a request records its batch, to be retried away from it.
    """
    stuck = [req for req in reqs if not req.is_making_tokens]
    struck = [req for req in stuck if req.strikes < SUSPECT_STRIKES or len(stuck) == 1]
    for req in struck:
        req.strikes += 1
        if req.strikes == MAX_STRIKES:
            req.batch_mates = frozenset(reqs) - {req}
    for req in set(reqs).difference(struck):
        req.blamed_instead.append(struck)


def failed_too_often(req: RequestState) -> str | None:
    """If the request should not be retried, this says how often it has failed."""
    if req.strikes > MAX_STRIKES:
        return f"{req.strikes} times in a row"
    if len(req.blamed_instead) > MAX_UNEXPLAINED:
        # A failure is unexplained once every request that got a strike for it has been cleared.
        unexplained = sum(not any(r.strikes for r in struck) for struck in req.blamed_instead)
        if unexplained > MAX_UNEXPLAINED:
            return "too often"
    return None


class PlacementQueue:
    """Each suspect gets a trial: it runs on a worker where every other request is making tokens.

    Until the suspect makes tokens too, only more urgent requests may join that worker. A trial
    takes all of a worker's data-parallel ranks, because they fail together.
    """

    def __init__(
        self,
        registry: WorkerRegistry,
        routing: Routing,
        bookings: Bookings,
        claims: ClaimBook,
        requests_on: Callable[[WorkerInfo], Iterator[RequestState]],
    ) -> None:
        self._registry, self._routing, self._loads = registry, routing, bookings.loads
        self._claims, self._requests_on = claims, requests_on
        # These four queues are served in this order.
        self._last_chances: _Queue = {}
        self._interrupted: _Queue = {}  # requests that were making tokens
        self._suspects: _Queue = {}
        self._others: _Queue = {}
        self._trials: dict[WorkerInfo, RequestState] = {}  # A suspect stays queued until it starts.
        self._peer_trials: dict[int, dict[str, int]] = {}  # by router, as in `trials`

    def __len__(self) -> int:
        return sum(map(len, (self._last_chances, self._interrupted, self._suspects, self._others)))

    def __contains__(self, req: RequestState) -> bool:
        return req in self._queue_of(req)

    def add(self, req: RequestState, retry: RetryContext | None) -> None:
        self.discard(req)
        if retry is None and req.inherited:
            retry = RetryContext(Reason.ROUTER_LOST, None)
        self._queue_of(req)[req] = retry

    def discard(self, req: RequestState) -> None:
        self._queue_of(req).pop(req, None)
        if self._trials:
            self._trials = {w: each for w, each in self._trials.items() if each is not req}

    @property
    def trials(self) -> dict[str, int]:
        """The incarnation of each worker that has a trial, with the suspect's priority."""
        trials = self._trials.items()
        return {worker_of(w.incarnation): r.request.priority for w, r in trials if r.strikes}

    def record_peer_trials(self, router: int, trials: dict[str, int], goes_first: bool) -> None:
        """If two routers choose one worker at once, the one that goes first keeps it."""
        self._peer_trials.pop(router, None)
        if trials:
            self._peer_trials[router] = trials
            self._trials = {
                worker: req
                for worker, req in self._trials.items()
                if not (goes_first and worker_of(worker.incarnation) in trials and req in self)
            }

    def is_open(self, worker: WorkerInfo, priority: int) -> bool:
        """Whether no trial keeps a request of this priority off the worker."""
        name, everyones = worker_of(worker.incarnation), (self.trials, *self._peer_trials.values())
        return all(priority < trials.get(name, math.inf) for trials in everyones)

    def check_pins(self, pins: Placement) -> list[WorkerInfo]:
        """Return the decode workers that the pins allow. Raise if one names no live worker."""
        if pins.prefill_worker is not None:
            self._registry.find_ready(pins.prefill_worker, "prefill")
        if pins.decode_worker is None:
            return self._registry.ready["decode"]
        return self._registry.find_ready_ranks(pins.decode_worker, "decode")

    def book_new(self, req: RequestState, now: float) -> BookedRoute | None:
        """None means that the request must wait."""
        pins, decodes = req.pins, self.check_pins(req.pins)
        if self._peer_trials or any(suspect.strikes for suspect in self._trials.values()):
            decodes = [each for each in decodes if self.is_open(each, req.request.priority)]
        return self.book(req, pins, None, decodes, now) if decodes else None

    def book_waiting(self, now: float) -> _Booked:
        """Book each waiting request that can start now. The caller may stop at any point."""
        self._trials = {w: r for w, r in self._trials.items() if w.state == "ready" and r.strikes}
        yield from self._start_trials(self._last_chances, now)
        yield from self._drain(self._interrupted, now)
        yield from self._start_trials(self._suspects, now)
        yield from self._drain(self._others, now)

    def book(
        self,
        req: RequestState,
        pins: Placement,
        retry: RetryContext | None,
        decodes: list[WorkerInfo],
        now: float,
    ) -> BookedRoute:
        """Book a route that decodes on one of `decodes`."""
        prompt = req.prompt._replace(generated=req.generated) if retry else req.prompt
        preview = self._routing.preview(prompt, pins, now, retry)
        if preview.decode not in decodes:
            pins = Placement(pins.prefill_worker, self._least_loaded(decodes).name)
            preview = self._routing.preview(prompt, pins, now, retry)
        return self._routing.book(preview, now)

    def _queue_of(self, req: RequestState) -> _Queue:
        if req.strikes >= SUSPECT_STRIKES:
            return self._last_chances if req.strikes >= MAX_STRIKES else self._suspects
        return self._interrupted if req.generated and not req.strikes else self._others

    def _open_workers(self) -> list[WorkerInfo]:
        return [each for each in self._workers_without_trials() if not each.is_suspect]

    def _workers_without_trials(self) -> list[WorkerInfo]:
        taken = {name for trials in self._peer_trials.values() for name in trials}
        taken |= {worker_of(worker.incarnation) for worker in self._trials}
        return [w for w in self._registry.ready["decode"] if worker_of(w.incarnation) not in taken]

    def _least_loaded(self, workers: list[WorkerInfo]) -> WorkerInfo:
        return min(workers, key=lambda worker: self._loads[worker.index].requests)

    def _drain(self, queue: _Queue, now: float) -> _Booked:
        while queue and (decodes := self._open_workers()):
            yield self._pop_and_book(queue, next(iter(queue)), decodes, now)

    def _start_trials(self, suspects: _Queue, now: float) -> _Booked:
        """Assign workers to suspects, and start each suspect whose worker is ready for it."""
        for suspect in suspects:
            if suspect in self._trials.values():
                continue
            if not (spare := self._spare_workers(now)):
                break
            priority = suspect.request.priority
            for urgent in [req for req in self._others if req.request.priority < priority]:
                yield self._pop_and_book(self._others, urgent, spare, now)
            self._trials[self._least_loaded(spare)] = suspect
        for worker, suspect in list(self._trials.items()):
            if suspect in suspects and self._is_ready_for(suspect, worker):
                yield self._pop_and_book(suspects, suspect, [worker], now)

    def _is_ready_for(self, suspect: RequestState, worker: WorkerInfo) -> bool:
        ranks = [rank for rank in worker.ranks if rank.state != "lost"]
        return not any(map(self._claims.has_peer_prompts, ranks)) and all(
            req.is_making_tokens and req not in suspect.batch_mates
            for rank in ranks
            for req in self._requests_on(rank)
        )

    def _spare_workers(self, now: float) -> list[WorkerInfo]:
        """The last decode worker is kept out of trials, unless no replacement is expected."""
        if len({each.replica for each in self._workers_without_trials()}) > 1:
            return self._open_workers()
        expects_replacement = any(
            each.role == "decode" and each.state == "lost" and now < each.lost_at + _REPLACEMENT_S
            for each in self._registry.by_name.values()
        )
        has_trials = self._trials or self._peer_trials
        return [] if has_trials or expects_replacement else self._open_workers()

    def _pop_and_book(
        self, queue: _Queue, req: RequestState, decodes: list[WorkerInfo], now: float
    ) -> tuple[RequestState, BookedRoute]:
        """A request that has waited keeps a pin only if that worker can still take it."""
        ready, retry = self._registry.ready, queue.pop(req)
        if retry:
            # A prefill worker cannot resume output, and remote prefill is retried only once.
            local_only = req.generated > 0 or len(req.attempts) > 1
            excluded = frozenset(ready["decode"]).difference(decodes)
            retry = retry._replace(excluded=excluded, local_only=local_only)
        usable = decodes + ([] if retry else ready["prefill"])
        names = {name for worker in usable for name in (worker.name, worker.replica)}
        wanted = req.pins.prefill_worker, req.pins.decode_worker
        pins = Placement(*(pin if pin in names else None for pin in wanted))
        return req, self.book(req, pins, retry, decodes, now)
