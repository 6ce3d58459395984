"""Converts to and from 8-bit numbers inside a kernel.

Triton has no E4M3 type before sm_89. So kernels take FP8 as uint8, and convert it by its bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.quantization import quantize
from model_engine.quantization.kv import is_quantized

FP8_MAX = tl.constexpr(quantize.FP8_MAX)


@triton.jit
def decode_fp8(codes):
    """The result is float16, whose exponent has one more bit and a bias that is greater by 8."""
    wide = codes.to(tl.uint16)
    bits = ((wide & 0x80) << 8) | ((wide & 0x7F) << 7)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256


@triton.jit
def encode_fp8(x):
    """Round float32 to the nearest code, with ties to even. It saturates."""
    size = tl.minimum(tl.abs(x), FP8_MAX)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    # Floats near 2 ** 14 are as far apart as FP8's subnormals, so this sum does the rounding.
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 0xF
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (sign | tl.where(size < 2.0**-6, subnormal, normal)).to(tl.uint8)


@triton.jit
def _encode_int8(x):
    """Floats near 1.5 * 2 ** 23 are whole numbers, so the sum's low byte is `x`, rounded."""
    clamped = tl.minimum(tl.maximum(x, -127.0), 127.0)
    return (clamped + 1.5 * 2.0**23).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def store_kv(cells, x, real, scales, channels):
    """Store `x` as `quantization.kv.encode` would. `channels` are its places in `scales`."""
    if scales is not None:
        scaled = tl.div_rn(x.to(tl.float32), tl.load(scales + channels, real, 1.0))
        if cells.dtype.element_ty == tl.int8:
            tl.store(cells, _encode_int8(scaled), real)
        else:
            tl.store(cells, encode_fp8(scaled), real)
    else:
        tl.store(cells, x, real)


@triton.jit
def load_kv(cells, real, DTYPE: tl.constexpr):
    """The pool's numbers, without their scales. Every served type holds 8-bit ones exactly."""
    stored = tl.load(cells, real, 0)
    if cells.dtype.element_ty == tl.uint8:
        stored = decode_fp8(stored)
    return stored.to(DTYPE)


def pool_arguments(kv: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The pool and its scales as kernels take them. Only an 8-bit pool has scales."""
    if not is_quantized(kv):
        return kv, None
    assert scales is not None
    return kv if kv.dtype == torch.int8 else kv.view(torch.uint8), scales
