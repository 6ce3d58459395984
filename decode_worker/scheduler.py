"""Schedules a decode worker's steps, which mix decode rows with slices of local prompts."""

import math
from collections.abc import Iterator
from operator import attrgetter

from decode_worker.admission import AdmissionController
from decode_worker.policy import HEADROOM, FifoPolicy, SlaiPolicy, SlicePolicy, TokenGap
from decode_worker.queues import DecodeSequence, Phase, RequestQueues
from decode_worker.rows import DecodeRows, DraftRows
from model_engine.step import StepResult, padded_rows
from relay_protocol.messages import Cancel, Prefilled, Receive, SenderBlocked, Serve
from relay_protocol.settings import WorkerSettings
from relay_protocol.step_time import RESUME_SECONDS, StepWork
from worker_runtime.scheduling.batching import budget_prefix, next_to_compute, waves
from worker_runtime.scheduling.interface import SchedulerArgs, SchedulerStats
from worker_runtime.scheduling.output import SchedulerOutput
from worker_runtime.scheduling.pacing import Pacer
from worker_runtime.scheduling.paging import PagedScheduler
from worker_runtime.scheduling.sequence import GuidedStates
from worker_runtime.scheduling.two_phase import TwoPhasePrefill
from worker_runtime.spec_decode.proposer import DraftRequest

_Output = SchedulerOutput[DecodeSequence]
_Sequences = list[DecodeSequence]


