"""From logits to tokens and logprobs. Nothing here waits for the device."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from model_engine.gumbel import HUGE, Dice, gumbel_max
from model_engine.penalties import Penalize, TokenCounts, penalize
from model_engine.step import Row
from model_engine.upload import upload, upload_ints
from relay_protocol.requests import Logprobs, Sampling

Draw = tuple[Row, int]  # a row, and one of its choices
Pick = Callable[[Tensor, Dice], Tensor]  # `gumbel_max`, or a faster equal

_NO_PENALTIES = 1, 0, 0


class SamplingKernels(NamedTuple):
    """By default, those in plain torch."""

    pick: Pick = gumbel_max
    penalize: Penalize = penalize


class Ranking(NamedTuple):
    """Logprobs of some positions, still as tensors."""

    chosen: Tensor  # [position]
    top_logprobs: Tensor  # [position, alternative]
    top_tokens: Tensor

    @classmethod
    def of(cls, logprobs: Tensor, tokens: Tensor, alternatives: int) -> "Ranking":
        top = logprobs.topk(min(alternatives, logprobs.shape[1]), dim=1)
        return cls(logprobs.gather(1, tokens[:, None].long())[:, 0], top.values, top.indices)

    def read(self) -> Iterator[Logprobs]:
        for chosen, logprobs, tokens in zip(*(part.tolist() for part in self), strict=True):
            yield Logprobs(chosen, list(zip(tokens, logprobs, strict=True)))


def sample(
    logits: Tensor,
    draws: list[Draw],
    previous: Tensor,
    counts: TokenCounts,
    kernels: SamplingKernels,
) -> tuple[Tensor, dict[int, int], Ranking | None]:
    """A token for each draw; how many alternatives, by draw that asks; and those draws' ranking.

    `logits` has a row a draw, and is overwritten. `previous` is the step before's tokens.
    """
    rows, device = [row for row, _ in draws], logits.device
    asked = {i: n for i, row in enumerate(rows) if (n := row.sampling.logprobs) is not None}
    if asked:
        (asking,) = upload_ints(device, list(asked))
        logprobs = logits[asking].log_softmax(dim=1)

    _bias(logits, rows)
    _penalize(logits, rows, previous, counts, kernels.penalize)
    _forbid_endings(logits, rows)
    _mask(logits, rows)
    if any(row.sampling.temperature for row in rows):
        dice = [(_steered(row), choice, row.stop) for row, choice in draws]
        tokens = kernels.pick(logits, Dice.of(dice, logits.shape[1], device))
    elif device.type == "cpu":
        tokens = torch.from_numpy(logits.numpy().argmax(axis=1))  # torch's is not vectorized
    else:
        tokens = logits.argmax(dim=1)
    ranking = Ranking.of(logprobs, tokens[asking], max(asked.values())) if asked else None
    return tokens, asked, ranking


def entropies(logits: Tensor, draws: list[Draw]) -> tuple[list[int], Tensor] | None:
    """The draws whose steers ask, and the entropy of the model's own distribution for each."""
    asking = [i for i, (row, _) in enumerate(draws) if row.steer and row.steer.wants_entropy]
    if not asking:
        return None
    chances = logits[upload_ints(logits.device, asking)[0]].softmax(dim=1)
    return asking, torch.special.entr(chances).sum(dim=1)


def _steered(row: Row) -> Sampling:
    if row.steer is None:
        return row.sampling
    return structs.replace(row.sampling, temperature=row.steer.temperature)


def _mask(logits: Tensor, rows: list[Row]) -> None:
    """It wins over `min_tokens`: if it allows only an ending, that is drawn."""
    masks = {i: row.steer.allowed for i, row in enumerate(rows) if row.steer and row.steer.allowed}
    if not masks:
        return
    device = logits.device
    packed = upload(device, np.frombuffer(bytearray().join(masks.values()), np.uint8))
    bits = packed.view(len(masks), -1, 1) >> torch.arange(8, dtype=torch.uint8, device=device)
    barred = (bits & 1).flatten(1)[:, : logits.shape[1]] == 0
    (at,) = upload_ints(device, list(masks))
    logits[at] = logits[at].clamp_(min=-HUGE).masked_fill_(barred, -math.inf)


def _bias(logits: Tensor, rows: list[Row]) -> None:
    biased = [(i, row.sampling.logit_bias) for i, row in enumerate(rows) if row.sampling.logit_bias]
    if entries := [(i, *item) for i, bias in biased for item in bias.items()]:
        draws, tokens, biases = zip(*entries, strict=True)
        at = tuple(upload_ints(logits.device, draws, tokens))
        logits[at] += upload(logits.device, np.clip(biases, -HUGE, HUGE).astype(np.float32))


def _penalize(
    logits: Tensor, rows: list[Row], previous: Tensor, counts: TokenCounts, kernel: Penalize
) -> None:
    draws: list[int] = []
    penalties: list[float] = []
    for draw, row in enumerate(rows):
        s = row.sampling
        if (
            own := (s.repetition_penalty, s.frequency_penalty, s.presence_penalty)
        ) != _NO_PENALTIES:
            draws.append(draw)
            penalties += own
    if draws:
        table = np.clip(penalties, -HUGE, HUGE).astype(np.float32).reshape(-1, 3)
        (at,) = upload_ints(logits.device, draws)
        occurred = counts.of([rows[draw] for draw in draws], previous)
        kernel(logits, at, occurred, upload(logits.device, table))


def _forbid_endings(logits: Tensor, rows: list[Row]) -> None:
    vocab = logits.shape[1]
    cells = [
        i * vocab + token
        for i, row in enumerate(rows)
        if row.stop - row.prompt_length < row.sampling.min_tokens
        for token in row.sampling.eos_token_ids | row.sampling.stop_token_ids
        if 0 <= token < vocab
    ]
    if cells:
        logits.view(-1).index_fill_(0, upload(logits.device, np.array(cells, np.int64)), -math.inf)
