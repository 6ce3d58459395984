"""Decode steps as replays of CUDA graphs, one for each padded batch size."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from model_engine.batch import Batch
from model_engine.gpu.card import Card
from model_engine.model import Model
from model_engine.plan import Plan
from model_engine.step import Row, padded_rows

_MAX_ROWS = 512  # a larger step takes the device longer than it takes the host to launch
_PADDING = (0, -1, 0, -1, 0)  # token, feed, position, slot, length: it stores and reads no KV
_FIELDS = len(_PADDING)


class DecodeGraphs:
    """The graphs read one int32 array with a column a row: `_PADDING`'s fields, then its blocks.

    So whatever a step needs is a prefix of that array, however long contexts may grow.
    """

    def __init__(self, plan: Plan, card: Card, model: Model, pool: Tensor) -> None:
        self.max_rows = min(plan.limits.max_batch_size, _MAX_ROWS)
        self._card, self._block_size = card, plan.block_size
        # A multiple of four columns keeps each field aligned as `Batch.of` aligns it.
        columns = padded_rows(max(self.max_rows, 4))
        entries = min(-(-plan.max_context // plan.block_size), len(pool))
        self._host = np.zeros((_FIELDS + entries, columns), np.int32)
        self._host[:_FIELDS].T[:] = _PADDING
        self._tables: list[list[int]] = [[] for _ in range(columns)]  # as `_host` has them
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
        used = self._stage(rows, size)
        self._card.send(torch.from_numpy(self._host[:used]), self._inputs[:used])
        if any(row.feed is not None for row in rows):
            tokens, feeds = self._inputs[0, :size], self._inputs[1, :size]
            tokens.copy_(torch.where(feeds < 0, tokens, drawn[feeds]))
        self._replays[size]()
        return self._hidden[: len(rows)]

    def _stage(self, rows: list[Row], size: int) -> int:
        """Write the rows into `_host`, and return how much of it they need."""
        block_size, tables = self._block_size, self._host[_FIELDS:]
        fields = []
        for column, row in enumerate(rows):
            at, blocks = row.start, row.blocks
            if blocks != self._tables[column]:  # comparing is far cheaper than converting
                tables[: len(blocks), column] = blocks[: len(tables)]
                self._tables[column] = blocks.copy()
            token, feed = (row.tokens[at], -1) if row.feed is None else (0, row.feed)
            slot = blocks[at // block_size] * block_size + at % block_size
            fields.append((token, feed, at, slot, row.stop))
        self._host[:_FIELDS, :size].T[:] = fields + [_PADDING] * (size - len(rows))
        return _FIELDS + -(-max(row.stop for row in rows) // block_size)

    def _batch(self, size: int) -> Batch:
        tokens, _, positions, slots, lengths = self._inputs[:_FIELDS, :size]
        offsets, wanted = self._counting[: size + 1], self._counting[:size]
        tables = self._inputs[_FIELDS:, :size].T
        spans = [(0, 0)] * size  # the kernels only count them
        return Batch(tokens, positions, slots, offsets, lengths, tables, wanted, spans, 0)
