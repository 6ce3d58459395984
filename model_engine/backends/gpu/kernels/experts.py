"""A mixture of experts, as one grouped product for each of its two projections.

A *choice* is a token with one of its experts. The choices are sorted by expert, and each program
finds its own expert and rows from the counts. A grid therefore depends only on the number of
tokens, and a captured one serves every routing.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.backends.gpu.kernels.attention import locate
from model_engine.backends.gpu.kernels.pointwise import activated, power_of_two
from model_engine.loader.weights import LinearWeights
from model_engine.spec import Activation

_FEW_ROWS, _MANY_ROWS, _COLUMNS = 16, 64, 64  # of a tile
_STEP_BYTES = 128  # of each row, in one step of a product


class ProductGeometry(NamedTuple):
    """The sizes of a grouped product. The kernel takes them as one compile-time constant."""

    experts: int
    padded_experts: int
    inputs: int
    outputs: int  # after the activation, if there is one
    choices_per_input: int  # how many consecutive choices read the same row of the input
    rows: int
    columns: int
    step: int


@triton.jit
def _product(x, weight, bias, columns, G: tl.constexpr, GATED: tl.constexpr):
    """A tile of one expert's outputs. If GATED, the second result is that of its up projection."""
    real = columns < G.outputs
    steps = tl.arange(0, G.step)
    weight += columns[None, :].to(tl.int64) * G.inputs + steps[:, None]
    first = tl.zeros([G.rows, G.columns], tl.float32)
    second = tl.zeros([G.rows, G.columns], tl.float32)
    for at in range(0, G.inputs, G.step):
        inside = steps < G.inputs - at
        a = tl.load(x[:, None] + at + steps[None, :], inside[None, :], 0.0)
        present = inside[:, None] & real[None, :]
        first = tl.dot(a, tl.load(weight + at, present, 0.0), first, input_precision="ieee")
        if GATED:
            up = tl.load(weight + G.outputs * G.inputs + at, present, 0.0)
            second = tl.dot(a, up, second, input_precision="ieee")
    if bias is not None:
        first += tl.load(bias + columns, real, 0.0).to(tl.float32)[None, :]
        if GATED:
            second += tl.load(bias + G.outputs + columns, real, 0.0).to(tl.float32)[None, :]
    return first, second


@triton.jit
def _grouped_product(
    out, x, weight, bias, order, starts, scales, G: tl.constexpr, ACTIVATION: tl.constexpr
):
    """With an ACTIVATION this is the gated projection. Without, `scales` weighs each choice."""
    GATED: tl.constexpr = ACTIVATION is not None
    COLUMN_TILES: tl.constexpr = (G.outputs + G.columns - 1) // G.columns
    each = tl.arange(0, G.padded_experts)
    exists = each < G.experts
    counts = tl.load(starts + each + 1, exists, 0) - tl.load(starts + each, exists, 0)
    item = tl.program_id(0) // COLUMN_TILES
    expert, tile = locate(tl.cdiv(counts, G.rows), item, G.padded_experts)
    if expert >= G.experts:
        return

    places = tl.load(starts + expert) + tile * G.rows + tl.arange(0, G.rows)
    real = places < tl.load(starts + expert + 1)
    choices = tl.load(order + places, real, 0)  # A spare row computes choice 0, and is not stored.
    columns = tl.program_id(0) % COLUMN_TILES * G.columns + tl.arange(0, G.columns)
    first_row = expert.to(tl.int64) * (G.outputs * (2 if GATED else 1))
    if bias is not None:
        bias += first_row
    inputs = x + choices // G.choices_per_input * G.inputs
    result, up = _product(inputs, weight + first_row * G.inputs, bias, columns, G, GATED)
    if GATED:
        result = activated(result, up, ACTIVATION)
    else:
        result *= tl.load(scales + choices)[:, None]
    at = out + choices[:, None] * G.outputs + columns[None, :]
    tl.store(at, result, real[:, None] & (columns < G.outputs)[None, :])


class TritonExperts:
    def __init__(self, gate_up: LinearWeights, down: LinearWeights, activation: Activation) -> None:
        self._gate_up, self._down, self._activation = gate_up, down, activation
        self._numbers = torch.arange(len(down.weight) + 1, device=down.weight.device)

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        experts, order = chosen.flatten().sort()
        starts = torch.searchsorted(experts, self._numbers, out_int32=True)
        gated = _multiply(x, self._gate_up, order, starts, None, self._activation)
        outputs = _multiply(gated, self._down, order, starts, weights.contiguous(), None)
        return outputs.view(*chosen.shape, -1).sum(1)


def _multiply(
    x: Tensor,
    matrices: LinearWeights,
    order: Tensor,
    starts: Tensor,
    scales: Tensor | None,
    activation: Activation | None,
) -> Tensor:
    """The result has a row for each choice, in the order of the tokens."""
    (experts, outputs, inputs), choices = matrices.weight.shape, len(order)
    outputs //= 2 if activation else 1
    rows = _FEW_ROWS if choices <= _FEW_ROWS * experts else _MANY_ROWS
    g = ProductGeometry(
        experts, power_of_two(experts), inputs, outputs, choices // len(x),
        rows, _COLUMNS, _STEP_BYTES // x.element_size(),
    )  # fmt: skip
    out = x.new_empty((choices, outputs))
    row_tiles = choices // rows + min(experts, choices)  # Each expert may end with a partial tile.
    _grouped_product[(row_tiles * -(-outputs // _COLUMNS),)](
        out, x, *matrices, order, starts, scales, g, activation, num_warps=4, num_stages=3
    )
    return out
