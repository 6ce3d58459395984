"""The operations that a model is made of, in plain torch: the reference for every faster path."""

import torch
import torch.nn.functional as F
from torch import Tensor

from model_engine.batch import Batch
from model_engine.weights import Linear


class Kernels:
    """A backend overrides what it does faster. Any input but a weight may be overwritten.

    `kv` is one layer's view of the pool: [block, KV head, K or V, token, dim], with strides.
    """

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        return F.linear(x, linear.weight, linear.bias)

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """RMS norm over the last dimension."""
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum."""
        residual = residual + x
        return self.norm(residual, weight, eps), residual

    def gated(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up

    def rope_store(
        self, q: Tensor, k: Tensor, v: Tensor, angles: Tensor, kv: Tensor, slots: Tensor
    ) -> Tensor:
        """Rotate q and k, store k and v in their slots, return q. All are [token, head, dim]."""
        cos, sin = angles.unsqueeze(1).chunk(2, dim=-1)

        def rotate(x: Tensor) -> Tensor:
            a, b = x.float().chunk(2, dim=-1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)

        blocks, offsets = slots // kv.shape[3], slots % kv.shape[3]
        kv[blocks, :, 0, offsets] = rotate(k)
        kv[blocks, :, 1, offsets] = v
        return rotate(q)

    def attention(self, q: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        """Causal attention of each row's queries over its blocks: [token, head, dim]."""
        outputs = []
        queries = torch.split(q, [stop - start for start, stop in batch.spans])
        for query, table, (start, stop) in zip(queries, batch.tables, batch.spans, strict=True):
            pages = kv[table[: -(-stop // kv.shape[3])]]
            # Cut, not masked: what lies past `stop` may be NaN, and zero times NaN is NaN.
            k, v = pages.permute(2, 1, 0, 3, 4).flatten(2, 3)[:, None, :, :stop]
            visible = torch.ones(stop - start, stop, dtype=torch.bool, device=q.device).tril(start)
            output = F.scaled_dot_product_attention(
                query.transpose(0, 1)[None], k, v, visible, enable_gqa=True
            )
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)
