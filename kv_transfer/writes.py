"""What passes between a worker's step loop, its data plane and its peers' agents."""

from msgspec import Struct

from kv_transfer.batch_rows import Staged
from relay_protocol.messages import Failed, Hello, Manifest, PeerLost, Stop, Stopped


class Landed(Struct, frozen=True, array_like=True):
    """A write's notification: these entries of the job's manifest now hold their KV."""

    job: int
    first: int
    count: int


class Write(Struct, frozen=True):
    agent: str
    sources: list[int]
    destinations: list[int]
    notice: Landed


class Send(Struct, frozen=True):
    """Begin a transfer. Its blocks follow, as steps stage them."""

    manifest: Manifest
    prompt_length: int


class Listen(Struct, frozen=True):
    """Whether any write is expected here. The data plane sleeps when none is."""

    expecting: bool


class Released(Struct, frozen=True):
    """The data plane will not read this job's blocks again."""

    job: int


class Wrote(Struct, frozen=True):
    """A write has finished. Time that it shared with an earlier one is not counted again."""

    blocks: int
    seconds: float


PlaneOrder = Hello | PeerLost | Send | Staged | Stop | Listen
PlaneNews = Landed | Wrote | Released | Stopped | Failed
