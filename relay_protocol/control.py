"""What the controller and a router tell each other, several times a second.

A *pool* is one revision of one model, with its own workers and settings. KV never crosses pools.
"""

from typing import Protocol, Self

from msgspec import Struct, structs

from relay_protocol.keys import Tenant
from relay_protocol.requests import Adapter
from relay_protocol.settings import Levers, ServerSettings, Settings
from relay_protocol.views import PoolState, ProcessView

Version = tuple[int, int]  # a count of changes, and who made the last, which settles ties
BY_CONTROLLER = -1  # as the maker of a change. Each router has its index.


class PoolTargets(Struct, frozen=True):
    """What any router may change. Routers and the controller each keep the newest that they see."""

    counts: tuple[int, int]  # prefill and decode workers
    grace: float  # the seconds that a surplus worker's requests get to finish
    levers: Levers
    counts_version: Version = (0, 0)
    levers_version: Version = (0, 0)

    @classmethod
    def of(cls, settings: Settings) -> Self:
        counts = settings.model.prefill, settings.model.decode
        return cls(counts, settings.server.drain_timeout, settings.levers)

    def with_counts(self, counts: tuple[int, int], grace: float, maker: int) -> Self:
        version = self.counts_version[0] + 1, maker
        return structs.replace(self, counts=counts, grace=grace, counts_version=version)

    def with_levers(self, levers: Levers, maker: int) -> Self:
        version = self.levers_version[0] + 1, maker
        return structs.replace(self, levers=levers, levers_version=version)

    def with_newer_levers(self, other: Self) -> Self:
        newer = max(self, other, key=lambda each: each.levers_version)
        return structs.replace(self, levers=newer.levers, levers_version=newer.levers_version)

    def merged(self, other: Self) -> Self:
        if other.counts_version > self.counts_version:
            return other.with_newer_levers(self)
        return self.with_newer_levers(other)


class PoolSpec(Struct, frozen=True, kw_only=True):
    id: str
    settings: Settings
    folder: str  # on the controller's machine. Others may have to download the `commit`.
    commit: str | None = None
    revision: str = ""
    state: PoolState = "serving"
    is_rolling: bool = False  # A rollout sets its counts, so nothing else may.
    adapters: dict[str, Adapter] = {}  # by name. Each has been checked against this revision.

    @property
    def names(self) -> list[str]:
        """All that a caller may ask for it by."""
        return [*self.settings.model.names, *self.adapters]


class OperationStatus(Struct, frozen=True):
    """How far the controller has got with adding, removing or replacing a model."""

    steps: list[str] = []
    is_done: bool = False
    error: str | None = None


class RouterPeer(Struct, frozen=True):
    view: ProcessView
    target: str  # of its link server
    is_listening: bool  # Its API servers are open.


class ClusterSpec(Struct, frozen=True, kw_only=True):
    """The desired state, as far as the routers need it."""

    id: str = ""
    server: ServerSettings
    secret: str  # It authenticates the links, and salts the tenants' hashes.
    pools: list[PoolSpec]  # The first is the default model's.
    tenants: dict[bytes, Tenant] | None = None  # by key digest. None means that no key is needed.
    routers: dict[int, RouterPeer] = {}
    controller: ProcessView | None = None
    operations: dict[str, OperationStatus] = {}
    warnings: list[str] = []


class PoolUpdate(Struct, frozen=True):
    dead: list[str]  # incarnations whose processes are known to have ended
    failures: dict[str, str]  # why each replica's last process ended before it joined
    max_ranks: float  # the most that the machines have room for
    targets: PoolTargets | None = None
    leads: bool = True  # The router that leads drains surplus workers, and runs the planner.


class ControllerUpdate(Struct, frozen=True):
    pools: dict[str, PoolUpdate]
    spec: ClusterSpec | None = None  # only if it has changed
    drain: bool = False  # Start draining the whole cluster.
    epoch: int = 0  # Each controller has a higher one than the last.


class WorkerPresence(Struct, frozen=True):
    worker: str  # The name changes with the role.
    attached: bool


class PoolStatus(Struct, frozen=True, kw_only=True):
    presence: dict[str, WorkerPresence]  # by each worker's latest incarnation
    replicas: dict[str, bool]  # workers that should run, and whether to replace each if it ends
    targets: PoolTargets
    is_settled: bool = False  # It has exactly the workers that `targets` asks for, all ready.
    state: PoolState = "serving"
    is_idle: bool = False  # No call or reservation is using it.
    has_answered: bool = False  # A starting pool's workers have passed their check.
    wrong_answer: str | None = None  # why they have not
    adapters: dict[str, int] = {}  # the key of each that the router serves, by name


class RouterStatus(Struct, frozen=True, kw_only=True):
    pools: dict[str, PoolStatus]
    draining: bool = False
    drained: bool = False


class ControllerApi(Protocol):
    """What a router asks of the controller. Each call blocks, and may raise a `KvRelayError`."""

    def check_files(self, pool: str) -> None:
        """Raise if a worker started now could not serve beside the pool's running workers."""

    # These begin an operation, which `ClusterSpec.operations` then follows. A call that is repeated
    # with the same `operation` changes nothing.

    def add_model(self, operation: str, settings: dict[str, object]) -> None: ...
    def remove_model(self, operation: str, name: str) -> None: ...
    def roll_out(self, operation: str, name: str, model: str, revision: str | None) -> None: ...
    def load_adapter(
        self, operation: str, model: str, name: str, source: str, replace: bool
    ) -> None: ...
    def unload_adapter(self, operation: str, name: str) -> None: ...
