"""8-bit KV. The pool holds each number divided by a scale, which is fixed for its channel."""

import torch
from torch import Tensor

from model_engine.quantization.quantize import FP8_MAX

KV_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_LIMITS = {torch.int8: 127.0, torch.float8_e4m3fn: FP8_MAX}
# Real text reaches further than calibration's few tokens. Room costs FP8 almost no precision.
_HEADROOM = {torch.int8: 1.25, torch.float8_e4m3fn: 4.0}


def is_quantized(kv: Tensor) -> bool:
    return kv.dtype in _LIMITS


def encode(x: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`x` as a pool of this type holds it. Only an 8-bit pool has `scales`, and it saturates."""
    if dtype not in _LIMITS:
        return x.to(dtype)
    assert scales is not None
    x = (x.float() / scales).clamp(-_LIMITS[dtype], _LIMITS[dtype])
    return (x.round() if dtype == torch.int8 else x).to(dtype)


def fit_scales(vectors: Tensor, turning: slice, dtype: torch.dtype) -> Tensor:
    """One layer's [K or V, KV head, dim] scales, from its [token, K or V, KV head, dim] vectors.

    Keys have a few large channels, so each channel is divided by the square root of its share of
    the head's RMS, within 0.5 to 2. One factor then fits the head into the type's range. RoPE
    turns a key's `turning` channels in pairs, so at another position either may have both's size.
    """
    squares = vectors.float().square()
    means, peaks = squares.mean(0), squares.amax(0)
    first, second = squares[:, 0, :, turning].tensor_split(2, dim=-1)
    means[0, :, turning] = ((first + second).mean(0) / 2).repeat(1, 2)
    peaks[0, :, turning] = (first + second).amax(0).repeat(1, 2)
    rms = means.sqrt().clamp(min=1e-12)
    divisors = (rms / rms.mean(-1, keepdim=True)).sqrt().clamp(0.5, 2)
    reach = (peaks.sqrt() / divisors).amax(-1, keepdim=True).clamp(min=1e-6)
    return divisors * reach * (_HEADROOM[dtype] / _LIMITS[dtype])
