"""Drafts sampled by a model: the served model with layers skipped, or a smaller model.

They use the request's own noise, so a drafter with similar logits samples the same token.
"""

import logging
import time
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import structs

from kv_cache.manager import CacheManager
from kv_cache.table import BlockTable
from model_engine.step import Engine, EngineLostError, Row, Step
from worker_runtime.scheduling.sequence import Sequence
from worker_runtime.spec_decode.proposer import Draft, Proposer, Widths

log = logging.getLogger(__name__)

_UP_TO_DATE = 2  # tokens that a drafter has not seen when all its drafts were right
_CATCHING_UP = 1 / 4  # A draft model prefills at most this share of a chunk before each step.
_MEMORY = 0.8  # in the moving average of `pass_seconds`

_RollOut = Callable[[Widths], dict[Sequence, Draft]]


class ModelProposer(Proposer):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.pass_seconds = 0.0  # A pessimistic start would mean that it was never tried.

    def _guarded(self, roll_out: _RollOut, widths: Widths) -> dict[Sequence, Draft]:
        """A pass that fails costs its drafts, and nothing else."""
        try:
            return roll_out(widths)
        except EngineLostError:
            raise
        except Exception:
            log.exception("drafting failed")
            for seq in widths:
                self.forget(seq)
            return {}


class DecoderProposer(ModelProposer):
    """Each pass is a step of a whole decoder, which reads the draft that the last one sampled."""

    shallow = False

    def propose(self, widths: Widths) -> dict[Sequence, Draft]:
        return self._guarded(self._roll_out, widths)

    def _roll_out(self, widths: Widths) -> dict[Sequence, Draft]:
        drafts, rows = dict[Sequence, Draft](), self._first_rows(widths)
        while rows:
            for seq, token in self._run(rows):
                drafts.setdefault(seq, Draft([])).tokens.append(token)
            rows = {
                seq: _after(row, drafts[seq].tokens[-1])
                for seq, row in rows.items()
                if row.choices and len(drafts[seq].tokens) < widths[seq]
            }
        return drafts

    @abstractmethod
    def _first_rows(self, widths: Widths) -> dict[Sequence, Row]: ...

    @abstractmethod
    def _table(self, seq: Sequence) -> BlockTable: ...

    def _run(self, rows: dict[Sequence, Row]) -> list[tuple[Sequence, int]]:
        lengths = {seq: row.stop - row.start for seq, row in rows.items()}
        order = sorted(rows, key=lambda seq: lengths[seq] == 1)
        extends = sum(length > 1 for length in lengths.values())
        step = Step([rows[seq] for seq in order], extends, shallow=self.shallow)
        for seq, row in rows.items():
            if states := self._table(seq).states:
                is_draft = self.shallow or row.own_tokens is not None
                row.state = states.schedule(row.start, row.stop, is_draft)
        began = time.monotonic()
        tokens = self._engine.launch(step).result().tokens
        if max(lengths.values()) <= _UP_TO_DATE:  # Catching up happens once, so it is not timed.
            seconds = time.monotonic() - began
            self.pass_seconds = _MEMORY * (self.pass_seconds or seconds) + (1 - _MEMORY) * seconds
        return list(zip([each for each in order if rows[each].choices], tokens, strict=True))


class SelfDraftProposer(DecoderProposer):
    """It writes KV and states only in the places that the verifying step will overwrite."""

    shallow = True

    def _first_rows(self, widths: Widths) -> dict[Sequence, Row]:
        rows = {s: _row(s, s.scheduled, s.scheduled + 1, s.table.blocks) for s in widths}
        for seq, row in rows.items():
            row.adapter, row.images = seq.adapter, seq.images
        return rows

    def _table(self, seq: Sequence) -> BlockTable:
        return seq.table


@dataclass(slots=True)
class _DraftSequence:
    """A sequence in the draft model's own pool."""

    table: BlockTable
    computed: int
    guessed: list[int] = field(default_factory=list)  # drafts whose KV follows


class DraftModelProposer(DecoderProposer):
    """A sequence that does not fit the draft model's pool or context gets no drafts.

    The draft model knows nothing of a sequence's adapter or images.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._chunk = max(1, int(_CATCHING_UP * engine.limits.max_prefill_tokens))
        sizes = len(engine.pool), len(engine.states), self._chunk + _UP_TO_DATE
        self._cache = CacheManager(engine.format, *sizes)
        self._copies: dict[Sequence, _DraftSequence] = {}

    def propose(self, widths: Widths) -> dict[Sequence, Draft]:
        drafts = super().propose(widths)
        for seq in widths.keys() & self._copies.keys():
            copy = self._copies[seq]
            copy.table.publish(min(copy.computed, len(seq.tokens) - 1))
            copy.guessed = drafts[seq].tokens[:-1] if seq in drafts else []
        self._cache.take_events()  # No router follows this pool.
        return drafts

    def forget(self, seq: Sequence) -> None:
        if copy := self._copies.pop(seq, None):
            self._cache.release(copy.table.detach())

    def _first_rows(self, widths: Widths) -> dict[Sequence, Row]:
        rows, budget = {}, self._chunk
        for seq, width in widths.items():
            if (copy := self._draft_sequence(seq)) is None:
                continue
            stop = min(len(seq.tokens), copy.computed + _UP_TO_DATE + budget)
            if not self._make_room(copy, stop, width - 1):
                self.forget(seq)
                continue
            budget -= max(0, stop - copy.computed - _UP_TO_DATE)
            rows[seq] = _row(seq, copy.computed, stop, copy.table.blocks)
            copy.computed = stop
        return rows

    def _table(self, seq: Sequence) -> BlockTable:
        return self._copies[seq].table

    def _make_room(self, copy: _DraftSequence, stop: int, guesses: int) -> bool:
        """Find room for a row up to `stop`, and for the drafts that are fed back after it."""
        table, start = copy.table, copy.computed
        if stop + guesses > self._engine.max_context or not table.grow_to(stop + guesses):
            return False
        if table.states is None:
            return True
        has_state = not start or start in table.states.slots
        return has_state and table.states.room_for_drafts(start, guesses) == guesses

    def _draft_sequence(self, seq: Sequence) -> _DraftSequence | None:
        """Open the sequence if it is new, and keep the KV of the drafts that were right."""
        tokens, copy = seq.tokens, self._copies.get(seq)
        if len(tokens) > self._engine.max_context:
            return None
        if copy is None:
            table = BlockTable(self._cache, self._cache.hashes_of(tokens, seq.request.cache_salt))
            cached = table.open(table.plan_compute(0, len(tokens) - 1), len(self._copies))
            if cached is None:
                return None
            copy = self._copies[seq] = _DraftSequence(table, cached)
        for token in copy.guessed:
            if copy.computed >= len(tokens) - 1 or tokens[copy.computed] != token:
                break
            copy.computed += 1
        copy.computed = min(copy.computed, len(tokens) - 1)
        return copy


def _row(seq: Sequence, start: int, stop: int, blocks: list[int]) -> Row:
    sampling = structs.replace(seq.sampling, logprobs=None)
    choices = seq.choices if stop == len(seq.tokens) else ()
    return Row(seq.tokens, start, stop, blocks, seq.prompt_length, sampling, choices)


def _after(row: Row, token: int) -> Row:
    tokens, own = [*row.tokens, token], row.own_tokens or row.tokens
    return structs.replace(row, tokens=tokens, own_tokens=own, start=row.stop, stop=row.stop + 1)
