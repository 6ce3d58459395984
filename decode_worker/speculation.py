"""Chooses the drafts that a step verifies: those predicted to raise its tokens a second.

A draft token is one more decode row. Sampling noise is keyed by position, so an accepted row gives
exactly the token that a plain step would have given.
"""

from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from operator import eq
from statistics import fmean
from typing import NamedTuple, cast

from decode_worker.acceptance import AcceptanceEstimator
from decode_worker.queues import DecodeSequence
from model_engine.step import Row
from relay_protocol.settings import WorkerSettings
from relay_protocol.step_time import StepWork
from worker_runtime.scheduling.output import SchedulerOutput
from worker_runtime.scheduling.sequence import Sequence
from worker_runtime.scheduling.timing import StepTimeFit
from worker_runtime.spec_decode.lookup import NgramProposer, PrefillDraftProposer, PromptLookup
from worker_runtime.spec_decode.proposer import LOOKUP_WIDTH, Draft, DraftRequest, Proposer, Widths
from worker_runtime.spec_decode.shared import SharedLookup

_MARGIN = 1.2  # Costs are overestimated by this factor, so a marginal draft is left out.
_LOOKUP_INTERVAL = 8  # overlapped steps between tries, while nothing is being drafted
_MODEL_INTERVAL = 128  # steps between tries of a draft model that has been losing time

_Sequences = list[DecodeSequence]


@dataclass(slots=True)
class _DraftSource:
    proposer: Proposer
    acceptance: AcceptanceEstimator = field(default_factory=AcceptanceEstimator)
    unused_steps: int = 0

    @property
    def pass_seconds(self) -> float:
        return _MARGIN * (self.proposer.pass_seconds or 0.0)


class _DraftToken(NamedTuple):
    chance: float
    seconds: float
    seq: DecodeSequence
    token: int


class _PlainStep(NamedTuple):
    """The step with no drafts."""

    tokens: int
    seconds: float


