"""The router with no sockets or clock: requests and reports go in, commands come out."""

import itertools
import logging
from collections import defaultdict
from typing import NamedTuple

from msgspec import structs

from relay_protocol import messages as m
from relay_protocol.errors import (
    InvalidRequestError,
    KvRelayError,
    NotFoundError,
    OverloadedError,
    UnavailableError,
)
from relay_protocol.logs import fields
from relay_protocol.requests import FinishReason, Placement, Receipt, Request, Token
from relay_protocol.settings import Settings
from relay_protocol.views import ClusterView, Route
from router.disagg import Reason
from router.fleet import Fleet, Member, Prompt
from router.flight import Attempt, Flight, Job
from router.routing import Admitted, Routing

log = logging.getLogger(__name__)

_MAX_MIGRATIONS = 3  # so that a request which kills workers cannot kill them all


class Actions(NamedTuple):
    commands: defaultdict[str, list[m.Command]]  # by incarnation, in order
    changed: dict[Flight, None]  # have new tokens, or have ended
    kv_batches: list[m.KvBatch]


class RouterCore:
    def __init__(self, settings: Settings, first_job: int = 1) -> None:
        self.settings = settings
        self.fleet = Fleet(settings.prefill + settings.decode)
        self.flights: dict[str, Flight] = {}
        self._routing = Routing(settings, self.fleet, seed=first_job)
        self._jobs: dict[int, Job] = {}
        self._job_numbers = itertools.count(first_job)
        self._reserved: dict[str, tuple[Prompt, Admitted]] = {}
        self._actions = Actions(defaultdict(list), {}, [])

    def take_actions(self) -> Actions:
        actions, self._actions = self._actions, Actions(defaultdict(list), {}, [])
        return actions

    def view(self) -> ClusterView:
        return ClusterView(
            model=self.settings.model_name,
            ready=self.fleet.ready,
            in_flight=len(self._jobs),
            max_context=self.fleet.max_context,
            workers=self.fleet.views(),
        )

    # Requests

    def preview(self, request: Request, placement: Placement) -> Route:
        return self._routing.preview(self._checked(request), placement).route()

    def reserve(self, name: str, request: Request, placement: Placement) -> Route:
        prompt = self._checked(request)
        booked = self._admit(prompt, placement)
        self._reserved[name] = prompt, booked
        return booked.route

    def release(self, name: str) -> bool:
        reserved = self._reserved.pop(name, None)
        if reserved is not None:
            reserved[1].release()
        return reserved is not None

    def submit(self, request: Request, placement: Placement, now: float) -> Flight:
        if request.id in self.flights:
            raise InvalidRequestError(f"request id {request.id!r} is in use", "request_id")
        prompt = self._checked(request)
        if placement.reservation is None:
            booked = self._admit(prompt, placement)
        else:
            booked = self._redeem(placement.reservation, prompt)
        room = self.fleet.max_context - prompt.length
        if request.sampling.max_tokens > room:
            sampling = structs.replace(request.sampling, max_tokens=room)
            request = structs.replace(request, sampling=sampling)
        flight = self.flights[request.id] = Flight(request, prompt, self._receipt(booked.route))
        self._start(flight, booked, now)
        return flight

    def end_choice(self, flight: Flight, choice: int) -> None:
        if flight.outputs.pop(choice, None) is not None:
            flight.last_finish = FinishReason.STOP
            job = self._jobs[flight.job]
            self._send(job.booked.decode.member, m.Cancel(job.number, choice))
            self._changed(job)

    def cut_short(
        self, flight: Flight, reason: FinishReason, error: KvRelayError | None = None
    ) -> None:
        if not flight.ended:
            flight.outputs.clear()
            flight.cut_short, flight.error = reason, error
            job = self._jobs[flight.job]
            self._abandon(job)
            self._changed(job)

    # Workers

    def join(self, hello: m.Hello) -> None:
        member = self.fleet.join(hello)
        if hello.role == "decode":
            for prefill in self.fleet.live["prefill"]:
                self._send(prefill, hello)
        else:
            for decode in self.fleet.live["decode"]:
                self._send(member, decode.hello)

    def lose(self, incarnation: str, now: float) -> None:
        member = self.fleet.by_incarnation[incarnation]
        self._actions.kv_batches.append(self.fleet.lose(member))
        for job in list(self._jobs.values()):
            if job.booked.decode.member is member:
                self._retry(job, Reason.DECODE_LOST, f"{member.hello.worker} was lost", now)
            elif job.transferring and job.booked.prefill and job.booked.prefill.member is member:
                self._retry(job, Reason.PREFILL_FAILED, f"{member.hello.worker} was lost", now)
        for prefill in self.fleet.live["prefill"]:
            self._send(prefill, m.PeerLost(incarnation))

    def hear(self, report: m.Report, now: float) -> None:
        member = self.fleet.by_incarnation.get(report.incarnation)
        if member is None:
            return
        member.load = report.load
        if not self.fleet.follow(member, report):
            self._send(member, m.SendSnapshot())
        elif report.kv_events and member.in_step:
            batch = member.hello.worker, report.incarnation, report.kv_sequence, report.kv_events
            self._actions.kv_batches.append(m.KvBatch(*batch))
        for event in report.events:
            if isinstance(event, m.Stopped):
                self._actions.commands[event.receiver].append(event)
            elif job := self._jobs.get(event.job):
                self._on_event(job, member, event, now)
        for token in report.tokens:
            if job := self._jobs.get(token.job):
                self._on_token(job, token)

    def _on_event(self, job: Job, member: Member, event: m.Event, now: float) -> None:
        flight, decode, prefill = job.flight, job.booked.decode, job.booked.prefill
        match event:
            case m.Manifest() if prefill:
                job.attempt.reserved = now
                flight.receipt.blocks_transferred = len(event.blocks)
                self._send(prefill.member, m.Prefill(flight.request, event))
            case m.Scored(_, start, logprobs):
                flight.prompt_logprobs[start - 1 :] = logprobs
            case m.Prefilled(_, cached_tokens, first) if (prefill or decode).awaits_prompt:
                job.attempt.prefilled = now
                flight.receipt.cached_tokens = cached_tokens
                if prefill:
                    prefill.release()
                    self._send(decode.member, event)
                for token in first:
                    self._on_token(job, token)
            case m.Promoted():
                job.transferring, job.attempt.promoted = False, now
                decode.prompt_done()
                if flight.ended:
                    self._close(job)
            case m.Failed(_, error) if member is decode.member:
                self.cut_short(flight, FinishReason.ERROR, KvRelayError(error))
            case m.Failed(_, error) if job.transferring:
                self._retry(job, Reason.PREFILL_FAILED, error, now)

    def _on_token(self, job: Job, token: Token) -> None:
        if job.booked.decode.awaits_prompt and not job.transferring:
            job.booked.decode.prompt_done()
        if not job.flight.ended:
            job.flight.accept(token)
            self._changed(job)

    # Jobs

    def _start(self, flight: Flight, booked: Admitted, now: float) -> None:
        flight.attempts.append(attempt := Attempt(booked.route, now))
        number = flight.job = next(self._job_numbers)
        self._jobs[number] = Job(number, flight, booked, attempt, transferring=bool(booked.prefill))
        command: m.Command
        if booked.prefill:
            command = m.Receive(number, flight.request, booked.prefill.member.hello.incarnation)
        else:
            resume = {choice: list(output) for choice, output in flight.outputs.items() if output}
            command = m.Serve(number, flight.request, resume)
        self._send(booked.decode.member, command)

    def _retry(self, job: Job, reason: Reason, cause: str, now: float) -> None:
        """Go on from the tokens delivered, prefilling on a decode worker."""
        flight, migrations = job.flight, job.flight.receipt.migrations + 1
        log.warning("an attempt failed", extra=fields(request=flight.request.id, cause=cause))
        if flight.ended:
            self._abandon(job)
        elif migrations > _MAX_MIGRATIONS or not self.fleet.live["decode"]:
            self.cut_short(flight, FinishReason.ERROR, UnavailableError(cause))
        else:
            self._abandon(job)
            booked = self._routing.admit(self._routing.preview(flight.prompt, Placement(), reason))
            flight.receipt = structs.replace(
                self._receipt(booked.route),
                migrations=migrations,
                cached_tokens=flight.receipt.cached_tokens,
            )
            self._start(flight, booked, now)

    def _abandon(self, job: Job) -> None:
        """Decode hears first, so its blocks are in quarantine before `Stopped` can reach it."""
        decode, prefill = job.booked.decode.member, job.booked.prefill
        self._send(decode, m.Cancel(job.number))
        if prefill and job.transferring:
            self._send(prefill.member, m.Stop(job.number, decode.hello.incarnation))
        self._close(job)

    def _changed(self, job: Job) -> None:
        self._actions.changed[job.flight] = None
        if job.flight.ended:
            del self.flights[job.flight.request.id]
            if not job.transferring:
                self._close(job)

    def _close(self, job: Job) -> None:
        self._jobs.pop(job.number, None)
        job.booked.release()

    def _checked(self, request: Request) -> Prompt:
        if not self.fleet.ready:
            raise UnavailableError("no worker can serve yet: they are starting, or were lost")
        length, limit = len(request.prompt), self.fleet.max_context
        if not length:
            raise InvalidRequestError("the prompt is empty", "prompt")
        if length >= limit:
            raise InvalidRequestError(
                f"the prompt has {length} tokens, but the maximum context length is {limit}"
                " tokens, prompt and output together",
                "prompt",
            )
        return self.fleet.hash(request)

    def _admit(self, prompt: Prompt, placement: Placement) -> Admitted:
        if len(self.flights) + len(self._reserved) >= self.settings.max_requests:
            raise OverloadedError(f"the queue is full, at {self.settings.max_requests} requests")
        return self._routing.admit(self._routing.preview(prompt, placement))

    def _redeem(self, name: str, prompt: Prompt) -> Admitted:
        if name not in self._reserved:
            raise NotFoundError(f"reservation {name[:80]!r} is unknown, used or expired")
        reserved_for, booked = self._reserved[name]
        if reserved_for != prompt:
            raise InvalidRequestError("the reservation is for another prompt", "reservation")
        if booked.decode.member.alive and (not booked.prefill or booked.prefill.member.alive):
            return self._reserved.pop(name)[1]
        self.release(name)
        return self._admit(prompt, Placement())

    def _receipt(self, route: Route) -> Receipt:
        return Receipt(
            path=route.path,
            reason=route.reason,
            prefill_worker=route.prefill_worker,
            decode_worker=route.decode_worker,
            simulated=self.settings.engine == "simulated",
        )

    def _send(self, member: Member, command: m.Command) -> None:
        self._actions.commands[member.hello.incarnation].append(command)
