"""The operations between a layer's matrix products, each fused into one pass over memory.

Arithmetic is in float32. No kernel writes over its input: where a tile is smaller than a program,
several warps load the same element, and one of them could see another's store.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.backends.gpu.kernels.eight_bit import pool_arguments, store_kv
from model_engine.layers.kernels import Gains
from model_engine.spec import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation

_ALPHA, _LIMIT = tl.constexpr(SWIGLU_ALPHA), tl.constexpr(SWIGLU_LIMIT)


@triton.jit
def _add_norm(
    normed, summed, x, residual, weight,
    EPS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, PADDED)
    at, real = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    gain = tl.load(weight + columns, real, 0.0).to(tl.float32)
    value = tl.load(x + at, real, 0.0)
    if residual is not None:
        other = tl.load(residual + at, real, 0.0)
        value = (value.to(tl.float32) + other.to(tl.float32)).to(value.dtype)
        tl.store(summed + at, value, real)
    wide = value.to(tl.float32)
    tl.store(normed + at, wide * tl.rsqrt(tl.sum(wide * wide, 0) / WIDTH + EPS) * gain, real)


def add_norm(x: Tensor, residual: Tensor | None, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    tokens, width = x.shape
    normed, summed = torch.empty_like(x), x if residual is None else torch.empty_like(x)
    padded = power_of_two(width)
    warps = warps_for_row(padded)
    _add_norm[(tokens,)](normed, summed, x, residual, gain, eps, width, padded, num_warps=warps)
    return normed, summed


@triton.jit
def activated(gate, up, ACTIVATION: tl.constexpr):
    """The activation of the gates, times the up projections."""
    if ACTIVATION == "gelu_tanh":
        steepened = 1.59576912 * (gate + 0.044715 * gate * gate * gate)
    elif ACTIVATION == "clamped_swiglu":
        gate, up = tl.minimum(gate, _LIMIT), tl.minimum(tl.maximum(up, -_LIMIT), _LIMIT) + 1
        steepened = _ALPHA * gate
    else:
        steepened = gate
    return gate * tl.sigmoid(steepened) * up


@triton.jit
def _act_and_mul(out, gate_up, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    tiles: tl.constexpr = (WIDTH + TILE - 1) // TILE
    token = (tl.program_id(0) // tiles).to(tl.int64)
    columns = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    at, real = gate_up + token * (2 * WIDTH) + columns, columns < WIDTH
    gate = tl.load(at, real, 0.0).to(tl.float32)
    up = tl.load(at + WIDTH, real, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, activated(gate, up, ACTIVATION), real)


def act_and_mul(gate_up: Tensor, activation: Activation) -> Tensor:
    tokens, width, tile = gate_up.shape[0], gate_up.shape[1] // 2, 2048
    out = gate_up.new_empty((tokens, width))
    _act_and_mul[(tokens * -(-width // tile),)](out, gate_up, activation, width, tile)
    return out


@triton.jit
def _rotated(heads, real, gain, angles, left, right, EPS: tl.constexpr, DIM: tl.constexpr):
    """Both members of each pair of `heads`: normed if there is a `gain`, then rotated."""
    cos, sin = angles
    a = tl.load(heads + left, real, 0.0).to(tl.float32)
    b = tl.load(heads + right, real, 0.0).to(tl.float32)
    if gain is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / DIM + EPS)[:, None]
        a *= scale * tl.load(gain + left, right < DIM, 0.0).to(tl.float32)
        b *= scale * tl.load(gain + right, right < DIM, 0.0).to(tl.float32)
    return a * cos - b * sin, b * cos + a * sin


@triton.jit
def _rope_store(
    q, kv, scales, qkv, q_gain, k_gain, rope, positions, slots,
    EPS: tl.constexpr, TURNING: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr,
    PADDED_HEADS: tl.constexpr, PADDED_KV_HEADS: tl.constexpr, PADDED_HALF: tl.constexpr,
):  # fmt: skip
    """The first TURNING pairs are rotated. The rest of a head is paired too, at an angle of 0."""
    HALF: tl.constexpr = DIM // 2
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    qkv += token * ((HEADS + 2 * KV_HEADS) * DIM)
    pairs = tl.arange(0, PADDED_HALF)[None, :]
    left, right, turns = pairs, pairs + HALF, pairs < TURNING
    if TURNING < HALF:
        left = tl.where(turns, pairs, pairs + TURNING)
        right = tl.where(turns, pairs + TURNING, pairs + HALF)
    heads, kv_heads = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_KV_HEADS)[:, None]
    is_query, is_key = (heads < HEADS) & (pairs < HALF), (kv_heads < KV_HEADS) & (pairs < HALF)

    # Every load comes before any store, so that they are all in flight together.
    rope += tl.load(positions + token).to(tl.int64) * (2 * TURNING)
    angles = tl.load(rope + pairs, turns, 1.0), tl.load(rope + TURNING + pairs, turns, 0.0)
    keys = qkv + (HEADS + kv_heads) * DIM
    va = tl.load(keys + KV_HEADS * DIM + left, is_key)
    vb = tl.load(keys + KV_HEADS * DIM + right, is_key)
    qa, qb = _rotated(qkv + heads * DIM, is_query, q_gain, angles, left, right, EPS, DIM)
    ka, kb = _rotated(keys, is_key, k_gain, angles, left, right, EPS, DIM)

    to = q + (token * HEADS + heads) * DIM
    tl.store(to + left, qa, is_query)
    tl.store(to + right, qb, is_query)
    if slot >= 0:
        page = kv + (slot // BLOCK_SIZE).to(tl.int64) * BLOCK_STRIDE + slot % BLOCK_SIZE * DIM
        cells = page + kv_heads.to(tl.int64) * HEAD_STRIDE
        k_scales, v_scales = kv_heads * DIM, (KV_HEADS + kv_heads) * DIM
        store_kv(cells + left, ka, is_key, scales, k_scales + left)
        store_kv(cells + right, kb, is_key, scales, k_scales + right)
        store_kv(cells + VALUE_STRIDE + left, va, is_key, scales, v_scales + left)
        store_kv(cells + VALUE_STRIDE + right, vb, is_key, scales, v_scales + right)


def rope_store(
    qkv: Tensor,
    gains: Gains,
    eps: float,
    rope: Tensor,
    kv: Tensor,
    positions: Tensor,
    slots: Tensor,
    scales: Tensor | None = None,
) -> Tensor:
    """A token whose slot is negative is padding, and stores nothing."""
    _, kv_heads, _, block_size, dim = kv.shape
    tokens, heads = qkv.shape[0], qkv.shape[1] // dim - 2 * kv_heads
    q = qkv.new_empty((tokens, heads, dim))
    _rope_store[(tokens,)](
        q, *pool_arguments(kv, scales), qkv, *gains, rope, positions, slots, eps,
        rope.shape[1] // 2, heads, kv_heads, dim, block_size, *kv.stride()[:3],
        power_of_two(heads), power_of_two(kv_heads), power_of_two(dim // 2),
    )  # fmt: skip
    return q


@triton.jit
def _store_latent(
    kv, scales, vectors, slots,
    DIM: tl.constexpr, PADDED: tl.constexpr, BLOCK_SIZE: tl.constexpr, BLOCK_STRIDE: tl.constexpr,
):  # fmt: skip
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    slot = tl.load(slots + token)
    if slot >= 0:
        at = kv + (slot // BLOCK_SIZE).to(tl.int64) * BLOCK_STRIDE + slot % BLOCK_SIZE * DIM
        vector = tl.load(vectors + token * DIM + dims, dims < DIM, 0.0)
        store_kv(at + dims, vector, dims < DIM, scales, dims)


def store_latent(vectors: Tensor, kv: Tensor, slots: Tensor, scales: Tensor | None = None) -> None:
    """A token whose slot is negative is padding, and stores nothing."""
    tokens, dim = vectors.shape
    sizes = dim, power_of_two(dim), kv.shape[3], kv.stride(0)
    _store_latent[(tokens,)](*pool_arguments(kv, scales), vectors, slots, *sizes)


def warps_for_row(padded: int) -> int:
    """The warps of a program that holds a whole row of this width."""
    return min(max(padded // 512, 1), 16)


def tile_side(size: int) -> int:
    """Round up to a size that `tl.dot` takes: a power of two, from 16."""
    return max(power_of_two(size), 16)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
