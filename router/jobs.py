"""Seeing each routed request through its workers, and on to others when one fails."""

import itertools
import logging
from collections import defaultdict
from typing import NamedTuple

from relay_protocol import messages as m
from relay_protocol.errors import KvRelayError, UnavailableError
from relay_protocol.logs import fields
from relay_protocol.requests import FinishReason, Placement, Token
from router.disagg import Reason
from router.fleet import Fleet
from router.flight import Flight, Job
from router.member import Member
from router.routing import Admitted, Routing

log = logging.getLogger(__name__)

_MAX_MIGRATIONS = 3  # so that a request which kills workers cannot kill them all


class Actions(NamedTuple):
    commands: defaultdict[str, list[m.Command]]  # by incarnation, in order
    changed: dict[Flight, None]  # have new tokens, or have ended
    kv_batches: list[m.KvBatch]


class Jobs:
    def __init__(self, fleet: Fleet, routing: Routing, first_job: int) -> None:
        self.flights: dict[str, Flight] = {}
        self.running: dict[int, Job] = {}
        self.actions = Actions(defaultdict(list), {}, [])
        self._fleet = fleet
        self._routing = routing
        self._numbers = itertools.count(first_job)

    def take_actions(self) -> Actions:
        actions, self.actions = self.actions, Actions(defaultdict(list), {}, [])
        return actions

    def send(self, member: Member, command: m.Command) -> None:
        self.actions.commands[member.hello.incarnation].append(command)

    def introduce(self, sender: Member, receiver: Member) -> None:
        if receiver.hello.incarnation not in sender.peers:
            sender.peers.add(receiver.hello.incarnation)
            self.send(sender, receiver.hello)

    def start(self, flight: Flight, booked: Admitted) -> None:
        self.flights[flight.request.id] = flight
        flight.begin(booked.route, self._fleet.now)
        plan = booked.plan
        if plan.source is None or not plan.source.alive:
            flight.receipt.prefix_source = None
            self._compute(flight, booked)
            return
        job = self._open(flight, booked, plan.member, plan.source)
        job.fetching = True
        hashes = flight.prompt.hashes[: plan.reused]
        self.introduce(plan.source, plan.member)
        self.send(plan.member, m.Fetch(job.number, hashes, plan.source.hello.incarnation))

    def end_choice(self, flight: Flight, choice: int) -> None:
        if flight.outputs.pop(choice, None) is not None:
            flight.last_finish = FinishReason.STOP
            job = self.running[flight.job]
            self.send(job.booked.decode.member, m.Cancel(job.number, choice))
            self._changed(job)

    def cut_short(
        self, flight: Flight, reason: FinishReason, error: KvRelayError | None = None
    ) -> None:
        if not flight.ended:
            flight.outputs.clear()
            flight.cut_short, flight.error = reason, error
            job = self.running[flight.job]
            self._abandon(job)
            self._changed(job)

    def lose(self, member: Member) -> None:
        cause = f"{member.hello.worker} was lost"
        for job in list(self.running.values()):
            if member is job.booked.decode.member:
                self._retry(job, Reason.DECODE_LOST, cause)
            elif job.sender and member is job.booked.plan.member:
                self._retry(job, Reason.PREFILL_FAILED, cause)
            elif member is job.sender:
                self._end_fetch(job, fetched=False)

    def hear(self, member: Member, report: m.Report) -> None:
        for event in report.events:
            if isinstance(event, m.Stopped):
                self.actions.commands[event.receiver].append(event)
            elif job := self.running.get(event.job):
                if job.fetching:
                    self._on_fetch_event(job, event)
                else:
                    self._on_event(job, member, event)
        for token in report.tokens:
            if job := self.running.get(token.job):
                self._on_token(job, token)

    def _on_fetch_event(self, job: Job, event: m.Event) -> None:
        if isinstance(event, m.Manifest) and job.sender:
            job.flight.receipt.blocks_fetched = len(event.blocks)
            hashes = job.flight.prompt.hashes[: job.booked.plan.reused]
            self.send(job.sender, m.Share(hashes, event))
        else:
            self._end_fetch(job, fetched=isinstance(event, m.Promoted))

    def _on_event(self, job: Job, member: Member, event: m.Event) -> None:
        flight, decode, prefill = job.flight, job.booked.decode, job.booked.prefill
        attempt, now = flight.attempts[-1], self._fleet.now
        match event:
            case m.Manifest() if prefill:
                attempt.reserved = now
                flight.receipt.blocks_transferred = len(event.blocks)
                self.send(prefill.member, m.Prefill(flight.request, event))
            case m.Scored(_, start, logprobs):
                flight.prompt_logprobs[start - 1 :] = logprobs
            case m.Prefilled(_, cached_tokens, first) if (prefill or decode).awaits_prompt:
                flight.prefilled(cached_tokens, now)
                if prefill:
                    prefill.release()
                    self.send(decode.member, event)
                for token in first:
                    self._on_token(job, token)
            case m.Promoted():
                job.sender, attempt.promoted = None, now
                decode.prompt_done()
                if flight.ended:
                    self._close(job)
            case m.Failed(_, error) if member is decode.member:
                self.cut_short(flight, FinishReason.ERROR, KvRelayError(error))
            case m.Failed(_, error) if job.sender:
                self._retry(job, Reason.PREFILL_FAILED, error)

    def _on_token(self, job: Job, token: Token) -> None:
        if job.booked.decode.awaits_prompt and not job.sender:
            job.booked.decode.prompt_done()
        if job.flight.outputs:
            job.flight.accept(token)
            self._changed(job)

    def _open(
        self, flight: Flight, booked: Admitted, receiver: Member, sender: Member | None
    ) -> Job:
        flight.job = next(self._numbers)
        job = self.running[flight.job] = Job(flight.job, flight, booked, receiver, sender)
        return job

    def _compute(self, flight: Flight, booked: Admitted) -> None:
        prefill = booked.prefill.member if booked.prefill else None
        job = self._open(flight, booked, booked.decode.member, prefill)
        if prefill:
            self.send(
                job.receiver, m.Receive(job.number, flight.request, prefill.hello.incarnation)
            )
        else:
            resume = {choice: list(output) for choice, output in flight.outputs.items() if output}
            self.send(job.receiver, m.Serve(job.number, flight.request, resume))

    def _end_fetch(self, job: Job, fetched: bool) -> None:
        """Either way the plan goes on: what did not come is computed."""
        flight = job.flight
        flight.attempts[-1].fetched = self._fleet.now
        del self.running[job.number]
        if not fetched:
            flight.receipt.prefix_source, flight.receipt.blocks_fetched = None, 0
            self._call_off(job)
        if flight.ended:
            job.booked.release()
        else:
            self._compute(flight, job.booked)

    def _retry(self, job: Job, reason: Reason, cause: str) -> None:
        """Go on from the tokens delivered, prefilling on a decode worker."""
        flight = job.flight
        log.warning("an attempt failed", extra=fields(request=flight.request.id, cause=cause))
        if flight.ended:
            self._abandon(job)
        elif len(flight.attempts) > _MAX_MIGRATIONS or not self._fleet.live["decode"]:
            self.cut_short(flight, FinishReason.ERROR, UnavailableError(cause))
        else:
            self._abandon(job)
            flight.pin = None if reason is Reason.DECODE_LOST else flight.pin
            preview = self._routing.preview(flight.prompt, Placement(None, flight.pin), reason)
            self.start(flight, self._routing.admit(preview))

    def _call_off(self, job: Job) -> None:
        """The receiver hears first, so its blocks are in quarantine before `Stopped` can come."""
        self.send(job.receiver, m.Cancel(job.number))
        if job.sender:
            self.send(job.sender, m.Stop(job.number, job.receiver.hello.incarnation))

    def _abandon(self, job: Job) -> None:
        self._call_off(job)
        self._close(job)

    def _changed(self, job: Job) -> None:
        flight = job.flight
        self.actions.changed[flight] = None
        if not flight.outputs:
            del self.flights[flight.request.id]
            self._fleet.count_output(max(1, flight.generated / flight.request.sampling.n))
            if not job.sender:
                self._close(job)

    def _close(self, job: Job) -> None:
        self.running.pop(job.number, None)
        job.booked.release()
