"""`model_engine.gumbel.gumbel_max` as one kernel, with the same noise and no sort.

It works on depths: how far a token's scaled logit lies below the row's peak. They are never
negative, so their bit patterns order as integers, and bisecting those finds a filter's cutoff.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.gumbel import Dice

_INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def noise(keys, tokens):
    first = tl.load(keys).to(tl.uint32, bitcast=True)
    second = tl.load(keys + 1).to(tl.uint32, bitcast=True)
    bits = _mix(_mix(tokens.to(tl.uint32) + first) ^ second)
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # -log1p(-uniform), from the plain logarithm: the quotient undoes the rounding of `rest`.
    rest = tl.minimum(1 - uniform, 1 - 2.0**-24)
    return -tl.log(-tl.log(rest) * (uniform / (1 - rest)))


@triton.jit
def _weigh(depths, limit, BY_MASS: tl.constexpr, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """The count, or the mass, of the tokens no deeper than `limit`."""
    total = tl.zeros([TILE], tl.float32)
    for first in range(0, VOCAB, TILE):
        tokens = first + tl.arange(0, TILE)
        depth = tl.load(depths + tokens, tokens < VOCAB, float("inf"))
        total += tl.where(depth <= limit, tl.exp(-depth) if BY_MASS else 1.0, 0.0)
    return tl.sum(total, 0)


@triton.jit
def _reach(depths, goal, BY_MASS: tl.constexpr, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """The least depth down to which the tokens weigh `goal`."""
    low, high = tl.full([], 0, tl.int32), tl.full([], _INFINITY_BITS, tl.int32)
    while low < high:
        middle = low + (high - low) // 2
        enough = _weigh(depths, middle.to(tl.float32, bitcast=True), BY_MASS, VOCAB, TILE) >= goal
        low, high = tl.where(enough, low, middle + 1), tl.where(enough, middle, high)
    return high.to(tl.float32, bitcast=True)


# These three are rows of one array, so their alignment varies with the number of draws.
@triton.jit(do_not_specialize_on_alignment=["temperatures", "top_ps", "log_min_ps"])
def _gumbel_max(
    drawn, depths, logits, keys, temperatures, top_ps, log_min_ps, top_ks,
    VOCAB: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    draw, lanes = tl.program_id(0), tl.arange(0, TILE)
    logits += draw.to(tl.int64) * VOCAB
    depths += draw.to(tl.int64) * VOCAB
    temperature = tl.load(temperatures + draw)
    top_k, top_p = tl.load(top_ks + draw), tl.load(top_ps + draw)
    greedy = temperature == 0

    peaks = tl.full([TILE], -float("inf"), tl.float32)
    for first in range(0, VOCAB, TILE):
        tokens = first + lanes
        peaks = tl.maximum(peaks, tl.load(logits + tokens, tokens < VOCAB, -float("inf")))
    peak = tl.max(peaks, 0)
    for first in range(0, VOCAB, TILE):
        tokens = first + lanes
        below = peak - tl.load(logits + tokens, tokens < VOCAB, 0.0)
        depth = tl.div_rn(below, tl.where(greedy, 1.0, temperature))
        tl.store(depths + tokens, depth, tokens < VOCAB)
    tl.debug_barrier()  # those stores are read back, perhaps by other threads

    limit = tl.where(greedy, 0.0, float("inf"))
    if (top_k < VOCAB) & ~greedy:
        limit = _reach(depths, top_k.to(tl.float32), False, VOCAB, TILE)
    if (top_p < 1) & ~greedy:
        limit = _reach(depths, top_p * _weigh(depths, limit, True, VOCAB, TILE), True, VOCAB, TILE)
    limit = tl.minimum(limit, -tl.load(log_min_ps + draw))

    best, winners = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.int32)
    for first in range(0, VOCAB, TILE):
        tokens = first + lanes
        depth = tl.load(depths + tokens, tokens < VOCAB, float("inf"))
        score = tl.where(greedy, 0.0, noise(keys + 2 * draw, tokens)) - depth
        better = (depth <= limit) & (score > best)  # never for NaN: a draw is always a real token
        best, winners = tl.where(better, score, best), tl.where(better, tokens, winners)
    tl.store(drawn + draw, tl.min(tl.where(best == tl.max(best, 0), winners, VOCAB), 0))


def gumbel_max(logits: Tensor, dice: Dice) -> Tensor:
    draws, vocab = logits.shape
    drawn = logits.new_empty(draws, dtype=torch.int64)
    _gumbel_max[(draws,)](
        drawn, torch.empty_like(logits), logits, dice.keys,
        dice.temperature, dice.top_p, dice.log_min_p, dice.top_k, vocab, 8192, num_warps=16,
    )  # fmt: skip
    return drawn
