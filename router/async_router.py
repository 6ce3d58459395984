"""Runs one pool's router core on an event loop."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from msgspec import structs

from relay_protocol.control import PoolStatus, PoolTargets, PoolUpdate
from relay_protocol.errors import (
    InvalidRequestError,
    KvRelayError,
    NotFoundError,
    OverloadedError,
    UnavailableError,
)
from relay_protocol.logs import fields
from relay_protocol.messages import Command, DrainRequest, Hello, Report
from relay_protocol.requests import FinishReason, Placement, Request, Resumption
from relay_protocol.settings import Levers, Settings
from relay_protocol.views import ClusterView, Reservation, Route
from router.core import RouterCore
from router.kv_watch import MAX_WATCHERS, KvWatcher
from router.memory import MemoryAccount, MemoryBudget, request_bytes
from router.pacing import SLICE_SECONDS, TimeSlicer
from router.requests.state import RequestState, request_name
from router.requests.tenants import TenantAccount
from router.telemetry.recorder import RequestStats, TelemetryRecorder

log = logging.getLogger(__name__)

ANYWHERE = Placement()
_RESERVATION_TTL_S = 30.0
_MAX_STARTS = 4  # waiting requests in one flush
POLL_SECONDS = 0.05


class OutputListener(Protocol):
    """The API call that a request's tokens go to."""

    def notify(self, req: RequestState, new_tokens: int) -> None: ...
    def mark_aborted(self) -> None: ...


class _HeldReservation(NamedTuple):
    expires_at: float
    expiry: asyncio.TimerHandle
    unpin: Callable[[], None]


@dataclass
class RouterResources:
    """What the pools in one router's process share."""

    index: int = 0
    memory: MemoryBudget = field(default_factory=MemoryBudget)
    reply_slicer: TimeSlicer = field(default_factory=TimeSlicer)
    has_gossip: asyncio.Event = field(default_factory=asyncio.Event)
    readiness_changed: asyncio.Event = field(default_factory=asyncio.Event)


