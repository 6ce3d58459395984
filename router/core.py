"""The router with no sockets or clock: requests, reports and the time go in, commands come out."""

from collections import defaultdict
from typing import NamedTuple

from msgspec import structs

from relay_protocol import messages as m
from relay_protocol.errors import (
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    SettingsError,
    UnavailableError,
)
from relay_protocol.link import ControllerUpdate
from relay_protocol.requests import Placement, Request
from relay_protocol.settings import Levers, Settings
from relay_protocol.views import Blocks, ClusterView, Route, WorkerLoad, WorkerView
from router.autoscaling.demand import DemandMeter
from router.autoscaling.draining import WorkerDrainer
from router.autoscaling.planner import Planner
from router.autoscaling.reconciler import Reconciler, ReplicaCounts
from router.requests.dispatcher import Dispatcher
from router.requests.state import RequestState
from router.scheduling.bookings import Bookings
from router.scheduling.kv_index import KvIndex
from router.scheduling.prefix_index import HashedPrompt
from router.scheduling.routing import BookedRoute, RoutePreview, Routing
from router.workers.breakers import CircuitBreakers
from router.workers.links import PeerLinks
from router.workers.registry import WorkerInfo, WorkerRegistry
from router.workers.speeds import SpeedTracker

_PLANNER_GRACE_S = 0.25  # The planner's changes are urgent, so its drains are short.


class RouterActions(NamedTuple):
    commands: dict[str, list[m.Command]]  # by incarnation, in order
    changed: dict[RequestState, None]  # requests that have new tokens, or have ended
    kv_batches: list[m.KvBatch]
    has_more_to_start: bool


