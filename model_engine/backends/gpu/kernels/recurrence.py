"""The recurrence of a gated delta net or of Mamba 2. `Recurrence` gives the maths.

A program takes one head through a chain of segments, a chunk of tokens at a time, with the state in
registers. Its grid depends only on the number of segments, so a graph can hold it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.backends.gpu.kernels.pointwise import power_of_two, tile_side
from model_engine.batch import Segment
from model_engine.layers.kernels import RecurrenceWeights
from model_engine.spec import RecurrenceSpec

_CHUNK = 16
_FIELDS = tl.constexpr(len(Segment._fields))


class RecurrenceGeometry(NamedTuple):
    """The sizes that never change in an engine. The kernel takes them as one constant."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    padded_keys: int
    padded_values: int
    taps: int
    padded_taps: int
    channels: int
    input_width: int
    head_width: int  # the channels that one head reads
    is_delta: bool
    slot_stride: int
    head_stride: int
    precision: str
    chunk: int  # With 1, the result does not depend on where a sequence is cut.


@triton.jit
def _inputs(x, history, past, tokens, real, G: tl.constexpr):
    """Some channels of these tokens of a segment. The history has `past` tokens before it."""
    tokens = tokens[:, None]
    new = tl.load(x + tokens.to(tl.int64) * G.input_width, real & (tokens >= 0), 0.0)
    at = history + (tokens + G.taps - 1) * G.head_width
    return new.to(tl.float32) + tl.load(at, real & (tokens < 0) & (tokens >= -past), 0.0)


@triton.jit
def _convolved(
    x, history, past, taps, bias, channel, tokens, count,
    DIM: tl.constexpr, PADDED: tl.constexpr, G: tl.constexpr,
):  # fmt: skip
    """[token, dim]: the activated convolution of DIM channels, from `channel`. Padding is zero."""
    dims = tl.arange(0, PADDED)[None, :]
    real, channels = (tokens < count)[:, None] & (dims < DIM), channel + dims
    total = tl.zeros([G.chunk, PADDED], tl.float32) + tl.load(bias + channels, dims < DIM, 0.0)
    for tap in tl.static_range(G.taps):
        seen = _inputs(x + channels, history + dims, past, tokens + tap + 1 - G.taps, real, G)
        total += seen * tl.load(taps + tap * G.channels + channels, dims < DIM, 0.0)
    return tl.where(real, total * tl.sigmoid(total), 0.0)


@triton.jit
def _store_history(
    to, x, history, past, count, DIM: tl.constexpr, PADDED: tl.constexpr, G: tl.constexpr
):
    kept, dims = tl.arange(0, G.padded_taps), tl.arange(0, PADDED)[None, :]
    real = (kept < G.taps - 1)[:, None] & (dims < DIM)
    last = _inputs(x + dims, history + dims, past, kept + count + 1 - G.taps, real, G)
    tl.debug_barrier()  # `to` may be `history` itself.
    tl.store(to + kept[:, None] * G.head_width + dims, last, real)


@triton.jit
def _scan_chunk(state, q, k, v, strength, log_decay, count, G: tl.constexpr):
    """Returns the outputs and the new state. `count` of the chunk's tokens are real."""
    later, earlier = tl.arange(0, G.chunk)[:, None], tl.arange(0, G.chunk)[None, :]
    since_start, whole = tl.cumsum(log_decay, 0), tl.sum(log_decay, 0)
    between = tl.exp(tl.minimum(since_start[:, None] - since_start[None, :], 0.0))
    decay, updates = tl.exp(since_start)[:, None], v * strength[:, None]
    if G.is_delta:  # Each update depends on those before it, and substitution resolves that.
        updates -= strength[:, None] * decay * tl.dot(k, state, input_precision=G.precision)
        overlaps = tl.dot(k, tl.trans(k), input_precision=G.precision) * between
        system = tl.where(later > earlier, strength[:, None] * overlaps, 0.0)
        for token in range(count - 1):
            update = tl.sum(tl.where(later == token, updates, 0.0), 0)
            updates -= tl.sum(tl.where(earlier == token, system, 0.0), 1)[:, None] * update[None, :]
    scores = tl.dot(q, tl.trans(k), input_precision=G.precision) * between
    out = decay * tl.dot(q, state, input_precision=G.precision)
    out = tl.dot(tl.where(later >= earlier, scores, 0.0), updates, out, input_precision=G.precision)
    updates *= tl.exp(whole - since_start)[:, None]
    return out, tl.dot(tl.trans(k), updates, state * tl.exp(whole), input_precision=G.precision)


@triton.jit
def _scan_token(state, q, k, v, strength, log_decay, G: tl.constexpr):
    """As `_scan_chunk`, for a chunk of one token."""
    state *= tl.exp(log_decay)[:, None]
    if G.is_delta:
        v -= tl.sum(tl.trans(k) * state, 0)[None, :]
    state += tl.trans(k) * (v * strength[:, None])
    return tl.sum(tl.trans(q) * state, 0)[None, :], state


