"""The decoder that Llama, Mistral, Qwen2 and Qwen3 share."""

from itertools import zip_longest
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from model_engine.batch import Batch
from model_engine.collective import ALONE, Collective
from model_engine.kernels import Kernels
from model_engine.rope import rope_table
from model_engine.step import shallow_layers
from model_engine.weights import Linear, Weights


class Model(Protocol):
    def forward(self, batch: Batch, pool: Tensor) -> Tensor:
        """Store the batch's KV, and return the final hidden states of its wanted tokens."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 [state, vocabulary], which the caller may overwrite."""


class Transformer:
    def __init__(
        self, weights: Weights, context: int, kernels: Kernels, ranks: Collective = ALONE
    ) -> None:
        self.config = config = weights.config
        self.kernels, self.ranks = kernels, ranks
        self.rope = rope_table(config, context).to(weights.device)
        self.layers = [weights.layer(index) for index in range(config.layers)]
        self.final_norm = weights.final_norm()
        if ranks.shard.leads:
            self.embedding, head = weights.embedding(), weights.head()
            self.head = Linear(self.embedding if head is None else head)

    def forward(self, batch: Batch, pool: Tensor) -> Tensor:
        kept = shallow_layers(len(self.layers)) if batch.shallow else range(len(self.layers))
        x, residual = self.embed(batch.tokens)
        pools = pool.unbind(2)
        for index, following in zip_longest(kept, kept[1:]):
            queries = self.queries(x, index, pools[index], batch.positions, batch.slots)
            attended = self.attention(queries, pools[index], batch)
            x, residual = self.after_attention(attended, residual, index, following)
        return x.index_select(0, batch.wanted)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.linear(hidden, self.head).float()

    def embed(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The first layer's normed input, and the residual."""
        if self.ranks.shard.leads:
            residual = F.embedding(tokens, self.embedding)
        else:  # The other ranks add nothing, so they need never learn a token.
            residual = self.final_norm.new_zeros(len(tokens), self.config.hidden_size)
        residual = self.ranks.total(residual)
        weight, eps = self.layers[0].attention_norm, self.config.norm_eps
        return self.kernels.norm(residual.clone(), weight, eps), residual

    def queries(
        self, x: Tensor, index: int, kv: Tensor, positions: Tensor, slots: Tensor
    ) -> Tensor:
        """Store a layer's keys and values, and return its rotated queries."""
        ops, c, layer = self.kernels, self.config, self.layers[index]
        heads = ops.linear(x, layer.qkv).view(len(x), -1, c.head_dim)
        q, k, v = torch.split(heads, [c.heads, c.kv_heads, c.kv_heads], dim=1)
        if layer.q_norm is not None and layer.k_norm is not None:
            q, k = ops.norm(q, layer.q_norm, c.norm_eps), ops.norm(k, layer.k_norm, c.norm_eps)
        return ops.rope_store(q, k, v, self.rope[positions], kv, slots)

    def attention(self, queries: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        return self.kernels.attention(queries, kv, batch)

    def after_attention(
        self, attended: Tensor, residual: Tensor, index: int, following: int | None
    ) -> tuple[Tensor, Tensor]:
        """The rest of a layer, normed for the `following` one or for the head; and the residual."""
        ops, eps, total = self.kernels, self.config.norm_eps, self.ranks.total
        layer = self.layers[index]
        x = total(ops.linear(attended.flatten(1), layer.out))
        x, residual = ops.add_norm(x, residual, layer.mlp_norm, eps)
        x = total(ops.linear(ops.gated(ops.linear(x, layer.gate_up)), layer.down))
        weight = self.final_norm if following is None else self.layers[following].attention_norm
        return ops.add_norm(x, residual, weight, eps)
