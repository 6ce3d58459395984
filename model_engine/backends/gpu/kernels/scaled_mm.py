"""Products on FP8 tensor cores, by `torch._scaled_mm`. Each token is rounded to FP8 first."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.backends.gpu.kernels.eight_bit import FP8_MAX, encode_fp8
from model_engine.backends.gpu.kernels.pointwise import power_of_two, warps_for_row
from model_engine.backends.reference.kernels import ActAndMul, TorchLinear
from model_engine.config import EngineConfig
from model_engine.layers.kernels import LayerKernels, Linear
from model_engine.loader.weights import LinearWeights
from model_engine.quantization.matrix import Matrix, QuantizedMatrix
from model_engine.quantization.schemes import WeightFormat
from model_engine.spec import Activation

_FP8 = torch.float8_e4m3fn


@triton.jit
def _quantize_tokens(
    codes, scales, x, INPUTS: tl.constexpr, COLUMNS: tl.constexpr, PADDED: tl.constexpr
):
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    values = tl.load(x + token * INPUTS + columns, columns < INPUTS, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 0), 1e-15) / FP8_MAX
    tl.store(scales + token, scale)
    tl.store(codes + token * COLUMNS + columns, encode_fp8(values / scale), columns < COLUMNS)


class ScaledMmLinear(TorchLinear):
    def __init__(self, weights: LinearWeights) -> None:
        super().__init__(weights)
        matrix = weights.weight
        assert isinstance(matrix, QuantizedMatrix)
        # Torch wants the second matrix in column-major order, and float32 [1, output] scales.
        self._codes, self._scales = matrix.codes.view(_FP8).T, matrix.scales.float().view(1, -1)

    def __call__(self, x: Tensor) -> Tensor:
        (tokens, inputs), columns = x.shape, len(self._codes)
        codes = x.new_empty((tokens, columns), dtype=torch.uint8)
        scales, padded = x.new_empty((tokens, 1), dtype=torch.float32), power_of_two(columns)
        _quantize_tokens[(tokens,)](
            codes, scales, x.contiguous(), inputs, columns, padded, num_warps=warps_for_row(padded)
        )
        return torch._scaled_mm(
            codes.view(_FP8), self._codes, scales, self._scales, self.bias, out_dtype=x.dtype
        )


def suits_scaled_mm(config: EngineConfig, capability: tuple[int, int]) -> bool:
    has_fp8_rows = WeightFormat("fp8") in config.weight_formats
    return has_fp8_rows and capability >= (8, 9) and config.dtype != torch.float32


def _fits(matrix: Matrix) -> bool:
    """Both sides must be multiples of 16, which the stored columns always are."""
    if isinstance(matrix, Tensor) or matrix.kind != "fp8" or matrix.dtype == torch.float32:
        return False
    return matrix.group == matrix.columns and matrix.row_scales is None and len(matrix) % 16 == 0


def with_scaled_mm(others: LayerKernels, activate: ActAndMul) -> LayerKernels:
    """`others` multiply the matrices that do not fit."""

    def linear(weights: LinearWeights) -> Linear:
        return ScaledMmLinear(weights) if _fits(weights.weight) else others.linear(weights)

    def gated_linear(weights: LinearWeights, activation: Activation) -> Callable[[Tensor], Tensor]:
        if not _fits(weights.weight):
            return others.gated_linear(weights, activation)
        gate_up = ScaledMmLinear(weights)
        return lambda x: activate(gate_up(x), activation)

    return others._replace(linear=linear, gated_linear=gated_linear)