class AsyncRouter:
    def __init__(
        self,
        settings: Settings,
        shared: RouterResources | None = None,
        restarted: bool = False,
        revision: str = "",
    ) -> None:
        self._shared = shared = shared or RouterResources()
        # Attempt ids start from the time, so they are higher than any that the last router used.
        first_attempt = time.time_ns() // 1000
        self._core = core = RouterCore(settings, first_attempt, restarted, shared.index, revision)
        self.requests, self.handle_heartbeat = core.requests, core.handle_heartbeat
        self.check_open, self.gossip = core.check_open, core.gossip
        self.telemetry = TelemetryRecorder(settings, self.cluster)
        self.memory, self.reply_slicer = shared.memory, shared.reply_slicer
        self.preflight: Callable[[], None] = lambda: None  # It raises if new workers cannot join.
        self._open_readers: set[OutputListener] = set()
        self._readers: dict[RequestState, tuple[OutputListener, RequestStats]] = {}
        self._links: dict[str, Callable[[list[Command]], None]] = {}
        self._reservations: dict[str, _HeldReservation] = {}
        self._watchers: set[KvWatcher] = set()
        self._next_flush: asyncio.TimerHandle | None = None
        self._was_ready = False

    @property
    def settings(self) -> Settings:
        return self._core.settings

    @property
    def ready(self) -> bool:
        return self._core.ready

    @property
    def is_draining(self) -> bool:
        return self._core.is_draining

    @property
    def max_context(self) -> int:
        """The longest prompt plus output that every worker can hold. It is 0 until all join."""
        registry = self._core.registry
        return registry.max_context if registry.has_started else 0

    @property
    def block_size(self) -> int:
        return self._core.registry.block_size

    @property
    def targets(self) -> PoolTargets:
        return self._core.targets

    @property
    def is_settled(self) -> bool:
        return self._core.ready and self._core.reconciler.is_settled

    @property
    def is_idle(self) -> bool:
        return not (self._open_readers or self._reservations)

    @property
    def has_open_calls(self) -> bool:
        return bool(self._open_readers)

    @property
    def load(self) -> float:
        """The requests of all routers, for each decode worker that is serving."""
        workers = len(self._core.registry.ready["decode"])
        return (len(self.requests) + self.gossip.peer_requests) / workers if workers else math.inf

    def supports(self, option: str) -> bool:
        return option not in self._core.registry.unsupported_options

    def account(self, tenant: str) -> TenantAccount:
        return self._core.tenants.account(tenant, time.monotonic())

    def cluster(self) -> ClusterView:
        return self._core.view(time.monotonic())

    # Requests

    def check_room(self, requests: int, tenant: str) -> None:
        self._core.check_room(requests, tenant, time.monotonic())

    def submit(
        self,
        request: Request,
        pins: Placement,
        reader: OutputListener,
        stats: RequestStats,
        earlier: Resumption | None = None,
    ) -> RequestState:
        """Route a request. Its commands leave at the next `flush`."""
        now = time.monotonic()
        req = self._core.submit(request, pins, now, earlier)
        stats.tokens_counted = req.generated
        self.telemetry.record_progress(req, stats, now)
        if pins.reservation is not None:
            self.release(pins.reservation)
        self._readers[req] = reader, stats
        self._open_readers.add(reader)
        return req

    def close_reader(self, reader: OutputListener) -> None:
        self._open_readers.discard(reader)

    def end_choice(self, req: RequestState, choice: int) -> None:
        """Stop one choice, as for a stop string. Tokens already on their way may still arrive."""
        self._core.end_choice(req, choice, time.monotonic())
        self.flush()

    def pause(self, req: RequestState) -> bool:
        """False means that the request is not decoding yet, and cannot be paused."""
        if is_paused := self._core.pause(req, time.monotonic()):
            self._flush_soon()
        return is_paused

    def unpause(self, req: RequestState) -> None:
        if not req.ended:
            self._core.unpause(req, time.monotonic())
            self.flush()

    def abort(self, request_id: str, tenant: str = "") -> bool:
        """End a request, or every prompt of a call. False means that none was running."""
        if " " in request_id:  # No id has one, and it could name another tenant's request.
            return False
        if (name := request_name(tenant, request_id)) in self.requests:
            reqs = [self.requests[name]]
        else:
            reqs = [req for each, req in self.requests.items() if each.startswith(f"{name}/")]
            for req in reqs:
                self._readers[req][0].mark_aborted()
        self.abort_requests(reqs, FinishReason.CANCELLED)
        return bool(reqs)

    def abort_requests(
        self, reqs: Iterable[RequestState], reason: FinishReason, error: KvRelayError | None = None
    ) -> None:
        """End as many as one time slice allows, and the rest in the slices that follow."""

        def abort(req: RequestState) -> None:
            self._core.abort(req, reason, time.monotonic(), error)
            self.flush()

        self.reply_slicer.for_each([req for req in reqs if not req.ended], abort)

    # Gateways

    def preview(self, request: Request, pins: Placement = ANYWHERE) -> Route:
        return self._core.preview(request, pins, time.monotonic())

    def reserve(
        self, request: Request, pins: Placement = ANYWHERE, ttl: float | None = None
    ) -> Reservation:
        """Book a route that a later `submit` names in its placement."""
        ttl = _RESERVATION_TTL_S if ttl is None else ttl
        if not ttl > 0:
            raise InvalidRequestError(f"ttl must be above 0 seconds, not {ttl}", "ttl")
        ttl = min(ttl, self.settings.server.request_timeout)
        return self._hold(f"route-{secrets.token_hex(12)}", request, pins, ttl)

    def has_reservation(self, name: str, tenant: str) -> bool:
        return self._core.reservations.find(name, tenant) is not None

    def give_reservation(self, name: str, tenant: str) -> tuple[Request, Route, float] | None:
        """Release a reservation, and return what another router needs to book it again."""
        if (found := self._core.reservations.find(name, tenant)) is None:
            return None
        ttl = self._reservations[name].expires_at - time.monotonic()
        self.release(name)
        return found[0], found[1].route, ttl

    def take_reservation(self, name: str, request: Request, route: Route, ttl: float) -> None:
        """If the route's workers have gone meanwhile, others are reserved."""
        try:
            self._hold(name, request, route, ttl)
        except NotFoundError:
            self._hold(name, request, ANYWHERE, ttl)

    def release(self, reservation: str) -> None:
        if held := self._reservations.pop(reservation, None):
            held.expiry.cancel()
            held.unpin()
        if self._core.reservations.release(reservation, time.monotonic()):
            self.flush()

    @contextmanager
    def watch_kv_events(self, account: MemoryAccount) -> Iterator[KvWatcher]:
        if len(self._watchers) >= MAX_WATCHERS:
            raise OverloadedError(f"KV events already have {MAX_WATCHERS} watchers")
        watcher = KvWatcher(self._core.registry.connected, self._core.kv_index, account)
        self._watchers.add(watcher)
        try:
            yield watcher
        finally:
            self._watchers.remove(watcher)

    # Operators and the controller

    def set_levers(self, levers: Levers) -> None:
        if levers != self.settings.levers:
            log.warning("levers have changed", extra=fields(**structs.asdict(levers)))
            self._core.set_levers(levers, time.monotonic())
            self.flush()

    def merge_targets(self, targets: PoolTargets) -> None:
        self._core.merge_targets(targets, time.monotonic())
        self.flush()

    def set_rolling(self, is_rolling: bool) -> None:
        self._core.is_rolling = is_rolling

    async def scale(self, **changes: int) -> None:
        """Change `prefill` or `decode`."""
        counts = self._core.reconciler.wanted._replace(**changes)
        if self._core.reconciler.needs_new_workers(counts):
            await self._check_new_workers_can_join("the cluster was not scaled")
        self._core.scale(counts, time.monotonic())
        self.flush()

    async def wait_until_scaled(self) -> None:
        """Wait until the pool has the latest wanted counts."""
        reconciler = self._core.reconciler
        while not reconciler.is_settled:
            self.check_open()
            if failed := reconciler.failed_to_start:
                raise UnavailableError(
                    f"{failed.id} did not start, and is being tried again: {failed.failure}"
                )
            await asyncio.sleep(POLL_SECONDS)

    async def drain_worker(self, name: str) -> None:
        """Wait until the worker has left."""
        worker = self._core.registry.find_connected(name)
        if worker.state == "ready":
            await self._check_new_workers_can_join(f"{name} was not drained")
            self._core.reconciler.check_can_drain(worker)
        if worker.state == "ready":  # That may have changed during the check.
            self.start_worker_drain(worker.incarnation)
        ranks = worker.ranks[:]
        while any(rank.state != "lost" for rank in ranks):
            await asyncio.sleep(POLL_SECONDS)

    async def clear_caches(self) -> None:
        """Wait until every worker has forgotten the prefixes that no request is using."""
        before = {worker: worker.cache_clears for worker in self._core.clear_caches()}
        self.flush()
        while any(w.state != "lost" and w.cache_clears == count for w, count in before.items()):
            await asyncio.sleep(POLL_SECONDS)

    def start_worker_drain(self, incarnation: str, drain: DrainRequest | None = None) -> None:
        worker = self._core.registry.connected[incarnation]
        if worker.state == "ready":
            if self._core.reconciler.leads:
                log.warning("%s is draining", worker.replica)
            self._core.drain_worker(worker, time.monotonic(), drain or DrainRequest())
            self.flush()

    def start_draining(self) -> None:
        """Requests that have not finished within `--drain-timeout` get an error."""
        if not self._core.is_draining:
            self._core.start_draining()
            seconds = self.settings.server.drain_timeout
            message = f"the server is shutting down, and waited {seconds:g} s for this"
            asyncio.get_running_loop().call_later(
                seconds, self.shut_down, UnavailableError(message)
            )
            self.flush()

    def handle_update(self, update: PoolUpdate) -> None:
        self._core.handle_update(update, time.monotonic())
        self.flush()

    def status(self) -> PoolStatus:
        return PoolStatus(
            presence=self._core.presence(),
            replicas=self._core.reconciler.replicas,
            targets=self.targets,
            is_settled=self.is_settled,
        )

    def shut_down(self, error: KvRelayError) -> None:
        for req in list(self.requests.values()):
            self._core.abort(req, FinishReason.ERROR, time.monotonic(), error)
        self._open_readers.clear()
        self.flush()

    def close(self, error: KvRelayError) -> None:
        """The pool has been removed."""
        self._core.start_draining()
        self.shut_down(error)
        for watcher in self._watchers:
            watcher.end(error)
        self.memory.withdraw_allowance(self)
        self.telemetry.close()

    # The workers' links

    def add_worker(self, hello: Hello, send: Callable[[list[Command]], None]) -> None:
        self._core.add_worker(hello, time.monotonic())
        self._links[hello.incarnation] = send
        blocks = sum(worker.hello.blocks for worker in self._core.registry.by_name.values())
        self.memory.allow_for(self, blocks * self.block_size, self.block_size)
        self.flush()

    def is_connected(self, incarnation: str) -> bool:
        return incarnation in self._links

    def handle_reports(self, reports: Iterable[Report]) -> None:
        now = time.monotonic()
        for report in reports:
            self._core.handle_report(report, now)
        self.flush()

    def lose_worker(self, incarnation: str) -> None:
        del self._links[incarnation]
        self._core.lose_worker(incarnation, time.monotonic())
        self.flush()

    def tick(self) -> None:
        self._core.tick(time.monotonic())
        self.flush()

    def flush(self) -> None:
        """Carry out what the core has decided."""
        now = time.monotonic()
        actions = self._core.take_actions(now, _MAX_STARTS)
        for incarnation, commands in actions.commands.items():
            if send := self._links.get(incarnation):
                send(commands)
        for batch in actions.kv_batches:
            for watcher in self._watchers:
                watcher.publish(batch)
        for req in actions.changed:
            reader, stats = self._readers.pop(req) if req.ended else self._readers[req]
            reader.notify(req, req.generated - stats.tokens_counted)
            self.telemetry.record_progress(req, stats, now)
        if actions.has_more_to_start:
            self._flush_soon()
        if self._core.ready != self._was_ready:
            self._was_ready = self._core.ready
            self._shared.readiness_changed.set()
            self._shared.readiness_changed.clear()
        has_gossip = self._shared.has_gossip
        if self.settings.server.routers > 1 and not has_gossip.is_set() and self.gossip.has_news:
            has_gossip.set()

    def _flush_soon(self) -> None:
        def flush() -> None:
            self._next_flush = None
            self.flush()

        if self._next_flush is None:
            self._next_flush = asyncio.get_running_loop().call_later(SLICE_SECONDS, flush)

    def _hold(self, name: str, request: Request, how: Placement | Route, ttl: float) -> Reservation:
        unpin = self.memory.pin("reservations", request_bytes(request, self.block_size))
        try:
            route = self._core.reserve(name, request, how, now := time.monotonic())
        except KvRelayError:
            unpin()
            raise
        expiry = asyncio.get_running_loop().call_later(ttl, self.release, name)
        self._reservations[name] = _HeldReservation(now + ttl, expiry, unpin)
        self.flush()
        return Reservation(name, route, ttl)

    async def _check_new_workers_can_join(self, refusal: str) -> None:
        try:
            await asyncio.to_thread(self.preflight)  # It reads the model's files.
        except (KvRelayError, OSError) as error:
            message = f"{refusal}, as a new worker could not join: {error}"
            raise InvalidRequestError(message) from None
