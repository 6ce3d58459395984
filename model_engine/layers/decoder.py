"""The decoder that every family runs on. It is built from a `ModelSpec` and a backend's kernels."""

from itertools import zip_longest
from typing import Protocol

from torch import Tensor

from model_engine.batch import ForwardBatch
from model_engine.layers.attention import SelfAttention
from model_engine.layers.collective import Collective
from model_engine.layers.kernels import LayerKernels
from model_engine.layers.mlp import Mlp
from model_engine.layers.moe import Moe
from model_engine.layers.rope import rope_table
from model_engine.loader.weights import WeightLoader
from model_engine.spec import LayerSpec, MoeSpec
from model_engine.step import shallow_layers


class CausalLM(Protocol):
    def forward(self, batch: ForwardBatch, pool: Tensor) -> Tensor:
        """Store the batch's KV, and return the final hidden states of its wanted tokens."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 [state, vocabulary], which the caller may overwrite. Every rank must call it."""


class DecoderLayer:
    """One layer's modules, and the gains of the norms around them."""

    def __init__(
        self, weights: WeightLoader, spec: LayerSpec, rope: Tensor, kernels: LayerKernels
    ) -> None:
        def gain(name: str) -> Tensor:
            return weights.gain(f"{name}_layernorm", weights.model.hidden_size)

        self.self_attn = SelfAttention(weights.module("self_attn"), spec.attention, rope, kernels)
        self.mlp: Mlp | Moe
        if isinstance(spec.mlp, MoeSpec):
            self.mlp = Moe(weights, spec.mlp, kernels)
        else:
            self.mlp = Mlp(weights.module("mlp"), spec.mlp, kernels)
        sandwich = weights.model.sandwich_norms
        self.attention_norm = gain("input")
        self.attention_output_norm = gain("post_attention") if sandwich else None
        self.mlp_norm = gain("pre_feedforward" if sandwich else "post_attention")
        self.mlp_output_norm = gain("post_feedforward") if sandwich else None


class Decoder:
    def __init__(
        self, weights: WeightLoader, context: int, kernels: LayerKernels, collective: Collective
    ) -> None:
        self.spec = spec = weights.model
        self.kernels, self.collective = kernels, collective
        kinds = {attention.rope for attention in spec.attentions}
        ropes = {x: rope_table(x, spec.head_dim, context).to(weights.device) for x in kinds}
        self.layers = [
            DecoderLayer(weights.module(f"model.layers.{i}"), x, ropes[x.attention.rope], kernels)
            for i, x in enumerate(spec.layers)
        ]
        self.norm = weights.gain("model.norm", spec.hidden_size)
        self.embed_tokens = self.lm_head = kernels.linear(weights.vocabulary("model.embed_tokens"))
        if not spec.tied_embeddings:
            self.lm_head = kernels.linear(weights.vocabulary("lm_head"))

    def forward(self, batch: ForwardBatch, pool: Tensor) -> Tensor:
        kept = shallow_layers(len(self.layers)) if batch.shallow else range(len(self.layers))
        x, residual = self.embed(batch.tokens)
        pools = pool.unbind(2)
        for index, next_index in zip_longest(kept, kept[1:]):
            attention, kv = self.layers[index].self_attn, pools[index]
            queries = attention.project(x, kv, batch.positions, batch.slots)
            attended = attention.attend(queries, kv, batch)
            x, residual = self.after_attention(attended, residual, index, next_index)
        return x.index_select(0, batch.wanted)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.collective.all_gather(self.lm_head(hidden))
        logits = _scaled(logits[:, : self.spec.vocab_size].float(), self.spec.scales.logits)
        if cap := self.spec.logit_soft_cap:
            logits = logits.div_(cap).tanh_().mul_(cap)
        return logits.contiguous()

    def embed(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The first layer's normed input, and the residual."""
        single_rank = self.collective.shard.ranks == 1
        x = self.embed_tokens.rows(tokens) if single_rank else self._embed_across_ranks(tokens)
        x = _scaled(x, self.spec.scales.embedding)
        return self.kernels.add_norm(x, None, self.layers[0].attention_norm, self.spec.norm_eps)

    def after_attention(
        self, attended: Tensor, residual: Tensor, index: int, next_index: int | None
    ) -> tuple[Tensor, Tensor]:
        """Finish a layer. Returns the normed input of the next layer or head, and the residual."""
        layer, add_norm, eps = self.layers[index], self.kernels.add_norm, self.spec.norm_eps
        next_norm = self.norm if next_index is None else self.layers[next_index].attention_norm
        x = self._update(layer.self_attn.output(attended), layer.attention_output_norm)
        x, residual = add_norm(x, residual, layer.mlp_norm, eps)
        x = self._update(layer.mlp(x), layer.mlp_output_norm)
        return add_norm(x, residual, next_norm, eps)

    def _update(self, output: Tensor, norm: Tensor | None) -> Tensor:
        """What a module adds to the residual stream, given this rank's part of its output."""
        x = self.collective.all_reduce(output)
        if norm is not None:
            x, _ = self.kernels.add_norm(x, None, norm, self.spec.norm_eps)
        return _scaled(x, self.spec.scales.residual)

    def _embed_across_ranks(self, tokens: Tensor) -> Tensor:
        """Each rank looks up the tokens in its part of the vocabulary.

        Only the first rank knows the tokens, and some are still on its device, so the others
        learn them by an all-reduce.
        """
        shard = self.collective.shard
        size = -(-self.spec.vocab_size // shard.ranks)
        rows = self.collective.all_reduce(tokens * int(shard.leads)) - shard.rank * size
        own = rows.clamp(0, size - 1)
        found = self.embed_tokens.rows(own)
        return self.collective.all_reduce(found.masked_fill_((own != rows)[:, None], 0))


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale
