"""Multi-head latent attention, which caches one compressed vector for each token.

The keys' up projection is folded into the queries, and the values' is applied after attention. So
every head attends to the cached vectors themselves, and no key or value is ever expanded.
"""

import torch
from torch import Tensor

from model_engine.batch import ForwardBatch
from model_engine.layers.fused import fused_linear
from model_engine.layers.kernels import LayerKernels
from model_engine.loader.weights import Dim, WeightLoader
from model_engine.quantization.matrix import dense
from model_engine.spec import AttentionSpec, LatentSpec

_NORM_EPS = 1e-6  # The two inner norms do not follow `rms_norm_eps`.


class LatentAttention:
    """A `Mixer`. A cached vector is the normed latent, and then the rotated part of the key."""

    def __init__(
        self,
        weights: WeightLoader,
        spec: AttentionSpec,
        latent: LatentSpec,
        rope: Tensor,
        kv_scales: Tensor,
        kernels: LayerKernels,
    ) -> None:
        model, rank = weights.model, latent.kv_rank
        queries = weights.split(model.heads, latent.plain_dim + latent.rotary_dim)
        first = {"q_a_proj": Dim(latent.q_rank)} if latent.q_rank else {"q_proj": queries}
        first |= {"kv_a_proj_with_mqa": Dim(model.head_dim)}
        matrices = [weights.matrix(name, rows, weights.hidden) for name, rows in first.items()]
        self.input_proj = fused_linear(kernels, matrices)
        if latent.q_rank:
            self.q_a_norm = weights.gain("q_a_layernorm", latent.q_rank)
            self.q_b_proj = kernels.linear(
                weights.linear(Dim(latent.q_rank), {"q_b_proj": queries})
            )
        self.kv_a_norm = weights.gain("kv_a_layernorm", rank)
        width = latent.plain_dim + latent.value_dim
        # Folding it into the queries transposes this matrix, so it cannot stay quantized.
        exact = weights.unquantized()
        up = dense(exact.matrix("kv_b_proj", weights.split(model.heads, width), Dim(rank)))
        keys, values = up.view(-1, width, rank).tensor_split([latent.plain_dim], dim=1)
        self.absorb_keys = kernels.head_linear(keys.mT.contiguous())
        self.expand_values = kernels.head_linear(values.contiguous())
        outputs = weights.split(model.heads, latent.value_dim)
        self.o_proj = kernels.linear(weights.reduced_linear(outputs, "o_proj"))
        self.shapes = (len(keys), model.head_dim), (len(keys), rank)
        self._spec, self._softmax, self._rope, self._kernels = latent, spec.softmax, rope, kernels
        self._kv_scales = kv_scales

    def project(self, x: Tensor, cache: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        spec, (heads, width) = self._spec, self.shapes[0]
        q, latent, k_rotary = self.input_proj(x).tensor_split([-width, -spec.rotary_dim], dim=1)
        if spec.q_rank:
            q = self.q_b_proj(self._norm(q, self.q_a_norm))
        q_plain, q_rotary = q.reshape(len(x), heads, -1).tensor_split([spec.plain_dim], dim=2)
        rotated = self._rotate(torch.cat([q_rotary, k_rotary[:, None]], dim=1), positions)
        latent = self._norm(latent, self.kv_a_norm)
        vectors = torch.cat([latent, rotated[:, -1].to(latent.dtype)], dim=1)
        self._kernels.store_latent(vectors, cache, slots, self._kv_scales)
        return torch.cat([self.absorb_keys(q_plain), rotated[:, :-1]], dim=2)

    def mix(self, projected: Tensor, cache: Tensor, batch: ForwardBatch) -> Tensor:
        attention = batch.paged or self._kernels.attention
        return attention(projected, cache, batch, self._softmax, None, self._kv_scales)

    def output(self, mixed: Tensor, x: Tensor) -> Tensor:
        return self.o_proj(self.expand_values(mixed).flatten(1))

    def _norm(self, x: Tensor, gain: Tensor) -> Tensor:
        return self._kernels.add_norm(x.contiguous(), None, gain, _NORM_EPS)[0]

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        cos, sin = self._rope[positions][:, None].chunk(2, dim=2)
        a, b = (x[..., 0::2], x[..., 1::2]) if self._spec.interleaved else x.chunk(2, dim=2)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2).to(x.dtype)
