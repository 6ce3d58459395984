"""CUDA graphs: one for a whole decode step, or one for each piece of a mixed step."""

from bisect import bisect_left
from functools import partial

import numpy as np
import torch
from torch import Tensor

from model_engine.backends.gpu.device import CudaDevice
from model_engine.batch import BlockTables, DecodeColumns, ForwardBatch, feed
from model_engine.config import EngineConfig
from model_engine.layers.decoder import CausalLM, Decoder
from model_engine.step import Row, padded_rows

_MAX_ROWS = 512  # A larger decode step runs as a mixed step does.
# A padding row's token, feed, position, KV slot, length and table index. It touches no KV.
_PADDING = (0, -1, 0, -1, 0, 0)
# Token counts of piecewise graphs. A larger step runs eagerly: the device is then the bottleneck.
_SIZES = (16, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
_NO_SLOT = -1  # A token with this KV slot is padding, and stores nothing.


class DecodeGraphs:
    """One graph for each padded batch size. All read one int32 array, laid out as `_PADDING`."""

    def __init__(
        self,
        config: EngineConfig,
        gpu: CudaDevice,
        model: CausalLM,
        pool: Tensor,
        tables: BlockTables,
    ) -> None:
        self.max_rows = min(config.limits.max_batch_size, _MAX_ROWS)
        self._gpu, self._model, self._pool, self._tables = gpu, model, pool, tables
        # A multiple of four columns keeps each field aligned as `ForwardBatch.of` aligns it.
        columns = padded_rows(max(self.max_rows, 4))
        self._host = np.array([[field] * columns for field in _PADDING], np.int32)
        self._inputs = torch.tensor(self._host, device=config.device)
        self._counting = torch.arange(columns + 1, dtype=torch.int32, device=config.device)
        self._hidden = pool.new_empty((columns, config.model.hidden_size))
        # Largest first: the others then fit in the memory that it leaves.
        sizes = sorted({padded_rows(rows + 1) for rows in range(self.max_rows)}, reverse=True)
        self._replays = {size: gpu.capture(partial(self._forward, size)) for size in sizes}

    def run(self, rows: list[Row], drawn: Tensor) -> Tensor:
        """The rows' hidden states, which the next run overwrites."""
        count, size = len(rows), padded_rows(len(rows))
        decodes = DecodeColumns.of(rows, self._tables.block_size)
        self._host[:, :count] = *decodes, [row.stop for row in rows], self._tables.update(rows)
        self._host[:, count:size].T[:] = _PADDING
        self._gpu.send(torch.from_numpy(self._host), self._inputs)
        if decodes.are_fed:
            feed(self._inputs[0, :count], self._inputs[1, :count], drawn)
        self._replays[size]()
        return self._hidden[:count]

    def _forward(self, size: int) -> None:
        tokens, _, positions, slots, lengths, table_indices = self._inputs[:, :size]
        offsets, wanted = self._counting[: size + 1], self._counting[:size]
        tables = self._tables.gather(table_indices)
        spans = [(0, 0)] * size  # the kernels only count them
        batch = ForwardBatch(tokens, positions, slots, offsets, lengths, tables, wanted, spans, 0)
        self._hidden[:size] = self._model.forward(batch, self._pool)


class PiecewiseGraphs:
    """Runs a mixed step as graph replays, with only attention launched between them.

    Only attention depends on how the tokens are divided into rows, so the rest is captured for a
    few padded token counts. Piece `i` runs from the attention of layer `i - 1` to that of layer
    `i`.
    """

    def __init__(self, config: EngineConfig, gpu: CudaDevice, model: Decoder, pool: Tensor) -> None:
        sizes = _SIZES[: bisect_left(_SIZES, config.limits.max_batch_tokens) + 1]
        self.max_tokens = sizes[-1]
        self._sizes, self._model, self._pools = sizes, model, pool.unbind(2)
        c, max_tokens = config.model, self.max_tokens
        # Pieces hand everything on through these buffers, so all graphs can share their memory.
        self._inputs = torch.zeros(3, max_tokens, dtype=torch.int32, device=config.device)
        self._inputs[2] = _NO_SLOT
        self._queries = pool.new_zeros(max_tokens, c.heads, c.head_dim)
        self._attended = torch.zeros_like(self._queries)
        self._residual = pool.new_zeros(max_tokens, c.hidden_size)
        self._hidden = torch.zeros_like(self._residual)
        pieces = range(len(c.layers) + 1)
        # The largest come first, and the others then fit in the memory that those leave.
        self._replays = {
            size: [gpu.capture(partial(self._run_piece, piece, size)) for piece in pieces]
            for size in reversed(sizes)
        }

    def run(self, batch: ForwardBatch) -> Tensor:
        """As `CausalLM.forward`, for a batch of at most `max_tokens` that runs every layer."""
        count = len(batch.tokens)
        first, *rest = self._replays[self._sizes[bisect_left(self._sizes, count)]]
        self._inputs[:, :count] = torch.stack([batch.tokens, batch.positions, batch.slots])
        self._inputs[2, count:] = _NO_SLOT
        queries, attended = self._queries[:count], self._attended[:count]
        first()
        for layer, kv, replay in zip(self._model.layers, self._pools, rest, strict=True):
            attended.copy_(layer.self_attn.attend(queries, kv, batch))
            replay()
        return self._hidden.index_select(0, batch.wanted)

    def _run_piece(self, piece: int, size: int) -> None:
        model, (tokens, positions, slots) = self._model, self._inputs[:, :size]
        is_last = piece == len(model.layers)
        if piece == 0:
            x, residual = model.embed(tokens)
        else:
            next_index = None if is_last else piece
            attended, residual = self._attended[:size], self._residual[:size]
            x, residual = model.after_attention(attended, residual, piece - 1, next_index)
        if is_last:
            self._hidden[:size] = x
        else:
            self._residual[:size] = residual
            attention, kv = model.layers[piece].self_attn, self._pools[piece]
            self._queries[:size] = attention.project(x, kv, positions, slots)
