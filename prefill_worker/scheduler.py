"""Schedules a prefill worker's steps: admit prompts, run a wave of chunks, and stage the blocks."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from kv_cache.allocation import Allocation
from kv_cache.manager import CacheManager
from kv_transfer.batch_rows import BatchRows, Staged
from kv_transfer.events import BlocksSent, SendFinished, StartSend
from kv_transfer.manifests import first_missing, wants_no_state
from model_engine.step import Row, StepResult
from prefill_worker.first_drafts import FirstDrafts
from relay_protocol.messages import (
    KEEP_FOR_RETURN,
    Failed,
    Prefill,
    Prefilled,
    SenderBlocked,
    StopSending,
)
from relay_protocol.requests import Token
from relay_protocol.settings import WorkerSettings
from worker_runtime.scheduling.batching import catch_up, next_to_compute, waves
from worker_runtime.scheduling.interface import SchedulerArgs, SchedulerStats
from worker_runtime.scheduling.output import SchedulerOutput
from worker_runtime.scheduling.pacing import Pacer
from worker_runtime.scheduling.paging import PagedScheduler, waits_for_pages
from worker_runtime.scheduling.sequence import GuidedStates, Sequence
from worker_runtime.scheduling.two_phase import TwoPhasePrefill
from worker_runtime.spec_decode.proposer import DraftRequest


class PrefillSequence(Sequence):
    __slots__ = ("_first_missing", "manifest", "slot", "staged")

    def __init__(self, command: Prefill, cache: CacheManager, guided: GuidedStates | None) -> None:
        super().__init__(command.attempt, command.request, cache, guided)
        self.manifest, self.table.keep = command.manifest, command.keep
        self.slot = -1
        self.staged = 0  # tokens given to the data plane, whose blocks must not be sent again
        self._first_missing = first_missing(self.manifest, self.prompt_length, cache.groups)
        self._first_missing *= cache.block_size

    def plan(self, room: int = 0) -> Allocation:
        """Only blocks in the pool can be sent, so a paged prompt computes all that decode lacks."""
        if self.pages and not self.needs_logprobs:
            return self.pages.plan_compute(room, self._first_missing)
        return super().plan(room)


class _Chunk(NamedTuple):
    """A row that has been computed. A prompt's last one has first tokens, and may have drafts."""

    seq: PrefillSequence
    row: Row
    first: list[Token]
    drafts: list[int]


_Output = SchedulerOutput[PrefillSequence]


