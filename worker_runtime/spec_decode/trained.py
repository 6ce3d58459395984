"""Drafts from a trained drafter, which runs in the served model's engine and shares its blocks.

As with other models, drafts are sampled with the request's own noise, penalties and grammar.
"""

import time
from abc import abstractmethod
from collections import deque
from functools import partial

from msgspec import structs

from model_engine.step import Drafter, Engine, Row, Step
from relay_protocol.guidance import SamplingConstraint
from worker_runtime.scheduling.sequence import Sequence
from worker_runtime.spec_decode.models import ModelProposer
from worker_runtime.spec_decode.proposer import ChooseLonger, Draft, Widths

# The fastest of these counts. A pass is short, and often waits while the last step's tokens are
# sent, which would take as long without it.
_TIMED_PASSES = 8

_Drafts = dict[Sequence, Draft]
_Rows = dict[Sequence, list[Row]]  # for consecutive drafts of each sequence


def trained_proposer(engine: Engine, drafter: Drafter) -> "TrainedProposer":
    return (BlockProposer if drafter.block_size else ChainProposer)(engine, drafter)


class TrainedProposer(ModelProposer):
    is_trained = True

    def __init__(self, engine: Engine, drafter: Drafter) -> None:
        super().__init__(engine)
        self._drafter, self.block_size = drafter, drafter.block_size
        self._pass_times = deque([0.0], _TIMED_PASSES)

    def can_draft(self, seq: Sequence) -> bool:
        return self._drafter.can_draft(seq.table.blocks, seq.scheduled)

    def propose(self, widths: Widths) -> _Drafts:
        return self.propose_while(widths, list)

    def propose_while(self, widths: Widths, choose: ChooseLonger) -> _Drafts:
        return self._guarded(partial(self._roll_out, choose=choose), widths)

    @abstractmethod
    def _roll_out(self, widths: Widths, choose: ChooseLonger) -> _Drafts: ...

    def _run(self, rows: _Rows, number: int, drafts: _Drafts) -> None:
        """Run a pass, and put each of its samples in its place in `drafts`."""
        step = Step([row for own in rows.values() for row in own], 0, drafter_pass=number)
        began, end = time.monotonic(), 0
        result = self._engine.launch(step).result()
        if number == 1 or not self.block_size:
            self._pass_times.append(time.monotonic() - began)
            self.pass_seconds = min(self._pass_times)
        for seq, own in rows.items():
            old, at = drafts.get(seq, Draft([])), own[0].stop - len(seq.tokens)
            new, rest = slice(end, end := end + len(own)), at + len(own)
            tokens = [*old.tokens[:at], *result.tokens[new], *old.tokens[rest:]]
            confidences = *old.confidences[:at], *result.confidences[new], *old.confidences[rest:]
            drafts[seq] = Draft(tokens, confidences=confidences)


class ChainProposer(TrainedProposer):
    """Each draft follows from the one before, so its mask is known before it is sampled."""

    def _roll_out(self, widths: Widths, choose: ChooseLonger) -> _Drafts:
        drafts, depth = _Drafts(), 0
        rows = {seq: [_row(seq, [], 0, seq.constraint())] for seq in widths}
        while rows:
            self._run(rows, depth := depth + 1, drafts)
            unfinished, rows = {seq: drafts[seq] for seq in rows if depth < widths[seq]}, {}
            for seq in choose(unfinished) if unfinished else ():
                tokens = drafts[seq].tokens
                if len(constraints := _constraints_after(seq, tokens)) == depth:
                    rows[seq] = [_row(seq, tokens, depth, constraints[-1])]
        return drafts


class BlockProposer(TrainedProposer):
    """A block is sampled at once, when only its first mask is known.

    Its tokens do not depend on each other, so one that a grammar forbids is sampled again alone.
    """

    def _roll_out(self, widths: Widths, choose: ChooseLonger) -> _Drafts:
        drafts, number = _Drafts(), 0
        rows = {seq: _block_rows(seq, width) for seq, width in widths.items()}
        while rows:
            self._run(rows, number := number + 1, drafts)
            masked, rows = {seq: own[0].stop - len(seq.tokens) for seq, own in rows.items()}, {}
            for seq in masked:
                tokens, _, confidences = drafts[seq]
                stop = len(constraints := _constraints_after(seq, tokens))
                if stop == masked[seq]:  # That token is allowed, so it must end the reply.
                    drafts[seq] = Draft(tokens[: stop + 1], confidences=confidences[: stop + 1])
                elif stop < len(tokens):
                    rows[seq] = [_row(seq, [], stop, constraints[-1])]
        return drafts


def _block_rows(seq: Sequence, width: int) -> list[Row]:
    first = seq.constraint()
    later = first and SamplingConstraint(first.temperature)
    return [_row(seq, [], at, later if at else first) for at in range(width)]


def _constraints_after(seq: Sequence, drafts: list[int]) -> list[SamplingConstraint | None]:
    """The constraint after each draft, up to one that is forbidden or that ends the reply."""
    return list(seq.guided.preview(drafts)) if seq.guided else [None] * len(drafts)


def _row(seq: Sequence, before: list[int], at: int, constraint: SamplingConstraint | None) -> Row:
    """The row that samples draft number `at`, counting from 0."""
    tokens, stop = seq.tokens + before if before else seq.tokens, len(seq.tokens) + at
    sampling = structs.replace(seq.sampling, logprobs=None)
    common = seq.table.blocks, seq.prompt_length, sampling, seq.choices[:1]
    return Row(tokens, stop - 1, stop, *common, constraint=constraint, own_tokens=seq.tokens)
