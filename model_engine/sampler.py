"""From logits to tokens and logprobs. Nothing here waits for the device."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from model_engine.batch import upload, upload_ints
from model_engine.gumbel import TINY, Dice
from model_engine.step import Row
from relay_protocol.requests import Logprobs, Sampling

Draw = tuple[Row, int]  # a row, and one of its choices
Pick = Callable[[Tensor, Dice], Tensor]  # `gumbel_max`, or a faster equal

_HUGE = 1 / TINY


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
    logits: Tensor, draws: list[Draw], previous: Tensor, pick: Pick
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
    _penalize(logits, rows, previous)
    _forbid_endings(logits, rows)
    _mask(logits, rows)
    if any(row.sampling.temperature for row in rows):
        dice = [(_steered(row), choice, row.stop) for row, choice in draws]
        tokens = pick(logits, Dice.of(dice, logits.shape[1], device))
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
    logits[at] = logits[at].clamp_(min=-_HUGE).masked_fill_(barred, -math.inf)


def _bias(logits: Tensor, rows: list[Row]) -> None:
    entries = [(i, *item) for i, row in enumerate(rows) for item in row.sampling.logit_bias.items()]
    if entries:
        draws, tokens, biases = zip(*entries, strict=True)
        at = tuple(upload_ints(logits.device, draws, tokens))
        logits[at] += upload(logits.device, np.clip(biases, -_HUGE, _HUGE).astype(np.float32))


def _penalize(logits: Tensor, rows: list[Row], previous: Tensor) -> None:
    """Touches only the logits of tokens that have occurred."""
    draws: list[int] = []  # these three have an entry an occurrence
    tokens: list[int] = []
    is_output: list[int] = []
    fed_at: list[int] = []
    fed_from: list[int] = []
    penalties = [
        (s.repetition_penalty, s.frequency_penalty, s.presence_penalty)
        for s in (row.sampling for row in rows)
    ]
    for i, row in enumerate(rows):
        if penalties[i] == (1, 0, 0):
            continue
        first = row.prompt_length if row.sampling.repetition_penalty == 1 else 0
        if row.feed is None:
            tokens += row.tokens[first : row.stop]
        else:
            tokens += [*row.tokens[first : row.start], 0]
            fed_at.append(len(tokens) - 1)
            fed_from.append(row.feed)
        draws += [i] * (row.stop - first)
        is_output += [0] * (row.prompt_length - first) + [1] * (row.stop - row.prompt_length)
    if not draws:
        return

    device = logits.device
    draw, token, output, at, source = upload_ints(
        device, draws, tokens, is_output, fed_at, fed_from
    )
    token[at] = previous[source].int()
    cell = draw.long() * logits.shape[1] + token
    count = torch.zeros_like(logits, dtype=torch.int32).view(-1).index_add_(0, cell, output)[cell]
    table = upload(device, np.clip(penalties, -_HUGE, _HUGE).astype(np.float32))
    repetition, frequency, presence = table[draw].unbind(1)
    x = logits[draw, token]
    x = torch.where(x > 0, x / repetition, x * repetition).clamp(-_HUGE, _HUGE)
    # Every occurrence of a token writes the same value.
    logits[draw, token] = x - frequency * count - presence * (count > 0)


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
