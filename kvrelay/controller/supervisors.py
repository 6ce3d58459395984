"""Supervisors, each of which keeps one thing running: the router, or one replica's worker.

Timeouts are counted in ticks and not in seconds, so that a pause of this process kills nothing.
"""

import logging
import secrets
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any

from engine_adapter.urls import api_key_for
from kvrelay.controller.preflight import ModelFiles
from kvrelay.controller.resources import explain_placement_wait, ray_bundle
from kvrelay.ray_backend.actors import AdapterActor, RankActor, ReplicaSpec, RouterActor
from kvrelay.ray_backend.processes import ActorGroup, ActorProcess, get, is_done, on_node, own_node
from relay_protocol.errors import KvRelayError
from relay_protocol.link import ControllerUpdate, RouterStatus
from relay_protocol.logs import fields
from relay_protocol.settings import Settings

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25
DRAINED, _NOT_NEEDED = "it was drained", "it is not needed"
_MAX_BACKOFF_S = 10.0
_STABLE_S = 5.0  # A process that was healthy for this long is not in a crash loop.
_ROUTER_TIMEOUT_FACTOR = 3  # Killing the router fails every open request, so it gets longer.
_MAX_DEAD_INCARNATIONS = 256
# A router that is behind is also slow to let workers rejoin. So when its status arrives late, the
# tick counts for only this much of a worker's timeout.
_LATE_TICK_WEIGHT = 0.125


class Supervisor(ABC):
    """Kills a failed process, waits until it has exited, and starts another, with backoff."""

    process: ActorGroup
    is_placed: bool  # whether Ray has started the process
    has_exited: bool  # whether the process was killed, and is known to have ended

    def __init__(self, name: str) -> None:
        self.name = name
        self._should_restart = True
        self._backoff = 0.0
        self._start()

    def tick(self) -> None:
        self.is_placed = self.process.poll_started()
        if self._restart_at is None:
            try:
                cause = self._check_health()
            except KvRelayError as error:
                cause = str(error)
            if cause is not None:
                self._kill(cause)
        elif self.has_exited or self.process.has_ended():
            self.has_exited = True
            self._on_exit()
            if self._should_restart and time.monotonic() >= self._restart_at:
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

    def _start(self) -> None:
        self._restart_at: float | None = None
        self._healthy_ticks, self._unhealthy_ticks = 0, 0.0
        self.is_placed = self.has_exited = False
        self.process = self._create_actors()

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


class RouterSupervisor(Supervisor):
    """Polls the router: each call carries a `ControllerUpdate`, and returns a `RouterStatus`.

    A busy router still answers, with None. A restarted router listens where the first one did.
    """

    def __init__(self, settings: Settings, files: ModelFiles, max_ranks: float) -> None:
        self._settings, self._files, self._max_ranks = settings, files, max_ranks
        self._dead: deque[str] = deque(maxlen=_MAX_DEAD_INCARNATIONS)
        self._start_failures: dict[str, str] = {}
        self._draining = False
        self.address: Any = None
        super().__init__("the router")
        self.address = self.process.actor.link_address.remote()

    def wait_until_listening(self) -> None:
        """Wait for the first router's API servers, and raise if they cannot start."""
        self.ports = ports = get(self._call)
        self.address = get(self.address)
        self._settings = self._settings.replace(http_port=ports.http, grpc_port=ports.grpc)

    def report_dead(self, incarnation: str) -> None:
        if incarnation not in self._dead:
            self._dead.append(incarnation)

    def report_start_failures(self, by_replica: dict[str, str]) -> None:
        self._start_failures = by_replica

    def drain(self) -> None:
        self._draining = True

    @property
    def is_drained(self) -> bool:
        return self.status.drained if self.status else self._draining and not self.is_up

    def _create_actors(self) -> ActorGroup:
        here = on_node(own_node())  # Users look for the API servers on this machine.
        router = ActorProcess(RouterActor, self._settings, self.address, scheduling_strategy=here)
        self._call = router.actor.open.remote(self._files)
        self.status: RouterStatus | None = None  # None unless one arrived in the last tick
        self.is_late = False  # whether that status took more than one tick
        return ActorGroup([router])

    def _check_health(self) -> str | None:
        self.is_late = self.status is None
        self.status, answered = None, is_done(self._call)
        if answered:
            answer = get(self._call)
            if isinstance(answer, RouterStatus):
                self.status, (prefill, decode) = answer, answer.counts
                self._draining |= answer.draining
                settings = self._settings.with_levers(answer.levers)
                self._settings = settings.replace(prefill=prefill, decode=decode)
            dead, failures = list(self._dead), self._start_failures
            update = ControllerUpdate(dead, failures, self._max_ranks, self._draining)
            self._call = self.process.actor.poll.remote(update)
        limit = _ROUTER_TIMEOUT_FACTOR * self._settings.worker.worker_timeout
        if not self._healthy_ticks:
            limit += self._settings.worker.step_timeout  # It is still loading the tokenizer.
        return "it did not answer" if self._record_health(answered) > limit else None


