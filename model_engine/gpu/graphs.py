"""Decode steps as replays of CUDA graphs, one for each padded batch size."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from model_engine.batch import Batch
from model_engine.block_tables import BlockTables
from model_engine.gpu.card import Card
from model_engine.model import Model
from model_engine.plan import Plan
from model_engine.step import Row, padded_rows

_MAX_ROWS = 512  # a larger step takes the device longer than it takes the host to launch
# Token, feed, position, KV slot, length, table: such a row stores and reads no KV.
_PADDING = (0, -1, 0, -1, 0, 0)


class DecodeGraphs:
    """The graphs read one int32 array, with `_PADDING`'s fields and a column for each row."""

    def __init__(
        self, plan: Plan, card: Card, model: Model, pool: Tensor, tables: BlockTables
    ) -> None:
        self.max_rows = min(plan.limits.max_batch_size, _MAX_ROWS)
        self._card, self._tables = card, tables
        # A multiple of four columns keeps each field aligned as `Batch.of` aligns it.
        columns = padded_rows(max(self.max_rows, 4))
        self._host = np.array([[field] * columns for field in _PADDING], np.int32)
        self._inputs = torch.tensor(self._host, device=plan.device)
        self._counting = torch.arange(columns + 1, dtype=torch.int32, device=plan.device)
        self._hidden = pool.new_empty((columns, plan.config.hidden_size))

        def forward(size: int) -> None:
            self._hidden[:size] = model.forward(self._batch(size), pool)

        # Largest first: the others then fit in the memory that it leaves.
        sizes = sorted({padded_rows(rows + 1) for rows in range(self.max_rows)}, reverse=True)
        self._replays = {size: card.capture(partial(forward, size)) for size in sizes}

    def run(self, rows: list[Row], drawn: Tensor) -> Tensor:
        """The rows' hidden states, which the next run overwrites."""
        size = padded_rows(len(rows))
        self._stage(rows)
        self._card.send(torch.from_numpy(self._host), self._inputs)
        if any(row.feed is not None for row in rows):
            tokens, feeds = self._inputs[0, :size], self._inputs[1, :size]
            tokens.copy_(torch.where(feeds < 0, tokens, drawn[feeds]))
        self._replays[size]()
        return self._hidden[: len(rows)]

    def _stage(self, rows: list[Row]) -> None:
        size, count = self._tables.block_size, len(rows)
        tokens, feeds, positions, slots, lengths, tables = self._host[:, :count]
        tokens[:] = [row.tokens[row.start] if row.feed is None else 0 for row in rows]
        feeds[:] = [-1 if row.feed is None else row.feed for row in rows]
        positions[:] = [row.start for row in rows]
        slots[:] = [row.blocks[row.start // size] * size + row.start % size for row in rows]
        lengths[:] = positions + 1
        tables[:] = self._tables.update(rows)
        self._host[:, count:].T[:] = _PADDING

    def _batch(self, size: int) -> Batch:
        tokens, _, positions, slots, lengths, table_slots = self._inputs[:, :size]
        offsets, wanted = self._counting[: size + 1], self._counting[:size]
        tables = self._tables.gather(table_slots)
        spans = [(0, 0)] * size  # the kernels only count them
        return Batch(tokens, positions, slots, offsets, lengths, tables, wanted, spans, 0)
