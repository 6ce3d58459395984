"""The cluster's state, as the APIs report it."""

from typing import Literal

from msgspec import Struct, field, structs

from relay_protocol.requests import Path
from relay_protocol.settings import Levers, StepLimits
from relay_protocol.step_time import StepTime

Role = Literal["prefill", "decode"]
State = Literal["ready", "resting", "draining", "lost"]
PoolState = Literal["starting", "serving", "retiring"]
ATTACHED = "attached"  # the device of a worker that fronts an `--attach` server


class Blocks(Struct, frozen=True):
    total: int = 0
    in_use: int = 0  # held by requests
    cached: int = 0  # unused, and kept as prefix cache
    quarantined: int = 0  # A late write may still reach these.
    host: int = 0  # This and `disk` count swapped blocks, which are not part of `total`.
    disk: int = 0


class WorkerLoad(Struct, frozen=True):
    """A worker's own count of its work."""

    blocks: Blocks = field(default_factory=Blocks)
    waiting: int = 0
    prefilling: int = 0
    decoding: int = 0
    swapped: int = 0  # waiting sequences that were preempted
    transfers: int = 0
    steps: int = 0  # This and the fields below count from the worker's start.
    preemptions: int = 0
    sent_bytes: int = 0
    send_seconds: float = 0.0  # time with a write under way
    mismatches: int = 0  # writes to it that failed their checksum
    generated: int = 0  # tokens
    drafted: int = 0  # tokens that it has verified
    accepted: int = 0
    restored: int = 0  # blocks, from the swap
    states: Blocks = Blocks()  # the state slots, if the model has recurrent state
    adapter_loads: int = 0
    encoded_images: int = 0
    encoded_tokens: int = 0  # of those images
    encode_seconds: float = 0.0
    pages: int = 0  # the slots of the swap that paged sequences hold now


class ExpertLayer(Struct, frozen=True):
    tokens: list[int]  # by expert, since the worker started


class ExpertLoad(Struct, frozen=True):
    """How many tokens were routed to each of the experts that a data-parallel rank holds."""

    first: int  # the number of the first of those experts
    layers: list[ExpertLayer]


class Profile(Struct, frozen=True, kw_only=True):
    """All that the simulator needs to stand in for a worker."""

    device: str
    step: StepTime
    link_bytes_per_second: float
    kv_bytes_per_token: int
    kv_tokens: int  # the pool's capacity
    max_context: int
    limits: StepLimits
    # The next two are as in `KvFormat`. The two `kv_` fields count a token once for each group.
    windows: tuple[int, ...] = (0,)
    state_bytes: int = 0
    states: int = 0  # slots
    # The worker's shape. A profile that was saved without one has sizes of 0.
    tp: int = 0
    dp: int = 0
    shares_experts: bool = False
    # `step` is for the worker's own cores. It had this many times as many when others were idle.
    core_multiple: float = 1.0


class Machine(Struct, frozen=True):
    """Where a worker runs, as its first rank sees it."""

    address: str = "127.0.0.1"
    software: str = ""  # names and versions
    net_devices: str = ""  # the devices that NIXL may use
    rdma: bool = False  # One of those devices supports RDMA.
    net_bytes_per_second: float = 0.0  # of the fastest device, or 0 if unknown


class Link(Struct, frozen=True):
    peer: str
    transport: str  # shared-memory, cuda-ipc, rdma or tcp; or unknown, if it has never passed
    fault: str | None = None  # why it failed its self-check, and so carries no blocks


class SelfCheck(Struct, frozen=True):
    """What a worker found when it compared its fast paths with plain torch."""

    paths: dict[str, str] = {}  # the implementation in use for each part of the engine
    fallbacks: list[str] = []  # why any part is not on its fastest path
    seconds: float = 0.0  # On a GPU, this includes compiling the kernels.

    def summary(self) -> str:
        """Such as "triton for norm, rope; full graphs for decode steps"."""
        parts: dict[str, list[str]] = {}
        for part, path in sorted(self.paths.items()):
            parts.setdefault(path, []).append(part)
        return "; ".join(f"{path} for {', '.join(names)}" for path, names in parts.items())


class Capabilities(Struct, frozen=True, kw_only=True):
    """What a worker's engine can do. The defaults describe kvrelay's own engine."""

    engine: str = "kvrelay"  # its name, as errors and views show it
    # How a remote prompt's KV moves: prefill writes it in `push`, and decode reads it in `pull`.
    handoff: Literal["push", "pull", "none"] = "push"
    kv_events: bool = True  # Without them, the router estimates the cache from its own routes.
    prefix_fetch: bool = True
    exact_resume: bool = True  # A sampled reply stays the same when it moves to another worker.
    # kvrelay schedules the steps. It then times each one, and slices prompts to --itl-target.
    own_scheduler: bool = True
    unsupported_options: list[str] = []  # The router refuses a request that uses one of these.