class PrefillScheduler:
    """A prompt holds a slot and its blocks from admission until its last write has finished.

    So a slow receiver delays the admission of new prompts, but never a step. A preempted prompt
    gives up both in the same way, and its transfer later continues from where it stopped.
    """

    def __init__(self, args: SchedulerArgs) -> None:
        self._cache, self._in_flight, self._outbox = args.cache, args.in_flight, args.outbox
        self._max_tokens, self._drafters = args.limits.max_prefill_tokens, args.drafters
        self._first_drafts = FirstDrafts(args.settings, args.drafters)
        self._max_batch_size, self._step_time = args.limits.max_batch_size, args.step_time
        self._free_slots = list(range(self._max_batch_size))
        self._waiting: dict[int, PrefillSequence] = {}
        self._admitted: dict[int, PrefillSequence] = {}  # The next three are subsets of this.
        self._computing: dict[int, PrefillSequence] = {}
        self._preempted: dict[int, PrefillSequence] = {}  # requeued when their writes end
        self._drafting: dict[int, _Chunk] = {}  # last chunks, which are staged with their drafts
        self._preemptions = 0
        self._two_phase, self._encoder = TwoPhasePrefill(args), args.encoder
        self._staged = Staged()
        self._paged = PagedScheduler[PrefillSequence](args, SchedulerOutput.add_chunk)
        self._paged_seconds = args.settings.itl_target / 1000  # Other prompts wait this long.

    def handle(self, message: object, now: float, guided: GuidedStates | None = None) -> None:
        match message:
            case Prefill(_, manifest):
                self._waiting[manifest.attempt] = seq = PrefillSequence(
                    message, self._cache, guided
                )
                seq.set_pace(message.pace, now)
                self._paged.prepare(seq)
            case BlocksSent(attempt, boundary):
                if pages := self._admitted[attempt].pages:
                    pages.record_sent(boundary)
            case SendFinished(attempt):
                self._computing.pop(attempt, None)
                self._drafting.pop(attempt, None)
                seq = self._admitted.pop(attempt)
                self._free_slots.append(seq.slot)
                self._in_flight.free(seq.table)
                if self._preempted.pop(attempt, None):
                    self._requeue(seq)
            case WorkerSettings():
                self._first_drafts = FirstDrafts(message, self._drafters)
                self._paged_seconds = message.itl_target / 1000
            case _:
                raise TypeError(f"a prefill worker cannot handle {type(message).__name__}")

    def schedule(self, now: float) -> Iterator[DraftRequest | _Output]:
        if self._drafting:
            yield from self._draft()
        if self._first_drafts.drafter and any(each.prefill_samples for each in self._in_flight):
            return  # The drafter goes on from that step's hidden states, before any other runs.
        paged = self._paged.among(self._computing.values())
        if paged and self._in_flight:
            return
        for failure in self._paged.failures(paged):
            self._outbox.events.append(failure)
            self.abort(failure.attempt)
        catch_up(self._computing.values(), self._in_flight)
        short = [seq for seq in sorted(self._computing.values(), key=_order) if not self._grow(seq)]
        if short and not self._will_free_blocks():
            self._preempt(max(self._computing.values(), key=_order))
        blocked = [] if short else self._admit()
        if victims := next(filter(None, map(self._victims_for, blocked)), None):
            if self._in_flight:
                return
            for victim in victims:
                self._preempt(victim)
        with_images = [seq for seq in self._computing.values() if seq.images and seq.unscheduled]
        for ending in self._encoder.supply(sorted(with_images, key=_order), now):
            self._outbox.events.append(ending)
            self.abort(ending.attempt)
        prompts = [seq for seq in self._computing.values() if seq.unscheduled and seq not in short]
        prompts = [seq for seq in prompts if not seq.pages]
        prompts = next_to_compute(prompts, partial(sorted, key=_order), self._in_flight)
        paged = [seq for seq in self._paged.among(self._computing.values()) if seq not in short]
        if (
            paged
            and not self._in_flight
            and (stages := self._paged.schedule(paged, self._paged_seconds, False, bool(prompts)))
        ):
            yield stages
            return
        output: _Output = SchedulerOutput()
        if prompts and not self._two_phase.try_add(output, prompts):
            self._add_chunks(output, prompts, now)
        yield output

    def update_from_output(self, output: _Output, result: StepResult, now: float) -> None:
        """The device has finished this step, so its blocks can be sent while the next one runs."""
        if output.step.paging and not self._paged.finish_step(output, result, now):
            return
        chunks = []
        for seq, row, logprobs, first in output.chunk_results(result, self._has_ended):
            seq.table.publish(row.stop)
            if seq.pages and not first and row.stop == seq.pages.limit * self._cache.block_size:
                self._outbox.events.append(SenderBlocked(seq.attempt, seq.pages.limit))
            chunk = _Chunk(seq, row, first, self._first_drafts.looked_up(seq, first))
            if first and not chunk.drafts and self._first_drafts.drafter and not self._in_flight:
                self._drafting[seq.attempt] = chunk
            else:
                chunks.append(chunk)
            if logprobs:
                self._outbox.events.append(logprobs)
            if first:
                del self._computing[seq.attempt]
                seconds = now - seq.started
                self._outbox.events.append(Prefilled(seq.attempt, seq.cached, first, seconds))
        self._stage(chunks)

    def abort(self, attempt: int) -> None:
        for sequences in (self._waiting, self._computing, self._preempted, self._drafting):
            sequences.pop(attempt, None)

    def attempts(self) -> list[int]:
        return [*self._waiting, *self._computing, *self._preempted, *self._drafting]

    def stats(self) -> SchedulerStats:
        return SchedulerStats(
            len(self._waiting) + len(self._preempted),
            len(self._computing),
            sending=len(self._admitted),
            preemptions=self._preemptions,
        )

    def _add_chunks(self, output: _Output, prompts: list[PrefillSequence], now: float) -> None:
        size = self._cache.block_size
        if prompts[0].deadline < math.inf:
            Pacer(self._step_time.model, size, now).fill(output, prompts, self._max_tokens)
            return
        lengths = [seq.chunk_length(self._max_tokens, size) for seq in prompts]
        for index in next(waves(lengths, self._max_tokens)):
            output.add_chunk(prompts[index], lengths[index])

    def _draft(self) -> Iterator[DraftRequest]:
        """The drafter writes in a prompt's last block, so that block is sent only afterwards."""
        chunks, self._drafting, maker = list(self._drafting.values()), {}, self._first_drafts
        most = self._max_batch_size // len(chunks)  # A pass has no more rows than a step.
        widths: dict[Sequence, int] = {
            seq: min(width, most)
            for seq, _, first, _ in chunks
            if (width := maker.prepare(seq, first[0]))
        }
        if widths and maker.drafter:
            yield (request := DraftRequest(maker.drafter, widths))
            for seq, _, _, drafts in chunks:
                drafts += request.drafts[seq].tokens if seq in request.drafts else []
        self._stage(chunks)

    def _stage(self, chunks: list[_Chunk]) -> None:
        for seq, row, _, _ in chunks:
            seq.staged = max(seq.staged, row.stop)
        if self._staged.is_pending():  # The data plane has not taken the last rows yet.
            self._staged = Staged()
        self._staged.stage(self._batch_rows(chunks))
        self._outbox.transfers.append(self._staged)

    def _has_ended(self, seq: PrefillSequence) -> bool:
        return seq.attempt not in self._computing

    def _grow(self, seq: PrefillSequence) -> bool:
        return self._paged.is_in_pass(seq) or seq.table.grow_to(seq.chunk_end(self._max_tokens))

    def _requeue(self, seq: PrefillSequence) -> None:
        """If either end is paged, staged blocks may be unsent, so the transfer cannot go on."""
        if seq.pages or seq.manifest.limit is not None:
            self._outbox.events.append(Failed(seq.attempt, "it was preempted", "preempted"))
        else:
            seq.reset_after_preemption()
            self._waiting[seq.attempt] = seq

    def _will_free_blocks(self) -> bool:
        """Whether a step, a write or a restore is under way, whose end may release some."""
        is_sending = len(self._admitted) > len(self._computing)
        return bool(self._in_flight) or is_sending or self._cache.is_restoring

    def _admit(self) -> list[PrefillSequence]:
        """Admit waiting prompts in order. Returns those that hold others back.

        One that lacks pages holds back only the prompts that need some too.
        """
        blocked: list[PrefillSequence] = []
        for seq in sorted(self._waiting.values(), key=_order):
            if blocked and seq.pages:
                continue
            if not (self._free_slots and self._paged.is_worth_planning(seq) and seq.allocate()):
                blocked.append(seq)
                if waits_for_pages(seq):
                    continue
                break
            seq.slot = self._free_slots.pop()
            self._admitted[seq.attempt] = self._computing[seq.attempt] = seq
            del self._waiting[seq.attempt]
            if seq.pages:
                seq.pages.record_sent(0)
            start = StartSend(
                seq.manifest, seq.prompt_length, seq.slot, seq.staged, bool(seq.pages)
            )
            self._outbox.transfers.append(start)
        return blocked

    def _victims_for(self, seq: PrefillSequence) -> list[PrefillSequence]:
        """The fewest less urgent prompts that make room for this one, or none if all would not."""
        lesser = [each for each in self._computing.values() if each.priority > seq.priority]
        if not lesser or self._preempted:
            return []
        lesser.sort(key=_order, reverse=True)
        if waits_for_pages(seq):
            return self._paged.victims_for(seq, lesser)
        plan, cache = seq.pages.plan_cold() if seq.pages else seq.plan(), self._cache
        blocks, states = seq.table.shortfall(plan), seq.table.state_shortfall(plan)

        def is_enough(count: int) -> bool:
            holds = [each for victim in lesser[:count] for each in victim.table.held]
            return cache.blocks.freed_by(holds) >= blocks and cache.states.freed_by(holds) >= states

        if (is_enough(0) and self._free_slots) or not is_enough(len(lesser)):
            return []
        return lesser[: bisect_left(range(len(lesser)), True, lo=1, key=is_enough)]

    def _preempt(self, seq: PrefillSequence) -> None:
        """Its blocks are freed once its writes have ended. What it computed stays cached."""
        self._preemptions += 1
        seq.table.rank_by(KEEP_FOR_RETURN)
        self._preempted[seq.attempt] = self._computing.pop(seq.attempt)
        self._outbox.transfers.append(StopSending(seq.attempt, None))

    def _batch_rows(self, chunks: list[_Chunk]) -> BatchRows:
        groups, seqs = self._cache.groups, [chunk.seq for chunk in chunks]
        rows = [chunk.row for chunk in chunks]
        return BatchRows(
            request_ids=[seq.attempt for seq in seqs],
            request_pool_indices=[seq.slot for seq in seqs],
            input_lengths=[row.stop - row.start for row in rows],
            prefill_lengths=[row.prompt_length for row in rows],
            extend_prefix_lens=[row.start for row in rows],
            decode_input_ids=[[token.id for token in chunk.first] for chunk in chunks],
            spec_candidate_ids=[chunk.drafts for chunk in chunks],
            num_extends=len(chunks),
            tables={
                group.name: [seq.table.of_group(group) for seq in seqs] for group in groups.all
            },
            state_prefix_cached=[wants_no_state(seq.manifest, groups) for seq in seqs],
        )


def _order(seq: PrefillSequence) -> tuple[int, float, int]:
    return seq.priority, seq.deadline, seq.attempt
