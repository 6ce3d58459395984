"""Ray actors together with the processes that they run in, on this machine or another."""

import contextlib
import signal
from collections.abc import Iterable
from typing import Any, NamedTuple

import ray
from ray._private import state
from ray.exceptions import ActorDiedError, RayError, RayTaskError
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from kvrelay.pids import ProcessHandle, kill_and_wait
from relay_protocol.errors import KvRelayError, UnavailableError

_DIED = "its process died, as one does that crashes, is killed or runs out of memory"

_kill_remotely: Any = ray.remote(num_cpus=0, max_retries=0)(kill_and_wait)


class ActorRecord(NamedTuple):
    """What a later controller needs to find an actor, and to be sure of its end."""

    name: str
    node: str = ""
    pid: ProcessHandle | None = None


class GroupRecord(NamedTuple):
    actors: tuple[ActorRecord, ...]
    placement: str | None = None  # the name of its placement group


class ActorProcess:
    """An actor and its process. Only the end of the process proves that the actor is dead.

    Ray's word is not enough, as Ray calls an actor dead when it merely stops answering. The
    exception is a machine that Ray has given up, which cannot be asked. If that machine is only cut
    off, its KV writes arrive over a network, and a receiver stops them by retiring its NIXL agent.
    """

    def __init__(self, record: ActorRecord, actor: Any) -> None:
        """`actor` is None if it has died."""
        self.actor = actor
        self.location = actor.locate.remote() if actor and not record.pid else None
        self._name, self._node, self._pid = record
        self._remote_kill: Any = None  # the task that kills a process on another machine

    @classmethod
    def start(cls, kind: type, name: str, *args: object, **options: object) -> "ActorProcess":
        """The actor outlives this process."""
        return cls(ActorRecord(name), start_detached(kind, name, *args, **options))

    @classmethod
    def adopt(cls, record: ActorRecord) -> "ActorProcess":
        return cls(record, find_actor(record.name))

    @property
    def record(self) -> ActorRecord:
        return ActorRecord(self._name, self._node, self._pid)

    def poll_started(self) -> bool:
        """Whether Ray has started the actor. When it has, its node and pid are recorded."""
        if self._pid is None and self.location and is_done(self.location):
            with contextlib.suppress(KvRelayError):
                self._node, self._pid = get(self.location)
        return self._pid is not None

    def kill(self) -> None:
        self.poll_started()
        if self._pid and self._node == own_node():
            self._pid.signal(signal.SIGKILL)
        elif self._pid:
            on_its_node = _kill_remotely.options(scheduling_strategy=on_node(self._node))
            self._remote_kill = on_its_node.remote(self._pid)
        if self.actor:
            ray.kill(self.actor)

    def has_ended(self) -> bool:
        """Whether the process has exited. Call this only after `kill`."""
        if self._remote_kill is None:
            return self._pid is None or self._pid.has_ended()
        if not is_node_alive(self._node):
            return True
        if not is_done(self._remote_kill):
            return False
        try:
            get(self._remote_kill)
        except KvRelayError:
            self.kill()
            return False
        return True


class ActorGroup:
    """The processes that start and end together: a router's one, or a worker's ranks."""

    def __init__(self, processes: list[ActorProcess], placement: str | None = None) -> None:
        self.processes, self._placement = processes, placement
        self.actor = processes[0].actor

    @classmethod
    def place(
        cls, kind: type, name: str, dp: int, tp: int, share: dict[str, float], **options: object
    ) -> "ActorGroup":
        """Start `dp` sets of `tp` actors, each with this `share`. A set stays on one machine.

        Ray uses as few machines as it can, and its autoscaler sees any unmet demand.
        """
        bundle = {resource: amount * tp for resource, amount in share.items()}
        group = ray.util.placement_group([bundle] * dp, "PACK", name, "detached")
        options["num_gpus"] = share.get("GPU", 0)
        slots = {
            rank: PlacementGroupSchedulingStrategy(group, rank // tp) for rank in range(dp * tp)
        }
        processes = [
            ActorProcess.start(kind, f"{name}/{rank}", scheduling_strategy=slot, **options)
            for rank, slot in slots.items()
        ]
        return cls(processes, name)

    @classmethod
    def adopt(cls, record: GroupRecord) -> "ActorGroup":
        return cls(list(map(ActorProcess.adopt, record.actors)), record.placement)

    @property
    def record(self) -> GroupRecord:
        return GroupRecord(tuple(each.record for each in self.processes), self._placement)

    @property
    def is_whole(self) -> bool:
        """False if one of its actors had died by the time it was adopted."""
        return all(each.actor is not None for each in self.processes)

    def poll_started(self) -> bool:
        return all([each.poll_started() for each in self.processes])  # noqa: C419 (polls them all)

    def kill(self) -> None:
        for process in self.processes:
            process.kill()
        if self._placement is not None:
            _remove_placement(self._placement)
            self._placement = None

    def has_ended(self) -> bool:
        return all(process.has_ended() for process in self.processes)


def start_detached(kind: type, name: str, *args: object, **options: object) -> Any:
    remote: Any = ray.remote(kind)
    # Ray would keep a record of every poll, and grow by about 40 MB an hour.
    fixed = {"name": name, "lifetime": "detached", "num_cpus": 0, "enable_task_events": False}
    return remote.options(**fixed, **options).remote(*args)


def find_actor(name: str) -> Any:
    """The live actor of this name in the cluster's namespace, or None."""
    try:
        return ray.get_actor(name)
    except ValueError:
        return None


def end_all_but(groups: Iterable[GroupRecord], *others: str) -> None:
    """End every actor and placement group in the cluster's namespace, but for those given."""
    kept = {name for g in groups for name in (g.placement, *(actor.name for actor in g.actors))}
    for name in set(ray.util.list_named_actors()) - kept - set(others):
        if actor := find_actor(name):
            ray.kill(actor)
    for group in ray.util.placement_group_table().values():
        if group["state"] != "REMOVED" and group["name"] and group["name"] not in kept:
            _remove_placement(group["name"])


def _remove_placement(name: str) -> None:
    with contextlib.suppress(ValueError):  # It is gone, or is in another cluster's namespace.
        ray.util.remove_placement_group(ray.util.get_placement_group(name))


def live_nodes() -> list[str]:
    return [each["NodeID"] for each in ray.nodes() if each["Alive"]]  # type: ignore[no-untyped-call]


def free_on_each_node(resource: str) -> list[float]:
    nodes = state.available_resources_per_node()  # type: ignore[no-untyped-call]
    return [float(free.get(resource, 0)) for free in nodes.values()]


def own_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def own_address() -> str:
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


def is_node_alive(node: str) -> bool:
    return node in live_nodes()


def largest_node(resource: str) -> float:
    """The most of a resource that any one live machine has, whether it is free or not."""
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return float(max((n["Resources"].get(resource, 0) for n in nodes if n["Alive"]), default=0))


def on_node(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def is_done(call: Any) -> bool:
    return bool(ray.wait([call], timeout=0)[0])


def get(call: Any) -> Any:
    """An actor's result, or its error without Ray's wrapping. The error's last line sums it up."""
    try:
        return ray.get(call)
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, KvRelayError):
            raise error.cause from None
        died = f"\n{_DIED}" if isinstance(error, ActorDiedError) else ""
        raise UnavailableError(f"{error}{died}") from None
