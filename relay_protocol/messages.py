"""What a router and a worker say to each other, over one ordered stream.

An *attempt* is one try at a request. Its id also names its KV transfer, and is never reused, so a
late message about an old attempt matches nothing. The id modulo the number of routers is the index
of the router that made it.

When a stream breaks, both ends drop all its attempts, and nothing is sent again. Only the
cache and the quarantine outlive it, and the worker reports both again.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct, structs

from relay_protocol.requests import Logprobs, Request, Token
from relay_protocol.settings import Levers, StepLimits
from relay_protocol.step_time import MeasuredSpeeds
from relay_protocol.views import Capabilities, ExpertLoad, Machine, Role, SelfCheck, WorkerLoad


class Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class KvFormat(Struct, frozen=True):
    """Two workers can exchange blocks only if their formats are equal."""

    model_revision: str
    dtype: str
    block_size: int
    layout: str
    block_bytes: int
    # Each paged cache group's window in tokens. Full attention is 0, and comes first.
    windows: tuple[int, ...] = (0,)
    state_bytes: int = 0  # of a sequence's recurrent state, if the model has one
    kv_dtype: str = ""  # if it is not `dtype`
    kv_scales: str = ""  # a fingerprint of an 8-bit pool's scales
    numerics: str = ""  # Under --deterministic, this names all else that decides a result's bits.
    drafter: str = ""  # the trained drafter whose KV the blocks also hold, if any

    def mismatch(self, other: "KvFormat") -> str | None:
        theirs = structs.asdict(other)
        for name, ours in structs.asdict(self).items():
            if ours != theirs[name]:
                return f"{name} differs: {ours} against {theirs[name]}"
        return None


class RankPool(Struct, frozen=True):
    metadata: bytes  # of its NIXL agent
    address: int
    scratch: int  # the address of some memory beside it, for trial writes and self-checks
    gpu: int | None  # None for host memory
    states: int = 0  # the address of its state slots


class Endpoint(Struct, frozen=True):
    """How to write into a worker's pool, which is split among its ranks by head."""

    agent: str  # its NIXL agent's name: the incarnation, and a count of the agents opened
    blocks: int
    ranks: tuple[RankPool, ...] = ()
    states: int = 0  # Its state slots are numbered after its blocks.


class Paging(Struct, frozen=True):
    """How a worker serves a sequence that outgrows its pool, from blocks in the swap."""

    length: int  # A sequence of this many tokens or more is paged.
    stages: int  # Its forward pass can be divided among this many steps.


class Hello(Message, frozen=True):
    """A worker's first message, repeated for each new agent. The router passes it to peers."""

    worker: str
    incarnation: str  # new at every start
    role: Role
    pid: int
    device: str
    blocks: int
    max_context: int
    limits: StepLimits
    format: KvFormat
    endpoint: Endpoint
    machine: Machine = Machine()
    self_check: SelfCheck = SelfCheck()
    capabilities: Capabilities = Capabilities()
    ranks: int = 1  # tensor-parallel
    # Each of a worker's data-parallel ranks joins by itself, with its id in `worker`.
    dp_ranks: int = 1
    in_lockstep: bool = False  # Those ranks share experts, so they all enter every step.
    paging: Paging | None = None

    def pages(self, length: int) -> bool:
        return self.paging is not None and length >= self.paging.length

    def bytes_of(self, ids: list[int]) -> int:
        """The size of some of the worker's blocks and state slots."""
        states = sum(each >= self.blocks for each in ids) if self.format.state_bytes else 0
        return (len(ids) - states) * self.format.block_bytes + states * self.format.state_bytes


# The transfer of one attempt's blocks. These start at one worker, and the router passes them on.


class Manifest(Message, frozen=True):
    """The receiver wants its first cache group, from token `prefix` on, written into `blocks`.

    If the model has more groups, `blocks` goes on with theirs, and `later_counts` says how many
    each has. Those are the prompt's last blocks, or the slot for its final state.

    An engine that pulls chooses its blocks later, so only the length of its list means anything.
    """

    attempt: int
    incarnation: str
    agent: str
    prefix: int
    blocks: list[int]
    later_counts: list[int] = []
    # A paged receiver lists the same few blocks again and again for each group of full attention.
    # Only the prompt's blocks before this index may be written, until `SendMore` raises it.
    limit: int | None = None


