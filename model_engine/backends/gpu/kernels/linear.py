"""Dense products in Triton, for quantized weights and for `--deterministic`."""

from collections.abc import Callable
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from model_engine.backends.gpu.kernels.product import LAUNCH, plan_product, product
from model_engine.backends.reference.kernels import TorchLinear
from model_engine.layers.kernels import LayerKernels, Linear
from model_engine.loader.weights import LinearWeights
from model_engine.spec import Activation


@triton.jit(do_not_specialize=["count"])
def _dense_product(out, x, weight, scales, zeros, row_scales, bias, count, G: tl.constexpr):
    tokens = tl.program_id(0) * G.rows + tl.arange(0, G.rows)
    columns, matrix = tl.program_id(1) * G.columns + tl.arange(0, G.columns), tl.program_id(2)
    # A spare row computes token 0, and is not stored.
    rows = tl.where(tokens < count, tokens, 0).to(tl.int64) * G.matrices + matrix
    tile = product(x + rows * G.inputs, weight, scales, zeros, row_scales, bias, matrix, columns, G)
    at = out + rows[:, None] * G.outputs + columns[None, :]
    tl.store(at, tile, (tokens < count)[:, None] & (columns < G.outputs)[None, :])


class TritonLinear(TorchLinear):
    """It multiplies [token, input] by one matrix, or [token, head, input] by one for each head.

    Plain torch looks up an embedding's rows. A graph can hold that, because the run that comes
    before each capture has already built the table of levels.
    """

    def __init__(
        self,
        weights: LinearWeights,
        activation: Activation | None = None,
        deterministic: bool = False,
    ) -> None:
        super().__init__(weights)
        self._weights, self._activation, self._deterministic = weights, activation, deterministic

    def __call__(self, x: Tensor) -> Tensor:
        count = x.shape[:-1].numel()
        operands, g = plan_product(x, self._weights, self._activation, count, self._deterministic)
        out = x.new_empty(*x.shape[:-1], g.outputs)
        grid = -(-len(x) // g.rows), g.column_tiles, g.matrices
        _dense_product[grid](out, *operands, len(x), g, **LAUNCH)
        return out


def for_quantized_weights(others: LayerKernels) -> LayerKernels:
    """Triton multiplies the quantized matrices, and `others` the rest."""

    def linear(weights: LinearWeights) -> Linear:
        is_dense = isinstance(weights.weight, Tensor)
        return others.linear(weights) if is_dense else TritonLinear(weights)

    def gated_linear(weights: LinearWeights, activation: Activation) -> Callable[[Tensor], Tensor]:
        is_dense = isinstance(weights.weight, Tensor)
        return (others.gated_linear if is_dense else TritonLinear)(weights, activation)

    return others._replace(linear=linear, gated_linear=gated_linear)


def for_determinism(others: LayerKernels) -> LayerKernels:
    """Triton multiplies every matrix, because cuBLAS picks its order of sums by the batch size."""
    build = partial(TritonLinear, deterministic=True)
    return others._replace(
        linear=build, gated_linear=build, head_linear=lambda weight: build(LinearWeights(weight))
    )
