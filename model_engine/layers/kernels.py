"""The operations that a backend gives to the layers.

None of them changes an input other than `kv`. An output may be in the served type or in float32, so
long as the same backend's other operations take it.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from model_engine.batch import ForwardBatch
from model_engine.loader.weights import LinearWeights
from model_engine.spec import Activation, SoftmaxSpec

Gains = tuple[Tensor | None, Tensor | None]  # of the q norm and the k norm, if any


class Linear(Protocol):
    """It owns its weights, in the form that its backend reads fastest."""

    def __call__(self, x: Tensor) -> Tensor: ...

    def rows(self, indices: Tensor) -> Tensor:
        """Those rows of the matrix, so that a tied embedding needs no second copy."""


class Experts(Protocol):
    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of each token's chosen experts. The last two are [token, top_k]."""


class AddNorm(Protocol):
    def __call__(
        self, x: Tensor, residual: Tensor | None, gain: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """The RMS norm of `x + residual`, and that sum. All three are contiguous [token, width]."""


class RopeStore(Protocol):
    def __call__(
        self,
        qkv: Tensor,
        gains: Gains,
        eps: float,
        rope: Tensor,
        kv: Tensor,
        positions: Tensor,
        slots: Tensor,
    ) -> Tensor:
        """From the fused projection: norm and rotate q and k, store k and v, and return q."""


class AttentionBackend(Protocol):
    # Whether a CUDA graph of a decode batch stays right when the batch's tensors get new values.
    # Such a batch has padding rows of length 0, and its `spans` give only the number of rows.
    capturable: bool

    def __call__(
        self,
        q: Tensor,
        kv: Tensor,
        batch: ForwardBatch,
        softmax: SoftmaxSpec,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Causal attention of each row's queries over its blocks: [token, head, dim].

        `kv` is one layer's view of the pool: [block, KV head, K or V, token, dim], with strides.
        A slot that holds no token's KV may hold NaN. Every layer of a step gets the same `batch`.
        `sinks` has a float32 score for each head.
        """


# These two take the gates' rows and then the up projections' rows as one matrix.
BuildGatedLinear = Callable[[LinearWeights, Activation], Callable[[Tensor], Tensor]]
BuildExperts = Callable[[LinearWeights, LinearWeights, Activation], Experts]


class LayerKernels(NamedTuple):
    """The first three are given weights when a model loads, and return the operation."""

    linear: Callable[[LinearWeights], Linear]
    gated_linear: BuildGatedLinear
    experts: BuildExperts
    add_norm: AddNorm
    rope_store: RopeStore
    attention: AttentionBackend
