"""One pool's routing, with no sockets or clock: events and the time go in, commands come out."""

from collections import defaultdict
from typing import NamedTuple

from msgspec import structs

from relay_protocol import messages as m
from relay_protocol.control import PoolTargets, PoolUpdate, WorkerPresence
from relay_protocol.errors import (
    InvalidRequestError,
    OverloadedError,
    SettingsError,
    UnavailableError,
)
from relay_protocol.requests import Placement, Receipt, Request, Resumption, revision_with
from relay_protocol.settings import Levers, Settings
from relay_protocol.shard import worker_of
from relay_protocol.views import Blocks, ClusterView, Route, WorkerLoad, WorkerView
from router.autoscaling.demand import DemandMeter
from router.autoscaling.draining import WorkerDrainer
from router.autoscaling.planner import Planner
from router.autoscaling.reconciler import Reconciler, ReplicaCounts
from router.autoscaling.splits import SplitSurvey
from router.requests.attempts import AttemptIds
from router.requests.dispatcher import Dispatcher
from router.requests.fairness import FairQueue
from router.requests.gossip import GossipExchange
from router.requests.reservations import Reservations
from router.requests.state import RequestState, request_name
from router.requests.tenants import TenantLedger
from router.scheduling.booker import RoutePreview
from router.scheduling.bookings import Bookings
from router.scheduling.claims import ClaimBook
from router.scheduling.kv_index import KvIndex
from router.scheduling.prefix_index import HashedPrompt
from router.scheduling.routing import Routing
from router.workers.breakers import CircuitBreakers
from router.workers.links import PeerLinks
from router.workers.registry import WorkerInfo, WorkerRegistry
from router.workers.speeds import SpeedTracker

_PLANNER_GRACE_S = 0.25  # The planner's changes are urgent, so its drains are short.
_DEFAULT_DRAIN = m.DrainRequest()
_KEY_ADVICE = {
    "cache_salt": ". A key sets one, unless its cache_group is shared",
    "priority": ". A key sets one if its min_priority is above 0",
}


class RouterActions(NamedTuple):
    commands: dict[str, list[m.Command]]  # by incarnation, in order
    changed: dict[RequestState, None]  # requests that have new tokens, or have ended
    kv_batches: list[m.KvBatch]
    has_more_to_start: bool