class RouterCore:
    """Creates the owner of each piece of the router's state, and passes events to the owners."""

    def __init__(self, settings: Settings, first_attempt: int = 1, restarted: bool = False) -> None:
        """A restarted router serves as soon as any worker comes back."""
        model, server = settings.model, settings.server
        self.settings = settings
        self.is_draining = False
        self._levers_changed = restarted  # Workers start with the original levers.
        self._commands = defaultdict[str, list[m.Command]](list)
        self._reserved: dict[str, tuple[Request, BookedRoute]] = {}
        expected = model.prefill + model.decode + len(model.attached)
        self.registry = registry = WorkerRegistry(1 if restarted else expected)
        self.kv_index = KvIndex()
        self._bookings = bookings = Bookings()
        self._speeds = speeds = SpeedTracker()
        self._breakers = breakers = CircuitBreakers()
        self._links = links = PeerLinks(registry, breakers, speeds, self._send, server.require_rdma)
        self._routing = routing = Routing(
            settings, registry, self.kv_index, bookings, speeds, breakers, links, first_attempt
        )
        self._dispatcher = dispatcher = Dispatcher(
            registry, routing, bookings, breakers, links, self._send, first_attempt
        )
        self._drainer = WorkerDrainer(registry, dispatcher, self._send)
        self.reconciler = Reconciler(settings, registry, self._drainer)
        self._meter, self._planner = DemandMeter(registry, bookings, speeds), Planner(model)
        self.requests, self.abort = dispatcher.requests, dispatcher.abort
        self.end_choice = dispatcher.end_choice
        self.pause, self.unpause = dispatcher.pause, dispatcher.unpause
        self.handle_heartbeat = registry.record_heartbeat

    @property
    def ready(self) -> bool:
        registry = self.registry
        return registry.has_started and bool(registry.ready["decode"]) and not self.is_draining

    def take_actions(self, now: float, max_starts: int | None = None) -> RouterActions:
        """Start up to `max_starts` waiting requests, and return all that has been decided."""
        dispatcher = self._dispatcher
        has_more = bool(dispatcher.waiting) and dispatcher.start_waiting(now, max_starts)
        self._drainer.dismiss_idle()
        commands, self._commands = self._commands, defaultdict(list)
        changed, kv_batches = dispatcher.take_changed(), self.kv_index.take_batches()
        return RouterActions(commands, changed, kv_batches, has_more)

    def view(self, now: float) -> ClusterView:
        registry, dispatcher, resting = self.registry, self._dispatcher, self._breakers.resting(now)
        workers = sorted(registry.by_name.values(), key=_prefill_first)
        return ClusterView(
            model=self.settings.model.name,
            ready=self.ready,
            in_flight=len(dispatcher.running) + len(dispatcher.waiting) + len(dispatcher.paused),
            max_context=registry.max_context,
            workers=[self._worker_view(worker, worker in resting, now) for worker in workers],
            dtype=(registry.format.kv_dtype or registry.format.dtype) if registry.format else "",
            wanted_prefill=self.reconciler.wanted.prefill,
            wanted_decode=self.reconciler.wanted.decode,
            levers=self.settings.levers,
            starting=self.reconciler.starting,
            deterministic=self.settings.worker.deterministic,
        )

    # Requests

    def check_open(self) -> None:
        if self.is_draining:
            raise UnavailableError("the cluster is draining, and takes no new requests")
        if not self.registry.has_started:
            raise UnavailableError("the cluster has no workers ready to serve")

    def check_room(self, requests: int = 1) -> None:
        limit = self.settings.server.max_requests
        if len(self.requests) + len(self._reserved) + requests > limit:
            raise OverloadedError(f"the queue is full, at {limit} requests")

    def submit(self, request: Request, pins: Placement, now: float) -> RequestState:
        if request.id in self.requests:
            raise InvalidRequestError(f"request id {request.id!r} is in use", "request_id")
        simulated = self.settings.worker.engine == "simulated"
        req = RequestState(request, self._check_and_hash(request), pins, simulated, now)
        if (booked := self._use_reservation(request, pins, now)) is None:
            self.check_room()
            booked = self._dispatcher.waiting.book_new(req, now)
        req.fit_to(self.registry.max_context)
        self._dispatcher.start(req, booked, now)
        return req

    def preview(self, request: Request, pins: Placement, now: float) -> Route:
        return self._preview(self._check_and_hash(request), pins, now).route

    def reserve(self, name: str, request: Request, pins: Placement, now: float) -> Route:
        prompt = self._check_and_hash(request)
        self.check_room()
        booked = self._routing.book(self._preview(prompt, pins, now), now)
        self._reserved[name] = request, booked
        return booked.route

    def release(self, name: str, now: float) -> bool:
        if reserved := self._reserved.pop(name, None):
            self._routing.release(reserved[1], now)
        return reserved is not None

    # Workers

    def add_worker(self, hello: m.Hello, now: float) -> None:
        if hello.incarnation in self._links.dead:
            raise SettingsError("it has been given up for dead, with its machine")
        is_first = self.registry.format is None
        worker = self.registry.add(hello)
        self.kv_index.add(worker)
        self._bookings.add_worker(worker)
        self._speeds.add(worker, is_first)
        self._links.add(worker)
        if self._levers_changed:
            self._send(worker, m.SetLevers(self.settings.levers))
        self.reconciler.record_join(worker, now)

    def lose_worker(self, incarnation: str, now: float) -> None:
        """The worker's stream has ended. It may be dead, frozen or cut off, and it may return."""
        worker = self.registry.connected[incarnation]
        self.registry.mark_lost(worker, now)
        self.kv_index.remove(worker)
        self._bookings.remove_worker(worker)
        self._speeds.remove(worker)
        self._breakers.remove(worker)
        self._dispatcher.move_off(worker, now)
        self._links.remove(worker)
        self.reconciler.reconcile(now)
        self.registry.mark_suspect()

    def handle_report(self, report: m.Report, now: float) -> None:
        if worker := self.registry.connected.get(report.incarnation):
            self.registry.record_load(worker, report.load, now)
            if report.timing is not None:
                self._speeds.record_timing(worker, report.timing)
            if not self.kv_index.apply(worker, report):
                self._send(worker, m.SendSnapshot())
            self._dispatcher.handle_report(worker, report, now)

    # Operators and the controller

    def handle_update(self, update: ControllerUpdate, now: float) -> None:
        self._links.mark_dead(update.dead)
        self.reconciler.record_update(update, now)

    def drain_worker(self, worker: WorkerInfo, now: float) -> None:
        self._drainer.start(worker, now + self.settings.server.drain_timeout, m.Exit())

    def start_draining(self) -> None:
        self.is_draining = True

    def scale(self, counts: ReplicaCounts, now: float) -> None:
        self.check_open()
        self.reconciler.check_allowed(counts)
        self.reconciler.scale(counts, self.settings.server.drain_timeout, now)

    def set_levers(self, levers: Levers) -> None:
        self.settings = self._routing.settings = self.settings.with_levers(levers)
        self._levers_changed = True
        for worker in self.registry.connected.values():
            self._send(worker, m.SetLevers(levers))

    def tick(self, now: float) -> None:
        """Call this several times a second, to end overdue drains and run the planner."""
        self._drainer.move_overdue(now)
        settings, reconciler = self.settings, self.reconciler
        if settings.model.planner and self.ready:
            demand = self._meter.read(settings.worker.itl_target / 1000, now)
            if demand and not reconciler.is_changing:
                counts = self._planner.decide(demand, reconciler.wanted, now)
                if counts != reconciler.wanted and reconciler.has_room_for(counts):
                    grace = min(_PLANNER_GRACE_S, settings.server.drain_timeout)
                    reconciler.scale(counts, grace, now)

    def _send(self, worker: WorkerInfo, command: m.Command) -> None:
        if worker.state != "lost":  # The same incarnation may have rejoined on another stream.
            self._commands[worker.incarnation].append(command)

    def _check_and_hash(self, request: Request) -> HashedPrompt:
        self.check_open()
        length, limit = len(request.prompt), self.registry.max_context
        if not length:
            raise InvalidRequestError("the prompt is empty", "prompt")
        if length >= limit:
            raise InvalidRequestError(
                f"the prompt has {length} tokens, but the maximum context length is {limit}"
                " tokens, prompt and output together",
                "prompt",
            )
        for option, worker in self.registry.unsupported_options.items():
            if request.uses(option):
                engine = f"{worker.capabilities.engine}, the engine of {worker.name}"
                raise InvalidRequestError(f"{option} is not supported by {engine}", option)
        assert self.registry.format is not None
        return HashedPrompt.of(request, self.registry.format)

    def _preview(self, prompt: HashedPrompt, pins: Placement, now: float) -> RoutePreview:
        if not self.registry.ready["decode"]:
            raise UnavailableError("no decode worker is serving: a replacement is on its way")
        return self._routing.preview(prompt, pins, now)

    def _use_reservation(self, request: Request, pins: Placement, now: float) -> BookedRoute | None:
        """None means that there is no reservation, or that its workers cannot take the request."""
        if (name := pins.reservation) is None:
            return None
        if name not in self._reserved:
            raise NotFoundError(f"reservation {name[:80]!r} is unknown, used or expired")
        reserved_for, booked = self._reserved[name]
        if (reserved_for.prompt, reserved_for.cache_salt) != (request.prompt, request.cache_salt):
            raise InvalidRequestError("the reservation is for another prompt", "reservation")
        for pin in ("prefill_worker", "decode_worker"):
            if getattr(pins, pin) not in (None, getattr(booked.route, pin)):
                raise InvalidRequestError(f"the reservation is for another {pin}", pin)
        decode = booked.decode.worker
        are_ready = decode.state == booked.plan.worker.state == "ready"
        if are_ready and self._dispatcher.waiting.is_open(decode, request.priority):
            return self._reserved.pop(name)[1]
        self.release(name, now)
        return None

    def _worker_view(self, worker: WorkerInfo, is_resting: bool, now: float) -> WorkerView:
        hello, booked = worker.hello, self._bookings.loads[worker.index]
        load = worker.load if worker.state != "lost" and worker.load else WorkerLoad()
        if not worker.capabilities.kv_events and worker.state != "lost":
            in_use = min(hello.blocks, self._bookings.blocks(worker))
            idle = max(0, len(self.kv_index.caches[worker].stored) - in_use)
            load = structs.replace(load, blocks=Blocks(hello.blocks, in_use, idle))
        return WorkerView(
            id=worker.name,
            role=worker.role,
            state="resting" if is_resting and worker.state == "ready" else worker.state,
            pid=hello.pid,
            incarnation=worker.incarnation,
            device=hello.device,
            requests=booked.requests,
            booked_tokens=booked.prefill_tokens,
            booked_blocks=self._bookings.blocks(worker),
            profile=self._speeds.profile(worker),
            ranks=hello.ranks,
            machine=hello.machine,
            links=self._links.view(worker),
            tokens_per_second=worker.tokens_per_second(now) if load.decoding else 0.0,
            restarts=worker.restarts,
            self_check=hello.self_check,
            capabilities=worker.capabilities,
            **structs.asdict(load),
        )


def _prefill_first(worker: WorkerInfo) -> tuple[bool, int, str]:
    return worker.role == "decode", len(worker.name), worker.name
