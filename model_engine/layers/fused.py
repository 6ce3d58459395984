"""Runs several projections of one input, in as few products as their formats allow."""

from collections.abc import Callable

import torch
from torch import Tensor

from model_engine.layers.kernels import LayerKernels
from model_engine.loader.weights import LinearWeights
from model_engine.quantization.matrix import Matrix, can_join, join


def fused_linear(
    kernels: LayerKernels, matrices: list[Matrix], bias: Tensor | None = None
) -> Callable[[Tensor], Tensor]:
    """Quantized checkpoints often leave a small projection as it was, beside a quantized one."""
    runs: list[list[Matrix]] = []
    for matrix in matrices:
        if not (runs and can_join([runs[-1][0], matrix])):
            runs.append([])
        runs[-1].append(matrix)
    sizes = [sum(map(len, run)) for run in runs]
    biases = [None] * len(runs) if bias is None else torch.split(bias, sizes)
    linears = [
        kernels.linear(LinearWeights(join(run), own)) for run, own in zip(runs, biases, strict=True)
    ]
    return linears[0] if len(linears) == 1 else lambda x: torch.cat([f(x) for f in linears], dim=1)