class SendMore(Message, frozen=True):
    """The receiver has moved some blocks to its swap, and so has a new `Manifest.limit`."""

    attempt: int
    limit: int


class SenderBlocked(Message, frozen=True):
    """A paged sender can compute no more until its blocks before this boundary have been sent."""

    attempt: int
    boundary: int


class Prefilled(Message, frozen=True):
    """The prompt is computed. `first` has each choice's first token, unless decode samples it."""

    attempt: int
    cached_tokens: int
    first: list[Token]
    compute_seconds: float = 0.0  # since the prompt's first step began
    pull_from: dict[str, Any] | None = None  # where the blocks are, in the engine's own terms


class SendingStopped(Message, frozen=True):
    """The sender has no write left for this attempt, and will post none."""

    attempt: int
    sender: str
    receiver: str
    clean: bool = True  # False if a write broke, or the sender died: bytes may still be on the way


class AgentClosed(Message, frozen=True):
    """A worker has destroyed one of its agents."""

    incarnation: str
    agent: str


# From a worker to the router.


class Promoted(Message, frozen=True):
    """The receiver has every block, and any first tokens: it no longer needs the sender."""

    attempt: int


class PromptLogprobs(Message, frozen=True):
    """Logprobs of the prompt's tokens from position `start` on."""

    attempt: int
    start: int
    logprobs: list[Logprobs]


class CachedTokens(Message, frozen=True):
    """Corrects `Prefilled.cached_tokens`, for an engine that gives the count as a reply ends."""

    attempt: int
    tokens: int


class Refused(Message, frozen=True):
    """The engine rejects the request itself, so no retry would help."""

    attempt: int
    error: str


class Failed(Message, frozen=True):
    """A fault in `preparing` is one in the request's adapter, its image or its pages."""

    attempt: int
    error: str
    fault: Literal["step", "link", "preempted", "preparing", "none"]  # the cause


class Quarantined(Message, frozen=True):
    """The receiver cannot free its blocks until `SendingStopped` comes, and keeps asking."""

    attempt: int
    sender: str


class LinkPassed(Message, frozen=True):
    """This worker's link to another has passed its self-check, and `transport` carries it."""

    receiver: str
    transport: str


class LinkFailed(Message, frozen=True):
    """This worker's link to another has failed its self-check, and it writes no blocks there."""

    receiver: str
    cause: str


class LinkSpeed(Message, frozen=True):
    """How fast this worker's recent writes to another have been."""

    receiver: str
    bytes_per_second: float


class Pulled(Message, frozen=True):
    """How this worker's recent reads from another have gone. Its engine recomputes a failed one."""

    sender: str
    bytes_per_second: float | None  # None means that they all failed.


class CacheCleared(Message, frozen=True):
    pass


class ExpertTokens(Message, frozen=True):
    load: ExpertLoad


TransferStep = Manifest | SendMore | SenderBlocked | Prefilled | Promoted
AttemptEvent = TransferStep | PromptLogprobs | CachedTokens | Refused | Failed
LinkEvent = LinkPassed | LinkFailed | LinkSpeed | Pulled
OwnEvent = CacheCleared | ExpertTokens
PeerEvent = Hello | AgentClosed | Quarantined | SendingStopped | OwnEvent | LinkEvent
Event = AttemptEvent | PeerEvent


class Stored(Message, frozen=True):
    """Between a worker and the router, the later cache groups add keys that are negative."""

    hashes: list[int]


class Removed(Message, frozen=True):
    hashes: list[int]


Tier = Literal["host", "disk"]


class Swapped(Message, frozen=True):
    """These blocks are now in this tier of the swap. None means that they have left the swap."""

    hashes: list[int]
    tier: Tier | None


class Cleared(Message, frozen=True):
    """Forget every earlier event. A snapshot is this, followed by what is held."""


KvEvent = Stored | Removed | Cleared
CacheEvent = KvEvent | Swapped


class KvBatch(Struct, frozen=True):
    """One worker's KV events, as a watcher gets them."""

    worker: str
    incarnation: str
    sequence: int  # of the first event
    events: list[KvEvent]


class Report(Message, frozen=True):
    """Everything that a worker reports after a step. The router handles events before tokens."""

    incarnation: str
    load: WorkerLoad
    events: list[Event]
    tokens: list[Token]
    kv_events: list[CacheEvent]
    kv_sequence: int  # the sequence number of the first KV event
    timing: MeasuredSpeeds | None = None  # set only if it has changed
    resident: list[int] | None = None  # likewise: the keys of its adapters and encoded images


