"""The controller's side of one pool: its workers, and what the routers say of it."""

from collections.abc import Callable, Iterable

from msgspec import structs

from engine_adapter.urls import api_key_for
from kvrelay.controller.preflight import ModelFiles
from kvrelay.controller.replicas import ReplicaManager
from kvrelay.controller.routers import RouterGroup
from kvrelay.controller.state import PoolRecord
from kvrelay.ray_backend.actors import ReplicaSpec
from model_engine.step import RankResources
from relay_protocol.control import (
    BY_CONTROLLER,
    PoolSpec,
    PoolStatus,
    PoolTargets,
    PoolUpdate,
    WorkerPresence,
)
from relay_protocol.requests import Adapter
from relay_protocol.settings import Settings
from relay_protocol.views import PoolState
from router.autoscaling.reconciler import ReplicaCounts

_MAX_DEAD_INCARNATIONS = 256


def new_pool(
    number: int,
    settings: Settings,
    files: ModelFiles,
    resources: RankResources,
    max_ranks: float,
    state: PoolState,
) -> PoolRecord:
    # The default bounds come from the starting counts, and must not move when those change.
    fewest, most = settings.model.worker_bounds
    if files.adapters:
        settings = settings.replace(enable_lora=True)
    spec = PoolSpec(
        id=f"pool-{number}",
        settings=settings.replace(min_workers=fewest, max_workers=most),
        folder=str(files.model),
        commit=files.commit,
        revision=files.revision,
        state=state,
        adapters=files.adapters,
    )
    keys = {name: api_key_for(name) for name in settings.model.attached}
    return PoolRecord(spec, PoolTargets.of(settings), files, resources, max_ranks, keys)


