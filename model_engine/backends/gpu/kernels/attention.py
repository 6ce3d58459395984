"""Paged attention over a flat batch.

A program serves one KV head. Its queries are (token, query head) pairs, so K and V are read once
for the whole group. Each program finds its own work from the rows' lengths. A grid therefore
depends only on the numbers of rows and tokens, and a captured one serves every context length.

An 8-bit pool's scales are folded into the queries and the outputs, so the loops never read them.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.backends.gpu.kernels.eight_bit import load_kv, pool_arguments
from model_engine.backends.gpu.kernels.pointwise import tile_side
from model_engine.batch import ForwardBatch
from model_engine.layers.kernels import KeyTile
from model_engine.spec import SoftmaxSpec

# Finite, so that a row with no keys subtracts it from itself safely.
_LOWEST = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))
# Triton would compile afresh whenever one of these became 1, or a multiple of 16.
_VARYING = ["row_stride", "entry_stride", "first_row", "first_token", "rows", "spare"]
_TILE_BOUNDS = ["first_key", "key_stop"]


class AttentionGeometry(NamedTuple):
    """The sizes that never change in an engine. Kernels take them as one compile-time constant."""

    kv_heads: int
    group: int  # query heads for each KV head
    dim: int  # of a value
    padded_dim: int
    # A latent's key is its value and then this many more dims. Otherwise this is 0.
    extra: int
    padded_extra: int
    scale: float  # the scores' scale, for base-2 exponentials
    soft_cap: float  # on the scores before they are scaled, or 0
    window: int  # or 0
    block_size: int
    block_stride: int
    head_stride: int
    value_stride: int  # the distance from a key to its value
    max_rows: int  # a power of two
    keys: int  # keys in a tile
    # Each query then meets the same tiles in the same loop, whichever queries run beside it.
    deterministic: bool


@triton.jit
def locate(counts, item, MAX_ROWS: tl.constexpr):
    """Row r has `counts[r]` consecutive items. Returns the row of `item`, and its place there."""
    before = tl.cumsum(counts, 0) <= item
    return tl.sum(before.to(tl.int32), 0), item - tl.sum(tl.where(before, counts, 0), 0)


@triton.jit
def _block_ids(table, entry_stride, first, stop, G: tl.constexpr):
    """The block of each key in the tile that starts at `first`. Keys from `stop` on get block 0."""
    keys = first + tl.arange(0, G.keys)
    return tl.load(table + keys // G.block_size * entry_stride, keys < stop, 0)


@triton.jit
def _scaled(x, scales, first, dims, SIZE: tl.constexpr):
    """Multiply by the SIZE scales from `first` on, if the pool has scales."""
    if scales is not None:
        x = (x.to(tl.float32) * tl.load(scales + first + dims, dims < SIZE, 0.0)).to(x.dtype)
    return x


@triton.jit
def _scaled_outputs(outputs, scales, kv_head, dims, G: tl.constexpr):
    """A latent is its own value, and so has no second set of scales."""
    first = (kv_head + (0 if G.extra > 0 else G.kv_heads)) * (G.dim + G.extra)
    return _scaled(outputs, scales, first, dims, G.dim)


@triton.jit
def _load_queries(q, scales, kv_head, heads, real, G: tl.constexpr):
    """The queries of these heads, and their extra dims. With none, the queries stand in twice."""
    at, dims = q + heads[:, None] * (G.dim + G.extra), tl.arange(0, G.padded_dim)[None, :]
    queries = tl.load(at + dims, real[:, None] & (dims < G.dim), 0.0)
    first = kv_head * (G.dim + G.extra)
    queries = _scaled(queries, scales, first, dims, G.dim)
    if G.extra > 0:
        extras = tl.arange(0, G.padded_extra)[None, :]
        rest = tl.load(at + G.dim + extras, real[:, None] & (extras < G.extra), 0.0)
        rest = _scaled(rest, scales, first + G.dim, extras, G.extra)
    else:
        rest = queries
    return queries, rest


@triton.jit
def _attend_tiles(
    q, acc, peak, total, kv, table, entry_stride, start, stop, last_seen,
    G: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Fold keys [start, stop) into a running softmax. Unless MASKED, they are whole tiles."""
    dims = tl.arange(0, G.padded_dim)[None, :]
    origin = start // G.keys * G.keys if G.deterministic else start
    # Each tile's block ids are loaded an iteration early. When an address depends on a load of the
    # same iteration, Triton divides its stages between the two loads, and KV gets only one buffer.
    upcoming = _block_ids(table, entry_stride, origin, stop, G)
    for first in range(origin, stop, G.keys):
        keys = first + tl.arange(0, G.keys)
        blocks, upcoming = upcoming, _block_ids(table, entry_stride, first + G.keys, stop, G)
        # What lies outside the range may be NaN, and zero times NaN is NaN: it is never loaded.
        present, inside = dims < G.dim, (keys < stop)[:, None]
        if G.deterministic:
            inside &= (keys >= start)[:, None]
        if MASKED:
            present &= inside
        slots = blocks.to(tl.int64) * G.block_stride + keys % G.block_size * (G.dim + G.extra)
        at = kv + slots[:, None] + dims
        k = load_kv(at, present, q[0].dtype)
        scores = tl.dot(q[0], tl.trans(k), input_precision="ieee")
        if G.extra > 0:
            extras = tl.arange(0, G.padded_extra)[None, :]
            is_extra = inside & (extras < G.extra)
            rotated = load_kv(kv + slots[:, None] + G.dim + extras, is_extra, k.dtype)
            scores = tl.dot(q[1], tl.trans(rotated), scores, input_precision="ieee")
        if G.soft_cap > 0:  # This is cap * tanh(score / cap).
            scores = G.soft_cap * (2 * tl.sigmoid(scores * (2 / G.soft_cap)) - 1)
        if MASKED:
            visible = keys[None, :] <= last_seen[:, None]
            if G.window > 0:
                visible &= keys[None, :] > last_seen[:, None] - G.window
            scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * G.scale)
        weights = tl.exp2(scores * G.scale - new_peak[:, None])
        rescale = tl.exp2(peak - new_peak)
        v = k if G.extra > 0 else load_kv(at + G.value_stride, present, k.dtype)
        acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
        total = total * rescale + tl.sum(weights, 1)
        peak = new_peak
    return acc, peak, total


