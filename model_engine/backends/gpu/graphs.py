"""CUDA graphs: one for a whole decode step, or one for each piece of a mixed step."""

from bisect import bisect_left
from functools import partial

import numpy as np
import torch
from torch import Tensor

from model_engine.backends.gpu.device import CudaDevice
from model_engine.batch import DecodeColumns, ForwardBatch, Segment, feed, segments_of
from model_engine.layers.decoder import Decoder
from model_engine.runner import ModelRunner
from model_engine.step import Row, padded_rows
from model_engine.vision.inputs import text_position

_MAX_ROWS = 512  # A larger decode step runs as a mixed step does.
# A padding row's token, feed, position, length and table index. Its KV slots are `_NO_SLOT`.
_PADDING = (0, -1, 0, 0, 0)
_NO_SEGMENT = Segment(
    0, 0, -1, 0, follows=1
)  # A kernel never starts this, and nothing leads to it.
# Token counts of piecewise graphs. A larger step runs eagerly: the device is then the bottleneck.
_SIZES = (16, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
MAX_GRAPH_TOKENS = max(_MAX_ROWS, *_SIZES)
_NO_SLOT = -1  # A token with this KV slot is padding, and stores nothing.


class DecodeGraphs:
    """One graph for each padded batch size. All read one int32 array, laid out as `_PADDING`."""

    def __init__(self, runner: ModelRunner, gpu: CudaDevice) -> None:
        config, self._gpu, self._model, self._tables = (
            runner.config,
            gpu,
            runner.model,
            runner.tables,
        )
        self._pool, self._states = runner.pool, runner.states
        self.max_rows = min(config.limits.max_batch_size, _MAX_ROWS)
        # A multiple of four columns keeps each field aligned as `ForwardBatch.of` aligns it.
        columns = padded_rows(max(self.max_rows, 4))
        self._padding = *_PADDING, *[_NO_SLOT] * config.groups
        self._host = np.array([[field] * columns for field in self._padding], np.int32)
        self._inputs = torch.tensor(self._host, device=config.device)
        self._segments = self._inputs.new_tensor([_NO_SEGMENT] * columns)
        self._counting = torch.arange(columns + 1, dtype=torch.int32, device=config.device)
        self._hidden = runner.pool.new_empty(columns, config.model.hidden_size, dtype=config.dtype)
        # Largest first: the others then fit in the memory that it leaves.
        sizes = sorted({padded_rows(rows + 1) for rows in range(self.max_rows)}, reverse=True)
        self._replays = {size: gpu.capture(partial(self._forward, size)) for size in sizes}

    def run(self, rows: list[Row], drawn: Tensor) -> Tensor:
        """The rows' hidden states, which the next run overwrites."""
        count, size, tables = len(rows), padded_rows(len(rows)), self._tables
        decodes = DecodeColumns.of(rows, tables)
        lengths = [row.stop for row in rows]
        # On a GPU, only RoPE reads the positions.
        positions = [text_position(row) if row.images else row.start for row in rows]
        columns = decodes.tokens, decodes.feeds, positions, lengths, tables.update(rows)
        self._host[:, :count] = *columns, *decodes.slots
        self._host[:, count:size].T[:] = self._padding
        self._gpu.send(torch.from_numpy(self._host), self._inputs)
        if len(self._states):
            segments = segments_of(rows) + [_NO_SEGMENT] * (size - count)
            self._gpu.send(torch.tensor(segments, dtype=torch.int32), self._segments[:size])
        if decodes.are_fed:
            feed(self._inputs[0, :count], self._inputs[1, :count], drawn)
        self._replays[size]()
        return self._hidden[:count]

    def _forward(self, size: int) -> None:
        tokens, _, positions, lengths, indices, *slots = self._inputs[:, :size]
        offsets, wanted = self._counting[: size + 1], self._counting[:size]
        (own_slots, tables), *later = zip(slots, self._tables.gather(indices), strict=True)
        spans = [(0, 0)] * size  # the kernels only count them
        batch = ForwardBatch(
            tokens, positions, own_slots, offsets, lengths, tables, wanted, spans, 0
        )
        batch = batch._replace(later_groups=tuple(later), segments=self._segments[:size])
        self._hidden[:size] = self._model.forward(batch, self._pool, self._states)


class PiecewiseGraphs:
    """Runs a mixed step as graph replays, with only attention or a recurrence between them.

    Only those depend on how the tokens are divided into rows, so the rest is captured for a few
    padded token counts. Piece `i` runs from the mixing in layer `i - 1` to that in layer `i`.
    """

    def __init__(self, runner: ModelRunner, gpu: CudaDevice, model: Decoder) -> None:
        config, pool = runner.config, runner.pool
        zeros = partial(torch.zeros, dtype=config.dtype, device=config.device)
        sizes = _SIZES[: bisect_left(_SIZES, config.limits.max_batch_tokens) + 1]
        self.max_tokens = tokens = sizes[-1]
        self._sizes, self._model = sizes, model
        self._caches = model.layout.views(pool, runner.states)
        # Pieces hand everything on through these buffers, so all graphs can share their memory.
        self._inputs = zeros(2 + config.groups, tokens, dtype=torch.int32)
        self._inputs[2:] = _NO_SLOT
        shapes = {layer.mixer.shapes for layer in model.layers}
        buffers = {each: [zeros(tokens, *shape) for shape in each] for each in shapes}
        self._buffers = [buffers[layer.mixer.shapes] for layer in model.layers]
        self._residual = zeros(tokens, config.model.hidden_size)
        self._hidden = torch.zeros_like(self._residual)
        pieces = range(len(model.layers) + 1)
        # The largest come first, and the others then fit in the memory that those leave.
        self._replays = {
            size: [gpu.capture(partial(self._run_piece, piece, size)) for piece in pieces]
            for size in reversed(sizes)
        }

    def run(self, batch: ForwardBatch) -> Tensor:
        """As `CausalLM.forward`, for a batch of at most `max_tokens` that runs every layer."""
        count, batches, model = len(batch.tokens), batch.by_group(), self._model
        first, *rest = self._replays[self._sizes[bisect_left(self._sizes, count)]]
        slots = [each.slots for each in batches]
        self._inputs[:, :count] = torch.stack([batch.tokens, batch.rotary_positions, *slots])
        self._inputs[2:, count:] = _NO_SLOT
        first()
        for index, replay in enumerate(rest):
            (projected, mixed), own = self._buffers[index], batches[model.layout.tables[index]]
            mixer = model.layers[index].mixer
            mixed[:count] = mixer.mix(projected[:count], self._caches[index], own)
            replay()
        return self._hidden.index_select(0, batch.wanted)

    def _run_piece(self, piece: int, size: int) -> None:
        model, (tokens, positions, *slots) = self._model, self._inputs[:, :size]
        is_last = piece == len(model.layers)
        if piece == 0:
            x, residual = model.embed(tokens)
        else:
            mixed, next_index = self._buffers[piece - 1][1][:size], None if is_last else piece
            before = self._hidden[:size], self._residual[:size]
            x, residual = model.after_mixing(mixed, *before, piece - 1, next_index)
        self._hidden[:size] = x
        if not is_last:
            self._residual[:size] = residual
            mixer, own_slots = model.layers[piece].mixer, slots[model.layout.tables[piece]]
            projected = mixer.project(x, self._caches[piece], positions, own_slots)
            self._buffers[piece][0][:size] = projected
