"""The decoder on Triton's kernels. Matrix products stay with cuBLAS."""

from torch import Tensor

from model_engine.batch import Batch
from model_engine.gpu import pointwise
from model_engine.gpu.attention import attention
from model_engine.kernels import Kernels
from model_engine.model import Transformer
from model_engine.plan import Plan
from model_engine.step import padded_rows


class _Fused(Kernels):
    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return pointwise.add_norm(x, None, weight, eps)[0]

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        return pointwise.add_norm(x, residual, weight, eps)

    def gated(self, gate_up: Tensor) -> Tensor:
        return pointwise.gated(gate_up)


class TritonTransformer(Transformer):
    def __init__(self, plan: Plan, processors: int) -> None:
        super().__init__(plan.weights, plan.max_context, _Fused(), plan.ranks)
        self._max_rows = padded_rows(plan.limits.max_batch_size)
        self._processors = processors

    def queries(
        self, x: Tensor, index: int, kv: Tensor, positions: Tensor, slots: Tensor
    ) -> Tensor:
        layer, eps = self.layers[index], self.config.norm_eps
        qkv, gains = self.kernels.linear(x, layer.qkv), (layer.q_norm, layer.k_norm)
        return pointwise.rope_store(qkv, gains, eps, self.rope, kv, positions, slots)

    def attention(self, queries: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        return attention(queries, kv, batch, self._max_rows, self._processors)
