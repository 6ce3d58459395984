"""Gumbel-max sampling, in plain torch: the definition that faster versions must match.

A draw is the argmax, over the tokens that its filters keep, of logit / temperature plus noise.
The noise is a hash of (seed, choice, position, token id), so neither the batch nor the device
nor any earlier draw affects it.
"""

import math
import struct
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from model_engine.upload import upload
from relay_protocol.requests import Sampling

TINY = 1e-30  # the least temperature and top-p: smaller ones would round to zero in float32
HUGE = 1 / TINY


class Dice(NamedTuple):
    """Each draw's parameters, on the device."""

    keys: Tensor  # int32 [draw, 2]
    temperature: Tensor  # float32, like the next two; 0 is greedy
    top_p: Tensor  # 1 keeps every token
    log_min_p: Tensor  # -inf keeps every token
    top_k: Tensor  # int32; the vocabulary's size keeps every token
    ranked: bool  # some draw has a top-k or a top-p

    @classmethod
    def of(cls, draws: list[tuple[Sampling, int, int]], vocab: int, device: torch.device) -> "Dice":
        """`draws` are (sampling, choice, position)."""
        keys = [xxhash.xxh3_64_intdigest(struct.pack("<QQQ", s.seed, c, p)) for s, c, p in draws]
        samplings = [sampling for sampling, _, _ in draws]
        reals = np.array(
            [
                [s.temperature for s in samplings],
                [s.top_p for s in samplings],
                [math.log(s.min_p) if s.min_p else -math.inf for s in samplings],
            ],
            np.float64,
        )
        reals[0] = np.where(reals[0] > 0, reals[0].clip(TINY, HUGE), 0)
        reals[1] = reals[1].clip(min=TINY)
        top_k = [s.top_k if 0 < s.top_k < vocab else vocab for s in samplings]
        temperature, top_p, log_min_p = upload(device, reals.astype(np.float32))
        return cls(
            upload(device, np.array(keys, "<u8").view("<i4").reshape(-1, 2)),
            temperature,
            top_p,
            log_min_p,
            upload(device, np.array(top_k, np.int32)),
            ranked=min(top_k) < vocab or bool(reals[1].min() < 1),
        )


def gumbel_max(logits: Tensor, dice: Dice) -> Tensor:
    """One int64 token for each row of `logits`."""
    peak, likeliest = logits.max(dim=1, keepdim=True)
    scaled = (logits - peak) / dice.temperature.clamp(min=TINY)[:, None]
    scores = scaled + noise(dice.keys, logits.shape[1])
    scores.masked_fill_(scaled < cutoff(scaled, dice), -math.inf)
    return torch.where(dice.temperature > 0, scores.argmax(dim=1), likeliest[:, 0])


def cutoff(scaled: Tensor, dice: Dice) -> Tensor:
    """The least scaled logit that top-k, then top-p, then min-p keep. Tied tokens stay together.

    Each row of `scaled` peaks at zero.
    """
    least = dice.log_min_p[:, None]
    if not dice.ranked:
        return least
    ranked = scaled.sort(dim=1, descending=True).values
    kth = ranked.gather(1, dice.top_k[:, None].long() - 1)
    mass = ranked.exp().masked_fill_(ranked < kth, 0).cumsum(dim=1)
    top_p = dice.top_p[:, None]
    nucleus = ranked.gather(1, (mass < top_p * mass[:, -1:]).sum(dim=1, keepdim=True))
    return torch.maximum(least, torch.where(top_p < 1, nucleus, kth))


def noise(keys: Tensor, vocab: int) -> Tensor:
    """Standard Gumbel noise, [draw, token]."""
    tokens = torch.arange(vocab, dtype=torch.int32, device=keys.device)
    bits = _mix(_mix(tokens + keys[:, :1]) ^ keys[:, 1:])
    # Winners come from uniforms near zero, where float32 is finest.
    uniform = ((_shift(bits, 1).float() + 0.5) * 2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer, in wrapping int32 arithmetic."""
    x = (x ^ _shift(x, 16)) * (0x85EBCA6B - 2**32)
    x = (x ^ _shift(x, 13)) * (0xC2B2AE35 - 2**32)
    return x ^ _shift(x, 16)


def _shift(x: Tensor, bits: int) -> Tensor:
    """An unsigned right shift."""
    return (x >> bits) & ((1 << (32 - bits)) - 1)