@triton.jit
def _window_start(position, G: tl.constexpr):
    """The first key that a query at this position sees."""
    return tl.maximum(position + 1 - G.window, 0) if G.window > 0 else position * 0


@triton.jit
def _empty_softmax(QUERIES: tl.constexpr, DIM: tl.constexpr):
    total = tl.zeros([QUERIES], tl.float32)
    return tl.zeros([QUERIES, DIM], tl.float32), total + _LOWEST, total


@triton.jit(do_not_specialize=_VARYING + _TILE_BOUNDS)
def _extend(
    out, q, kv, scales, sinks, tables, offsets, lengths, row_stride, entry_stride, rows,
    running, first_key, key_stop, G: tl.constexpr, QUERIES: tl.constexpr,
):  # fmt: skip
    """With `running`, it takes only the keys of a paged row's tile, and G is deterministic."""
    head = tl.program_id(0) % G.kv_heads
    # Backwards, so that a row's longest tiles start first.
    item = (tl.num_programs(0) - 1 - tl.program_id(0)) // G.kv_heads
    each = tl.arange(0, G.max_rows)
    sizes = tl.load(offsets + each + 1, each < rows, 0) - tl.load(offsets + each, each < rows, 0)
    row, tile = locate(tl.cdiv(sizes * G.group, QUERIES), item, G.max_rows)
    if row >= rows:
        return

    first_token = tl.load(offsets + row)
    size = tl.load(offsets + row + 1) - first_token
    cached = tl.load(lengths + row) - size
    pairs = tile * QUERIES + tl.arange(0, QUERIES)
    tokens = pairs // G.group
    heads = ((first_token + tokens).to(tl.int64) * G.kv_heads + head) * G.group + pairs % G.group
    dims = tl.arange(0, G.padded_dim)[None, :]
    at, real = heads[:, None] * G.dim + dims, (tokens < size)[:, None] & (dims < G.dim)
    queries = _load_queries(q, scales, head, heads, tokens < size, G)

    kv += head.to(tl.int64) * G.head_stride
    table = tables + row.to(tl.int64) * row_stride
    first_query = cached + tile * QUERIES // G.group
    stop = cached + tl.minimum(size, tl.cdiv((tile + 1) * QUERIES, G.group))
    own = cached + tokens
    acc, peak, total = _empty_softmax(QUERIES, G.padded_dim)
    start = _window_start(first_query, G)
    if running is not None:
        table -= first_key // G.block_size * entry_stride
        start, stop = first_key, tl.minimum(stop, key_stop)
        kept = running + heads * (G.dim + G.extra + 2)
        resumes = tokens < tl.where(first_key > 0, size, 0)
        acc = tl.load(kept[:, None] + dims, resumes[:, None] & (dims < G.dim), 0.0)
        peak = tl.load(kept + G.dim, resumes, _LOWEST)
        total = tl.load(kept + G.dim + 1, resumes, 0.0)
    if G.window == 0 and not G.deterministic:
        # Every query sees the whole tiles before the first, so those need no mask.
        start = (first_query + 1) // G.keys * G.keys
        acc, peak, total = _attend_tiles(
            queries, acc, peak, total, kv, table, entry_stride, 0, start, own, G, False
        )
    acc, peak, total = _attend_tiles(
        queries, acc, peak, total, kv, table, entry_stride, start, stop, own, G, True
    )
    if running is not None:
        tl.store(kept[:, None] + dims, acc, real)
        tl.store(kept + G.dim, peak, tokens < size)
        tl.store(kept + G.dim + 1, total, tokens < size)
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head * G.group + pairs % G.group) * _LOG2_E - peak)
    total = tl.maximum(total, 1e-30)  # A padding row has no keys, and comes out as zeros.
    tl.store(out + at, _scaled_outputs(acc / total[:, None], scales, head, dims, G), real)


