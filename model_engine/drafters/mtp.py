"""Multi-token prediction: a checkpoint's next-token layer, run again and again to draft a chain.

The layer's entry at a position joins the hidden state there with the token that follows. Its KV
needs only that entry, so each step stores KV cheaply, and attention runs only when drafting.
"""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from model_engine.batch import feed
from model_engine.config import EngineConfig
from model_engine.drafters.base import DrafterToken, Guess, KeptStates, TrainedDrafter
from model_engine.drafters.spec import MtpSpec
from model_engine.layers.decoder import Decoder, DecoderLayer
from model_engine.loader.weights import Dim, WeightLoader
from model_engine.step import Row
from model_engine.upload import upload_ints
from relay_protocol.errors import SettingsError


class MtpDrafter(TrainedDrafter):
    """A block's last entry has a token that the block's hash does not cover.

    If a cached prefix is continued with another token there, that one entry is out of date. Like
    any other difference in a drafter, it can only change which drafts are made.
    """

    def __init__(
        self, config: EngineConfig, served: Decoder, spec: MtpSpec, weights: WeightLoader
    ) -> None:
        super().__init__(config, served)
        names, size, (layer,) = spec.modules, spec.model.hidden_size, spec.model.layers
        own, kernels = weights.module(names.layer), self.kernels
        mixer = self._mixer(own, layer.mixer, self._no_scales, kernels)
        self.layers = [DecoderLayer(own, layer, mixer, kernels)]
        self.norm = weights.gain(names.norm, size)
        self.embedding_norm = weights.gain(names.embedding_norm, size)
        self.hidden_norm = weights.gain(names.hidden_norm, size)
        projection = weights.linear(Dim(2 * size), {names.projection: weights.hidden})
        self.projection = kernels.linear(projection)
        self.head: Callable[[Tensor], Tensor] = served.logits
        self._candidates = None
        if count := names.draft_vocab_size:
            self.head = kernels.linear(own.linear(own.hidden, {"shared_head.head": Dim(count)}))
            self._candidates = _short_head_tokens(own, count)
        self._entries = KeptStates()  # of the last step's sampling rows, up to their attention
        self._outputs = KeptStates()  # of the last pass

    def can_draft(self, blocks: list[int], start: int) -> bool:
        return (id(blocks), start) in self._entries.indices

    def guess(self, rows: list[Row], number: int) -> Guess:
        # A row's token is part of the entry one position before it.
        tokens = [DrafterToken(r, r.tokens[r.start], r.start - 1, r.start) for r in rows]
        batch = self._batch(tokens)
        if number == 1:  # Its KV is stored already, perhaps in a block that others are reading.
            projected, x, residual = self._entries.before(rows)
        else:
            (hidden,) = self._outputs.before(rows)
            projected, x, residual = self._enter(hidden, batch.tokens, batch.positions, batch.slots)
        mixed = self.layers[0].mixer.mix(projected, self._kv, batch)
        hidden, _ = self.after_mixing(mixed, x, residual, 0, None)
        self._outputs = KeptStates([(row, row.stop) for row in rows], hidden)
        return Guess(self.head(hidden).float(), self._candidates)

    def _use_kv(self, kv: Tensor) -> None:
        self._kv = kv[:, :, 0, 0]

    def _store(
        self, rows: list[Row], hidden: Tensor, drawn: Tensor, positions: Tensor, slots: Tensor
    ) -> None:
        self._entries = KeptStates()  # This step may yet fail.
        entries = self._enter(hidden, _following(rows, drawn), positions, slots)
        places = [(row, row.stop) for row in rows if row.choices]
        if len(places) < len(hidden):
            ends = accumulate(row.stop - row.start for row in rows)
            lasts = [end - 1 for row, end in zip(rows, ends, strict=True) if row.choices]
            (kept,) = upload_ints(hidden.device, lasts)
            entries = [each.index_select(0, kept) for each in entries]
        self._entries = KeptStates(places, *entries)

    def _enter(
        self, hidden: Tensor, following: Tensor, positions: Tensor, slots: Tensor
    ) -> list[Tensor]:
        """Store the entries' KV. Returns their queries, their normed inputs and their residuals."""
        embedded = self._normed(self._served.embeddings(following), self.embedding_norm)
        joined = torch.cat([embedded, self._normed(hidden, self.hidden_norm)], dim=1)
        layer, eps = self.layers[0], self.spec.norm_eps
        x, residual = self.kernels.add_norm(self.projection(joined), None, layer.mixer_norm, eps)
        return [layer.mixer.project(x, self._kv, positions, slots), x, residual]


def _short_head_tokens(weights: WeightLoader, count: int) -> Tensor:
    """As in EAGLE-3, the head's row i is for the token i + `d2t[i]`."""
    tokens, name = torch.arange(count), f"{weights.model.prefix}{weights.prefix}d2t"
    if weights.stored:
        if name not in weights.stored or weights.stored[name].shape != tokens.shape:
            raise SettingsError(f"draft_vocab_size is {count}, so {name} must be that long")
        tokens += weights.stored[name].long()
    if not 0 <= tokens.min() <= tokens.max() < weights.model.vocab_size:
        raise SettingsError(f"{name} has tokens outside the vocabulary")
    return tokens.to(weights.device)


def _following(rows: list[Row], drawn: Tensor) -> Tensor:
    """The token after each of a step's tokens. Where several choices follow, it is the first's."""
    if len(drawn) == len(rows) and all(r.stop - r.start == len(r.choices) == 1 for r in rows):
        return drawn.int()
    tokens: list[int] = []
    feeds: list[int] = []
    draws = 0
    for row in rows:
        known = row.tokens[row.start + 1 : row.stop + (not row.choices)]
        missing = row.stop - row.start - len(known)
        tokens += known + [0] * missing
        feeds += [-1] * len(known) + [draws if row.choices else -1] * missing
        draws += len(row.choices)
    following, sources = upload_ints(drawn.device, tokens, feeds)
    if len(drawn):  # Only the first rank samples, and the embedding takes that rank's tokens.
        feed(following, sources, drawn)
    return following
