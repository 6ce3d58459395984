"""`LayerKernels` in C.

A product reads the served type and writes float32, so the residual stream stays in float32.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from model_engine.backends.cpu import library as c
from model_engine.backends.cpu.library import NativeLibrary, address
from model_engine.backends.cpu.packing import WeightPacker, huge_pages
from model_engine.backends.reference.kernels import store_latent
from model_engine.batch import ForwardBatch
from model_engine.layers.kernels import Gains, LayerKernels, RecurrenceWeights
from model_engine.loader.weights import LinearWeights
from model_engine.spec import Activation, RecurrenceSpec, SoftmaxSpec


def native_kernels(library: NativeLibrary, dtype: torch.dtype) -> LayerKernels:
    packer, pointwise = WeightPacker(library.panel), NativePointwise(library, dtype)
    return LayerKernels(
        linear=partial(PackedLinear, library, packer),
        gated_linear=partial(PackedLinear, library, packer),
        experts=partial(PackedExperts, library, packer, Workspace()),
        head_linear=partial(PackedHeadLinear, library, packer),
        add_norm=pointwise.add_norm,
        rope_store=pointwise.rope_store,
        store_latent=store_latent,
        attention=NativeAttention(library, dtype),
        recurrence=NativeRecurrence(library, dtype),
    )


class Workspace:
    """Buffers that are used again by every layer and step, because new pages are slow to touch."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    def reserve(self, name: str, size: int) -> Tensor:
        """At least `size` bytes. They are zeros at first, and later whatever was left in them."""
        buffer = self._buffers.get(name)
        if buffer is None or buffer.numel() < size:
            buffer = self._buffers[name] = huge_pages(1 << size.bit_length())
        return buffer


