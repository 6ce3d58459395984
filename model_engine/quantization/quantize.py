"""Quantizes a matrix as it loads. It needs no calibration data, and takes each row alone."""

import torch
from msgspec.structs import replace
from torch import Tensor

from model_engine.quantization.matrix import (
    NIBBLE_LEVELS,
    ROTATION,
    ZERO_LEVELS,
    QuantizedMatrix,
    join,
    pack,
    pad_columns,
    rotate,
)
from model_engine.quantization.schemes import LOAD_TIME_FORMATS, Kind, WeightFormat

FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
# A 4-bit group's largest weight is first put on the furthest level. These stretch that scale.
_STRETCHES = 0.92, 1.0, 1.08
_CPU_PIECE, _GPU_PIECE = 2**17, 2**26  # weights at a time, which bounds the temporaries


def quantize(weights: Tensor, form: WeightFormat) -> QuantizedMatrix:
    """`weights` are in the served type. `form` must be symmetric."""
    on_cpu = weights.device.type == "cpu"
    # Only the CPU's bfloat16 products round their inputs to 8 bits. Rotation then halves the error
    # of int8, but it makes 4 bits worse, where nearly all the error is the weights'.
    rotated = form == LOAD_TIME_FORMATS["int8"] and on_cpu and weights.dtype == torch.bfloat16
    rows = weights.flatten(0, -2)
    size = max(1, (_CPU_PIECE if on_cpu else _GPU_PIECE) // rows.shape[1])
    matrix = join([_quantize_rows(piece, form, rotated) for piece in torch.split(rows, size)])
    assert isinstance(matrix, QuantizedMatrix)
    return matrix.map(lambda x: x.view(*weights.shape[:-1], -1)) if weights.dim() > 2 else matrix


def _quantize_rows(rows: Tensor, form: WeightFormat, rotated: bool) -> QuantizedMatrix:
    x = pad_columns(rows.float(), max(form.group, ROTATION))
    groups = torch.unflatten(rotate(x) if rotated else x, -1, (-1, form.group or x.shape[1]))
    peaks = groups.abs().amax(-1, keepdim=True).clamp(min=1e-15)
    if form.kind == "fp8":
        scales = peaks / FP8_MAX
        codes = (groups / scales).to(torch.float8_e4m3fn).view(torch.uint8)
    elif form.kind == "int8":
        scales = (peaks / 127).bfloat16()
        codes = (groups / scales).round().clamp(-128, 127).add(128).to(torch.uint8)
    else:
        signed = torch.where(groups.amax(-1, keepdim=True) == peaks, peaks, -peaks)
        codes, scales = _fit_levels(groups, signed, form.kind)
    matrix = QuantizedMatrix(form.kind, codes.flatten(1), scales[..., 0], rows.shape[1], rows.dtype)
    return replace(matrix, rotated=rotated)


def _fit_levels(groups: Tensor, peaks: Tensor, kind: Kind) -> tuple[Tensor, Tensor]:
    """The packed codes and the scales with the least squared error, out of a few tries."""
    levels = groups.new_tensor(NIBBLE_LEVELS[kind]) - ZERO_LEVELS[kind]
    # Levels are integers, so a table in steps of a half finds the nearest one exactly.
    halves = torch.arange(-256, 256, device=groups.device) / 2 + 0.25
    nearest = (halves[:, None] - levels).abs().argmin(1)
    nearest_level, normalized = levels[nearest], groups * (2 * levels.min() / peaks)

    def places(stretch: Tensor | float) -> Tensor:
        return (normalized * stretch + 256).long()

    fits = []
    for stretch in _STRETCHES:
        chosen = nearest_level.take(places(stretch))
        overlap = (chosen * groups).sum(-1, keepdim=True)
        scale = overlap / chosen.square().sum(-1, keepdim=True).clamp(min=1)
        fits.append(torch.cat([scale * overlap, scale], -1))
    gains, scales = torch.stack(fits, -1).unbind(-2)
    best = gains.argmax(-1, keepdim=True)
    codes = nearest.to(torch.uint8).take(places(groups.new_tensor(_STRETCHES)[best]))
    return pack(codes, 4), scales.gather(-1, best).bfloat16()
