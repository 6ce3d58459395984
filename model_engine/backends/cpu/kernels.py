"""`LayerKernels` in C. The residual stream stays in float32."""

from functools import partial

import torch
from torch import Tensor

from model_engine.backends.cpu import library as c
from model_engine.backends.cpu.library import NativeLibrary, address
from model_engine.backends.cpu.low_rank import NativeLowRank
from model_engine.backends.cpu.memory import WeightStore, Workspace
from model_engine.backends.cpu.packing import WeightPacker
from model_engine.backends.cpu.products import PackedExperts, PackedHeadLinear, PackedLinear
from model_engine.backends.reference.kernels import store_latent
from model_engine.batch import ForwardBatch
from model_engine.layers.kernels import Gains, KeyTile, LayerKernels, RecurrenceWeights
from model_engine.spec import RecurrenceSpec, SoftmaxSpec


def native_kernels(
    library: NativeLibrary,
    dtype: torch.dtype,
    deterministic: bool = False,
    store: WeightStore | None = None,
) -> LayerKernels:
    """Only the recurrence needs `deterministic`. Every other sum always has one order."""
    packer = WeightPacker(library, store or WeightStore())
    pointwise, attention = NativePointwise(library, dtype), NativeAttention(library, dtype)
    return LayerKernels(
        linear=partial(PackedLinear, library, packer),
        gated_linear=partial(PackedLinear, library, packer),
        experts=partial(PackedExperts, library, packer, Workspace()),
        head_linear=partial(PackedHeadLinear, library, packer),
        add_norm=pointwise.add_norm,
        rope_store=pointwise.rope_store,
        store_latent=store_latent,
        attention=attention,
        attend_to_tile=attention,
        recurrence=NativeRecurrence(library, dtype, stepwise=deterministic),
        sigmoid=pointwise.sigmoid,
        low_rank=NativeLowRank(library, dtype),
    )


class NativePointwise:
    def __init__(self, library: NativeLibrary, dtype: torch.dtype) -> None:
        self._dtype = library.operand_dtype(dtype)
        self._sigmoid = library.function("sigmoid", dtype)
        self._add_norm = library.function("add_norm", dtype)
        self._rope_store = library.function("rope_store", dtype)

    def sigmoid(self, x: Tensor) -> Tensor:
        out = torch.empty_like(x := x.float().contiguous())
        self._sigmoid(x.data_ptr(), x.numel(), out.data_ptr())
        return out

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
        scales: Tensor | None = None,
    ) -> Tensor:
        view, (tokens, width) = c.CKv.of(kv, scales), qkv.shape
        heads = width // view.dim - 2 * view.heads
        q = torch.empty(tokens, heads, view.dim, dtype=torch.float32)
        arrays = map(Tensor.data_ptr, (positions, slots, qkv, q))
        self._rope_store(c.CRope.of(gains, rope, eps), view, *arrays, tokens, heads)
        return q


class NativeAttention:
    capturable = False

    def __init__(self, library: NativeLibrary, dtype: torch.dtype) -> None:
        self._attention = library.function("attention", dtype)
        self._dtype = library.operand_dtype(dtype)

    def __call__(
        self,
        q: Tensor,
        kv: Tensor,
        batch: ForwardBatch,
        softmax: SoftmaxSpec,
        sinks: Tensor | None = None,
        scales: Tensor | None = None,
        tile: KeyTile | None = None,
    ) -> Tensor:
        q, out = q.float(), torch.empty_like(q, dtype=self._dtype)
        keys = tile and c.CKeyTile(tile.running.data_ptr(), tile.first, tile.stop)
        batch = batch._replace(tables=tile.table) if tile else batch
        structs = c.CBatch.of(batch), c.CKv.of(kv, scales), c.CSoftmax.of(softmax, sinks)
        self._attention(*structs, q.data_ptr(), out.data_ptr(), q.shape[1], keys)
        return out[:, :, : softmax.value_dim] if softmax.value_dim else out


class NativeRecurrence:
    def __init__(self, library: NativeLibrary, dtype: torch.dtype, stepwise: bool) -> None:
        self._run, self._stepwise = library.function("recurrence", dtype), stepwise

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
        rule = spec.is_delta, self._stepwise
        self._run(
            c.CRecurrence(*map(Tensor.data_ptr, weights), *sizes, x.shape[1], *rule),
            c.CScan(*arrays, *states.stride()[:2], len(states), len(segments)),
        )
        return out