@triton.jit(do_not_specialize=_VARYING)
def _decode(
    parts, log_totals, extents, q, kv, scales, tables, lengths,
    row_stride, entry_stride, first_row, first_token, rows, spare,
    G: tl.constexpr, QUERIES: tl.constexpr,
):  # fmt: skip
    """Split-KV decode. All splits have one size, chosen to make at most `rows + spare` of them."""
    head, item = tl.program_id(0) % G.kv_heads, tl.program_id(0) // G.kv_heads
    each = tl.arange(0, G.max_rows)
    contexts = tl.load(lengths + first_row + each, each < rows, 0)
    tiles = tl.cdiv(contexts - _window_start(contexts - 1, G), G.keys)
    split_tiles = tl.maximum(tl.cdiv(tl.sum(tiles, 0), spare), 1)
    row, split = locate(tl.maximum(tl.cdiv(tiles, split_tiles), 1), item, G.max_rows)
    if row >= rows:
        return

    group_heads = tl.program_id(1) * QUERIES + tl.arange(0, QUERIES)
    dims = tl.arange(0, G.padded_dim)[None, :]
    real = (group_heads < G.group)[:, None] & (dims < G.dim)
    heads = ((first_token + row).to(tl.int64) * G.kv_heads + head) * G.group + group_heads
    queries = _load_queries(q, scales, head, heads, group_heads < G.group, G)

    length = tl.load(lengths + first_row + row)
    start = _window_start(length - 1, G) + split * split_tiles * G.keys
    stop = tl.minimum(start + split_tiles * G.keys, length)
    kv += head.to(tl.int64) * G.head_stride
    table = tables + (first_row + row).to(tl.int64) * row_stride
    own = tl.zeros([QUERIES], tl.int32) + length - 1
    acc, peak, total = _empty_softmax(QUERIES, G.padded_dim)
    acc, peak, total = _attend_tiles(
        queries, acc, peak, total, kv, table, entry_stride, start, stop, own, G, True
    )

    total = tl.maximum(total, 1e-30)  # a padding row has no keys, and comes out as zeros
    heads = tl.program_id(0).to(tl.int64) * G.group + group_heads
    outputs = _scaled_outputs(acc / total[:, None], scales, head, dims, G)
    tl.store(parts + heads[:, None] * G.dim + dims, outputs, real)
    tl.store(log_totals + heads, peak + tl.log2(total), group_heads < G.group)
    if (head == 0) & (stop == length):
        tl.store(extents + 2 * row, item - split)
        tl.store(extents + 2 * row + 1, item + 1)