class WorkerView(Struct, frozen=True, kw_only=True):
    id: str
    role: Role
    state: State
    pid: int
    incarnation: str
    device: str
    requests: int  # booked by the router
    booked_tokens: int
    booked_blocks: int
    blocks: Blocks
    waiting: int
    prefilling: int
    decoding: int
    transfers: int
    steps: int
    preemptions: int
    sent_bytes: int
    send_seconds: float
    profile: Profile | None = None  # once it has run a step
    mismatches: int = 0
    ranks: int = 1
    machine: Machine = Machine()
    links: list[Link] = []  # to the workers that it writes to
    swapped: int = 0
    generated: int = 0
    drafted: int = 0
    accepted: int = 0
    restored: int = 0
    tokens_per_second: float = 0.0  # over the last second or two
    restarts: int = 0  # processes that have served under its name before this one
    self_check: SelfCheck = SelfCheck()
    capabilities: Capabilities = Capabilities()
    states: Blocks = Blocks()
    model: str = ""
    revision: str = ""
    pool: str = ""  # as in `ModelView`. Workers' ids repeat from pool to pool.
    adapter_loads: int = 0
    encoded_images: int = 0
    encoded_tokens: int = 0
    encode_seconds: float = 0.0
    dp_rank: int = 0  # Each of a worker's data-parallel ranks has a view of its own.
    dp_ranks: int = 1
    experts: ExpertLoad | None = None  # under expert parallelism
    pages: int = 0


class StartingWorker(Struct, frozen=True):
    """A worker that the cluster should have, and whose process has not joined yet."""

    id: str
    role: Role
    failure: str | None = None  # why its last process ended before it could join
    model: str = ""
    revision: str = ""
    pool: str = ""


class ModelView(Struct, frozen=True, kw_only=True):
    """One revision of one model, with its own workers. A rollout has two under one name."""

    pool: str  # its id
    name: str
    aliases: list[str]
    source: str  # a Hugging Face name, or a folder
    revision: str
    state: PoolState
    ready: bool
    in_flight: int
    max_context: int
    wanted_prefill: int
    wanted_decode: int
    adapters: list[str] = []  # the names of its LoRA adapters


class ProcessView(Struct, frozen=True):
    """A router, or the controller."""

    id: str
    pid: int
    address: str  # of its machine
    incarnation: str = ""  # new at every start
    restarts: int = 0


class ClusterView(Struct, frozen=True, kw_only=True):
    """The lists and `in_flight` cover every model in view. The rest describes the first."""

    model: str
    ready: bool
    in_flight: int
    max_context: int  # prompt and output together
    workers: list[WorkerView]
    dtype: str = ""  # of the KV
    wanted_prefill: int = 0  # workers, once any scaling is done
    wanted_decode: int = 0
    levers: Levers | None = None
    starting: list[StartingWorker] = []
    deterministic: bool = False
    id: str = ""  # the cluster's, which is new each time that one is started
    models: list[ModelView] = []
    routers: list[ProcessView] = []  # those that are serving
    controller: ProcessView | None = None
    warnings: list[str] = []  # what an operator should put right, such as a bad file of keys

    @property
    def clean(self) -> bool:
        """No request, block, transfer or booking is left."""
        return self.in_flight == 0 and not any(
            w.blocks.in_use
            or w.blocks.quarantined
            or w.states.in_use
            or w.states.quarantined
            or w.pages
            or w.transfers
            or w.requests
            or w.booked_tokens
            or w.booked_blocks
            for w in self.workers
        )


def views_by_model(view: ClusterView) -> list[ClusterView]:
    """A view of each of the `models`. Two revisions of one are told apart in `model`."""
    if len(view.models) < 2:
        return [view]
    names = [each.name for each in view.models]
    return [
        structs.replace(
            view,
            model=each.name if names.count(each.name) == 1 else f"{each.name} at {each.revision}",
            ready=each.ready,
            in_flight=each.in_flight,
            max_context=each.max_context,
            workers=[w for w in view.workers if w.pool == each.pool],
            wanted_prefill=each.wanted_prefill,
            wanted_decode=each.wanted_decode,
            starting=[w for w in view.starting if w.pool == each.pool],
            models=[each],
        )
        for each in view.models
    ]


class Candidate(Struct, frozen=True, kw_only=True):
    """One worker as the router sees it for one prompt."""

    worker: str
    role: Role
    cached_tokens: int
    overlap_blocks: int
    active_blocks: int  # with this request added
    capacity_blocks: int
    cost: float  # the lowest wins: in ms under `auto` routing, and otherwise in blocks
    host_blocks: int = 0  # swapped blocks that continue the overlap
    disk_blocks: int = 0
    dp_rank: int = 0


class Route(Struct, frozen=True, kw_only=True):
    """A routing decision, with what it was made from."""

    path: Path
    reason: str
    prompt_tokens: int
    prefill_worker: str | None
    decode_worker: str
    candidates: list[Candidate]
    prefix_source: str | None = None
    local_cost_ms: float | None = None
    remote_cost_ms: float | None = None
    predicted_ttft_ms: float | None = None
    explanation: str = ""
    prefill_dp_rank: int | None = None
    decode_dp_rank: int = 0


class Reservation(Struct, frozen=True):
    """A booked route, for one later request with the same prompt."""

    id: str
    route: Route
    ttl: float  # seconds until it expires
