"""Packs weights as the C code reads them: in panels, each two SIMD vectors of outputs wide."""

import contextlib
import mmap
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from model_engine.backends.cpu.library import CMatrix, address
from model_engine.loader.weights import LinearWeights

_SLAB_BYTES = 256 * 2**20  # only the part that is written takes memory


def huge_pages(size: int) -> Tensor:
    """Zeroed bytes, on huge pages if the system has them: streaming then misses the TLB less."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class PackedMatrix(NamedTuple):
    """`c` describes the first matrix, if there is one for each expert."""

    c: CMatrix
    words: Tensor  # [panel, word of input, column of the panel]
    bias: Tensor | None


class WeightPacker:
    """Packs weights into shared slabs. A slab lives as long as any of its matrices."""

    def __init__(self, panel: int) -> None:
        self._panel = panel
        self._free = torch.empty(0, dtype=torch.uint8)

    def matrix(self, linear: LinearWeights) -> PackedMatrix:
        weight = self._pad(self._pad(linear.weight, -2), -1).contiguous()
        outputs, inputs = weight.shape[-2:]
        rows = weight.view(torch.int32).flatten(0, -2)
        words = self._keep(torch.unflatten(rows, 0, (-1, self._panel)).mT)
        bias = None if linear.bias is None else self._keep(self._pad(linear.bias.float(), -1))
        return PackedMatrix(CMatrix(words.data_ptr(), address(bias), inputs, outputs), words, bias)

    def gated_matrix(self, gate_up: LinearWeights) -> PackedMatrix:
        """Each panel gets some gates, and then their up projections."""
        weight, bias = gate_up
        paired_bias = None if bias is None else self._pair(bias.unsqueeze(-1)).squeeze(-1)
        return self.matrix(LinearWeights(self._pair(weight), paired_bias))

    def _pair(self, gate_up: Tensor) -> Tensor:
        halves = self._pad(torch.unflatten(gate_up, -2, (2, -1)), -2)
        by_panel = torch.unflatten(halves, -2, (-1, self._panel // 2))
        return by_panel.transpose(-4, -3).flatten(-4, -2)

    def _pad(self, tensor: Tensor, dim: int) -> Tensor:
        """Pad to whole panels. `dim` is negative."""
        missing = -tensor.shape[dim] % self._panel
        return F.pad(tensor, [*[0, 0] * (-dim - 1), 0, missing]) if missing else tensor

    def _keep(self, tensor: Tensor) -> Tensor:
        size = tensor.nbytes
        if len(self._free) < size:
            self._free = huge_pages(max(size, _SLAB_BYTES))
        place, self._free = self._free[:size], self._free[size + -size % 64 :]
        return place.view(tensor.dtype).view(tensor.shape).copy_(tensor)