# From the router to a worker.


class Pace(Struct, frozen=True, array_like=True):
    """When a prompt should be computed. One that has no pace is served in order of arrival."""

    due: float  # seconds from now. The earliest deadline goes first.
    max_step: float | None = None  # Longer steps would keep the next short prompt waiting.


class Keep(Struct, frozen=True, array_like=True):
    """A request's blocks are evicted as if they had been used this many seconds after it ended."""

    prompt: float = 0.0
    reply: float = 0.0  # This is never more than the prompt's.


KEEP_FOR_RETURN = Keep(math.inf, math.inf)  # The blocks are about to be needed, so they go last.


class Serve(Message, frozen=True):
    """Prefill and decode here. If tokens were delivered, `resume` has each unfinished choice's."""

    attempt: int
    request: Request
    resume: Mapping[int, Sequence[int]] = {}
    moved: bool = False  # It is a retry, so it goes ahead of new requests.
    confident_run: dict[int, int] = {}  # `Token.confident_run` of each resumed choice's last token
    pace: Pace | None = None
    keep: Keep = Keep()


class Receive(Message, frozen=True):
    """Reserve blocks for a prompt that `sender` will compute, and answer with a manifest."""

    attempt: int
    request: Request
    sender: str
    moved: bool = False
    keep: Keep = Keep()


class Prefill(Message, frozen=True):
    request: Request
    manifest: Manifest
    pace: Pace | None = None
    keep: Keep = Keep()

    @property
    def attempt(self) -> int:
        return self.manifest.attempt


NewRequest = Serve | Receive | Prefill


class FetchPrefix(Message, frozen=True):
    """Reserve blocks for a prefix that `sender` has cached, and answer with a manifest."""

    attempt: int
    hashes: list[int]
    sender: str
    keep: Keep = Keep()


class SendPrefix(Message, frozen=True):
    """Write a prefix from the cache, or from the swap, to the worker that is fetching it."""

    hashes: list[int]
    manifest: Manifest


class Demote(Message, frozen=True):
    """Another worker has this prefix too, so evict it before anything else."""

    hashes: list[int]


class Cancel(Message, frozen=True):
    """Tells a receiver or a decode worker to drop one choice, or the whole attempt."""

    attempt: int
    choice: int | None = None


class StopSending(Message, frozen=True):
    """Tells a sender to drop the attempt, and to answer once its writes have ended."""

    attempt: int
    receiver: str | None  # None if no one waits for the answer


class PeerLost(Message, frozen=True):
    """The router has lost its stream to this worker. The worker may still be alive."""

    incarnation: str


class SendSnapshot(Message, frozen=True):
    """The router has just joined or has missed KV events, and needs the worker's whole state."""


class ClearCache(Message, frozen=True):
    """Forget every prefix that no request is using, and answer with `CacheCleared`."""


class SetLevers(Message, frozen=True):
    levers: Levers
    version: tuple[int, int] = (0, 0)  # A router that is behind may send an older one.


class Exit(Message, frozen=True):
    """The worker is drained, and should exit."""


class ChangeRole(Message, frozen=True):
    """The worker is drained, and is to join again in another role, with its cache."""

    worker: str
    role: Role


class DrainRequest(Message, frozen=True):
    """A worker asks its routers to drain it: on SIGTERM, or when one of them has sent it this."""

    then: Exit | ChangeRole = Exit()  # what each router sends once it no longer needs the worker
    seconds: float | None = None  # until its requests are moved; by default `--drain-timeout`


class Disconnected(Message, frozen=True):
    """A worker's link gives this to its own core, after the last command of a broken stream.

    The defaults mean that no stream is left.
    """

    router: int = 0
    routers: int = 1

    @property
    def is_total(self) -> bool:
        return self.routers == 1

    def ends(self, attempt: int) -> bool:
        return attempt % self.routers == self.router


Command = (
    Serve
    | Receive
    | Prefill
    | Prefilled
    | FetchPrefix
    | SendPrefix
    | Demote
    | SendMore
    | SenderBlocked
    | Cancel
    | StopSending
    | SendingStopped
    | Hello
    | AgentClosed
    | PeerLost
    | SendSnapshot
    | ClearCache
    | SetLevers
    | Exit
    | ChangeRole
    | DrainRequest
    | Disconnected
)
