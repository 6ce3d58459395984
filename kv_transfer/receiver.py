"""The receiving end of transfers. It counts blocks as they arrive, and notices when they stop."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import structs

from kv_cache.hashes import blocks_for
from kv_cache.manager import CacheManager
from kv_transfer.events import WriteComplete
from kv_transfer.manifests import ManifestPart, parts_of
from kv_transfer.quarantine import Quarantine
from relay_protocol.messages import Hello, Manifest, SendMore

_MIN_BANDWIDTH = 5e7  # bytes a second, below which a transfer counts as stalled


@dataclass(slots=True)
class _IncomingTransfer:
    sender: str
    manifest: Manifest
    parts: list[ManifestPart]  # those of full attention
    missing: set[int]  # These are indices, and not a count, because notifications may repeat.
    arrived: int  # Every group of full attention is known to be here up to this boundary.
    due: float = 0  # The blocks before this boundary are computed, and must come by the deadline.
    deadline: float = math.inf
    last_write: WriteComplete | None = None  # the write of the prompt's last chunk


class Receiver:
    def __init__(self, cache: CacheManager, me: Hello, timeout: float) -> None:
        self.quarantine = Quarantine(cache, me.endpoint.agent)
        self._me, self._timeout, self._groups = me, timeout, cache.groups
        self._incoming: dict[int, _IncomingTransfer] = {}

    @property
    def transfers(self) -> int:
        return len(self._incoming) + len(self.quarantine)

    @property
    def expecting(self) -> bool:
        return bool(self._incoming)

    @property
    def agents_in_use(self) -> set[str]:
        return {transfer.manifest.agent for transfer in self._incoming.values()}

    def open(
        self,
        attempt: int,
        sender: str,
        length: int,
        missing: list[list[int]],
        limit: int | None = None,
    ) -> Manifest:
        """Expect `sender` to write what each group lacks of a prompt of `length` tokens."""
        size, (count, *later_counts) = self._me.format.block_size, map(len, missing)
        prefix = (blocks_for(length, size) - count) * size
        blocks = [block for group in missing for block in group]
        names = self._me.incarnation, self.quarantine.agent
        manifest = Manifest(attempt, *names, prefix, blocks, later_counts, limit)
        parts = parts_of(manifest, length, self._groups)[: self._groups.full]
        first = min((part.start for part in parts), default=0)
        entries = set(range(len(blocks)))
        self._incoming[attempt] = _IncomingTransfer(sender, manifest, parts, entries, first)
        return manifest

    def start_timer(self, attempt: int, now: float, boundary: float = math.inf) -> None:
        """Start the stall timer once the prompt is computed, or once the sender has to wait."""
        if (transfer := self._incoming.get(attempt)) and boundary > transfer.due:
            transfer.due, transfer.deadline = boundary, self._deadline(now)

    def record_write(self, notice: WriteComplete) -> None:
        if transfer := self._incoming.get(notice.attempt):
            transfer.missing.difference_update(range(notice.first, notice.first + notice.count))
            if notice.first_tokens:
                transfer.last_write = notice

    def arrived_until(self, attempt: int) -> int:
        """The boundary up to which every group of full attention has arrived."""
        transfer = self._incoming[attempt]

        def lacks(part: ManifestPart) -> bool:
            at = transfer.arrived - part.start
            return at >= len(part.blocks) or (at >= 0 and part.offset + at in transfer.missing)

        while transfer.parts and not any(map(lacks, transfer.parts)):
            transfer.arrived += 1
        return transfer.arrived

    def raise_limit(self, attempt: int, limit: int, now: float) -> SendMore | None:
        """The sender may have been waiting for this, so any stall timer starts again."""
        transfer = self._incoming[attempt]
        if not transfer.missing or limit == transfer.manifest.limit:
            return None
        transfer.manifest = structs.replace(transfer.manifest, limit=limit)
        if transfer.due:
            transfer.deadline = self._deadline(now)
        return SendMore(attempt, limit)

    def is_open(self, attempt: int) -> bool:
        return attempt in self._incoming

    def is_complete(self, attempt: int) -> bool:
        return attempt in self._incoming and not self._incoming[attempt].missing

    def drafts_after(self, attempt: int, first_tokens: list[int]) -> list[int]:
        """The sender's drafts, if they were made to follow these first tokens."""
        last = self._incoming[attempt].last_write
        return last.drafts if last and last.first_tokens == first_tokens else []

    def take_stalled(self, now: float) -> Iterator[int]:
        for attempt, transfer in self._incoming.items():
            if transfer.missing and transfer.deadline < now:
                transfer.deadline = math.inf
                if self.arrived_until(attempt) < transfer.due:
                    yield attempt

    def close(self, attempt: int) -> None:
        """End a transfer, if it is open. The blocks of an incomplete one go into quarantine."""
        if (transfer := self._incoming.pop(attempt, None)) and transfer.missing:
            manifest, blocks = transfer.manifest, list(dict.fromkeys(transfer.manifest.blocks))
            self.quarantine.add(attempt, transfer.sender, manifest.agent, blocks)

    def _deadline(self, now: float) -> float:
        """This allows for all the transfers that are under way."""
        missing = [x.manifest.blocks[i] for x in self._incoming.values() for i in x.missing]
        return now + self._timeout + self._me.bytes_of(missing) / _MIN_BANDWIDTH
