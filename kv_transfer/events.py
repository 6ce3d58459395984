"""The commands and events that pass between a worker's core, its data plane and its peers."""

from typing import Literal

from msgspec import Struct

from kv_transfer.batch_rows import Staged
from relay_protocol.messages import (
    AgentClosed,
    Disconnected,
    Endpoint,
    Failed,
    Hello,
    LinkFailed,
    LinkPassed,
    Manifest,
    PeerLost,
    SendingStopped,
    SendMore,
    StopSending,
)


class WriteError(Exception):
    def __init__(self, cause: object, posted: bool) -> None:
        super().__init__(str(cause), posted)
        self.posted = posted  # Some of its bytes may have been sent.

    def __str__(self) -> str:
        return str(self.args[0])


class LinkCheckResult(Struct, frozen=True):
    """How a link's self-check ended. Only "failed" says that the link damages what it carries."""

    outcome: Literal["passed", "failed", "undecided", "unanswered"]
    cause: str = ""


class Checksum(Struct, frozen=True, array_like=True):
    """The checksum that these blocks should have at the receiver."""

    blocks: list[int]
    digests: frozenset[int]


class WriteComplete(Struct, frozen=True, array_like=True):
    """A write's notification: these entries of the attempt's manifest now hold their KV."""

    attempt: int
    first: int
    count: int
    checksum: Checksum | None = None
    first_tokens: list[int] = []  # A prompt's last write carries these two for decode's first step.
    drafts: list[int] = []


class ChecksumMismatch(Struct, frozen=True):
    """This replaces a `WriteComplete` whose blocks do not match its checksum."""

    attempt: int


class Write(Struct, frozen=True):
    """Some blocks of one cache group."""

    agent: str
    sources: list[int]
    destinations: list[int]
    notice: WriteComplete


class StartSend(Struct, frozen=True):
    """Begin a transfer. Its blocks follow, as steps stage them."""

    manifest: Manifest
    prompt_length: int
    slot: int  # the prompt's `request_pool_indices` entry
    staged: int = 0  # tokens whose blocks were written before the prompt was preempted
    reports_progress: bool = False  # The prompt is paged, and waits for `BlocksSent`.


class ExpectWrites(Struct, frozen=True):
    """Whether any write is expected here. The data plane sleeps when none is."""

    expecting: bool


class OpenAgent(Struct, frozen=True):
    """Open a new inbound agent, beside the present one. The answer is its `Endpoint`."""


class CloseAgent(Struct, frozen=True):
    """Destroy an earlier agent, and any bytes on their way to it. The answer is `AgentClosed`."""

    agent: str


class SendFinished(Struct, frozen=True):
    """The data plane will not read this attempt's blocks again."""

    attempt: int


class BlocksSent(Struct, frozen=True):
    """The data plane will not read this attempt's blocks before this boundary again."""

    attempt: int
    boundary: int


class WriteTimed(Struct, frozen=True):
    """A write has finished. Time that it shared with an earlier one is not counted again."""

    size: int  # in bytes
    seconds: float
    receiver: str | None  # its incarnation, or None if the router has lost it


PeerCommand = Hello | AgentClosed | PeerLost | Disconnected
SenderCommand = PeerCommand | StartSend | Staged | SendMore | StopSending
TransferCommand = SenderCommand | ExpectWrites | OpenAgent | CloseAgent
TransferEvent = (
    WriteComplete
    | ChecksumMismatch
    | WriteTimed
    | SendFinished
    | BlocksSent
    | SendingStopped
    | Failed
    | Endpoint
    | AgentClosed
    | LinkPassed
    | LinkFailed
)
