"""Self-attention over the paged KV pool."""

from torch import Tensor

from model_engine.batch import ForwardBatch
from model_engine.layers.kernels import Gains, LayerKernels
from model_engine.loader.weights import WeightLoader
from model_engine.spec import AttentionSpec


class SelfAttention:
    """Its parts are called one by one, because a piecewise CUDA graph leaves `attend` out."""

    def __init__(
        self, weights: WeightLoader, spec: AttentionSpec, rope: Tensor, kernels: LayerKernels
    ) -> None:
        model, dim = weights.model, weights.model.head_dim
        q, kv = weights.split(model.heads, dim), weights.split(model.kv_heads, dim)
        projections = {"q_proj": q, "k_proj": kv, "v_proj": kv}
        self.qkv_proj = kernels.linear(weights.linear(weights.hidden, projections, spec.qkv_bias))
        self.o_proj = kernels.linear(weights.reduced_linear(q, "o_proj", spec.out_bias))
        self.gains: Gains = None, None
        if spec.qk_norm:
            self.gains = weights.gain("q_norm", dim), weights.gain("k_norm", dim)
        heads = weights.split(model.heads)
        self.sinks = weights.in_float32().read("sinks", heads) if spec.sinks else None
        self.rope, self.softmax = rope, spec.softmax
        self._kernels, self._eps = kernels, model.norm_eps

    def project(self, x: Tensor, kv: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        """Store the keys and values, and return the rotated queries."""
        qkv = self.qkv_proj(x)
        return self._kernels.rope_store(qkv, self.gains, self._eps, self.rope, kv, positions, slots)

    def attend(self, queries: Tensor, kv: Tensor, batch: ForwardBatch) -> Tensor:
        return self._kernels.attention(queries, kv, batch, self.softmax, self.sinks)

    def output(self, attended: Tensor) -> Tensor:
        return self.o_proj(attended.flatten(1))
