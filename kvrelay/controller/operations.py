"""Changes the models and their adapters while the cluster serves. It does no I/O.

Each operation looks at the pools, and makes the next change that is due. So a restarted controller
needs only the saved operation to go on with it.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from relay_protocol.control import OperationStatus, PoolTargets
from relay_protocol.views import PoolState
from router.autoscaling.reconciler import ReplicaCounts

NO_WORKERS = ReplicaCounts(0, 0)
NO_ROOM = "there is no room for a new decode worker beside the last old one"
_LAST_WORKER = ReplicaCounts(0, 1)


class ManagedPool(Protocol):
    """`PoolController` explains these."""

    @property
    def state(self) -> PoolState: ...
    @property
    def counts(self) -> ReplicaCounts: ...
    @property
    def targets(self) -> PoolTargets: ...
    @property
    def has_surplus(self) -> bool: ...
    @property
    def is_settled(self) -> bool: ...
    @property
    def is_idle(self) -> bool: ...
    @property
    def has_answered(self) -> bool: ...
    @property
    def has_shared_adapters(self) -> bool: ...
    @property
    def failure(self) -> str | None: ...
    def ranks_of(self, counts: ReplicaCounts) -> int: ...
    def set_state(self, state: PoolState) -> None: ...
    def set_rolling(self, is_rolling: bool) -> None: ...
    def set_counts(self, counts: ReplicaCounts) -> None: ...
    def follow_levers(self, targets: PoolTargets) -> None: ...
    def stop(self) -> None: ...


Pools = Mapping[str, ManagedPool]  # by id. A pool leaves it once its workers have exited.


@dataclass(kw_only=True)
class Operation(ABC):
    model: str  # the name that it is about
    steps: list[str] = field(default_factory=list)
    failure: str | None = None  # It is being undone, or has been.
    is_done: bool = False

    @property
    def status(self) -> OperationStatus:
        return OperationStatus([*self.steps], self.is_done, self.failure if self.is_done else None)

    @abstractmethod
    def advance(self, pools: Pools) -> None: ...


@dataclass(kw_only=True)
class Addition(Operation):
    pool: str

    def advance(self, pools: Pools) -> None:
        if self.failure:
            self.is_done = _retire(pools.get(self.pool))
        elif cause := (pool := pools[self.pool]).failure:
            self.failure = f"{self.model} was not added: {cause}"
        elif pool.is_settled and pool.state == "serving":
            self.steps.append(f"{self.model} is serving")
            self.is_done = True
        elif pool.is_settled and pool.has_answered:
            pool.set_state("serving")


@dataclass(kw_only=True)
class Removal(Operation):
    pool: str

    def advance(self, pools: Pools) -> None:
        if _retire(pools.get(self.pool)):
            self.steps.append(f"{self.model} has been removed")
            self.is_done = True


@dataclass(kw_only=True)
class AdapterChange(Operation):
    """The pool's adapters have been changed. Workers load one only when a request asks for it."""

    pool: str

    def advance(self, pools: Pools) -> None:
        self.is_done = self.pool not in pools or pools[self.pool].has_shared_adapters


@dataclass(kw_only=True)
class Rollout(Operation):
    """The new pool grows into whatever room there is, and the old one shrinks to make more.

    The old pool keeps a decode worker until the new one serves. Up to then, a failure is undone.
    """

    old: str
    new: str
    counts: ReplicaCounts  # what the old pool had, and the new one gets
    ranks: float  # that the two pools may have together

    def advance(self, pools: Pools) -> None:
        old, new = pools.get(self.old), pools.get(self.new)
        if self.failure:
            assert old is not None
            self._undo(old, new)
            return
        assert new is not None
        if old is not None:  # A router may have moved a lever before it knew of the new pool.
            new.follow_levers(old.targets)
        if old is None or old.state == "retiring":
            self._finish(old, new)
        elif new.failure:
            self._fail(new.failure)
        elif new.counts == NO_WORKERS or new.is_settled:
            self._move(old, new)

    def _move(self, old: ManagedPool, new: ManagedPool) -> None:
        if new.state == "starting" and new.counts != NO_WORKERS:
            if not new.has_answered:
                return
            self.steps.append("The new workers answer, and take new requests")
            new.set_state("serving")
        if new.counts == self.counts:
            self._retire_old(old)
        elif not old.has_surplus and (new.is_settled or new.counts == NO_WORKERS):
            self._grow_or_make_room(old, new)

    def _grow_or_make_room(self, old: ManagedPool, new: ManagedPool) -> None:
        room = self.ranks - old.ranks_of(old.counts)
        choices = self.counts, _one_more(new.counts, self.counts)
        if grown := next((each for each in choices if new.ranks_of(each) <= room), None):
            self.steps.append(f"Starting new workers, to have {_described(grown)}")
            new.set_counts(grown)
        elif old.counts != _LAST_WORKER:
            old.set_counts(_one_fewer(old.counts, self.counts))
            self.steps.append(f"Making room: the old revision keeps {_described(old.counts)}")
        elif new.state == "serving":
            self._retire_old(old)
        else:
            self._fail(NO_ROOM)

    def _retire_old(self, old: ManagedPool) -> None:
        self.steps.append("Waiting for the old revision's requests to finish")
        old.set_state("retiring")

    def _finish(self, old: ManagedPool | None, new: ManagedPool) -> None:
        if _retire(old):
            new.set_counts(self.counts)
            if new.is_settled or new.failure:
                self.failure = new.failure and f"the new revision serves, but {new.failure}"
                self.steps.append(f"{self.model} has only the new revision")
                self._end(new)

    def _fail(self, cause: str) -> None:
        self.failure = f"the rollout has stopped, and the old revision serves on: {cause}"
        self.steps.append("Ending the new workers")

    def _undo(self, old: ManagedPool, new: ManagedPool | None) -> None:
        if _retire(new):
            had_shrunk = old.counts != self.counts
            old.set_counts(self.counts)
            if had_shrunk:
                self.steps.append(f"Giving the old revision {_described(self.counts)} again")
            self._end(old)

    def _end(self, remaining: ManagedPool) -> None:
        remaining.set_rolling(False)
        self.is_done = True


def _retire(pool: ManagedPool | None) -> bool:
    """Take the next step in removing a pool. True means that it has gone."""
    if pool is not None:
        pool.set_state("retiring")
        if pool.is_idle:
            pool.stop()
    return pool is None


def _one_more(has: ReplicaCounts, wanted: ReplicaCounts) -> ReplicaCounts:
    """The role that is furthest behind grows. A pool needs a decode worker first."""
    if has.prefill * wanted.decode < has.decode * wanted.prefill:
        return has._replace(prefill=has.prefill + 1)
    return has._replace(decode=has.decode + 1)


def _one_fewer(has: ReplicaCounts, had: ReplicaCounts) -> ReplicaCounts:
    if has.prefill and (has.decode == 1 or has.prefill * had.decode >= has.decode * had.prefill):
        return has._replace(prefill=has.prefill - 1)
    return has._replace(decode=has.decode - 1)


def _described(counts: ReplicaCounts) -> str:
    return f"{counts.prefill} prefill and {counts.decode} decode"
