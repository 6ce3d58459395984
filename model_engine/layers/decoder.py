"""The decoder that every family runs on. It is built from a `ModelSpec` and a backend's kernels."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import repeat, zip_longest
from typing import Protocol

import torch
from torch import Tensor

from model_engine.batch import ForwardBatch
from model_engine.cache_layout import CacheLayout
from model_engine.layers.attention import SelfAttention
from model_engine.layers.collective import Collective
from model_engine.layers.expert_parallel import ExpertParallel
from model_engine.layers.input_order import with_input_order
from model_engine.layers.kernels import LayerKernels
from model_engine.layers.latent import LatentAttention
from model_engine.layers.mlp import Mlp
from model_engine.layers.moe import Moe
from model_engine.layers.recurrent import GatedDeltaNet, Mamba2, RecurrentMixer
from model_engine.layers.rope import rope_table
from model_engine.layers.taps import LayerTaps
from model_engine.loader.weights import WeightLoader
from model_engine.lora.adapters import AdapterSet
from model_engine.spec import AttentionSpec, LayerSpec, ModelSpec, MoeSpec, RecurrenceSpec, RopeSpec
from model_engine.step import shallow_layers
from model_engine.vision.inputs import ImageBatch


class CausalLM(Protocol):
    @property
    def adapters(self) -> AdapterSet | None:
        """None means that the model takes no adapters."""

    @property
    def decoder(self) -> "Decoder | None":
        """Its layers, which can run one at a time. None means that they are transformers'."""

    def forward(self, batch: ForwardBatch, pool: Tensor, states: Tensor | None = None) -> Tensor:
        """Update the cache, and return the final hidden states of the batch's wanted tokens."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 [state, vocabulary], which the caller may overwrite. Every rank must call it."""


class Mixer(Protocol):
    """The part of a layer through which tokens affect each other, such as attention.

    It runs in three calls, because a piecewise CUDA graph must leave `mix` out. `cache` is the
    layer's view of the pool, or of the states.
    """

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of one token, in the results of `project` and of `mix`."""

    def project(self, x: Tensor, cache: Tensor, positions: Tensor, slots: Tensor) -> Tensor: ...
    def mix(self, projected: Tensor, cache: Tensor, batch: ForwardBatch) -> Tensor: ...
    def output(self, mixed: Tensor, x: Tensor) -> Tensor: ...


class DecoderLayer:
    """One layer's modules, and the gains of the norms around them."""

    def __init__(
        self,
        weights: WeightLoader,
        spec: LayerSpec,
        mixer: Mixer,
        kernels: LayerKernels,
        expert_parallel: ExpertParallel | None = None,
    ) -> None:
        def gain(name: str) -> Tensor:
            return weights.gain(f"{name}_layernorm", weights.model.hidden_size)

        self.mixer = mixer
        self.mlp: Mlp | Moe
        if isinstance(spec.mlp, MoeSpec):
            self.mlp = Moe(weights, spec.mlp, kernels, expert_parallel)
        else:
            self.mlp = Mlp(weights, spec.mlp, kernels)
        sandwich = weights.model.sandwich_norms
        self.mixer_norm = gain("input")
        self.mixer_output_norm = gain("post_attention") if sandwich else None
        self.mlp_norm = gain("pre_feedforward" if sandwich else "post_attention")
        self.mlp_output_norm = gain("post_feedforward") if sandwich else None


class LayerStack:
    """Decoder layers and the norm after them. A subclass loads both."""

    norm: Tensor

    def __init__(
        self, spec: ModelSpec, context: int, kernels: LayerKernels, collective: Collective
    ) -> None:
        self.spec, self.kernels, self.collective = spec, kernels, collective
        self.layers: list[DecoderLayer] = []
        self.taps: LayerTaps | None = None
        self._context, self._ropes = context, dict[RopeSpec, Tensor]()

    def after_mixing(
        self, mixed: Tensor, x: Tensor, residual: Tensor, index: int, next_index: int | None
    ) -> tuple[Tensor, Tensor]:
        """Finish a layer. Returns the normed input of the next layer or head, and the residual."""
        layer, add_norm, eps = self.layers[index], self.kernels.add_norm, self.spec.norm_eps
        next_norm = self.norm if next_index is None else self.layers[next_index].mixer_norm
        x = self._update(layer.mixer.output(mixed, x), layer.mixer_output_norm)
        x, residual = add_norm(x, residual, layer.mlp_norm, eps)
        x = self._update(layer.mlp(x), layer.mlp_output_norm)
        x, residual = add_norm(x, residual, next_norm, eps)
        if self.taps:  # Transformers gives the last layer's output after the final norm.
            self.taps.store(index, x if next_index is None else residual)
        return x, residual

    def _mixer(
        self,
        weights: WeightLoader,
        spec: AttentionSpec | RecurrenceSpec,
        kv_scales: Tensor,
        kernels: LayerKernels,
    ) -> Mixer:
        if isinstance(spec, RecurrenceSpec):
            if spec.is_delta:
                return GatedDeltaNet(weights.module("linear_attn"), spec, kernels)
            return Mamba2(weights.module("mamba"), spec, kernels, self.collective)
        if spec.rope not in self._ropes:
            width = spec.latent.rotary_dim if spec.latent else self.spec.head_dim
            self._ropes[spec.rope] = rope_table(spec.rope, width, self._context).to(weights.device)
        weights, rope = weights.module("self_attn"), self._ropes[spec.rope]
        if spec.latent:
            return LatentAttention(weights, spec, spec.latent, rope, kv_scales, kernels)
        return SelfAttention(weights, spec, rope, kv_scales, kernels)

    def _update(self, output: Tensor, norm: Tensor | None) -> Tensor:
        """What a module adds to the residual stream, given this rank's part of its output."""
        x = self.collective.all_reduce(output)
        if norm is not None:
            x, _ = self.kernels.add_norm(x, None, norm, self.spec.norm_eps)
        return _scaled(x, self.spec.scales.residual)


