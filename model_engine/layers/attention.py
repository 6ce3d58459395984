"""Self-attention over the paged KV pool."""

import torch
from torch import Tensor

from model_engine.batch import ForwardBatch
from model_engine.layers.kernels import Gains, LayerKernels
from model_engine.layers.rope import multimodal_table
from model_engine.layers.row_attention import attend_to_row
from model_engine.loader.weights import LinearWeights, WeightLoader
from model_engine.spec import AttentionSpec


class SelfAttention:
    """A `Mixer`."""

    def __init__(
        self,
        weights: WeightLoader,
        spec: AttentionSpec,
        rope: Tensor,
        kv_scales: Tensor,
        kernels: LayerKernels,
    ) -> None:
        model, dim = weights.model, weights.model.head_dim
        q, kv = weights.split(model.heads, dim), weights.split(model.kv_heads, dim)
        fused = weights.split(model.heads, 2 * dim) if spec.output_gate else q
        projections = {"q_proj": fused, "k_proj": kv, "v_proj": kv}
        qkv = weights.linear(weights.hidden, projections, spec.qkv_bias)
        self.shapes = ((len(weights.shard.part(model.heads)), dim),) * 2
        self.gate_proj = None
        if spec.output_gate:
            qkv, gates = _without_gates(qkv, *self.shapes[0])
            self.gate_proj = kernels.linear(gates)
        self.qkv_proj = kernels.linear(qkv)
        self.o_proj = kernels.linear(weights.reduced_linear(q, "o_proj", spec.out_bias))
        self.gains: Gains = None, None
        if spec.qk_norm:
            self.gains = weights.gain("q_norm", dim), weights.gain("k_norm", dim)
        heads = weights.split(model.heads)
        self.sinks = weights.in_float32().read("sinks", heads) if spec.sinks else None
        self.rope, self.softmax, self.kv_scales = rope, spec.softmax, kv_scales
        self._kernels, self._eps = kernels, model.norm_eps
        self._rope_sections = spec.rope.mrope_section

    def project(self, x: Tensor, cache: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        """Store the keys and values, and return the rotated queries."""
        qkv, store, rope = self.qkv_proj(x), self._kernels.rope_store, self.rope
        if positions.dim() == 2:
            rope, positions = multimodal_table(rope, positions, self._rope_sections)
        return store(qkv, self.gains, self._eps, rope, cache, positions, slots, self.kv_scales)

    def mix(self, projected: Tensor, cache: Tensor, batch: ForwardBatch) -> Tensor:
        rule = self.softmax, self.sinks, self.kv_scales
        mixed = (batch.paged or self._kernels.attention)(projected, cache, batch, *rule)
        # The kernels are causal, so plain torch computes an image's tokens again.
        for row, token, start, stop in batch.images.bidirectional if batch.images else ():
            own = slice(token, token + stop - start)
            mixed[own] = attend_to_row(
                projected[own], cache, batch.tables[row], start, *rule, False
            )
        return mixed

    def output(self, mixed: Tensor, x: Tensor) -> Tensor:
        mixed = mixed.flatten(1)
        if self.gate_proj:
            mixed = mixed * self._kernels.sigmoid(self.gate_proj(x))
        return self.o_proj(mixed)


def _without_gates(
    fused: LinearWeights, heads: int, dim: int
) -> tuple[LinearWeights, LinearWeights]:
    """Each head's query is followed by its gate. This separates the gates from the rest."""
    qkv, (q, *kv) = fused.weight, fused.sources
    rows = torch.arange(len(qkv), device=qkv.device)
    is_gate = (rows < 2 * heads * dim) & (rows // dim % 2 == 1)
    parts = [slice(at, at + dim) for at in range(q.outputs[0].start, q.outputs[0].stop, dim)]
    queries, gates = (q._replace(outputs=parts[first::2]) for first in (0, 1))
    rest = LinearWeights(qkv[~is_gate], None, (queries, *kv))
    return rest, LinearWeights(qkv[is_gate], None, (gates,))
