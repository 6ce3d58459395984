"""Supervisors, each of which keeps one thing running: a router, or one replica's worker.

Timeouts are counted in ticks and not in seconds, so that a pause of this process kills nothing.
"""

import logging
import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, Protocol

from kvrelay.controller.resources import explain_placement_wait, ray_bundle
from kvrelay.controller.state import ProcessRecord
from kvrelay.ray_backend.actors import NEVER_RAN, AdapterActor, RankActor, ReplicaSpec
from kvrelay.ray_backend.processes import ActorGroup, ActorProcess, get, is_done, on_node, own_node
from relay_protocol.control import PoolStatus
from relay_protocol.errors import KvRelayError, UnavailableError
from relay_protocol.logs import fields

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25
DRAINED, _NOT_NEEDED = "it was drained", "it is not needed"
_MAX_BACKOFF_S = 10.0
_STABLE_S = 5.0  # A process that was healthy for this long is not in a crash loop.
# Serving occupies one of an actor's threads for good, and an adopting controller's wait another.
_THREADS = {"max_concurrency": 3}
# A router that is behind is also slow to let workers rejoin. So when its status arrives late, the
# tick counts for only this much of a worker's timeout.
_LATE_TICK_WEIGHT = 0.125


class Supervisor(ABC):
    """Kills a failed process, waits until it has exited, and starts another, with backoff."""

    process: ActorGroup
    is_placed: bool  # whether Ray has started the process
    has_exited: bool  # whether the process was killed, and is known to have ended

    def __init__(self, name: str, adopted: ProcessRecord | None = None) -> None:
        self.name = name
        self.restarts = adopted.restarts if adopted else 0
        self._should_restart = True
        self._backoff = 0.0
        self._start(adopted)
        if adopted and not (adopted.is_up and self.process.is_whole):
            self._kill("it ended while the controller was restarting")

    @property
    def record(self) -> ProcessRecord:
        return ProcessRecord(self.name, self.process.record, self.is_up, self.restarts)

    def tick(self, is_starting: bool = False) -> None:
        """While the cluster is starting, a process that fails is an error, and is not replaced."""
        self.is_placed = self.process.poll_started()
        if self._restart_at is None:
            try:
                cause = self._check_health()
                if is_starting and cause == DRAINED:
                    raise UnavailableError(f"{self.name} stopped while starting")
            except KvRelayError as error:
                if is_starting:
                    raise
                cause = str(error)
            if cause is not None:
                self._kill(cause)
        elif self.has_exited or self.process.has_ended():
            self.has_exited = True
            self._on_exit()
            if self._should_restart and time.monotonic() >= self._restart_at:
                self.restarts += 1
                self._start()

    def stop(self) -> None:
        self._should_restart = False
        if self.is_up:
            self._kill(_NOT_NEEDED)

    @property
    def is_up(self) -> bool:
        return self._restart_at is None

    @abstractmethod
    def _create_actors(self) -> ActorGroup: ...

    @abstractmethod
    def _check_health(self) -> str | None:
        """Return or raise the reason why the process must be replaced. None means it is healthy."""

    def _on_exit(self) -> None:  # noqa: B027
        """Called at least once after each process has exited."""

    def _start(self, adopted: ProcessRecord | None = None) -> None:
        self._restart_at: float | None = None
        self._healthy_ticks, self._unhealthy_ticks = 0, 0.0
        self.is_placed = self.has_exited = False
        self.process = ActorGroup.adopt(adopted.group) if adopted else self._create_actors()

    def _kill(self, cause: str) -> None:
        if self._healthy_ticks * TICK_SECONDS >= _STABLE_S:
            self._backoff = 0.0
        if self._should_restart:
            details = fields(cause=cause, restart_in=self._backoff)
            level = logging.WARNING if cause == DRAINED else logging.ERROR
            log.log(level, "%s stopped", self.name, extra=details)
        elif cause not in (DRAINED, _NOT_NEEDED):
            log.error("%s stopped", self.name, extra=fields(cause=cause))
        self.process.kill()
        self._restart_at = time.monotonic() + self._backoff
        self._backoff = min(max(2 * self._backoff, TICK_SECONDS), _MAX_BACKOFF_S)

    def _record_health(self, healthy: bool, weight: float = 1.0) -> float:
        """Count this tick, and return the seconds for which the process has been unhealthy."""
        self._healthy_ticks += healthy
        self._unhealthy_ticks = 0 if healthy else self._unhealthy_ticks + weight
        return self._unhealthy_ticks * TICK_SECONDS


class PoolWatch(Protocol):
    """What the routers say of a worker's pool."""

    status: PoolStatus | None  # None unless one arrived in the last tick
    is_late: bool  # whether that status took more than one tick

    def report_dead(self, incarnation: str) -> None: ...
    def attach_key(self, replica: str) -> str | None: ...
    def warn(self, message: str) -> None: ...