class WorkerSupervisor(Supervisor):
    """A worker that the router has lost gets a second `--worker-timeout` to rejoin with its KV."""

    _reported_wait: str  # the last reason given for why Ray has not started the worker

    def __init__(self, spec: ReplicaSpec, router: RouterSupervisor) -> None:
        self._spec, self._router = spec, router
        self.start_failure: str | None = None  # why the last worker ended before it had joined
        self._has_served = False  # whether any of this replica's workers has joined
        super().__init__(spec.name)

    def reassign(self, spec: ReplicaSpec, should_restart: bool) -> None:
        """Record which replica the worker now is. A change of role gives it a new one."""
        self._spec, self.name, self._should_restart = spec, spec.name, should_restart

    def has_returned(self) -> bool:
        """Whether any rank has stopped serving. If a rank has failed, its error is raised."""
        return bool([get(call) for call in self._rank_calls if is_done(call)])

    def report_placement(self, warn: Callable[[str], None]) -> None:
        """Say why Ray has not started the worker, once for each reason. Raise if Ray never can."""
        if not self.process.poll_started():
            reason = explain_placement_wait(self._spec, time.monotonic() - self._created_at)
            if reason is not None and reason != self._reported_wait:
                self._reported_wait = reason
                warn(reason)

    def _create_actors(self) -> ActorGroup:
        spec, self._joined = self._spec, False
        self._created_at, self._reported_wait = time.monotonic(), ""
        self.incarnation = f"{spec.name}-{secrets.token_hex(6)}"
        bundle = ray_bundle(spec.resources, spec.settings)
        # Serving occupies one of an actor's threads for good, so each actor has two. Passing
        # `location` makes Ray begin the serving call only once the actor's pid is known.
        args = spec, self.incarnation, self._router.address
        if spec.url:
            here = on_node(own_node())  # A URL such as localhost means the user's own machine.
            adapter = ActorProcess(AdapterActor, scheduling_strategy=here, max_concurrency=2)
            key, run = api_key_for(spec.name), adapter.actor.run_attached.remote
            self._rank_calls = [run(*args, adapter.location, key, self._has_served)]
            return ActorGroup([adapter])
        if spec.settings.worker.engine == "vllm":  # vLLM starts its own ranks.
            whole = {kind: amount * spec.ranks for kind, amount in bundle.items()}
            group = ActorGroup.on_one_machine(AdapterActor, 1, whole, max_concurrency=2)
            self._rank_calls = [group.actor.run_vllm.remote(*args, group.processes[0].location)]
            return group
        group = ActorGroup.on_one_machine(RankActor, spec.ranks, bundle, max_concurrency=2)
        first, *others = group.processes
        self._rank_calls = [first.actor.run_first_rank.remote(*args, first.location)]
        for rank, other in enumerate(others, 1):
            self._rank_calls.append(other.actor.run_other_rank.remote(*args, other.location, rank))
        return group

    def _check_health(self) -> str | None:
        if self.has_returned():
            return DRAINED
        self.report_placement(log.warning)
        if (status := self._router.status) is None or not self.is_placed:
            return None
        presence, settings = status.presence.get(self.incarnation), self._spec.settings.worker
        if presence is not None and not self._joined:
            self._joined, self._has_served, self.start_failure = True, True, None
            self._unhealthy_ticks = 0  # It may have left again, and its start is no part of that.
        weight = _LATE_TICK_WEIGHT if self._router.is_late else 1.0
        absent_s = self._record_health(presence is not None and presence.attached, weight)
        if not self._joined:
            return "it did not join" if absent_s > settings.joining_timeout else None
        return "it is frozen or cut off" if absent_s > settings.worker_timeout else None

    def _kill(self, cause: str) -> None:
        # The log gets a crash's whole traceback, and users get its last line.
        self.start_failure = None if self._joined else cause.strip().rpartition("\n")[2]
        super()._kill(cause)

    def _on_exit(self) -> None:
        self._router.report_dead(self.incarnation)
