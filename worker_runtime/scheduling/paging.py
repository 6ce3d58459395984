"""Schedules the sequences that are longer than the pool.

Such a sequence streams all its KV for every token, which may take far longer than the gap target.
So its row has steps of its own, each with as many of the model's stages as the others can wait for.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Generic

from msgspec import structs

from kv_cache.groups import groups_of
from kv_cache.paged_table import PagedTable
from model_engine.step import PagedStep, Step, StepResult
from relay_protocol.messages import Failed, Hello, Paging
from relay_protocol.step_time import StepWork
from worker_runtime.scheduling.interface import SchedulerArgs
from worker_runtime.scheduling.output import S, SchedulerOutput

_MIN_CHUNK = 16  # tokens
_DISK_FAULT = "the swap's disk is full or damaged, and the sequence does not fit in the KV pool"


def with_paging(hello: Hello, pages: int, stages: int, max_context: int) -> Hello:
    """Lengthen the worker's context to what a swap of this many blocks holds."""
    groups = groups_of(hello.format)
    if not groups.ring_size(hello.blocks, hello.limits.max_prefill_tokens):
        return hello
    longest = min(max_context, pages // groups.full * groups.block_size)
    if longest <= hello.max_context:
        return hello
    return structs.replace(hello, max_context=longest, paging=Paging(hello.max_context, stages))


@dataclass(slots=True)
class _Pass(Generic[S]):
    seq: S
    output: SchedulerOutput[S]  # of the whole pass, with its one row
    stages: PagedStep  # the latest that were scheduled

    @property
    def kind(self) -> tuple[S, int]:
        return self.seq, self.output.step.num_extends


class PagedScheduler(Generic[S]):
    """Paged sequences take turns, a whole pass each. No other step may be in flight with theirs."""

    def __init__(
        self, args: SchedulerArgs, add_row: Callable[[SchedulerOutput[S], S, int], None]
    ) -> None:
        """`add_row` schedules a sequence's next tokens, of which it is given the number."""
        self._paging, self._cache, self._step_time = args.paging, args.cache, args.step_time
        self._add_row, self._stages = add_row, args.paging.stages if args.paging else 0
        self._pass: _Pass[S] | None = None
        self._turns: dict[S, None] = {}  # the sequence that has waited longest comes first
        # The seconds that streaming adds to a stage, measured apart for chunks and for decodes.
        self._streaming: dict[tuple[S, int], float] = {}
        self._waited = 0  # steps that the others have had since its last

    def outgrows(self, length: int) -> bool:
        return self._paging is not None and length >= self._paging.length

    def prepare(self, seq: S) -> None:
        """Give a waiting sequence the kind of table that its length needs."""
        if self.outgrows(len(seq.tokens)) and not seq.pages:
            seq.pages = PagedTable(self._cache, seq.table.hashes)
            seq.pages.keep, seq.table = seq.table.keep, seq.pages

    def is_worth_planning(self, seq: S, spare: int = 0) -> bool:
        """A paged sequence's plan walks all its cached prefix, which is too slow for every step."""
        if not (table := seq.pages):
            return True
        cold = table.plan_cold()
        blocks, states = table.shortfall(cold) + spare, table.state_shortfall(cold)
        return max(table.page_shortfall, blocks, states) <= 0

    def victims_for(self, seq: S, lesser: list[S]) -> list[S]:
        """The fewest of `lesser`, in order, that free the pages which `seq` lacks, or else none."""
        assert seq.pages is not None
        lacking, paged = seq.pages.page_shortfall, self.among(lesser)

        def is_enough(count: int) -> bool:
            tables = [each.pages for each in paged[:count] if each.pages]
            freed = self._cache.pages.freed_by(page for table in tables for page in table.held)
            return freed + sum(table.promised for table in tables) >= lacking

        if not is_enough(len(paged)):
            return []
        return paged[: bisect_left(range(len(paged)), True, key=is_enough)]

    def among(self, *queues: Iterable[S]) -> list[S]:
        if not self._cache.pages.in_use:
            return []
        return [seq for queue in queues for seq in queue if seq.pages]

    def is_in_pass(self, seq: S) -> bool:
        """A preempted sequence has lost its pass, and has another list of blocks."""
        if self._pass is None or self._pass.seq is not seq:
            return False
        return self._pass.output.step.rows[0].blocks is seq.table.blocks

    def failures(self, sequences: list[S]) -> list[Failed]:
        """The router retries each, from the pages that are still sound."""
        attempts = {seq.attempt: None for seq in sequences if seq.pages and seq.pages.is_damaged}
        return [Failed(attempt, _DISK_FAULT, "preparing") for attempt in attempts]

    def schedule(
        self, sequences: list[S], seconds: float, has_streams: bool, owed: int
    ) -> SchedulerOutput[S] | None:
        """The next step, which should take up to `seconds`. None leaves the turn to the others.

        They are `owed` that many steps after each of these.
        """
        if self._waited < owed:
            self._waited += 1
            return None
        if not any(map(self.is_in_pass, sequences)):
            self._pass = self._begin_pass(sequences, seconds if has_streams else None)
        if (own := self._pass) is None:
            return None
        start, count = own.stages.stop, 1  # The first stage of each kind of pass is a measurement.
        if own.kind in self._streaming:
            per_stage = self._computing(own.output.step.work) + self._streaming[own.kind]
            count = max(1, int(seconds / per_stage))
        own.stages = structs.replace(own.stages, start=start, stop=min(start + count, self._stages))
        self._waited, whole = 0, own.output
        step = Step(whole.step.rows, whole.step.num_extends, paging=own.stages)
        output = SchedulerOutput(step, whole.sequences, whole.prefill_samples)
        if start == 0:
            step.copies, output.to_release = whole.step.copies, whole.to_release
        return output

    def finish_step(self, output: SchedulerOutput[S], result: StepResult, now: float) -> bool:
        """True means that the step has ended its pass, and has the row's result."""
        own = self._pass
        assert own is not None and own.seq.pages is not None
        per_stage = (now - output.started) / (own.stages.stop - own.stages.start)
        measured = max(0.0, per_stage - self._computing(output.step.work))
        # The estimate rises at once and falls slowly, as a long step is worse than a short one.
        self._streaming[own.kind] = max(measured, (self._streaming.get(own.kind, 0) + measured) / 2)
        if result.read_damaged_page:
            own.seq.pages.mark_unreadable()
        if result.read_damaged_page or own.stages.stop == self._stages:
            self._pass = None
        return self._pass is None and not result.read_damaged_page

    def _begin_pass(self, sequences: list[S], seconds: float | None) -> _Pass[S] | None:
        """With `seconds`, a chunk is cut so that one stage of it fits in that time."""
        present = set(sequences)
        self._turns = {s: None for s in self._turns if s in present} | dict.fromkeys(sequences)
        self._streaming = {key: x for key, x in self._streaming.items() if key[0] in present}
        if not (ready := list(filter(_can_run, self._turns))):
            return None
        seq = min(ready, key=attrgetter("priority"))
        self._turns[seq] = self._turns.pop(seq)
        start, size = seq.scheduled, self._cache.block_size
        budget = min(self._cache.chunk, seq.table.capacity - start)
        if seconds is not None:
            left, work = seconds - self._streaming.get((seq, 1), 0.0), StepWork().with_chunk
            lengths = range(1, budget + 1)
            fits = bisect_right(lengths, left, key=lambda n: self._computing(work(start, n)))
            budget = min(budget, max(_MIN_CHUNK, fits))
        output: SchedulerOutput[S] = SchedulerOutput()
        self._add_row(output, seq, seq.chunk_length(budget, size))
        assert seq.pages is not None
        return _Pass(seq, output, PagedStep(*seq.pages.pages_before(start, seq.scheduled), 0, 0))

    def _computing(self, work: StepWork) -> float:
        """The seconds that a stage would take if all the KV were in the pool."""
        return max(self._step_time.model.predict(work) / self._stages, 1e-9)


def waits_for_pages(seq: S) -> bool:
    return seq.pages is not None and seq.pages.page_shortfall > 0


def _can_run(seq: S) -> bool:
    """Only a prompt's images can be waiting for their features."""
    is_encoded = seq.scheduled < seq.encoded_until or seq.scheduled >= seq.prompt_length
    return is_encoded and seq.table.is_ready and seq.scheduled < seq.table.capacity
