"""Takes each routed request through its workers, and moves it to others when one fails."""

import itertools
import logging
from collections.abc import Iterable, Iterator

from relay_protocol import messages as m
from relay_protocol.errors import InvalidRequestError, KvRelayError, UnavailableError
from relay_protocol.logs import fields
from relay_protocol.requests import FinishReason, Placement, Token
from router.requests.attempts import Attempt, AttemptIds, AttemptPhase
from router.requests.failover import PlacementQueue, blame, failed_too_often
from router.requests.fairness import FairQueue
from router.requests.repricing import Repricer
from router.requests.state import RequestState
from router.scheduling.booker import BookedRoute
from router.scheduling.bookings import Bookings
from router.scheduling.claims import ClaimBook
from router.scheduling.disagg import Reason
from router.scheduling.routing import RetryContext, Routing
from router.workers.breakers import CircuitBreakers
from router.workers.links import PeerLinks, SendCommand
from router.workers.registry import WorkerInfo, WorkerRegistry

log = logging.getLogger(__name__)


class Dispatcher:
    """Each unfinished request has an attempt in `running`, or is waiting, paused or held."""

    def __init__(
        self,
        registry: WorkerRegistry,
        routing: Routing,
        bookings: Bookings,
        claims: ClaimBook,
        breakers: CircuitBreakers,
        links: PeerLinks,
        send: SendCommand,
        attempt_ids: AttemptIds,
        fair: FairQueue,
    ) -> None:
        self._registry, self._routing, self._bookings = registry, routing, bookings
        self._breakers, self._links, self._send = breakers, links, send
        self._attempt_ids, self._fair = attempt_ids, fair
        self._changed: dict[RequestState, None] = {}
        self.requests: dict[str, RequestState] = {}
        self.running: dict[int, Attempt] = {}
        self.waiting = PlacementQueue(registry, routing, bookings, claims, self._requests_on)
        self._repricer = Repricer(registry, routing, self.waiting)
        self.paused: dict[RequestState, WorkerInfo] = {}  # Each has the decode worker that it left.

    @property
    def in_flight(self) -> int:
        """This includes the attempts of ended requests whose blocks are still moving."""
        return len(self.running) + len(self.waiting) + len(self.paused) + len(self._fair)

    def take_changed(self) -> dict[RequestState, None]:
        """The requests that have new tokens, or have ended, since the last call."""
        changed, self._changed = self._changed, {}
        return changed

    # Starting and stopping requests

    def add(self, req: RequestState, booked: BookedRoute | None, now: float) -> None:
        """Take a new request, with its reservation if it has one. If this raises, it has not."""
        if booked is None:
            self.waiting.check_pins(req.pins)
        self.requests[req.name] = req
        if req.request.tenant and not self._fair.admit(req, booked is not None, now):
            return
        if booked := booked or (None if req.inherited else self.waiting.book_new(req, now)):
            self._start(req, booked, now)
        else:
            self.waiting.add(req, None)

    def start_waiting(self, now: float, limit: int | None) -> bool:
        """Start the waiting requests that can start. True means that it stopped at `limit`."""
        started = 0
        for req, booked in itertools.islice(self._book_waiting(now), limit):
            started += 1
            # A replacement with a smaller pool may have lowered the maximum context length.
            if req.refit_to(self._registry.context_for(req.request)):
                self._start(req, booked, now)
            else:
                self._routing.release(booked, now)
                self._abort_for_lack_of_room(req, now)
        return started == limit

    def pause(self, req: RequestState, now: float) -> bool:
        """Take a request off its worker, if it is decoding there. Its blocks stay in the cache."""
        attempt = self.running.get(req.attempt_id)
        if attempt is None or attempt.sender or not req.is_making_tokens:
            return False
        self._abandon(attempt, now)
        self.paused[req] = attempt.decode
        return True

    def unpause(self, req: RequestState, now: float) -> None:
        """Resume on the same worker. It counts as a migration only if that worker is unusable."""
        worker = self.paused.pop(req)
        reason = Reason.DECODE_LOST if worker.state == "lost" else Reason.DRAINED
        retry = RetryContext(reason, worker, local_only=True)
        if worker.state == "ready" and self.waiting.is_open(worker, req.request.priority):
            booked = self.waiting.book(req, Placement(None, worker.name), retry, [worker], now)
            self._start_prefill(req, booked, now, was_paused=True)
        else:
            self.waiting.add(req, retry)

    def end_choice(self, req: RequestState, choice: int, now: float) -> None:
        if choice in req.outputs:
            req.finish_choice(choice, FinishReason.STOP)
            if attempt := self.running.get(req.attempt_id):
                self._send(attempt.decode, m.Cancel(attempt.id, choice))
            self._mark_changed(req, now)

    def abort(
        self, req: RequestState, reason: FinishReason, now: float, error: KvRelayError | None = None
    ) -> None:
        if req.ended:
            return
        if reason is FinishReason.TIMEOUT and req in self._fair:
            reason, error = FinishReason.ERROR, UnavailableError("its turn did not come in time")
        elif reason is FinishReason.TIMEOUT and req in self.waiting:
            how = "was free to retry it" if self._registry.ready["decode"] else "came back"
            reason, error = FinishReason.ERROR, UnavailableError(f"no decode worker {how} in time")
        req.abort(reason, error, now)
        if attempt := self.running.get(req.attempt_id):
            self._abandon(attempt, now)
        self._mark_changed(req, now)

    def reprice(self, now: float) -> None:
        """Route each queued prompt again whose plan has become clearly worse than another."""
        for attempt, preview in self._repricer.better_plans(self.running, now):
            self._abandon(attempt, now)
            self._start(attempt.req, self._routing.book(preview, now), now)

    def move_off(self, worker: WorkerInfo, now: float) -> None:
        """Retry every attempt that needs a worker which is lost, or whose drain has timed out."""
        is_lost = worker.state == "lost"
        cause = f"{worker.name} was {'lost' if is_lost else 'drained'}"
        attempts = [attempt for attempt in self.running.values() if attempt.needs(worker)]
        if is_lost:
            _blame(attempts, worker)
        for attempt in attempts:
            if attempt.is_fetch and worker is attempt.sender and worker is not attempt.decode:
                self._end_fetch(attempt, now)
            else:
                failure = Reason.DECODE_LOST if worker is attempt.decode else Reason.PREFILL_FAILED
                self._retry(attempt, failure if is_lost else Reason.DRAINED, worker, cause, now)

    # Workers' reports

    def handle_report(self, worker: WorkerInfo, report: m.Report, now: float) -> None:
        failed = [e.attempt for e in report.events if isinstance(e, m.Failed) and e.fault == "step"]
        if failed:
            self._breakers.record_failure(worker, now)
            _blame(filter(None, map(self.running.get, failed)), worker)
        elif report.tokens or any(isinstance(event, m.Prefilled) for event in report.events):
            self._breakers.record_success(worker)
        for event in report.events:
            if isinstance(event, m.OwnEvent):
                self._registry.record_event(worker, event)
            elif isinstance(event, m.PeerEvent):
                self._links.handle_event(worker, event, now)
            elif attempt := self.running.get(event.attempt):
                self._on_event(attempt, worker, event, now)
        for token in report.tokens:
            if attempt := self.running.get(token.attempt):
                if attempt.phase is not AttemptPhase.DECODING and attempt.advance(token):
                    self._bookings.mark_prefilled(attempt.booked.decode, now)
                self._on_token(attempt.req, token, now)

    def _on_event(
        self, attempt: Attempt, worker: WorkerInfo, event: m.AttemptEvent, now: float
    ) -> None:
        if sender := attempt.sender:
            link = sender, attempt.receiver
            attempt.req.receipt.transport = self._links.transport(*link)
            if isinstance(event, m.Promoted) and worker.capabilities.handoff == "push":
                self._breakers.record_success(link)  # After a pull, only `Pulled` can tell.
            elif isinstance(event, m.Failed) and event.fault == "link":
                self._breakers.record_failure(link, now)
        if isinstance(event, m.Failed):
            self._on_failure(attempt, worker, event, now)
        elif isinstance(event, m.PromptLogprobs):
            attempt.req.prompt_logprobs.put(event.start, event.logprobs)
        elif isinstance(event, m.SendMore | m.SenderBlocked):
            if sender:
                self._send(sender if isinstance(event, m.SendMore) else attempt.decode, event)
        elif isinstance(event, m.CachedTokens):
            attempt.req.receipt.cached_tokens = event.tokens
        elif isinstance(event, m.Refused):
            self.abort(attempt.req, FinishReason.ERROR, now, InvalidRequestError(event.error))
        elif attempt.advance(event):
            self._on_new_phase(attempt, event, now)
        elif isinstance(event, m.Prefilled) and attempt.req.inherited:
            # A caller may lose its router before it has every choice's first token.
            for token in event.first:
                if not attempt.req.outputs.get(token.choice):
                    self._on_token(attempt.req, token, now)

    def _on_new_phase(self, attempt: Attempt, event: m.AttemptEvent, now: float) -> None:
        req, booked, times = attempt.req, attempt.booked, attempt.req.attempts[-1]
        match attempt.phase, event:
            case AttemptPhase.FETCHING, m.Manifest(blocks=blocks) as manifest if booked.plan.source:
                req.receipt.blocks_fetched = len(blocks)
                hashes = req.prompt.hashes[: booked.plan.reused]
                self._send(booked.plan.source, m.SendPrefix(hashes, manifest))
            case AttemptPhase.FETCHED, _:
                self._end_fetch(attempt, now)
            case AttemptPhase.REMOTE_PREFILL, m.Manifest(blocks=blocks) as manifest:
                times.reserved, req.receipt.blocks_transferred = now, len(blocks)
                self._send(booked.plan.worker, attempt.prefill_command(manifest, now))
            case _, m.Prefilled() as prefilled:
                req.record_prefill(prefilled.cached_tokens, prefilled.compute_seconds, now)
                if booked.prefill:
                    self._bookings.release(booked.prefill, now)
                    self._send(attempt.decode, prefilled)
                else:
                    self._bookings.mark_prefilled(booked.decode, now)
                for token in () if booked.plan.rest else prefilled.first:
                    self._on_token(req, token, now)
            case AttemptPhase.DECODING, m.Promoted() if (
                rest := booked.plan.rest
            ) and not req.ended:
                times.promoted = now
                del self.running[attempt.id]
                self._start_prefill(req, booked._replace(plan=rest, prefill=None), now)
            case AttemptPhase.DECODING, m.Promoted():
                times.promoted = now
                self._bookings.mark_prefilled(booked.decode, now)
                if req.ended:
                    self._close(attempt, now)

    def _on_failure(
        self, attempt: Attempt, worker: WorkerInfo, event: m.Failed, now: float
    ) -> None:
        if attempt.is_fetch:
            self._end_fetch(attempt, now)
        elif event.fault == "preempted":
            self._retry(attempt, Reason.PREEMPTED, worker, event.error, now)
        elif event.fault == "preparing":
            self._on_unprepared(attempt, worker, event.error, now)
        elif sender := attempt.sender:
            self._retry(attempt, Reason.PREFILL_FAILED, sender, event.error, now)
        elif event.fault == "step" and worker is attempt.decode:
            self._retry(attempt, Reason.STEP_FAILED, worker, event.error, now)

    def _on_unprepared(self, attempt: Attempt, worker: WorkerInfo, cause: str, now: float) -> None:
        """The worker is well, so no one gets a strike. The request ends if it fails there twice."""
        req = attempt.req
        if worker.incarnation in req.unprepared_on:
            self.abort(req, FinishReason.ERROR, now, KvRelayError(f"on {worker.name}, {cause}"))
            return
        req.unprepared_on += (worker.incarnation,)
        reason = Reason.STEP_FAILED if worker is attempt.decode else Reason.PREFILL_FAILED
        self._retry(attempt, reason, worker, cause, now)

    def _on_token(self, req: RequestState, token: Token, now: float) -> None:
        if req.is_truncated and token.finish is FinishReason.MAX_TOKENS:
            self._abort_for_lack_of_room(req, now)
        elif token.finish is FinishReason.ERROR:  # A retry would fail in the same way.
            error = InvalidRequestError(
                "the grammar, allowed_token_ids or bad_words reached a dead end, or the grammar"
                " became too complex"
            )
            self.abort(req, FinishReason.ERROR, now, error)
        elif req.outputs:
            req.append_token(token, now)
            if req.request.tenant:
                self._fair.record_token(req)
            self._mark_changed(req, now)

    # Attempts

    def _book_waiting(self, now: float) -> Iterator[tuple[RequestState, BookedRoute]]:
        """A held request goes only when the one before it has been booked, and so counts."""
        yield from self.waiting.book_waiting(now)
        while not self.waiting and (req := self._fair.take_next(now)):
            self.waiting.add(req, None)
            yield from self.waiting.book_waiting(now)

    def _start(self, req: RequestState, booked: BookedRoute, now: float) -> None:
        req.record_route(booked.route, now)
        plan = booked.plan
        if plan.source is None or plan.source.state != "ready":
            req.receipt.prefix_source = None
            self._start_prefill(req, booked, now)
            return
        attempt = self._open(req, booked, AttemptPhase.FETCH_RESERVING)
        hashes = req.prompt.hashes[: plan.reused]
        self._links.introduce(plan.source, plan.worker)
        self._send(
            plan.worker, m.FetchPrefix(attempt.id, hashes, plan.source.incarnation, booked.keep)
        )

    def _open(self, req: RequestState, booked: BookedRoute, phase: AttemptPhase) -> Attempt:
        attempt = Attempt(self._attempt_ids.take(), req, booked, phase)
        self.running[attempt.id] = attempt
        req.record_attempt(attempt.id)
        return attempt

    def _start_prefill(
        self, req: RequestState, booked: BookedRoute, now: float, was_paused: bool = False
    ) -> None:
        phase = AttemptPhase.RESERVING if booked.prefill else AttemptPhase.LOCAL_PREFILL
        attempt = self._open(req, booked, phase)
        moved = len(req.attempts) > 1 and not was_paused
        self._send(attempt.decode, attempt.decode_command(moved, now))

    def _end_fetch(self, attempt: Attempt, now: float) -> None:
        """The request goes on even if the fetch failed. The worker then computes the prefix."""
        req = attempt.req
        req.attempts[-1].fetched = now
        del self.running[attempt.id]
        if attempt.phase is not AttemptPhase.FETCHED:
            req.receipt.prefix_source = req.receipt.transport = None
            req.receipt.blocks_fetched = 0
            self._cancel_on_workers(attempt)
        elif source := attempt.booked.plan.source:
            self._send(source, m.Demote(req.prompt.hashes[: attempt.booked.plan.reused]))
        if req.ended:
            self._routing.release(attempt.booked, now)
        else:
            self._start_prefill(req, attempt.booked, now)

    def _retry(
        self, attempt: Attempt, reason: Reason, failed: WorkerInfo, cause: str, now: float
    ) -> None:
        """Queue the request to continue from the tokens that it has delivered."""
        req = attempt.req
        self._abandon(attempt, now)
        if req.ended:
            return
        details = fields(request=req.request.id, cause=cause)
        if reason in (Reason.DRAINED, Reason.PREEMPTED):
            log.info("moved", extra=details)
        else:
            log.warning("an attempt failed", extra=details)
        if often := failed_too_often(req):
            kind = KvRelayError if reason is Reason.STEP_FAILED else UnavailableError
            self.abort(req, FinishReason.ERROR, now, kind(f"the request failed {often}: {cause}"))
        else:
            self.waiting.add(req, RetryContext(reason, failed))

    def _cancel_on_workers(self, attempt: Attempt) -> None:
        """The receiver is told first, so it quarantines its blocks before the sender answers."""
        receiver = attempt.receiver
        self._send(receiver, m.Cancel(attempt.id))
        if sender := attempt.sender:
            waiter = None if receiver.state == "lost" else receiver.incarnation
            self._send(sender, m.StopSending(attempt.id, waiter))

    def _abandon(self, attempt: Attempt, now: float) -> None:
        self._cancel_on_workers(attempt)
        self._close(attempt, now)

    def _close(self, attempt: Attempt, now: float) -> None:
        self.running.pop(attempt.id, None)
        self._routing.release(attempt.booked, now)

    def _mark_changed(self, req: RequestState, now: float) -> None:
        self._changed[req] = None
        if not req.outputs:
            del self.requests[req.name]
            self._fair.discard(req)
            self.waiting.discard(req)
            self.paused.pop(req, None)
            req.blamed_instead, req.batch_mates = [], frozenset()  # These refer to other requests.
            if req.abort_reason is None:
                self._bookings.record_output(max(1, req.generated / req.request.sampling.n))
            if (attempt := self.running.get(req.attempt_id)) and not attempt.sender:
                self._close(attempt, now)

    def _abort_for_lack_of_room(self, req: RequestState, now: float) -> None:
        limit = req.prompt.length + req.request.sampling.max_tokens
        error = UnavailableError(f"the maximum context length has fallen to {limit} tokens")
        self.abort(req, FinishReason.ERROR, now, error)

    def _requests_on(self, worker: WorkerInfo) -> Iterator[RequestState]:
        return (a.req for a in self.running.values() if a.needs(worker) and not a.req.ended)


def _blame(attempts: Iterable[Attempt], worker: WorkerInfo) -> None:
    blame([attempt.req for attempt in attempts if attempt.computes_on(worker)])