@triton.jit(do_not_specialize=_VARYING)
def _merge(
    out, parts, log_totals, extents, sinks, first_token, G: tl.constexpr, SPLITS: tl.constexpr
):
    """Merge the splits of one head of one row, each weighted by its softmax total."""
    row, head = tl.program_id(0), tl.program_id(1)
    start, stop = tl.load(extents + 2 * row), tl.load(extents + 2 * row + 1)
    dims = tl.arange(0, G.padded_dim)
    acc = tl.full([G.padded_dim], 0.0, tl.float32)
    peak, total = tl.full([], _LOWEST, tl.float32), tl.full([], 0.0, tl.float32)
    for first in range(start, stop, SPLITS):
        items = first + tl.arange(0, SPLITS)
        heads = items.to(tl.int64) * (G.kv_heads * G.group) + head
        logs = tl.load(log_totals + heads, items < stop, -float("inf"))
        real = (items < stop)[:, None] & (dims < G.dim)[None, :]
        values = tl.load(parts + heads[:, None] * G.dim + dims[None, :], real, 0.0)
        new_peak = tl.maximum(peak, tl.max(logs, 0))
        weights, rescale = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
        acc = acc * rescale + tl.sum(weights[:, None] * values, 0)
        total = total * rescale + tl.sum(weights, 0)
        peak = new_peak
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head) * _LOG2_E - peak)
    at = ((first_token + row).to(tl.int64) * (G.kv_heads * G.group) + head) * G.dim
    tl.store(out + at + dims, acc / total, dims < G.dim)


def attention(
    q: Tensor,
    kv: Tensor,
    batch: ForwardBatch,
    softmax: SoftmaxSpec,
    sinks: Tensor | None,
    max_rows: int,
    processors: int,
    scales: Tensor | None = None,
    deterministic: bool = False,
    tile: KeyTile | None = None,
) -> Tensor:
    """Paged attention for a contiguous `q`. `processors` is the GPU's multiprocessor count."""
    deterministic |= tile is not None
    g = _geometry(q, kv, softmax, max(max_rows, len(batch.spans)), deterministic)
    pool = pool_arguments(kv, scales)
    out = q.new_empty(*q.shape[:2], g.dim)
    # A decode's splits depend on the other rows, so a deterministic decode runs as an extend.
    extends = len(batch.spans) if deterministic else batch.num_extends
    decodes = len(batch.spans) - extends
    first_token = q.shape[0] - decodes
    if extends:
        queries = g.keys if deterministic else 2 * g.keys
        tiles = first_token * g.group // queries + extends
        # With heads this wide, two buffers of full tiles would pass the 99 KiB that some GPUs have.
        fitted = g._replace(keys=16) if g.padded_dim > 128 else g
        warps = 8 if queries * g.padded_dim >= 128 * 128 else 4
        tables, first, stop, running = tile or (batch.tables, 0, 0, None)
        _extend[(tiles * g.kv_heads,)](
            out, q, *pool, sinks, tables, batch.offsets, batch.lengths, *tables.stride(), extends,
            running, first, stop, fitted, queries, num_warps=warps, num_stages=3,
        )  # fmt: skip
    if decodes:
        # Enough programs to even out unequal rows. Idle ones cost a little, so few rows get fewer.
        spare = -(-processors * min(2 * decodes, 8) // g.kv_heads)
        items = decodes + spare
        parts = q.new_empty((items, *out.shape[1:]), dtype=torch.float32)
        log_totals = parts.new_empty(parts.shape[:2])
        extents = batch.lengths.new_empty((decodes, 2))
        # A group too large for shared memory is divided among several programs.
        queries = min(tile_side(g.group), g.keys)
        _decode[items * g.kv_heads, -(-g.group // queries)](
            parts, log_totals, extents, q, *pool, batch.tables, batch.lengths,
            *batch.tables.stride(), extends, first_token, decodes, spare,
            g, queries, num_warps=4, num_stages=3,
        )  # fmt: skip
        _merge[decodes, q.shape[1]](out, parts, log_totals, extents, sinks, first_token, g, 16)
    return out


def _geometry(
    q: Tensor, kv: Tensor, softmax: SoftmaxSpec, max_rows: int, deterministic: bool
) -> AttentionGeometry:
    _, kv_heads, _, block_size, width = kv.shape
    dim = softmax.value_dim or width
    padded_dim, extra = tile_side(dim), width - dim
    # Sized for shared memory or, as float32 products use no tensor cores, for registers.
    elements = 2048 if q.dtype == torch.float32 else 8192
    keys = min(max(elements // padded_dim, 16), 64)
    return AttentionGeometry(
        kv_heads, q.shape[1] // kv_heads, dim, padded_dim, extra, tile_side(extra),
        _LOG2_E.value * softmax.scale, (softmax.soft_cap or 0) / softmax.scale, softmax.window or 0,
        block_size, kv.stride(0), kv.stride(1), kv.stride(2), tile_side(max_rows), keys,
        deterministic,
    )  # fmt: skip