class WorkerSupervisor(Supervisor):
    """A worker that every router has lost gets a second `--worker-timeout` to rejoin."""

    _reported_wait: str  # the last reason given for why Ray has not started the worker

    def __init__(
        self, spec: ReplicaSpec, pool: PoolWatch, adopted: ProcessRecord | None = None
    ) -> None:
        self._spec, self._pool = spec, pool
        self.start_failure: str | None = None  # why the last worker ended before it had joined
        self.incarnation = adopted.incarnation if adopted else ""
        # The second is whether any of this replica's workers has joined.
        self._joined = self._has_served = bool(adopted and adopted.has_joined)
        self._created_at, self._reported_wait = time.monotonic(), ""
        self._rank_calls: list[Any] = []
        super().__init__(spec.label, adopted)
        if adopted and self.is_up:
            self._rank_calls = [each.actor.wait.remote() for each in self.process.processes]

    @property
    def replica(self) -> str:
        return self._spec.name

    @property
    def record(self) -> ProcessRecord:
        own = super().record
        return own._replace(
            name=self.replica, incarnation=self.incarnation, has_joined=self._joined
        )

    def reassign(self, spec: ReplicaSpec, should_restart: bool) -> None:
        """Record which replica the worker now is. A change of role gives it a new one."""
        self._spec, self.name, self._should_restart = spec, spec.label, should_restart

    @property
    def overdue_placement(self) -> str | None:
        """A serving pool waits on for a machine that is only busy, but a new one gives up."""
        waited = time.monotonic() - self._created_at
        is_overdue = not self.is_placed and waited > self._spec.settings.worker.joining_timeout
        return f"Ray found no room for {self.replica} in {waited:.0f} s" if is_overdue else None

    def _why_returned(self) -> str | None:
        """Why any rank has stopped serving. If a rank has failed, its error is raised."""
        results = [get(call) for call in self._rank_calls if is_done(call)]
        return NEVER_RAN if NEVER_RAN in results else DRAINED if results else None

    def _report_placement(self) -> None:
        """Say why Ray has not started the worker, once for each reason. Raise if Ray never can."""
        if not self.is_placed:
            reason = explain_placement_wait(self._spec, time.monotonic() - self._created_at)
            if reason is not None and reason != self._reported_wait:
                self._reported_wait = reason
                self._pool.warn(reason)

    def _create_actors(self) -> ActorGroup:
        spec, self._joined = self._spec, False
        self._created_at, self._reported_wait = time.monotonic(), ""
        name = self.incarnation = f"{spec.name}-{secrets.token_hex(6)}"
        bundle = ray_bundle(spec.resources, spec.settings)
        # Passing `location` makes Ray begin the serving call only once the actor's pid is known.
        if spec.url:
            here = on_node(own_node())  # A URL such as localhost means the user's own machine.
            adapter = ActorProcess.start(AdapterActor, name, scheduling_strategy=here, **_THREADS)
            key, run = self._pool.attach_key(spec.name), adapter.actor.run_attached.remote
            self._rank_calls = [run(spec, name, adapter.location, key, self._has_served)]
            return ActorGroup([adapter])
        if spec.settings.worker.engine == "vllm":  # vLLM starts its own ranks.
            whole = {kind: amount * spec.ranks for kind, amount in bundle.items()}
            group = ActorGroup.place(AdapterActor, name, 1, 1, whole, **_THREADS)
            self._rank_calls = [
                group.actor.run_vllm.remote(spec, name, group.processes[0].location)
            ]
            return group
        group = ActorGroup.place(RankActor, name, spec.dp, spec.tp, bundle, **_THREADS)
        self._rank_calls = [
            each.actor.run_rank.remote(spec, name, each.location, rank)
            for rank, each in enumerate(group.processes)
        ]
        return group

    def _check_health(self) -> str | None:
        if cause := self._why_returned():
            return cause
        self._report_placement()
        if (status := self._pool.status) is None or not self.is_placed:
            return None
        presence, settings = status.presence.get(self.incarnation), self._spec.settings.worker
        if presence is not None and not self._joined:
            self._joined, self._has_served, self.start_failure = True, True, None
            self._unhealthy_ticks = 0  # It may have left again, and its start is no part of that.
        weight = _LATE_TICK_WEIGHT if self._pool.is_late else 1.0
        absent_s = self._record_health(presence is not None and presence.attached, weight)
        if not self._joined:
            return "it did not join" if absent_s > settings.joining_timeout else None
        return "it is frozen or cut off" if absent_s > settings.worker_timeout else None

    def _kill(self, cause: str) -> None:
        # The log gets a crash's whole traceback, and users get its last line.
        is_blameless = self._joined or cause == NEVER_RAN
        self.start_failure = None if is_blameless else cause.strip().rpartition("\n")[2]
        super()._kill(cause)

    def _on_exit(self) -> None:
        self._pool.report_dead(self.incarnation)
