"""The router with no sockets or clock: requests, reports and the time go in, commands come out."""

from msgspec import structs

from relay_protocol import messages as m
from relay_protocol.errors import (
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    UnavailableError,
)
from relay_protocol.requests import Placement, Request
from relay_protocol.settings import Settings
from relay_protocol.views import ClusterView, Route
from router.fleet import Fleet, Prompt
from router.flight import Flight
from router.jobs import Jobs
from router.routing import Admitted, Routing


class RouterCore:
    def __init__(self, settings: Settings, first_job: int = 1) -> None:
        self.settings = settings
        self.fleet = Fleet(settings.prefill + settings.decode)
        self._routing = Routing(settings, self.fleet, seed=first_job)
        self._jobs = Jobs(self.fleet, self._routing, first_job)
        self._reserved: dict[str, tuple[Request, Admitted]] = {}
        self.flights = self._jobs.flights
        self.take_actions = self._jobs.take_actions
        self.end_choice = self._jobs.end_choice
        self.cut_short = self._jobs.cut_short

    def view(self) -> ClusterView:
        return ClusterView(
            model=self.settings.model_name,
            ready=self.fleet.ready,
            in_flight=len(self._jobs.running),
            max_context=self.fleet.max_context,
            workers=self.fleet.views(),
        )

    # Requests

    def preview(self, request: Request, placement: Placement, now: float) -> Route:
        self.fleet.now = now
        return self._routing.preview(self._checked(request), placement).route

    def reserve(self, name: str, request: Request, placement: Placement, now: float) -> Route:
        self.fleet.now = now
        booked = self._admit(self._checked(request), placement)
        self._reserved[name] = request, booked
        return booked.route

    def release(self, name: str) -> bool:
        reserved = self._reserved.pop(name, None)
        if reserved is not None:
            reserved[1].release()
        return reserved is not None

    def submit(self, request: Request, placement: Placement, now: float) -> Flight:
        self.fleet.now = now
        if request.id in self.flights:
            raise InvalidRequestError(f"request id {request.id!r} is in use", "request_id")
        prompt = self._checked(request)
        if placement.reservation is None:
            booked = self._admit(prompt, placement)
        else:
            booked = self._redeem(placement.reservation, request, prompt, placement)
        room = self.fleet.max_context - prompt.length
        if request.sampling.max_tokens > room:
            sampling = structs.replace(request.sampling, max_tokens=room)
            request = structs.replace(request, sampling=sampling)
        flight = Flight(
            request, prompt, placement.decode_worker, self.settings.engine == "simulated"
        )
        self._jobs.start(flight, booked)
        return flight

    # Workers

    def join(self, hello: m.Hello) -> None:
        """Prefill workers meet decode workers now. Other pairs meet if a prefix is to move."""
        member, live = self.fleet.join(hello), self.fleet.live
        if hello.role == "decode":
            for prefill in live["prefill"]:
                self._jobs.introduce(prefill, member)
        else:
            for decode in live["decode"]:
                self._jobs.introduce(member, decode)

    def lose(self, incarnation: str, now: float) -> None:
        self.fleet.now = now
        member = self.fleet.by_incarnation[incarnation]
        self._jobs.actions.kv_batches.append(self.fleet.lose(member))
        self._jobs.lose(member)
        for other in self.fleet.by_incarnation.values():
            if incarnation in other.peers:
                other.peers.remove(incarnation)
                self._jobs.send(other, m.PeerLost(incarnation))

    def hear(self, report: m.Report, now: float) -> None:
        self.fleet.now = now
        member = self.fleet.by_incarnation.get(report.incarnation)
        if member is None:
            return
        if not self.fleet.follow(member, report):
            self._jobs.send(member, m.SendSnapshot())
        elif report.kv_events and member.in_step:
            batch = member.hello.worker, report.incarnation, report.kv_sequence, report.kv_events
            self._jobs.actions.kv_batches.append(m.KvBatch(*batch))
        self._jobs.hear(member, report)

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

    def _redeem(self, name: str, request: Request, prompt: Prompt, pins: Placement) -> Admitted:
        if name not in self._reserved:
            raise NotFoundError(f"reservation {name[:80]!r} is unknown, used or expired")
        reserved_for, booked = self._reserved[name]
        if (reserved_for.prompt, reserved_for.cache_salt) != (request.prompt, request.cache_salt):
            raise InvalidRequestError("the reservation is for another prompt", "reservation")
        for pin in ("prefill_worker", "decode_worker"):
            if getattr(pins, pin) not in (None, getattr(booked.route, pin)):
                raise InvalidRequestError(f"the reservation is for another {pin}", pin)
        if booked.decode.member.alive and (not booked.prefill or booked.prefill.member.alive):
            return self._reserved.pop(name)[1]
        self.release(name)
        return self._admit(prompt, pins)