class Speculator:
    """Every draft is compared with the tokens that follow, even if no step verified it."""

    def __init__(
        self,
        settings: WorkerSettings,
        step_time: StepTimeFit,
        drafters: Mapping[str, Proposer],
    ) -> None:
        self.settings, self._step_time = settings, step_time
        shared = SharedLookup(settings.shared_lookup_mib)
        lookups = {
            "ngram": NgramProposer(),
            "prompt-lookup": PromptLookup(),
            "shared-lookup": shared,
        }
        self._sources = {name: _DraftSource(each) for name, each in {**lookups, **drafters}.items()}
        self._from_prefill = _DraftSource(PrefillDraftProposer())
        self._last_drafts: dict[Sequence, list[tuple[_DraftSource, int, Draft]]] = {}  # with starts
        self._steps_until_due = 0

    def is_due(self) -> bool:
        """Whether the step in flight should be read first, as drafting needs every token."""
        return self._steps_until_due <= 0 and self.settings.speculative != "off"

    def draft(
        self,
        output: SchedulerOutput[DecodeSequence],
        decodes: _Sequences,
        limit: int,
        is_overlapped: bool,
    ) -> Generator[DraftRequest, None, dict[DecodeSequence, list[Row]]]:
        """Return up to `limit` draft rows, and add their work to `output`."""
        if is_overlapped:
            self._steps_until_due -= 1
            return {}
        self._score_last_drafts()
        plain = _PlainStep(len(decodes), self._step_time.model.predict(output.work))
        left, offers = [s for s in decodes if not s.table.has_copies], list[_DraftToken]()
        turns = [(self._from_prefill, [seq for seq in left if seq.prefill_drafts])]
        turns += [(self._sources[name], left) for name in self.settings.proposers]
        for source, sequences in turns:
            served = {offer.seq for offer in offers}
            unserved = [seq for seq in sequences if seq not in served]
            if widths := self._widths(source, unserved, plain, limit - len(offers)):
                request = DraftRequest(source.proposer, cast(Widths, widths))
                if source.proposer.pass_seconds is None:
                    request.drafts = source.proposer.propose(request.widths)
                else:
                    if self.settings.adaptive_drafts:
                        request.choose_longer = partial(self._choose_longer, source, plain)
                    yield request
                offers += self._worthwhile(source, list(widths), request.drafts, plain)
                output.draft_seconds += request.seconds
        chosen = self._choose(offers, plain, limit).items()
        drafts = {s: x[:room] for s, x in chosen if (room := self._grow(s, len(x), plain.tokens))}
        self._steps_until_due = 0 if drafts or output.draft_seconds else _LOOKUP_INTERVAL
        rows = {seq: _draft_rows(seq, tokens) for seq, tokens in drafts.items()}
        starts = [row.start for each in rows.values() for row in each]
        output.work = StepWork(output.work.rows + len(starts), output.work.context + sum(starts))
        output.draft_rows = len(starts)
        return rows

    def forget(self, seq: DecodeSequence) -> None:
        self._last_drafts.pop(seq, None)
        for name in self.settings.proposers:
            self._sources[name].proposer.remember(seq)
        for source in self._sources.values():
            source.proposer.forget(seq)

    def _score_last_drafts(self) -> None:
        for seq, drafts in self._last_drafts.items():
            for source, start, draft in drafts:
                if actual := seq.tokens[start : start + len(draft.tokens)]:
                    right = sum(takewhile(bool, map(eq, actual, draft.tokens)))
                    source.acceptance.observe(draft, right, right < len(actual))
                    source.proposer.observe(seq, right, right < len(actual))
        self._last_drafts = {}

    def _widths(
        self, source: _DraftSource, sequences: _Sequences, plain: _PlainStep, rows: int
    ) -> dict[DecodeSequence, int]:
        """Decide how many draft tokens to ask for each sequence.

        A model gets room for them now. A lookup often finds nothing, so its room comes later.
        """
        seqs = [s for s in sequences if rows > 0 and self._pays(1.0, self._row_seconds(s), *plain)]
        if not seqs or source.proposer.pass_seconds is None:
            return {seq: width for seq in seqs if (width := _within_reply(seq, LOOKUP_WIDTH))}
        if not (seqs := list(filter(source.proposer.can_draft, seqs))[:rows]):
            return {}
        choose = self._trained_width if source.proposer.is_trained else self._model_width
        width = choose(source, seqs, plain, rows)
        source.unused_steps, block = source.unused_steps + 1, source.proposer.block_size
        if not width and source.unused_steps >= _MODEL_INTERVAL:
            # A draft model's first pass catches up, and its second is timed.
            seqs, width = seqs[:1], block - 1 if block else 2
        if not width:
            return {}
        for seq in seqs if block else ():
            seq.table.grow_to(seq.scheduled + block, plain.tokens * len(seq.table.groups))
        return {seq: room for seq in seqs if (room := self._grow(seq, width, plain.tokens))}

    def _model_width(
        self, source: _DraftSource, seqs: _Sequences, plain: _PlainStep, rows: int
    ) -> int:
        """A model's drafts take time to make, so their number is decided before it runs."""
        limit = min(self.settings.num_drafts, rows // len(seqs))
        cost = source.pass_seconds + sum(map(self._row_seconds, seqs))
        tokens, seconds = float(plain.tokens), plain.seconds
        for width, chance in enumerate(source.acceptance.chances(Draft([0] * limit))):
            if not self._pays(chance * len(seqs), cost, tokens, seconds):
                return width
            tokens, seconds = tokens + chance * len(seqs), seconds + cost
        return limit

    def _trained_width(
        self, source: _DraftSource, seqs: _Sequences, plain: _PlainStep, rows: int
    ) -> int:
        """Only the first pass is decided now. The drafter's confidence then decides the rest."""
        block = source.proposer.block_size
        limit = min(block - 1 if block else self.settings.num_drafts, rows // len(seqs))
        price = fmean(map(self._row_seconds, seqs)) * plain.tokens / plain.seconds
        gain = len(seqs) * source.acceptance.expected_surplus(limit if block else 1, price)
        return limit if self._pays(gain, source.pass_seconds, *plain) else 0

    def _choose_longer(
        self, source: _DraftSource, plain: _PlainStep, drafts: Mapping[Sequence, Draft]
    ) -> list[Sequence]:
        """Keep the chains whose next token should gain, if together they pay for a pass."""
        chances = {seq: list(source.acceptance.chances(draft)) for seq, draft in drafts.items()}
        row_seconds, lengths = fmean(map(self._row_seconds, drafts)), map(len, chances.values())
        tokens = plain.tokens + sum(map(sum, chances.values()))
        seconds = plain.seconds + max(lengths) * (source.pass_seconds + len(drafts) * row_seconds)
        usual, price = source.acceptance.expected_surplus(1, 0), row_seconds * tokens / seconds
        gains = {seq: gain for seq in drafts if (gain := chances[seq][-1] * usual - price) > 0}
        pays = self._pays(sum(gains.values()), source.pass_seconds, tokens, seconds)
        return list(gains) if pays else []

    def _worthwhile(
        self,
        source: _DraftSource,
        asked: _Sequences,
        drafts: dict[Sequence, Draft],
        plain: _PlainStep,
    ) -> list[_DraftToken]:
        offers = []
        for seq in asked:
            seq.prefill_drafts = []
            if draft := drafts.get(seq):
                source.unused_steps, cost = 0, self._row_seconds(seq)
                self._last_drafts.setdefault(seq, []).append((source, len(seq.tokens), draft))
                for chance, token in zip(
                    source.acceptance.chances(draft), draft.tokens, strict=True
                ):
                    if self._pays(chance, cost, *plain):
                        offers.append(_DraftToken(chance, cost, seq, token))
        return offers

    def _choose(
        self, offers: list[_DraftToken], plain: _PlainStep, rows: int
    ) -> dict[DecodeSequence, list[int]]:
        """Take the best while the rate rises. Chances fall along a draft, so none has gaps."""
        drafts: dict[DecodeSequence, list[int]] = {}
        tokens, seconds = float(plain.tokens), plain.seconds
        for offer in sorted(offers, key=lambda offer: -offer.chance / offer.seconds)[:rows]:
            if not self._pays(offer.chance, offer.seconds, tokens, seconds):
                break
            tokens, seconds = tokens + offer.chance, seconds + offer.seconds
            drafts.setdefault(offer.seq, []).append(offer.token)
        return drafts

    def _pays(self, gain: float, cost: float, tokens: float, seconds: float) -> bool:
        """Whether `gain` more tokens in `cost` more seconds would raise a step's rate."""
        return gain * seconds > cost * tokens or not self.settings.adaptive_drafts

    def _row_seconds(self, seq: Sequence) -> float:
        step = self._step_time.model
        return max(_MARGIN * (step.per_row + step.per_context * seq.scheduled), 1e-9)

    def _grow(self, seq: DecodeSequence, width: int, spare: int) -> int:
        """Grow the table without preempting, and return how many draft tokens it has room for."""
        spare *= len(seq.table.groups)
        return seq.table.room_for_drafts(seq.scheduled, _within_reply(seq, width), spare)


def _within_reply(seq: DecodeSequence, width: int) -> int:
    return min(width, seq.last_position - seq.scheduled - 1)


def _draft_rows(seq: DecodeSequence, drafts: list[int]) -> list[Row]:
    """The rows that follow the sequence's own decode row. They stop at a forbidden token."""
    constraints = seq.guided.preview(drafts) if seq.guided else [None] * len(drafts)
    common = seq.table.blocks, seq.prompt_length, seq.sampling, seq.choices
    tokens, row = seq.tokens + drafts, partial(Row, adapter=seq.adapter, images=seq.images)
    return [
        row(tokens, at, at + 1, *common, constraint=constraint, own_tokens=seq.tokens)
        for at, constraint in enumerate(constraints, len(seq.tokens))
    ]


def is_accepted(seq: DecodeSequence, row: Row) -> bool:
    """Whether a draft row's input was right. The rows before it must have been read."""
    if len(seq.tokens) != row.stop or seq.tokens[-1] != row.tokens[row.start]:
        return False
    guided = seq.guided  # The row's temperature was a guess too.
    return not (guided and row.constraint) or row.constraint.temperature == guided.temperature
