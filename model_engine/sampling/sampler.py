"""Turns logits into tokens and logprobs. Nothing here waits for the device."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from model_engine.sampling.gumbel import HUGE, SamplingMetadata, gumbel_max, sampling_columns
from model_engine.sampling.penalties import PenaltyKernel, TokenCounts, penalize
from model_engine.step import Row
from model_engine.upload import upload, upload_ints
from relay_protocol.requests import Logprobs

Draw = tuple[Row, int]  # a row, and one of its choices
SampleKernel = Callable[[Tensor, SamplingMetadata], Tensor]  # `gumbel_max`, or a faster version

_NO_PENALTIES = np.array([1.0, 0.0, 0.0])


class SamplingKernels(NamedTuple):
    """The sampler's kernels. The defaults are in plain torch."""

    pick: SampleKernel = gumbel_max
    penalize: PenaltyKernel = penalize


class LogprobsTensors(NamedTuple):
    """Logprobs of some positions, still as tensors."""

    chosen: Tensor  # [position]
    top_logprobs: Tensor  # [position, alternative]
    top_tokens: Tensor

    @classmethod
    def of(cls, logprobs: Tensor, tokens: Tensor, alternatives: int) -> "LogprobsTensors":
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
) -> tuple[Tensor, dict[int, int], LogprobsTensors | None]:
    """Returns the tokens, how many top logprobs each draw asked for, and those draws' logprobs.

    `logits` has a row for each draw, and is overwritten. `previous` is the previous step's tokens.
    """
    rows, device = [row for row, _ in draws], logits.device
    columns = sampling_columns((row.sampling, choice, row.stop) for row, choice in draws)
    num_top = {i: rows[i].sampling.logprobs or 0 for i in _where(columns["logprobs"] >= 0)}
    if num_top:
        (asking,) = upload_ints(device, list(num_top))
        logprobs = logits[asking].log_softmax(dim=1)

    _bias(logits, rows, _where(columns["biases"]))
    _penalize(logits, rows, columns["penalties"], previous, counts, kernels.penalize)
    _apply_min_tokens(logits, rows, _where(columns["min_tokens"]))
    constraints = {i: row.constraint for i, row in enumerate(rows) if row.constraint is not None}
    _mask(logits, {i: each.allowed for i, each in constraints.items() if each.allowed})
    if columns["temperature"].any():
        for i, constraint in constraints.items():
            columns["temperature"][i] = constraint.temperature
        metadata = SamplingMetadata.from_columns(columns, logits.shape[1], device)
        tokens = kernels.pick(logits, metadata)
    else:
        tokens = argmax(logits)
    top = LogprobsTensors.of(logprobs, tokens[asking], max(num_top.values())) if num_top else None
    return tokens, num_top, top


def argmax(logits: Tensor) -> Tensor:
    if logits.device.type == "cpu":
        return torch.from_numpy(logits.numpy().argmax(axis=1))  # torch's is not vectorized
    return logits.argmax(dim=1)


def takes_argmax(row: Row) -> bool:
    """Whether `sample` would give the row its likeliest token, whatever the logits are."""
    rules = row.sampling
    is_penalized = (
        rules.repetition_penalty != 1 or rules.frequency_penalty or rules.presence_penalty
    )
    return not (
        rules.temperature or rules.logit_bias or rules.min_tokens or is_penalized or row.constraint
    )


def entropies(logits: Tensor, draws: list[Draw]) -> tuple[list[int], Tensor] | None:
    """The draws that want an entropy, and the entropy of each one's unmodified distribution."""
    asking = [
        i for i, (row, _) in enumerate(draws) if row.constraint and row.constraint.wants_entropy
    ]
    if not asking:
        return None
    probs = logits[upload_ints(logits.device, asking)[0]].softmax(dim=1)
    return asking, torch.special.entr(probs).sum(dim=1)


def _where(column: npt.NDArray[np.generic]) -> list[int]:
    draws: list[int] = column.nonzero()[0].tolist()
    return draws


def _mask(logits: Tensor, masks: dict[int, bytes]) -> None:
    """Apply token masks. If a mask allows only an end token, it wins over `min_tokens`."""
    if not masks:
        return
    device = logits.device
    packed = upload(device, np.frombuffer(bytearray().join(masks.values()), np.uint8))
    bits = packed.view(len(masks), -1, 1) >> torch.arange(8, dtype=torch.uint8, device=device)
    masked = (bits & 1).flatten(1)[:, : logits.shape[1]] == 0
    (at,) = upload_ints(device, list(masks))
    logits[at] = logits[at].clamp_(min=-HUGE).masked_fill_(masked, -math.inf)


def _bias(logits: Tensor, rows: list[Row], biased: list[int]) -> None:
    if entries := [(i, *item) for i in biased for item in rows[i].sampling.logit_bias.items()]:
        draws, tokens, biases = zip(*entries, strict=True)
        at = tuple(upload_ints(logits.device, draws, tokens))
        logits[at] += upload(logits.device, np.clip(biases, -HUGE, HUGE).astype(np.float32))


def _penalize(
    logits: Tensor,
    rows: list[Row],
    by_draw: npt.NDArray[np.float64],
    previous: Tensor,
    counts: TokenCounts,
    kernel: PenaltyKernel,
) -> None:
    (draws,) = (by_draw != _NO_PENALTIES).any(axis=1).nonzero()
    if len(draws):
        penalties = by_draw[draws].clip(-HUGE, HUGE).astype(np.float32)
        penalized = rows if len(draws) == len(rows) else [rows[i] for i in draws.tolist()]
        at, device = draws.astype(np.int32), logits.device
        kernel(
            logits, upload(device, at), counts.of(penalized, previous), upload(device, penalties)
        )


def _apply_min_tokens(logits: Tensor, rows: list[Row], draws: list[int]) -> None:
    vocab = logits.shape[1]
    cells = [
        i * vocab + token
        for i in draws
        if (row := rows[i]).stop - row.prompt_length < row.sampling.min_tokens
        for token in row.sampling.eos_token_ids | row.sampling.stop_token_ids
        if 0 <= token < vocab
    ]
    if cells:
        logits.view(-1).index_fill_(0, upload(logits.device, np.array(cells, np.int64)), -math.inf)
