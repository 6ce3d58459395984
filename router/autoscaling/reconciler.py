"""Brings the cluster to the wanted number of workers in each role.

A *replica* is a worker's name, such as `decode-2`. The controller keeps a process running for each
replica that the reconciler lists, and ends any other.
"""

import logging
import math
from typing import NamedTuple

from relay_protocol.control import PoolUpdate
from relay_protocol.errors import InvalidRequestError
from relay_protocol.messages import ChangeRole, Exit
from relay_protocol.settings import MAX_WORKERS, Settings
from relay_protocol.views import Role, StartingWorker
from router.autoscaling.draining import WorkerDrainer
from router.workers.registry import WorkerInfo, WorkerRegistry

log = logging.getLogger(__name__)


class ReplicaCounts(NamedTuple):
    prefill: int
    decode: int

    def replicas(self) -> dict[str, Role]:
        counts: dict[Role, int] = {"prefill": self.prefill, "decode": self.decode}
        return {f"{role}-{i}": role for role, count in counts.items() for i in range(count)}


class Reconciler:
    """A surplus worker becomes a missing replica of the other role if it can, or else it exits.

    The last decode worker stays until another one is serving. Every router follows the changes, but
    only the one that leads makes them.
    """

    def __init__(
        self,
        settings: Settings,
        registry: WorkerRegistry,
        drainer: WorkerDrainer,
        leads: bool,
    ) -> None:
        self.leads = leads
        self._settings = model = settings.model
        self._registry, self._drainer = registry, drainer
        self._grace = settings.server.drain_timeout  # for a surplus worker's requests
        # vLLM is given its role when it starts.
        self._can_change_roles = settings.runs_own_engine and model.can_change_roles
        self._attached: dict[str, Role] = dict.fromkeys(model.attached, "decode")
        self.wanted = ReplicaCounts(model.prefill, model.decode)
        self._wanted = self.wanted.replicas() | self._attached
        self._running = dict.fromkeys(self._wanted)  # These have a process, joined or not.
        self._changing: dict[str, tuple[str, str]] = {}  # (old name, new name), by incarnation
        self._failures: dict[str, str] = {}  # why each replica's last process did not start
        self._max_ranks = math.inf

    @property
    def replicas(self) -> dict[str, bool]:
        """Each running replica, and whether its process should be replaced if it ends."""
        return {name: name in self._wanted for name in self._running}

    @property
    def starting(self) -> list[StartingWorker]:
        """The wanted replicas that are not connected to the router."""
        connected = {
            worker.replica for worker in self._registry.connected.values() if worker.is_whole
        }
        return [
            StartingWorker(name, role, self._failures.get(name))
            for name, role in self._wanted.items()
            if name not in connected
        ]

    @property
    def failed_to_start(self) -> StartingWorker | None:
        return next((w for w in self.starting if w.failure and w.id not in self._attached), None)

    @property
    def is_changing(self) -> bool:
        return bool(self._changing) or self._running.keys() != self._wanted.keys()

    @property
    def is_settled(self) -> bool:
        """Attached servers come and go by themselves, so scaling does not wait for them."""
        names = self._running.keys() - self._attached.keys()
        return not self.is_changing and all(map(self._is_ready, names))

    def needs_new_workers(self, counts: ReplicaCounts) -> bool:
        """Whether reaching `counts` takes new processes, and not only changes of role."""
        if self._can_change_roles:
            return sum(counts) > sum(self.wanted)
        return counts.prefill > self.wanted.prefill or counts.decode > self.wanted.decode

    def has_room_for(self, counts: ReplicaCounts) -> bool:
        return self._settings.ranks_of(counts) <= self._max_ranks

    def check_allowed(self, counts: ReplicaCounts) -> None:
        minimum, maximum = self._settings.worker_bounds
        if not maximum:
            raise InvalidRequestError(
                "this cluster has only attached servers, which kvrelay does not start or stop"
            )
        if not (0 <= counts.prefill <= MAX_WORKERS and 1 <= counts.decode <= MAX_WORKERS):
            raise InvalidRequestError(
                f"a role has at most {MAX_WORKERS} workers, and decode at least 1"
            )
        handoffs = {worker.capabilities.handoff for worker in self._registry.by_name.values()}
        if counts.prefill > self.wanted.prefill and handoffs == {"none"}:
            raise InvalidRequestError(
                "no worker here can take KV from a prefill worker. vLLM can do so only if it has"
                " nixl, and the cluster starts with a prefill worker"
            )
        if not minimum <= sum(counts) <= maximum:
            raise InvalidRequestError(
                f"this cluster takes {minimum} to {maximum} workers, not {sum(counts)}:"
                " --min-workers and --max-workers set that, at its start"
            )
        if not self.has_room_for(counts):
            raise InvalidRequestError(
                f"that takes {self._settings.ranks_of(counts)} ranks, and this machine has room for"
                f" {self._max_ranks}: start with --max-workers to have them share it"
            )

    def check_can_drain(self, worker: WorkerInfo) -> None:
        """The last decode worker must stay while new workers are failing to start."""
        if self._is_last_decode(worker) and (other := self.failed_to_start):
            raise InvalidRequestError(
                f"{worker.replica} was not drained, as it is the last decode worker, and {other.id}"
                f" did not start: {other.failure}"
            )

    def scale(self, counts: ReplicaCounts, grace: float, now: float) -> None:
        if self.leads:
            log.warning("scaling to %d prefill and %d decode workers", *counts)
        self.wanted, self._wanted, self._grace = counts, counts.replicas() | self._attached, grace
        self.reconcile(now)

    def record_join(self, worker: WorkerInfo, now: float) -> None:
        """A worker whose stream broke before it was told to change role rejoins in its old role."""
        old, new = self._changing.pop(worker.incarnation, ("", ""))
        if worker.name == new:
            self._remove(old)
        self._failures.pop(worker.replica, None)
        self._running.setdefault(worker.replica)  # If it is no longer wanted, it is then drained.
        self.reconcile(now)

    def record_update(self, update: PoolUpdate, now: float) -> None:
        dead, self._max_ranks, self.leads = set(update.dead), update.max_ranks, update.leads
        self._changing = {who: names for who, names in self._changing.items() if who not in dead}
        self.reconcile(now)
        # The controller hears of a join late, so it may still list a worker that is now serving.
        failures = update.failures
        self._failures = {w.id: failures[w.id] for w in self.starting if w.id in failures}

    def reconcile(self, now: float) -> None:
        if self._running.keys() == self._wanted.keys():
            return
        changing = {name for names in self._changing.values() for name in names}
        missing = {
            name: role
            for name, role in self._wanted.items()
            if name not in self._running and name not in changing
        }
        for name in sorted(self._running.keys() - self._wanted.keys() - changing):
            ranks = self._registry.by_replica.get(name, [])
            worker = next((rank for rank in ranks if rank.state == "ready"), None)
            if all(rank.state == "lost" for rank in ranks):
                self._remove(name)
            elif self.leads and worker and not self._is_last_decode(worker):
                self._drainer.start(worker, self._reassign(worker, missing), self._grace, now)
        self._running |= dict.fromkeys(missing)

    def _is_last_decode(self, worker: WorkerInfo) -> bool:
        serving = (each for each in self._registry.ready["decode"] if each.is_whole)
        return {each.replica for each in serving} == {worker.replica}

    def _is_ready(self, replica: str) -> bool:
        ranks = self._registry.by_replica.get(replica, [])
        return bool(ranks) and ranks[0].is_whole and all(rank.state == "ready" for rank in ranks)

    def _reassign(self, worker: WorkerInfo, missing: dict[str, Role]) -> Exit | ChangeRole:
        for name, role in missing.items():
            if self._can_change_roles and role != worker.role:
                self._changing[worker.incarnation] = worker.name, name
                return ChangeRole(name, missing.pop(name))
        return Exit()

    def _remove(self, name: str) -> None:
        del self._running[name]
        self._registry.forget(name)
