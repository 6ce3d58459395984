"""A mixture of experts, as one grouped product for each of its two projections.

A *choice* is a token with one of its experts. The choices are sorted by expert, and each program
finds its own expert and rows from the counts. A grid therefore depends only on the number of
tokens, and a captured one serves every routing.
"""

from functools import reduce

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.backends.gpu.kernels.attention import locate
from model_engine.backends.gpu.kernels.pointwise import power_of_two
from model_engine.backends.gpu.kernels.product import LAUNCH, plan_product, product
from model_engine.loader.weights import LinearWeights
from model_engine.spec import Activation


@triton.jit
def _grouped_product(
    out, x, weight, scales, zeros, row_scales, bias, order, starts, shares,
    G: tl.constexpr, PADDED_EXPERTS: tl.constexpr, CHOICES_PER_INPUT: tl.constexpr,
):  # fmt: skip
    """CHOICES_PER_INPUT consecutive choices read one row of `x`. `shares` weighs each choice."""
    COLUMN_TILES: tl.constexpr = (G.outputs + G.columns - 1) // G.columns
    each = tl.arange(0, PADDED_EXPERTS)
    exists = each < G.matrices
    counts = tl.load(starts + each + 1, exists, 0) - tl.load(starts + each, exists, 0)
    item = tl.program_id(0) // COLUMN_TILES
    expert, tile = locate(tl.cdiv(counts, G.rows), item, PADDED_EXPERTS)
    if expert >= G.matrices:
        return

    places = tl.load(starts + expert) + tile * G.rows + tl.arange(0, G.rows)
    real = places < tl.load(starts + expert + 1)
    choices = tl.load(order + places, real, 0)  # A spare row computes choice 0, and is not stored.
    columns = tl.program_id(0) % COLUMN_TILES * G.columns + tl.arange(0, G.columns)
    inputs = x + choices // CHOICES_PER_INPUT * G.inputs
    result = product(inputs, weight, scales, zeros, row_scales, bias, expert, columns, G)
    if shares is not None:
        result *= tl.load(shares + choices)[:, None]
    at = out + choices[:, None] * G.outputs + columns[None, :]
    tl.store(at, result, real[:, None] & (columns < G.outputs)[None, :])


class TritonExperts:
    def __init__(
        self,
        gate_up: LinearWeights,
        down: LinearWeights,
        activation: Activation,
        deterministic: bool = False,
    ) -> None:
        self._gate_up, self._down, self._activation = gate_up, down, activation
        self._numbers = torch.arange(len(down.weight) + 1, device=down.weight.device)
        self._deterministic = deterministic

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        experts, order = chosen.flatten().sort()
        starts = torch.searchsorted(experts, self._numbers, out_int32=True)
        gated = self._multiply(x, self._gate_up, order, starts, None, self._activation)
        outputs = self._multiply(gated, self._down, order, starts, weights.contiguous(), None)
        by_token = outputs.view(*chosen.shape, -1)
        if self._deterministic:  # Torch picks the order of a sum by the shape of the whole tensor.
            return reduce(torch.add, by_token.float().unbind(1)).to(x.dtype)
        return by_token.sum(1)

    def _multiply(
        self,
        x: Tensor,
        matrices: LinearWeights,
        order: Tensor,
        starts: Tensor,
        shares: Tensor | None,
        activation: Activation | None,
    ) -> Tensor:
        """The result has a row for each choice, in the order of the tokens."""
        choices = len(order)
        operands, g = plan_product(x, matrices, activation, choices, self._deterministic)
        out = x.new_empty((choices, g.outputs))
        # Each expert may end with a partial tile.
        row_tiles = choices // g.rows + min(g.matrices, choices)
        _grouped_product[(row_tiles * g.column_tiles,)](
            out, *operands, order, starts, shares,
            g, power_of_two(g.matrices), choices // len(x), **LAUNCH,
        )  # fmt: skip
        return out
