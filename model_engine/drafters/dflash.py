"""DFlash: a few layers that fill in a whole block of masked tokens in one pass.

A block attends to its own tokens, and to KV that is made from the served model's hidden states.
"""

from collections import defaultdict
from functools import cache
from itertools import chain
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from model_engine.batch import ForwardBatch
from model_engine.config import EngineConfig
from model_engine.drafters.base import DrafterToken, Guess, KeptStates, TrainedDrafter
from model_engine.drafters.spec import DFlashSpec
from model_engine.layers.decoder import Decoder, DecoderLayer, Mixer
from model_engine.layers.kernels import LayerKernels
from model_engine.layers.taps import LayerTaps
from model_engine.loader.weights import Dim, WeightLoader
from model_engine.spec import AttentionSpec, SoftmaxSpec
from model_engine.step import Row
from model_engine.upload import upload_ints
from relay_protocol.shard import Shard


class _AttentionCall(NamedTuple):
    batch: ForwardBatch
    softmax: SoftmaxSpec
    members: Tensor | None = None  # which of the pass's tokens the batch has, if not all


class SlicedAttention:
    """A `Mixer` whose KV heads are stored with the served model's, which may be fewer or more.

    A kernel needs evenly spaced heads, so those of each served head then form a *slice* of their
    own. The first dimension of `cache`, and of every result but the output, is the slice.
    """

    def __init__(
        self, slices: list[Mixer], spec: AttentionSpec, copies: int, kernels: LayerKernels
    ) -> None:
        """`copies` is how many ranks have these same slices. Their outputs are added up."""
        self.shapes, self.softmax = slices[0].shapes, spec.softmax
        self._slices, self._copies, self._attention = slices, copies, kernels.attention

    def project(self, x: Tensor, cache: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        pairs = zip(self._slices, cache, strict=True)
        return torch.stack([each.project(x, kv, positions, slots) for each, kv in pairs])

    def mix(
        self,
        projected: Tensor,
        cache: Tensor,
        batch: ForwardBatch,
        softmax: SoftmaxSpec | None = None,
    ) -> Tensor:
        pairs, softmax = zip(projected, cache, strict=True), softmax or self.softmax
        return torch.stack([self._attention(q, kv, batch, softmax) for q, kv in pairs])

    def output(self, mixed: Tensor, x: Tensor) -> Tensor:
        first, *rest = (each.output(own, x) for each, own in zip(self._slices, mixed, strict=True))
        total = sum(rest, first)
        return total if self._copies == 1 else total / self._copies


class DFlashDrafter(TrainedDrafter):
    def __init__(
        self, config: EngineConfig, served: Decoder, spec: DFlashSpec, weights: WeightLoader
    ) -> None:
        super().__init__(config, served)
        self.block_size, self._spec, size = spec.block_size, spec, spec.model.hidden_size
        self._taps = served.taps = LayerTaps(spec.target_layers)
        self._is_sliced = spec.model.kv_heads != served.spec.kv_heads
        self._attentions: list[SlicedAttention] = []
        for index, layer in enumerate(spec.model.layers):
            assert isinstance(layer.mixer, AttentionSpec)
            own = weights.module(f"layers.{index}")
            self._attentions.append(self._sliced_attention(own, layer.mixer))
            self.layers.append(DecoderLayer(own, layer, self._attentions[-1], self.kernels))
        self.norm = weights.gain("norm", size)
        tapped = Dim(len(spec.target_layers) * size)
        self.projection = self.kernels.linear(
            weights.linear(tapped, {spec.projection: weights.hidden})
        )
        self.projection_norm = weights.gain(spec.projection_norm, size)
        self._outputs = KeptStates()  # of the last blocks

    def can_draft(self, blocks: list[int], start: int) -> bool:
        """All that it needs is in the pool."""
        return True

    def guess(self, rows: list[Row], number: int) -> Guess:
        """Later passes only sample again from the first one's blocks."""
        if number == 1:
            firsts = {id(row.blocks): row for row in reversed(rows)}
            blocks = list(map(self._block_from, firsts.values()))
            # A masked token's output is for its own position, where a row's is for the next.
            places = [(token.row, token.position - 1) for token in chain(*blocks)]
            # A GPU's memory and kernels are prepared for no more rows than a step has.
            count = max(1, self._config.limits.max_batch_size // self.block_size)
            parts = (list(chain(*blocks[at : at + count])) for at in range(0, len(blocks), count))
            self._outputs = KeptStates(places, torch.cat(list(map(self._denoise, parts))))
        return Guess(self._served.logits(*self._outputs.before(rows)))

    def _sliced_attention(self, weights: WeightLoader, spec: AttentionSpec) -> SlicedAttention:
        shard, heads = weights.shard, self._served.spec.kv_heads
        shards, copies = [shard], 1
        if self._is_sliced:
            shards, copies = [Shard(h, heads) for h in shard.part(heads)], -(-shard.ranks // heads)
        slices = [
            self._mixer(weights._replace(shard=each), spec, self._no_scales, self.kernels)
            for each in shards
        ]
        return SlicedAttention(slices, spec, copies, self.kernels)

    def _use_kv(self, kv: Tensor) -> None:
        head_axis = 1 if self._is_sliced else 2
        self._kv = [layer.movedim(head_axis, 0) for layer in kv.unbind(2)]

    def _store(
        self, rows: list[Row], hidden: Tensor, drawn: Tensor, positions: Tensor, slots: Tensor
    ) -> None:
        joined = self.projection(self._taps.read(len(hidden)))
        context = self._normed(joined, self.projection_norm)
        for attention, kv in zip(self._attentions, self._kv, strict=True):
            attention.project(context, kv, positions, slots)

    def _block_from(self, row: Row) -> list[DrafterToken]:
        """The last known token, and then masks. The end of the table or context cuts it short."""
        capacity = len(row.blocks) // self._tables.groups * self._config.block_size
        end = min(row.start + self.block_size, capacity, self._config.max_context)
        masks = (DrafterToken(row, self._spec.mask_token, at, end) for at in range(row.stop, end))
        return [DrafterToken(row, row.tokens[row.start], row.start, end), *masks]

    def _denoise(self, tokens: list[DrafterToken]) -> Tensor:
        whole, layers, eps = self._batch(tokens), self.layers, self.spec.norm_eps
        plan = cache(lambda *kind: self._plan(tokens, whole, *kind))
        embedded = self._served.embeddings(whole.tokens)
        x, residual = self.kernels.add_norm(embedded, None, layers[0].mixer_norm, eps)
        for index, (attention, kv) in enumerate(zip(self._attentions, self._kv, strict=True)):
            projected = attention.project(x, kv, whole.rotary_positions, whole.slots)
            calls = plan(attention.softmax, self._spec.are_causal[index])
            next_index = index + 1 if index + 1 < len(layers) else None
            mixed = _attend(attention, projected, kv, calls)
            x, residual = self.after_mixing(mixed, x, residual, index, next_index)
        return x

    def _plan(
        self, tokens: list[DrafterToken], whole: ForwardBatch, softmax: SoftmaxSpec, is_causal: bool
    ) -> list[_AttentionCall]:
        if is_causal:
            causal = [token._replace(end=token.position + 1) for token in tokens]
            return [_AttentionCall(self._batch(causal), softmax)]
        if softmax.window is None or max(token.end for token in tokens) <= softmax.window:
            return [_AttentionCall(whole, softmax)]
        # A kernel's window counts back from the block's end, so each token needs its own width.
        by_window = defaultdict[int, list[int]](list)
        for index, token in enumerate(tokens):
            by_window[softmax.window + token.end - token.position - 1].append(index)
        return [
            _AttentionCall(
                self._batch([tokens[index] for index in members]),
                replace(softmax, window=window),
                *upload_ints(self._config.device, members),
            )
            for window, members in by_window.items()
        ]


def _attend(
    attention: SlicedAttention, projected: Tensor, kv: Tensor, calls: list[_AttentionCall]
) -> Tensor:
    mixed = torch.empty_like(projected)
    for batch, softmax, members in calls:
        if members is None:
            return attention.mix(projected, kv, batch, softmax)
        own = attention.mix(projected.index_select(1, members), kv, batch, softmax)
        mixed[:, members] = own.to(mixed.dtype)
    return mixed