@triton.jit
def _run_segment(out, x, states, segment, head, taps, bias, rate, step_bias, skip, G: tl.constexpr):
    first, count = tl.load(segment).to(tl.int64), tl.load(segment + 1)
    source = tl.load(segment + 2).to(tl.int64)
    x, past = x + first * G.input_width, tl.where(source >= 0, G.taps - 1, 0)
    old = states + source * G.slot_stride
    new = states + tl.load(segment + 3).to(tl.int64) * G.slot_stride
    rows, columns = tl.arange(0, G.padded_keys)[:, None], tl.arange(0, G.padded_values)[None, :]
    cells, is_cell = rows * G.value_dim + columns, (rows < G.key_dim) & (columns < G.value_dim)
    state = tl.load(old + cells, is_cell & (rows < tl.where(source >= 0, G.key_dim, 0)), 0.0)

    # A head's query, key and value have these channels, and these places in its history.
    q_at = head // (G.heads // G.key_heads) * G.key_dim
    k_at = q_at + G.key_heads * G.key_dim
    v_at = 2 * G.key_heads * G.key_dim + head * G.value_dim
    Q_PAST: tl.constexpr = G.key_dim * G.value_dim
    K_PAST: tl.constexpr = Q_PAST + G.key_dim
    V_PAST: tl.constexpr = K_PAST + G.key_dim
    for start in range(0, count, G.chunk):
        tokens = start + tl.arange(0, G.chunk)
        real = tokens < count
        q = _convolved(
            x, old + Q_PAST, past, taps, bias, q_at, tokens, count, G.key_dim, G.padded_keys, G
        )
        k = _convolved(
            x, old + K_PAST, past, taps, bias, k_at, tokens, count, G.key_dim, G.padded_keys, G
        )
        v = _convolved(
            x, old + V_PAST, past, taps, bias, v_at, tokens, count,
            G.value_dim, G.padded_values, G,
        )  # fmt: skip
        gates = x + tokens.to(tl.int64) * G.input_width + G.channels + head
        raw = tl.load(gates, real, 0.0).to(tl.float32) + step_bias
        step = tl.where(real, _softplus(raw), 0.0)
        strength = step
        if G.is_delta:
            strength = tl.where(
                real, tl.sigmoid(tl.load(gates + G.heads, real).to(tl.float32)), 0.0
            )
            q *= tl.rsqrt((tl.sum(q * q, 1) + 1e-6) * G.key_dim)[:, None]
            k *= tl.rsqrt(tl.sum(k * k, 1) + 1e-6)[:, None]
        if G.chunk == 1:
            mixed, state = _scan_token(state, q, k, v, strength, step * rate, G)
        else:
            size = tl.minimum(count - start, G.chunk)
            mixed, state = _scan_chunk(state, q, k, v, strength, step * rate, size, G)
        at = ((first + tokens[:, None]) * G.heads + head) * G.value_dim + columns
        tl.store(out + at, mixed + skip * v, real[:, None] & (columns < G.value_dim))

    _store_history(new + Q_PAST, x + q_at, old + Q_PAST, past, count, G.key_dim, G.padded_keys, G)
    _store_history(new + K_PAST, x + k_at, old + K_PAST, past, count, G.key_dim, G.padded_keys, G)
    _store_history(
        new + V_PAST, x + v_at, old + V_PAST, past, count, G.value_dim, G.padded_values, G
    )
    tl.store(new + cells, state, is_cell)


@triton.jit
def _softplus(x):
    """log(1 + exp(x)). Far below zero, the sum would round away most of the exponential."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small * (1 - small / 2), tl.log(1 + small))


@triton.jit
def _recurrence(out, x, states, segments, taps, bias, rates, step_biases, skips, G: tl.constexpr):
    index, head = tl.program_id(0), tl.program_id(1)
    if tl.load(segments + index * _FIELDS + 5) != 0:
        return
    rate, step_bias = tl.load(rates + head), tl.load(step_biases + head)
    states, skip = states + head.to(tl.int64) * G.head_stride, tl.load(skips + head)
    while index >= 0:
        segment = segments + index * _FIELDS
        _run_segment(out, x, states, segment, head, taps, bias, rate, step_bias, skip, G)
        tl.debug_barrier()  # The next segment reads what this one's threads have stored.
        index = tl.load(segment + 4)


def recurrence(
    x: Tensor,
    states: Tensor,
    segments: Tensor,
    spec: RecurrenceSpec,
    weights: RecurrenceWeights,
    deterministic: bool = False,
) -> Tensor:
    geometry = RecurrenceGeometry(
        spec.heads, spec.key_heads, spec.key_dim, spec.value_dim,
        tile_side(spec.key_dim), tile_side(spec.value_dim), spec.taps, power_of_two(spec.taps),
        spec.channels, x.shape[1], 2 * spec.key_dim + spec.value_dim, spec.is_delta,
        states.stride(0), states.stride(1), "ieee" if x.dtype == torch.float32 else "tf32",
        1 if deterministic else _CHUNK,
    )  # fmt: skip
    out = x.new_zeros(len(x), spec.heads, spec.value_dim)  # A graph's padding stays zero.
    _recurrence[len(segments), spec.heads](
        out, x, states, segments, *weights, geometry, num_warps=8, num_stages=1
    )
    return out