class DecodeScheduler:
    def __init__(self, args: SchedulerArgs, rows: DecodeRows | None = None) -> None:
        self._settings, self._limits, self._outbox = args.settings, args.limits, args.outbox
        self._in_flight, self._step_time = args.in_flight, args.step_time
        self._receiver, self._block_size = args.receiver, args.cache.block_size
        self._encoder = args.encoder
        self._queues, self._two_phase = RequestQueues(), TwoPhasePrefill(args)
        self._rows = rows or DecodeRows(args)
        self._speculator = self._rows.speculator
        self._paged = paged = PagedScheduler(args, self._add_paged_row)
        self._had_chunks = False  # in the latest step that was not paged
        self._admission = AdmissionController(args, self._queues, paged, self._rows.forget)
        slai = SlaiPolicy(args.step_time, args.limits.max_prefill_tokens)
        self._policy: SlicePolicy = slai if args.settings.scheduler == "slai" else FifoPolicy()

    def handle(self, message: object, now: float, guided: GuidedStates | None = None) -> None:
        match message:
            case Serve() | Receive():
                self._admission.add(message, guided, now)
            case Prefilled(attempt, _, first):
                for seq in self._queues.of_attempt(attempt):
                    seq.first = first
                self._receiver.start_timer(attempt, now)
            case SenderBlocked(attempt, boundary):
                self._receiver.start_timer(attempt, now, boundary)
            case Cancel(attempt, choice):
                for seq in self._queues.of_attempt(attempt):
                    seq.choices = tuple(kept for kept in seq.choices if kept != choice)
                    # A transfer under way is left to finish, as its blocks are worth caching.
                    if not seq.choices and seq.sender is None:
                        self._admission.end(seq)
            case WorkerSettings():
                self._settings = self._speculator.settings = message
            case _:
                raise TypeError(f"a decode worker cannot handle {type(message).__name__}")

    def schedule(self, now: float) -> Iterator[DraftRequest | _Output]:
        queues = self._queues
        paged = self._paged.among(queues.incoming, queues.prefilling, queues.decoding)
        if self._in_flight and (paged or self._needs_last_tokens()):
            return
        for failure in self._paged.failures(paged):
            self._outbox.events.append(failure)
            self.abort(failure.attempt)
        decodes = self._admission.update(now)
        if self._admission.is_blocked:
            return
        with_images = [seq for seq in self._queues.prefilling if seq.images and seq.unscheduled]
        for ending in self._encoder.supply(sorted(with_images, key=attrgetter("order")), now):
            self._outbox.events.append(ending)
            self.abort(ending.attempt)
            decodes = [seq for seq in decodes if not seq.has_ended()]
        prompts = [seq for seq in queues.prefilling if seq.unscheduled and not seq.pages]
        prompts = prompts and next_to_compute(prompts, self._policy.order, self._in_flight)
        if paged := self._paged.among(queues.prefilling, queues.decoding):
            decodes = [seq for seq in decodes if not seq.pages]
            if stages := self._schedule_paged(paged, decodes, bool(prompts), now):
                yield stages
                return
        if prompts:
            decodes = self._leave_room_for(prompts[0], decodes)
        output: _Output = SchedulerOutput(
            work=StepWork(len(decodes), sum([seq.scheduled for seq in decodes]))
        )
        drafts: DraftRows = {}
        if decodes and self._settings.speculative != "off":
            room = self._room_for_drafts(len(decodes))
            drafts = yield from self._rows.draft(output, decodes, room)
        if prompts and (self._queues.decoding or not self._two_phase.try_add(output, prompts)):
            self._add_chunks(output, prompts, decodes, now)
        self._had_chunks = output.step.num_extends > 0
        self._rows.add(output, decodes, drafts)
        yield output

    def update_from_output(self, output: _Output, result: StepResult, now: float) -> None:
        if output.step.paging and not self._paged.finish_step(output, result, now):
            return
        self._read_chunks(output, result, now)
        self._rows.read(output, result, now, self._admission.end)

    def abort(self, attempt: int) -> None:
        for seq in self._queues.of_attempt(attempt):
            self._admission.end(seq)

    def attempts(self) -> list[int]:
        return self._queues.attempts()

    def stats(self) -> SchedulerStats:
        queues = self._queues
        return SchedulerStats(
            len(queues.waiting),
            len(queues.prefilling),
            len(queues.decoding),
            preemptions=self._admission.preemptions,
            swapped=len(queues.preempted),
        )

    def _needs_last_tokens(self) -> bool:
        """Whether drafting needs the step in flight to be read before the next is scheduled."""
        is_drafting = self._in_flight[-1].draft_rows or self._speculator.is_due()
        return bool(self._queues.decoding and is_drafting)

    def _schedule_paged(
        self, paged: _Sequences, decodes: _Sequences, has_prompts: bool, now: float
    ) -> _Output | None:
        """They get the part of the token gap that decodes leave, and share that with prompts."""
        if self._in_flight:
            return None
        seconds = HEADROOM * self._settings.itl_target / 1000
        if decodes:
            work = StepWork(len(decodes), sum(seq.scheduled for seq in decodes))
            seconds -= now - min(seq.last_token_at for seq in decodes)
            seconds = (seconds - self._step_time.model.predict(work)) / (1 + has_prompts)
        # If one stage leaves no time for a slice, the prompts get the next gap to themselves.
        owed = 2 if has_prompts and not self._had_chunks else int(has_prompts or bool(decodes))
        return self._paged.schedule(paged, seconds, bool(decodes), owed)

    def _leave_room_for(self, prompt: DecodeSequence, decodes: _Sequences) -> _Sequences:
        """Leave out less urgent decodes if the step's token budget cannot also fit this chunk."""
        chunk = min(prompt.unscheduled, self._limits.max_prefill_tokens)
        if padded_rows(len(decodes)) + chunk <= self._limits.max_batch_tokens:
            return decodes
        return [seq for seq in decodes if seq.priority <= prompt.priority]

    def _room_for_drafts(self, decodes: int) -> int:
        """Prompts keep at least half of the tokens that the decode rows leave."""
        limits, prompts = self._limits, len(self._queues.prefilling)
        rows = limits.max_batch_size - decodes - prompts
        return min(rows, (limits.max_batch_tokens - padded_rows(decodes)) // 2) if prompts else rows

    def _add_chunks(
        self, output: _Output, prompts: _Sequences, decodes: _Sequences, now: float
    ) -> None:
        """A prompt is sliced for sequences that are at least as urgent, and for other ranks'."""
        first, limits = prompts[0], self._limits
        room = limits.max_batch_tokens - padded_rows(output.work.rows)
        budget = min(limits.max_prefill_tokens, room)
        has_peer_decodes = self._in_flight.peers_are_decoding
        if decodes or has_peer_decodes:
            budget = min(budget, self._settings.mixed_slice_tokens or budget)
        if budget <= 0:
            return
        protected = [seq for seq in decodes if seq.priority <= first.priority]
        if first.interrupted or len(protected) < len(decodes):
            # This step will miss the gap target, so only prompts as urgent as the first may join.
            kind = first.priority, first.interrupted
            prompts = [seq for seq in prompts if (seq.priority, seq.interrupted) == kind]
        if protected or has_peer_decodes or first.interrupted:
            self._add_slice(output, prompts, budget, self._gap(output, first, protected, now), now)
            return
        if first.deadline < math.inf:
            self._pacer(now).fill(output, prompts, budget)
            return
        lengths = [seq.chunk_length(budget, self._block_size) for seq in prompts]
        for index in next(waves(lengths, budget)):
            output.add_chunk(prompts[index], lengths[index])

    def _gap(
        self, output: _Output, first: DecodeSequence, protected: _Sequences, now: float
    ) -> TokenGap:
        target = self._settings.itl_target / 1000
        # Drafting counts towards the gap, but for at most half of it, so that a slice still fits.
        drafting = min(output.draft_seconds, target / 2)
        elapsed = now + drafting - min([seq.last_token_at for seq in protected], default=now)
        if first.interrupted:
            target = max(target, self._step_time.model.predict(output.work) + RESUME_SECONDS)
        return TokenGap(elapsed, target, self._settings.always_mixed)

    def _pacer(self, now: float) -> Pacer:
        return Pacer(self._step_time.model, self._block_size, now)

    def _add_slice(
        self, output: _Output, prompts: _Sequences, limit: int, gap: TokenGap, now: float
    ) -> None:
        budget = self._policy.slice(limit, gap, output.work, prompts[0].scheduled)
        if budget <= 0:
            return
        if prompts[0].deadline < math.inf:
            self._pacer(now).add(output, prompts, budget, limit, gap.target - gap.elapsed)
            return
        lengths = [seq.chunk_length(budget, self._block_size) for seq in prompts]
        output.add_chunk(prompts[0], lengths[0])
        for index in range(1, budget_prefix(lengths, budget)):
            # The slice was sized for the first prompt, and tokens deep in another one cost more.
            seq, length = prompts[index], lengths[index]
            if not self._policy.allows(output.work.with_chunk(seq.scheduled, length), gap):
                return
            output.add_chunk(seq, length)

    def _read_chunks(self, output: _Output, result: StepResult, now: float) -> None:
        for seq, row, logprobs, sampled in output.chunk_results(result, DecodeSequence.has_ended):
            seq.table.publish(row.stop)
            if logprobs:
                self._outbox.events.append(logprobs)
            if not sampled:
                continue
            if seq.is_prompt:
                seconds = now - seq.started
                self._outbox.events.append(Prefilled(seq.attempt, seq.cached, sampled, seconds))
            else:
                self._outbox.tokens += sampled
            output.generated += len(sampled)
            self._admission.promote(seq, sampled, now)

    def _add_paged_row(self, output: _Output, seq: DecodeSequence, length: int) -> None:
        if seq.phase is Phase.DECODING:
            self._rows.add(output, [seq], {})
        else:
            output.add_chunk(seq, length)