class PackedLinear:
    """With an `activation`, the weights are those of a gated linear."""

    def __init__(
        self,
        library: NativeLibrary,
        packer: WeightPacker,
        weights: LinearWeights,
        activation: Activation | None = None,
    ) -> None:
        self._dtype, (outputs, self._inputs) = weights.weight.dtype, weights.weight.shape
        self._linear = library.function("linear", self._dtype)
        self._packed = packer.gated_matrix(weights) if activation else packer.matrix(weights)
        self.matrix, self.epilogue = self._packed.c, c.EPILOGUES[activation]
        inputs_per_output = 2 if activation else 1
        self._width = outputs // inputs_per_output
        self._padded_width = self.matrix.outputs // inputs_per_output
        self._output_dtype = self._dtype if activation else torch.float32

    def __call__(self, x: Tensor) -> Tensor:
        x = _padded(x, self._dtype, self.matrix.inputs)
        rows = x.shape[0]
        out = torch.empty(rows, self._padded_width, dtype=self._output_dtype)
        self._linear(self.matrix, x.data_ptr(), rows, self.epilogue, out.data_ptr())
        return _trimmed(out, self._width)

    def rows(self, indices: Tensor) -> Tensor:
        if not 0 <= int(indices.min()) <= int(indices.max()) < self._width:
            raise IndexError("a token id is out of range")
        words, panel = self._packed.words, self._packed.words.shape[2]
        found = words[indices // panel, :, indices % panel].contiguous().view(self._dtype)
        return _trimmed(found.float(), self._inputs)


class PackedHeadLinear:
    def __init__(self, library: NativeLibrary, packer: WeightPacker, weight: Tensor) -> None:
        self._dtype, self._width = weight.dtype, weight.shape[1]
        self._run = library.function("head_linear", self._dtype)
        self._packed = packer.matrix(LinearWeights(weight))

    def __call__(self, x: Tensor) -> Tensor:
        (tokens, heads, _), matrix = x.shape, self._packed.c
        x = _padded(x.transpose(0, 1), self._dtype, matrix.inputs)
        out = torch.empty(heads, tokens, matrix.outputs, dtype=torch.float32)
        self._run(matrix, x.data_ptr(), tokens, heads, out.data_ptr())
        return out[:, :, : self._width].transpose(0, 1)


class PackedExperts:
    def __init__(
        self,
        library: NativeLibrary,
        packer: WeightPacker,
        workspace: Workspace,
        gate_up: LinearWeights,
        down: LinearWeights,
        activation: Activation,
    ) -> None:
        self._dtype, (count, self._width, _) = down.weight.dtype, down.weight.shape
        self._run, self._workspace = library.function("experts", self._dtype), workspace
        self._packed = first, second = packer.gated_matrix(gate_up), packer.matrix(down)
        self._experts = c.CExperts(first.c, second.c, c.EPILOGUES[activation], count)
        self._bytes_per_choice = {
            "sorted": first.c.inputs * self._dtype.itemsize,
            "gated": second.c.inputs * self._dtype.itemsize,
            "results": second.c.outputs * torch.float32.itemsize,
        }

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        x = _padded(x, self._dtype, self._experts.gate_up.inputs)
        tokens, top_k = chosen.shape
        out = torch.empty(tokens, self._experts.down.outputs, dtype=torch.float32)
        arrays = [x, chosen.contiguous(), weights.contiguous(), out]
        for name, size in self._bytes_per_choice.items():
            arrays.append(self._workspace.reserve(name, tokens * top_k * size))
        self._run(self._experts, c.CRouted(*map(Tensor.data_ptr, arrays), tokens, top_k))
        return _trimmed(out, self._width)


class NativePointwise:
    def __init__(self, library: NativeLibrary, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._add_norm = library.function("add_norm", dtype)
        self._rope_store = library.function("rope_store", dtype)

    def add_norm(
        self, x: Tensor, residual: Tensor | None, gain: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        x = x.float()
        normed = torch.empty_like(x, dtype=self._dtype)
        summed = x if residual is None else torch.empty_like(x)
        self._add_norm(*map(address, (x, residual, gain, normed, summed)), *x.shape, eps)
        return normed, summed

    def rope_store(
        self,
        qkv: Tensor,
        gains: Gains,
        eps: float,
        rope: Tensor,
        kv: Tensor,
        positions: Tensor,
        slots: Tensor,
    ) -> Tensor:
        view, (tokens, width) = c.CKv.of(kv), qkv.shape
        heads = width // view.dim - 2 * view.heads
        q = torch.empty(tokens, heads, view.dim, dtype=torch.float32)
        arrays = map(Tensor.data_ptr, (positions, slots, qkv, q))
        self._rope_store(c.CRope.of(gains, rope, eps), view, *arrays, tokens, heads)
        return q


class NativeAttention:
    capturable = False

    def __init__(self, library: NativeLibrary, dtype: torch.dtype) -> None:
        self._attention = library.function("attention", dtype)

    def __call__(
        self,
        q: Tensor,
        kv: Tensor,
        batch: ForwardBatch,
        softmax: SoftmaxSpec,
        sinks: Tensor | None = None,
    ) -> Tensor:
        q, out = q.float(), torch.empty_like(q, dtype=kv.dtype)
        structs = c.CBatch.of(batch), c.CKv.of(kv), c.CSoftmax.of(softmax, sinks)
        self._attention(*structs, q.data_ptr(), out.data_ptr(), q.shape[1])
        return out[:, :, : softmax.value_dim] if softmax.value_dim else out


class NativeRecurrence:
    def __init__(self, library: NativeLibrary, dtype: torch.dtype) -> None:
        self._run = library.function("recurrence", dtype)

    def __call__(
        self,
        x: Tensor,
        states: Tensor,
        segments: Tensor,
        spec: RecurrenceSpec,
        weights: RecurrenceWeights,
    ) -> Tensor:
        x, out = x.float(), torch.empty(len(x), spec.heads, spec.value_dim, dtype=torch.float32)
        sizes = spec.heads, spec.key_heads, spec.key_dim, spec.value_dim, spec.taps, spec.channels
        arrays = map(Tensor.data_ptr, (x, out, states, segments))
        self._run(
            c.CRecurrence(*map(Tensor.data_ptr, weights), *sizes, x.shape[1], spec.is_delta),
            c.CScan(*arrays, *states.stride()[:2], len(states), len(segments)),
        )
        return out


def _padded(x: Tensor, dtype: torch.dtype, width: int) -> Tensor:
    """The contiguous rows that a product reads. Few real models have a size that needs padding."""
    missing = width - x.shape[-1]
    return (F.pad(x, (0, missing)) if missing else x).to(dtype).contiguous()


def _trimmed(x: Tensor, width: int) -> Tensor:
    return x if x.shape[1] == width else x[:, :width].contiguous()