class RouterCore:
    """Creates the owner of each piece of one pool's state, and passes events to the owners."""

    def __init__(
        self,
        settings: Settings,
        first_attempt: int = 1,
        restarted: bool = False,
        index: int = 0,
        revision: str = "",
    ) -> None:
        """A restarted router serves as soon as any worker joins. It leads only when told to."""
        model, server, has_peers = settings.model, settings.server, settings.server.routers > 1
        self.settings, self.targets = settings, PoolTargets.of(settings)
        self.is_draining = self.is_rolling = False
        self._index, self._revision = index, revision
        self._commands = defaultdict[str, list[m.Command]](list)
        expected = model.prefill * model.prefill_dp + model.decode * model.decode_dp
        expected += len(model.attached)
        self.registry = registry = WorkerRegistry(1 if restarted else expected)
        self.kv_index, self.tenants = KvIndex(), TenantLedger()
        self._bookings = bookings = Bookings()
        self._speeds = speeds = SpeedTracker()
        self._breakers = breakers = CircuitBreakers()
        self._claims = claims = ClaimBook(registry, self.kv_index, bookings, speeds, has_peers)
        self._links = links = PeerLinks(registry, breakers, speeds, self._send, server.require_rdma)
        ids = AttemptIds(first_attempt, index, server.routers)
        self._routing = routing = Routing(
            settings,
            registry,
            self.kv_index,
            bookings,
            claims,
            speeds,
            breakers,
            links,
            ids.last + 1,
        )
        self._fair = fair = FairQueue(registry, bookings, self.tenants, index)
        self._dispatcher = dispatcher = Dispatcher(
            registry, routing, bookings, claims, breakers, links, self._send, ids, fair
        )
        self.reservations = Reservations(routing, dispatcher.waiting, fair)
        self.gossip = GossipExchange(
            index, claims, dispatcher, self.reservations, self.tenants, ids
        )
        self._drainer = WorkerDrainer(registry, dispatcher, self._send, has_peers)
        self.reconciler = Reconciler(
            settings, registry, self._drainer, index == 0 and not restarted
        )
        self._meter = DemandMeter(model, registry, bookings, speeds)
        self._planner = Planner(model, surveys := SplitSurvey.applies_to(settings))
        self._survey = SplitSurvey(registry, bookings, speeds) if surveys else None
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
        self.tenants.charge_new_tokens(now)
        is_waiting = bool(dispatcher.waiting or self._fair)
        has_more = is_waiting and dispatcher.start_waiting(now, max_starts)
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
            in_flight=dispatcher.in_flight + self.gossip.peer_requests,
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

    def check_room(self, requests: int = 1, tenant: str = "", now: float = 0.0) -> None:
        """A full queue still takes a tenant that has less than an equal share of it."""
        limit = self.settings.server.max_requests
        taken = len(self.requests) + len(self.reservations) + self.gossip.peer_places
        if taken + requests > limit:
            share = limit / len(self.tenants.active(now).keys() | {tenant}) if tenant else 0
            if not tenant or self.tenants.account(tenant, now).all_open + requests > share:
                raise OverloadedError(f"the queue is full, at {limit} requests")

    def submit(
        self, request: Request, pins: Placement, now: float, earlier: Resumption | None = None
    ) -> RequestState:
        if request_name(request.tenant, request.id) in self.requests:
            raise InvalidRequestError(f"request id {request.id!r} is in use", "request_id")
        req = RequestState(
            request, self._check_and_hash(request), pins, self._new_receipt(request), now
        )
        req.fit_to(self.registry.context_for(request))
        if earlier:
            req.resume_from(earlier)
        if (booked := self.reservations.use(request, pins, now)) is None:
            self.check_room(1, request.tenant, now)
        self._dispatcher.add(req, booked, now)
        return req

    def preview(self, request: Request, pins: Placement, now: float) -> Route:
        return self._preview(self._check_and_hash(request), pins, now).route

    def reserve(self, name: str, request: Request, how: Placement | Route, now: float) -> Route:
        """`how` is a route if the reservation has come from another router."""
        prompt = self._check_and_hash(request)
        if isinstance(how, Route):
            return self.reservations.add(name, request, self._routing.follow(prompt, how, now), now)
        self.check_room(1, request.tenant, now)
        preview = self._preview(prompt, how, now)
        if request.tenant:
            self._fair.check_reservable(request.tenant, prompt, now)
        return self.reservations.add(name, request, preview, now)

    # Workers

    def add_worker(self, hello: m.Hello, now: float) -> None:
        if self._links.is_dead(hello.incarnation):
            raise SettingsError("it has been given up for dead, with its machine")
        is_first = self.registry.format is None
        worker = self.registry.add(hello)
        self.kv_index.add(worker)
        self._bookings.add_worker(worker)
        self._speeds.add(worker, is_first)
        self._claims.add_worker(worker, now)
        self._links.add(worker)
        if any(self.targets.levers_version):  # Workers start with the original levers.
            self._send_levers(worker)
        self.reconciler.record_join(worker, now)

    def lose_worker(self, incarnation: str, now: float) -> None:
        """The worker's stream has ended. It may be dead, frozen or cut off, and it may return."""
        worker = self.registry.connected[incarnation]
        self.registry.mark_lost(worker, now)
        self._commands.pop(incarnation, None)  # They must not reach it on its next stream.
        self.kv_index.remove(worker)
        self._claims.remove_worker(worker, now)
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

    def presence(self) -> dict[str, WorkerPresence]:
        """The workers whose ranks have all joined at some time, by incarnation."""
        presence = {}
        for replica, ranks in self.registry.by_replica.items():
            incarnation, *others = {worker_of(rank.incarnation) for rank in ranks}
            if not others and len(ranks) == ranks[0].hello.dp_ranks:
                presence[incarnation] = WorkerPresence(replica, ranks[0].is_whole)
        return presence

    def handle_update(self, update: PoolUpdate, now: float) -> None:
        self._links.mark_dead(update.dead)
        if update.targets:
            self.merge_targets(update.targets, now)
        self.reconciler.record_update(update, now)

    def drain_worker(
        self, worker: WorkerInfo, now: float, drain: m.DrainRequest = _DEFAULT_DRAIN
    ) -> None:
        seconds = self.settings.server.drain_timeout if drain.seconds is None else drain.seconds
        self._drainer.start(worker, drain.then, seconds, now)

    def clear_caches(self) -> list[WorkerInfo]:
        """Return the workers that have been told to. Each counts its answers in `cache_clears`."""
        workers = list(self.registry.connected.values())
        if other := next((each for each in workers if not each.capabilities.kv_events), None):
            engine = f"{other.capabilities.engine}, the engine of {other.name}"
            raise InvalidRequestError(f"the cache of {engine}, cannot be cleared from here")
        for worker in workers:
            self._send(worker, m.ClearCache())
        return workers

    def start_draining(self) -> None:
        self.is_draining = True

    def scale(self, counts: ReplicaCounts, now: float) -> None:
        self.check_open()
        if self.is_rolling:
            raise InvalidRequestError("the model was not scaled, as a rollout is moving it")
        self.reconciler.check_allowed(counts)
        grace = self.settings.server.drain_timeout
        self.merge_targets(self.targets.with_counts(counts, grace, self._index), now)

    def set_levers(self, levers: Levers, now: float) -> None:
        self.merge_targets(self.targets.with_levers(levers, self._index), now)

    def merge_targets(self, targets: PoolTargets, now: float) -> None:
        """Follow whatever is newer in `targets` than in the pool's own."""
        old, new = self.targets, self.targets.merged(targets)
        self.targets = new
        if new.levers_version != old.levers_version:
            self.settings = self._routing.settings = self.settings.with_levers(new.levers)
            for worker in self.registry.connected.values():
                self._send_levers(worker)
        if new.counts_version != old.counts_version:
            self.reconciler.scale(ReplicaCounts(*new.counts), new.grace, now)

    def tick(self, now: float) -> None:
        """Call this several times a second, for overdue drains, stale plans and the planner."""
        self._drainer.move_overdue(now)
        self._dispatcher.reprice(now)
        settings, reconciler = self.settings, self.reconciler
        if settings.model.planner and self.ready:
            demand = self._meter.read(settings.worker.itl_target / 1000, now)
            if demand and reconciler.leads and not (reconciler.is_changing or self.is_rolling):
                wanted, survey = reconciler.wanted, self._survey
                loads = survey.advance(settings, demand, wanted, now) if survey else None
                counts = self._planner.decide(demand, wanted, now, loads)
                if counts != reconciler.wanted and reconciler.has_room_for(counts):
                    grace = min(_PLANNER_GRACE_S, settings.server.drain_timeout)
                    self.merge_targets(self.targets.with_counts(counts, grace, self._index), now)

    def _send(self, worker: WorkerInfo, command: m.Command) -> None:
        if worker.state != "lost":  # The same incarnation may have rejoined on another stream.
            self._commands[worker.incarnation].append(command)

    def _send_levers(self, worker: WorkerInfo) -> None:
        self._send(worker, m.SetLevers(self.targets.levers, self.targets.levers_version))

    def _new_receipt(self, request: Request) -> Receipt:
        return Receipt(
            path="local",
            reason="",
            prefill_worker=None,
            decode_worker="",
            simulated=self.settings.worker.engine == "simulated",
            model=self.settings.model.name,
            revision=revision_with(request.adapter, self._revision),
            adapter=request.adapter.name if request.adapter else None,
        )

    def _check_and_hash(self, request: Request) -> HashedPrompt:
        self.check_open()
        length, limit = len(request.prompt), self.registry.context_for(request)
        if not length:
            raise InvalidRequestError("the prompt is empty", "prompt")
        if length >= limit:
            raise InvalidRequestError(
                f"the prompt has {length} tokens, but the maximum context length is {limit}"
                " tokens, prompt and output together"
                + ", as this model's images cannot be paged"
                * (limit < self.registry.max_context),
                "prompt",
            )
        for option, worker in self.registry.unsupported_options.items():
            if request.uses(option):
                engine = f"{worker.capabilities.engine}, the engine of {worker.name}"
                advice = _KEY_ADVICE.get(option, "") if request.tenant else ""
                raise InvalidRequestError(f"{option} is not supported by {engine}{advice}", option)
        assert self.registry.format is not None
        return HashedPrompt.of(request, self.registry.format)

    def _preview(self, prompt: HashedPrompt, pins: Placement, now: float) -> RoutePreview:
        if not self.registry.ready["decode"]:
            raise UnavailableError("no decode worker is serving: a replacement is on its way")
        return self._routing.preview(prompt, pins, now)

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
            dp_rank=worker.dp_rank,
            dp_ranks=hello.dp_ranks,
            experts=worker.experts,
            **structs.asdict(load),
        )


def _prefill_first(worker: WorkerInfo) -> tuple[bool, int, str, int]:
    return worker.role == "decode", len(worker.replica), worker.replica, worker.dp_rank
