"""The sequences' block tables, kept on the device from step to step."""

import torch
from torch import Tensor

from kv_cache.hashes import blocks_for
from model_engine.slots import Growth, Slots
from model_engine.step import Row
from model_engine.upload import upload_ints


class BlockTables:
    def __init__(
        self, sequences: int, max_context: int, block_size: int, device: torch.device
    ) -> None:
        self.block_size = block_size
        self.slots = Slots(sequences)
        width = blocks_for(max_context, block_size)
        self.resident = torch.zeros(sequences, width, dtype=torch.int32, device=device)

    def update(self, rows: list[Row]) -> list[int]:
        """Upload the blocks that these rows' tables have gained. Returns each row's slot."""
        slots, grown = self.slots.follow([row.blocks for row in rows])
        if grown:
            self._upload(grown)
        return slots

    def gather(self, slots: Tensor, context: int | None = None) -> Tensor:
        """[row, block], wide enough for `context`. Entries past a row's own blocks are stale."""
        width = None if context is None else blocks_for(context, self.block_size)
        return self.resident[:, :width].index_select(0, slots)

    def _upload(self, grown: list[Growth]) -> None:
        slots: list[int] = []
        entries: list[int] = []
        blocks: list[int] = []
        for slot, start, added in grown:
            added = added[: max(0, self.resident.shape[1] - start)]  # A table may have spare room.
            slots += [slot] * len(added)
            entries += range(start, start + len(added))
            blocks += added
        *at, values = upload_ints(self.resident.device, slots, entries, blocks)
        self.resident[tuple(at)] = values
