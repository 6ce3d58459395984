"""The operations that a backend gives to the layers.

None of them changes an input other than the cache. An output may be in the served type or in
float32, so long as the same backend's other operations take it.

An 8-bit pool holds its numbers divided by `scales`, which is float32 [K or V, KV head, dim]. With
any other pool, an operation ignores `scales`. A matrix may be a `QuantizedMatrix` with no `order`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from model_engine.batch import ForwardBatch
from model_engine.loader.weights import LinearWeights
from model_engine.spec import Activation, RecurrenceSpec, SoftmaxSpec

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
        scales: Tensor | None = None,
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
        scales: Tensor | None = None,
    ) -> Tensor:
        """Causal attention of each row's queries over its blocks: [token, head, dim].

        `kv` is one layer's view of the pool: [block, KV head, K or V, token, dim], with strides.
        It has no V if `softmax` has a `value_dim`, which is then the width of an output.
        A slot that holds no token's KV may hold NaN. Every layer of a step gets the same `batch`.
        `sinks` has a float32 score for each head.
        """


class KeyTile(NamedTuple):
    """The keys of one row from position `first` up to `stop`, and its softmax over those before."""

    table: Tensor  # [1, block]: where they are. The first entry is that of `first`.
    first: int
    stop: int  # The last tile's may be past the row's end.
    running: Tensor  # float32 [token, head, dim + 2], whose meaning is the backend's own


class TileAttention(Protocol):
    def __call__(
        self,
        q: Tensor,
        kv: Tensor,
        batch: ForwardBatch,
        softmax: SoftmaxSpec,
        sinks: Tensor | None,
        scales: Tensor | None,
        tile: KeyTile,
    ) -> Tensor:
        """As `AttentionBackend`, for a batch of one row, whose tiles come in order.

        Each call updates `tile.running`. Only the result of the last means anything.
        """


class RecurrenceWeights(NamedTuple):
    """All are float32."""

    taps: Tensor  # [tap, channel]: the convolution, oldest input first
    bias: Tensor  # [channel]
    rates: Tensor  # This and the rest are by head. A rate is negative.
    step_bias: Tensor
    skips: Tensor


class Recurrence(Protocol):
    def __call__(
        self,
        x: Tensor,
        states: Tensor,
        segments: Tensor,
        spec: RecurrenceSpec,
        weights: RecurrenceWeights,
    ) -> Tensor:
        """Take each segment from its source state to its destination: [token, head, value_dim].

        A row of `x` has the channels, then each head's step, and then, for a delta net, each head's
        strength. `states` is one layer's view of the slots: [slot, head, `head_state`] in float32.
        The channels are convolved and pass through SiLU, to give q, k and v. Then, for each token:

            step = softplus(step + step_bias)
            S = exp(step * rate) * S
            S = S + outer(k, sigmoid(strength) * (v - k @ S))   in a delta net
            S = S + outer(k, step * v)                          in Mamba 2
            output = q @ S + skip * v

        A delta net first scales k to a length of 1, and q to a length of `key_dim ** -0.5`.
        """


class StoreLatent(Protocol):
    def __call__(
        self, vectors: Tensor, kv: Tensor, slots: Tensor, scales: Tensor | None = None
    ) -> None:
        """Store [token, width] vectors in a layer's view of the pool."""


class LowRank(NamedTuple):
    """An adapter adds `x @ a.T @ b.T` to a product's outputs, from `first` on."""

    first: int
    a: Tensor  # [rank, input]
    b: Tensor  # [output, rank]


class LowRankKernels(Protocol):
    """Applies LoRA adapters. A *site* is a product that they can change, known by its number.

    `pack` and `select` return the backend's own types.
    """

    def pack(self, updates: list[list[LowRank]], are_gated: list[bool]) -> Any:
        """Keep one adapter's updates. Both lists are by site. Any thread may call this."""

    def select(self, packed: list[Any], slots: Tensor) -> Any:
        """A step's adapters. `slots` has each token's index among them, or -1 for none."""

    def product(
        self,
        base: Callable[[Tensor], Tensor],
        build_ungated: Callable[[], Linear],
        activation: Activation | None,
    ) -> Callable[[Tensor, Any, int], Tensor]:
        """A form of `base` that also takes what `select` gave, and the site's number."""


# It takes [head, output, input], and gives the product of each head with [token, head, input].
BuildHeadLinear = Callable[[Tensor], Callable[[Tensor], Tensor]]
# These two take the gates' rows and then the up projections' rows as one matrix.
BuildGatedLinear = Callable[[LinearWeights, Activation], Callable[[Tensor], Tensor]]
BuildExperts = Callable[[LinearWeights, LinearWeights, Activation], Experts]


class LayerKernels(NamedTuple):
    """The first four are given weights when a model loads, and return the operation."""

    linear: Callable[[LinearWeights], Linear]
    gated_linear: BuildGatedLinear
    experts: BuildExperts
    head_linear: BuildHeadLinear
    add_norm: AddNorm
    rope_store: RopeStore
    store_latent: StoreLatent
    attention: AttentionBackend
    attend_to_tile: TileAttention
    recurrence: Recurrence
    sigmoid: Callable[[Tensor], Tensor]
    low_rank: LowRankKernels