class PoolController:
    """It is the `PoolWatch` of its workers' supervisors, and the `ManagedPool` of operations."""

    def __init__(self, record: PoolRecord, secret: str, warn: Callable[[str], None]) -> None:
        self.record, self._secret, self._warn = record, secret, warn
        self.status: PoolStatus | None = None
        self.is_late = False
        self._statuses: list[PoolStatus | None] = [None]  # each router's latest
        self._may_be_resumed = False  # A lost router's callers may be about to come back.
        self._replicas = ReplicaManager(self, self._spec_for, record.workers)
        if not (record.workers or record.is_stopping):
            self._replicas.start_missing([*self.counts.replicas(), *self.settings.model.attached])

    @property
    def settings(self) -> Settings:
        return self.record.spec.settings

    @property
    def state(self) -> PoolState:
        return self.record.spec.state

    @property
    def targets(self) -> PoolTargets:
        return self.record.targets

    @property
    def counts(self) -> ReplicaCounts:
        return ReplicaCounts(*self.record.targets.counts)

    @property
    def ranks(self) -> int:
        """Those that it has, or is about to have."""
        return max(self.ranks_of(self.counts), self._running_ranks())

    @property
    def has_surplus(self) -> bool:
        """Whether a worker that is no longer wanted still has a process."""
        return self._running_ranks() > self.ranks_of(self.counts)

    @property
    def is_settled(self) -> bool:
        """Every router has the pool's present state and counts, with every worker ready."""
        return self._all(lambda each: each.is_settled and each.targets.counts == self.counts)

    @property
    def is_idle(self) -> bool:
        return not self._may_be_resumed and self._all(lambda each: each.is_idle)

    @property
    def has_shared_adapters(self) -> bool:
        """Every router serves exactly the pool's adapters."""
        keys = {name: adapter.key for name, adapter in self.record.spec.adapters.items()}
        return self._all(lambda each: each.adapters == keys)

    @property
    def has_answered(self) -> bool:
        return any(each and each.has_answered for each in self._statuses)

    @property
    def failure(self) -> str | None:
        """Why the pool's workers cannot be trusted with requests."""
        unstarted = self._replicas.start_failures.items()
        causes = [f"{name} did not start: {cause}" for name, cause in unstarted]
        causes += [each.wrong_answer for each in self._statuses if each and each.wrong_answer]
        causes += filter(None, (each.overdue_placement for each in self._replicas.all))
        return next(iter(causes), None)

    @property
    def has_stopped(self) -> bool:
        return self.record.is_stopping and not self._replicas.all

    def ranks_of(self, counts: ReplicaCounts) -> int:
        return self.settings.model.ranks_of(counts)

    def set_state(self, state: PoolState) -> None:
        self.record.spec = structs.replace(self.record.spec, state=state)

    def set_rolling(self, is_rolling: bool) -> None:
        self.record.spec = structs.replace(self.record.spec, is_rolling=is_rolling)

    def set_adapters(self, adapters: dict[str, Adapter]) -> None:
        self.record.spec = structs.replace(self.record.spec, adapters=adapters)

    def set_counts(self, counts: ReplicaCounts) -> None:
        if counts != self.counts:
            grace = self.settings.server.drain_timeout
            self.record.targets = self.record.targets.with_counts(counts, grace, BY_CONTROLLER)

    def follow_levers(self, targets: PoolTargets) -> None:
        self.record.targets = self.record.targets.with_newer_levers(targets)

    def stop(self) -> None:
        self.record.is_stopping = True

    def update(self, pools: Iterable["PoolController"], leads: bool) -> PoolUpdate:
        record, failures = self.record, self._replicas.start_failures
        max_ranks = room_for(record, pools)
        return PoolUpdate(record.dead, failures, max_ranks, record.targets, leads)

    def tick(self, routers: RouterGroup, is_starting: bool) -> None:
        self._read_statuses(routers)
        if self.record.is_stopping:
            self._replicas.stop_all()
        elif self.status:
            self._replicas.reconcile(self.status)
        self._replicas.tick(is_starting)
        self.record.workers = [supervisor.record for supervisor in self._replicas.all]

    def report_dead(self, incarnation: str) -> None:
        if incarnation not in self.record.dead:
            self.record.dead = [*self.record.dead, incarnation][-_MAX_DEAD_INCARNATIONS:]

    def attach_key(self, replica: str) -> str | None:
        return self.record.attach_keys[replica]

    def warn(self, message: str) -> None:
        self._warn(message)

    def _read_statuses(self, routers: RouterGroup) -> None:
        """The lead says which workers should run."""
        name, lead = self.record.spec.id, routers.lead
        self._statuses = [x.pools.get(name) if x else None for x in routers.statuses] or [None]
        for status in filter(None, self._statuses):
            self.record.targets = self.record.targets.merged(status.targets)
        self.status = lead.status.pools.get(name) if lead and lead.status else None
        if lead and self.status:
            answers = (each.last_status for each in routers.supervisors if each.is_answering)
            others = (each.pools[name] for each in answers if each and name in each.pools)
            presence = merged_presence(self.status.presence, others)
            self.status = structs.replace(self.status, presence=presence)
            self.is_late = lead.is_late
        self._may_be_resumed = routers.has_just_lost_one

    def _all(self, test: Callable[[PoolStatus], bool]) -> bool:
        return all(each and each.state == self.state and test(each) for each in self._statuses)

    def _running_ranks(self) -> int:
        specs = (self._spec_for(supervisor.replica) for supervisor in self._replicas.all)
        return sum(spec.ranks for spec in specs if not spec.url)

    def _spec_for(self, name: str) -> ReplicaSpec:
        record, files = self.record, self.record.files
        parts = files.source, self.settings, record.resources, files.draft_source
        return ReplicaSpec(name, *parts, record.spec.id, self._secret)


def room_for(pool: PoolRecord, pools: Iterable[PoolController]) -> float:
    """The ranks that a pool may have, beside the others on the same kind of device."""
    others = (each for each in pools if each.record is not pool)
    return pool.max_ranks - sum(
        x.ranks for x in others if x.record.resources.gpu == pool.resources.gpu
    )


def merged_presence(
    own: dict[str, WorkerPresence], others: Iterable[PoolStatus]
) -> dict[str, WorkerPresence]:
    """A worker is present if any router has it. Its name is the lead's, as the replicas are."""
    merged = dict(own)
    for status in others:
        for incarnation, each in status.presence.items():
            if each.attached:
                merged[incarnation] = WorkerPresence(own.get(incarnation, each).worker, True)
    return merged
