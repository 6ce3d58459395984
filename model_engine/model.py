"""The decoder that Llama, Mistral, Qwen2 and Qwen3 share."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from model_engine.batch import Batch
from model_engine.collective import ALONE, Collective
from model_engine.kernels import Kernels
from model_engine.rope import rope_table
from model_engine.step import shallow_layers
from model_engine.weights import Layer, Linear, Weights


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
        ops, eps, total = self.kernels, self.config.norm_eps, self.ranks.total
        kept = shallow_layers(len(self.layers)) if batch.shallow else range(len(self.layers))
        next_norms = [self.layers[index].attention_norm for index in kept[1:]] + [self.final_norm]
        residual = total(self._embed(batch.tokens))
        x = ops.norm(residual.clone(), self.layers[0].attention_norm, eps)
        pools = pool.unbind(2)
        for index, next_norm in zip(kept, next_norms, strict=True):
            layer = self.layers[index]
            x = total(self._attend(x, layer, pools[index], batch))
            x, residual = ops.add_norm(x, residual, layer.mlp_norm, eps)
            x = total(ops.linear(ops.gated(ops.linear(x, layer.gate_up)), layer.down))
            x, residual = ops.add_norm(x, residual, next_norm, eps)
        return x.index_select(0, batch.wanted)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.linear(hidden, self.head).float()

    def _embed(self, tokens: Tensor) -> Tensor:
        """The other ranks add nothing, so they need never learn a token."""
        if self.ranks.shard.leads:
            return F.embedding(tokens, self.embedding)
        return self.final_norm.new_zeros(len(tokens), self.config.hidden_size)

    def _attend(self, x: Tensor, layer: Layer, kv: Tensor, batch: Batch) -> Tensor:
        ops, c = self.kernels, self.config
        heads = ops.linear(x, layer.qkv).view(len(x), -1, c.head_dim)
        q, k, v = torch.split(heads, [c.heads, c.kv_heads, c.kv_heads], dim=1)
        if layer.q_norm is not None and layer.k_norm is not None:
            q, k = ops.norm(q, layer.q_norm, c.norm_eps), ops.norm(k, layer.k_norm, c.norm_eps)
        q = ops.rope_store(q, k, v, self.rope, kv, batch)
        return ops.linear(ops.attention(q, kv, batch).flatten(1), layer.out)
