"""Checks the attention of a paged row, which takes its keys a tile at a time."""

from itertools import pairwise, product
from math import lcm

import torch
from msgspec import structs

from kv_cache.hashes import blocks_for
from model_engine.backends.reference.kernels import TorchAttention
from model_engine.config import EngineConfig
from model_engine.layers.kernels import KeyTile, TileAttention
from model_engine.paging.tiles import ALIGNMENT
from model_engine.self_check.checker import (
    TOLERANCES,
    RandomInputs,
    batch_of,
    require_close,
    row,
    widened,
)

_LAST_TILE, _CHUNK = 5, 19  # tokens. The chunk begins in the tile before the last.


def check_tiles(config: EngineConfig, attend: TileAttention) -> None:
    inputs, c, size = RandomInputs(config), config.model, config.block_size
    unit = lcm(ALIGNMENT, size)
    stop = 2 * unit + _LAST_TILE
    blocks = inputs.shuffled(blocks_for(stop, size))
    heads, _, *rest = config.block_shape
    kv, scales = inputs.kv(len(blocks), heads, *rest), inputs.kv_scales()
    full = [x for x in c.attentions if (x.softmax.window or c.max_context) >= c.max_context]
    for spec, length in product(full, (1, _CHUNK)):
        softmax = structs.replace(spec.softmax, window=None)
        batch = batch_of(config, [row([0] * stop, stop - length, stop, blocks)], int(length > 1))
        q = inputs.normal(length, c.heads, c.head_dim) * (2 / (softmax.scale * c.head_dim**0.5))
        sinks = 4 + inputs.normal(c.heads, dtype=torch.float32) if spec.sinks else None
        running = q.new_full((length, c.heads, c.head_dim + 2), torch.nan, dtype=torch.float32)
        for first, end in pairwise([0, unit, 2 * unit, len(blocks) * size]):
            tile = KeyTile(batch.tables[:, first // size : end // size], first, end, running)
            actual = attend(q, kv, batch, softmax, sinks, scales, tile)
        expected = TorchAttention()(q.float(), widened(kv), batch, softmax, sinks, scales)
        require_close("a paged row's output", actual, expected, TOLERANCES[config.dtype])
