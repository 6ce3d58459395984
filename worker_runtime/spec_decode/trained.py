"""Drafts from a trained drafter, which runs in the served model's engine and shares its blocks.

As with other models, drafts are sampled with the request's own noise, penalties and grammar.
"""

import time
from abc import abstractmethod
from itertools import count

from msgspec import structs

from model_engine.step import Drafter, Engine, Row, Step
from relay_protocol.guidance import SamplingConstraint
from worker_runtime.scheduling.sequence import Sequence
from worker_runtime.spec_decode.models import ModelProposer
from worker_runtime.spec_decode.proposer import Draft, Widths


def trained_proposer(engine: Engine, drafter: Drafter) -> "TrainedProposer":
    return (BlockProposer if drafter.block_size else ChainProposer)(engine, drafter)


class TrainedProposer(ModelProposer):
    """It runs passes until no sequence has a row for the next one."""

    def __init__(self, engine: Engine, drafter: Drafter) -> None:
        super().__init__(engine)
        self._drafter, self.block_size = drafter, drafter.block_size

    def can_draft(self, seq: Sequence) -> bool:
        return self._drafter.can_draft(seq.table.blocks, seq.scheduled)

    def _roll_out(self, widths: Widths) -> dict[Sequence, Draft]:
        drafts: dict[Sequence, list[int]] = {seq: [] for seq in widths}
        last: dict[Sequence, list[Row]] = {seq: [] for seq in widths}
        for number in count(1):
            rows = {seq: self._next_rows(seq, drafts[seq], widths[seq], last[seq]) for seq in last}
            if not (last := {seq: own for seq, own in rows.items() if own}):
                break
            step = Step([row for own in last.values() for row in own], 0, drafter_pass=number)
            began = time.monotonic()
            tokens = iter(self._engine.launch(step).result().tokens)
            if number == 1 or not self.block_size:
                self._record_pass(time.monotonic() - began)
            for seq, own in last.items():
                first = own[0].stop - len(seq.tokens)
                drafts[seq][first : first + len(own)] = [next(tokens) for _ in own]
        return {seq: Draft(tokens) for seq, tokens in drafts.items() if tokens}

    @abstractmethod
    def _next_rows(
        self, seq: Sequence, drafts: list[int], width: int, last: list[Row]
    ) -> list[Row]:
        """Rows for consecutive drafts, new or to be replaced. `last` has the last pass's rows."""


class ChainProposer(TrainedProposer):
    """Each draft follows from the one before, so its mask is known before it is sampled."""

    def _next_rows(
        self, seq: Sequence, drafts: list[int], width: int, last: list[Row]
    ) -> list[Row]:
        if len(drafts) == width:
            return []
        constraints = _constraints(seq, drafts)
        has_ended = len(constraints) == len(drafts)
        return [] if has_ended else [_row(seq, drafts, len(drafts), constraints[-1])]


class BlockProposer(TrainedProposer):
    """A block is sampled at once, when only its first mask is known.

    Its tokens do not depend on each other, so one that a grammar forbids is sampled again alone.
    """

    def _next_rows(
        self, seq: Sequence, drafts: list[int], width: int, last: list[Row]
    ) -> list[Row]:
        constraints = _constraints(seq, drafts)
        if not last:
            (first,) = constraints
            later = first and SamplingConstraint(first.temperature)
            return [_row(seq, [], at, later if at else first) for at in range(width)]
        stopped_at = len(constraints) - 1
        if stopped_at == len(drafts):
            return []
        if last[0].stop == len(seq.tokens) + stopped_at:  # It was masked, so it ends the reply.
            del drafts[stopped_at + 1 :]
            return []
        return [_row(seq, [], stopped_at, constraints[-1])]


def _constraints(seq: Sequence, drafts: list[int]) -> list[SamplingConstraint | None]:
    """The constraint on each draft and on the token after them, up to a draft that cannot go on."""
    if seq.guided is None:
        return [None] * (len(drafts) + 1)
    return [seq.constraint(), *(seq.guided.preview(drafts) if drafts else ())]


def _row(seq: Sequence, before: list[int], at: int, constraint: SamplingConstraint | None) -> Row:
    """The row that samples draft number `at`, counting from 0."""
    tokens, stop = seq.tokens + before if before else seq.tokens, len(seq.tokens) + at
    sampling = structs.replace(seq.sampling, logprobs=None)
    common = seq.table.blocks, seq.prompt_length, sampling, seq.choices[:1]
    return Row(tokens, stop - 1, stop, *common, constraint=constraint, own_tokens=seq.tokens)
