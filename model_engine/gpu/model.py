"""The decoder on Triton's kernels. Matrix products stay with cuBLAS."""

from torch import Tensor

from model_engine.batch import Batch
from model_engine.gpu import pointwise
from model_engine.gpu.attention import attention
from model_engine.kernels import Kernels
from model_engine.model import Transformer
from model_engine.plan import Plan
from model_engine.step import padded_rows
from model_engine.weights import Layer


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

    def _attend(self, x: Tensor, layer: Layer, kv: Tensor, batch: Batch) -> Tensor:
        qkv, gains = self.kernels.linear(x, layer.qkv), (layer.q_norm, layer.k_norm)
        q = pointwise.rope_store(qkv, gains, self.config.norm_eps, self.rope, kv, batch)
        attended = attention(q, kv, batch, self._max_rows, self._processors)
        return self.kernels.linear(attended.flatten(1), layer.out)
