"""The receiving end of transfers: counting blocks in, and the quarantine."""

from dataclasses import dataclass

from kv_cache.pool import BlockPool
from kv_transfer.writes import Landed
from relay_protocol.messages import Manifest, Stopped


@dataclass(slots=True)
class _Incoming:
    sender: str
    blocks: list[int]
    missing: set[int]  # indices into `blocks`: notifications reorder, and may repeat


class Receiver:
    """Failed is not stopped: blocks that a write may still reach are given to no one else."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._incoming: dict[int, _Incoming] = {}
        self._quarantine: dict[int, _Incoming] = {}

    @property
    def transfers(self) -> int:
        return len(self._incoming) + len(self._quarantine)

    @property
    def expecting(self) -> bool:
        return bool(self._incoming)

    @property
    def quarantined(self) -> int:
        return sum(len(transfer.blocks) for transfer in self._quarantine.values())

    def expect(self, manifest: Manifest, sender: str) -> None:
        blocks = manifest.blocks
        self._incoming[manifest.job] = _Incoming(sender, blocks, set(range(len(blocks))))

    def land(self, notice: Landed) -> None:
        if transfer := self._incoming.get(notice.job):
            transfer.missing.difference_update(range(notice.first, notice.first + notice.count))

    def is_complete(self, job: int) -> bool:
        return not self._incoming[job].missing

    def close(self, job: int) -> None:
        """End a transfer. If it is not complete, its blocks stay held until `stopped`."""
        transfer = self._incoming.pop(job)
        if transfer.missing:
            self._pool.hold(transfer.blocks)
            self._quarantine[job] = transfer

    def stopped(self, word: Stopped) -> None:
        """Only the very incarnation that was given the manifest can vouch for its writes."""
        transfer = self._quarantine.get(word.job)
        if transfer is not None and transfer.sender == word.sender:
            del self._quarantine[word.job]
            self._pool.release(transfer.blocks)