class Decoder(LayerStack):
    def __init__(
        self, weights: WeightLoader, context: int, kernels: LayerKernels, collective: Collective
    ) -> None:
        super().__init__(spec := weights.model, context, kernels, collective)
        self.expert_parallel = ExpertParallel(collective.experts) if collective.experts else None
        self.adapters = AdapterSet(weights, kernels)
        kernels = self.adapters.kernels()
        if spec.quantization and spec.quantization.reorders_inputs:
            kernels = with_input_order(kernels)
        parts, heads = 1 if spec.is_latent else 2, len(weights.shard.part(spec.kv_heads))
        # Calibration fills these in, if the pool is an 8-bit one.
        self.kv_scales = torch.ones(
            len(spec.layers), parts, heads, spec.head_dim, device=weights.device
        )
        self.layout = CacheLayout.of(spec)
        body = weights.module(spec.body if weights.has(f"{spec.body}.norm.weight") else "model")
        for index, layer in enumerate(spec.layers):
            own = body.module(f"layers.{index}")
            mixer = self._mixer(own, layer.mixer, self.kv_scales[index], kernels)
            self.layers.append(DecoderLayer(own, layer, mixer, kernels, self.expert_parallel))
        self.norm = body.gain("norm", spec.hidden_size)
        self.embed_tokens = self.lm_head = kernels.linear(body.vocabulary("embed_tokens"))
        if not spec.tied_embeddings:
            self.lm_head = kernels.linear(weights.vocabulary("lm_head"))

    @property
    def decoder(self) -> "Decoder":
        return self

    def forward(self, batch: ForwardBatch, pool: Tensor, states: Tensor | None = None) -> Tensor:
        with self.adapters.applying(batch):
            [x] = deque(self.layer_outputs(batch, pool, states), maxlen=1)
        return x.index_select(0, batch.wanted)

    def layer_outputs(
        self, batch: ForwardBatch, pool: Tensor, states: Tensor | None
    ) -> Iterator[Tensor]:
        """Run one layer for each item. The caller must be applying the batch's adapters."""
        kept = shallow_layers(len(self.layers)) if batch.shallow else range(len(self.layers))
        x, residual = self.embed(batch.tokens, batch.images)
        caches, batches = self.layout.views(pool, states), batch.by_group()
        for index, next_index in zip_longest(kept, kept[1:]):
            mixer, cache = self.layers[index].mixer, caches[index]
            mixed = _mix(mixer, x, cache, batches[self.layout.tables[index]])
            x, residual = self.after_mixing(mixed, x, residual, index, next_index)
            yield x

    def forward_in_two_phases(
        self, whole: ForwardBatch, chunks: list[ForwardBatch], pool: Tensor, states: Tensor
    ) -> Tensor:
        """As `forward`, but only the recurrences see the whole batch. The rest runs in `chunks`."""
        sizes, caches = [len(chunk.tokens) for chunk in chunks], self.layout.views(pool, states)
        x, residual = self.embed(whole.tokens)
        for index, next_index in zip_longest(range(len(caches)), range(1, len(caches))):
            mixer, cache, inputs = self.layers[index].mixer, caches[index], torch.split(x, sizes)
            mixed: Iterable[Tensor]
            if isinstance(mixer, RecurrentMixer):
                mixed = torch.split(_mix(mixer, x, cache, whole), sizes)
            else:
                batches = (chunk.by_group()[self.layout.tables[index]] for chunk in chunks)
                mixed = map(_mix, repeat(mixer), inputs, repeat(cache), batches)
            parts = zip(mixed, inputs, torch.split(residual, sizes), strict=True)
            outputs = [self.after_mixing(*part, index, next_index) for part in parts]
            x, residual = map(torch.cat, zip(*outputs, strict=True))
        return x.index_select(0, whole.wanted)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.collective.all_gather(self.lm_head(hidden))
        logits = _scaled(logits[:, : self.spec.vocab_size].float(), self.spec.scales.logits)
        if cap := self.spec.logit_soft_cap:
            logits = logits.div_(cap).tanh_().mul_(cap)
        return logits.contiguous()

    def embed(self, tokens: Tensor, images: ImageBatch | None = None) -> tuple[Tensor, Tensor]:
        """The first layer's normed input, and the residual."""
        x = self.embeddings(tokens)
        if images:
            own = torch.zeros_like(x[images.tokens]) if images.features is None else images.features
            x[images.tokens] = self.collective.all_reduce(own.to(x.dtype))
        return self.kernels.add_norm(x, None, self.layers[0].mixer_norm, self.spec.norm_eps)

    def embeddings(self, tokens: Tensor) -> Tensor:
        single_rank = self.collective.shard.ranks == 1
        x = self.embed_tokens.rows(tokens) if single_rank else self._embed_across_ranks(tokens)
        return _scaled(x, self.spec.scales.embedding)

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


def _mix(mixer: Mixer, x: Tensor, cache: Tensor, batch: ForwardBatch) -> Tensor:
    return mixer.mix(mixer.project(x, cache, batch.rotary_positions, batch.slots), cache, batch)


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale
