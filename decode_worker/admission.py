"""Decides which sequences hold a decode worker's blocks: admission, promotion and preemption."""

from collections.abc import Callable
from operator import attrgetter

from decode_worker.queues import DecodeSequence, Phase, RequestQueues
from kv_cache.allocation import Allocation
from relay_protocol.messages import KEEP_FOR_RETURN, Failed, Keep, Promoted, Receive, Serve
from relay_protocol.requests import Token
from worker_runtime.scheduling.batching import catch_up
from worker_runtime.scheduling.interface import SchedulerArgs
from worker_runtime.scheduling.paging import PagedScheduler, waits_for_pages
from worker_runtime.scheduling.sequence import GuidedStates


class AdmissionController:
    def __init__(
        self,
        args: SchedulerArgs,
        queues: RequestQueues,
        paged: PagedScheduler[DecodeSequence],
        on_end: Callable[[DecodeSequence], None],
    ) -> None:
        self._cache, self._in_flight, self._receiver = args.cache, args.in_flight, args.receiver
        self._outbox, self._max_batch_size = args.outbox, args.limits.max_batch_size
        self._queues, self._paged, self._on_end = queues, paged, on_end
        self._groups = len(args.cache.groups.paged)
        self.preemptions = 0
        # A preemption is due, but must wait until the steps in flight or a restore have ended.
        self.is_blocked = False

    def add(self, command: Serve | Receive, guided: GuidedStates | None, now: float) -> None:
        """A new request is one sequence. A resumed request has one for each unfinished choice."""
        common, moved = (command.attempt, command.request, self._cache, guided), command.moved
        if isinstance(command, Receive):
            self._enqueue(DecodeSequence(*common, command.sender, moved), command.keep)
            if self._in_flight or self._queues.decoding:
                self._admit_at_once(now)
        elif not command.resume:
            self._enqueue(seq := DecodeSequence(*common, None, moved), command.keep)
            seq.set_pace(command.pace, now)
        else:
            for choice, output in command.resume.items():
                seq = DecodeSequence(*common, None, moved, interrupted=moved)
                seq.choices = (choice,)
                seq.tokens += output
                self._enqueue(seq, command.keep)

    def update(self, now: float) -> list[DecodeSequence]:
        """Promote, grow and admit. Returns the sequences that can decode a token in this step."""
        size, queues, self.is_blocked = self._cache.block_size, self._queues, False
        self._promote_arrivals(now)
        due = [seq for seq in queues.decoding if seq.scheduled < seq.last_position]
        preemptions = self.preemptions
        for seq in due:
            # The first test avoids reading most sequences' tables, which would miss the CPU cache.
            if seq.pages or (seq.scheduled % size == 0 and seq.scheduled == seq.table.capacity):
                self._grow(seq)
        if queues.prefilling:
            catch_up(queues.prefilling, self._in_flight)
            for seq in list(queues.prefilling):
                self._grow(seq)
        self._admit_waiting()
        for seq in queues.incoming:
            self._open_transfer(seq, now)
        if self.preemptions == preemptions and not self._cache.copying:
            return due
        return [seq for seq in due if seq.phase is Phase.DECODING and seq.table.is_ready]

    def promote(self, seq: DecodeSequence, sampled: list[Token], now: float) -> None:
        """Give each unfinished choice a sequence of its own, and start them decoding."""
        unfinished = [
            each for each in sampled if each.finish is None and each.choice in seq.choices
        ]
        if not unfinished:
            self.end(seq)
            return
        for token in unfinished[1:]:
            fork = DecodeSequence(seq.attempt, seq.request, self._cache, seq.guided_states)
            self._enqueue(fork, seq.table.keep)
            _continue_with(fork, token, now)
            if seq.pages:
                self._paged.prepare(fork)
            # A fork that gets no room waits, as if it had been preempted.
            if self._batch_has_room() and fork.table.open_as_fork(seq.table, seq.scheduled):
                fork.scheduled = seq.scheduled
                self._queues.move(fork, Phase.DECODING)
        _continue_with(seq, unfinished[0], now)
        self._queues.move(seq, Phase.DECODING)

    def end(self, seq: DecodeSequence) -> None:
        if seq.phase is Phase.INCOMING:
            self._receiver.close(seq.attempt)
        self._queues.move(seq, Phase.ENDED)
        self._on_end(seq)
        self._in_flight.free(seq.table)

    def _enqueue(self, seq: DecodeSequence, keep: Keep) -> None:
        seq.table.keep = keep
        self._queues.add(seq)

    def _admit_at_once(self, now: float) -> None:
        """Prefill cannot begin without a manifest, so admission does not wait for the step's end.

        It goes in the usual order, and stops at the first sequence that is not a simple case.
        """
        while not self.is_blocked and (seq := self._queues.next_waiting()):
            self._paged.prepare(seq)
            if seq.pages or not self._try_admit(seq):
                return
            self._open_transfer(seq, now)

    def _open_transfer(self, seq: DecodeSequence, now: float) -> None:
        """Send a remote prompt's manifest, once the swap has finished with its blocks."""
        receiver = self._receiver
        if not (seq.sender and seq.table.is_ready):
            return
        if not receiver.is_open(seq.attempt):
            needs = seq.prompt_length, seq.table.missing(seq.prompt_length)
            limit = seq.pages.limit if seq.pages else None
            self._outbox.events.append(receiver.open(seq.attempt, seq.sender, *needs, limit))
        elif seq.pages:
            # What was saved before has left the rings, so they have room for more.
            if more := receiver.raise_limit(seq.attempt, seq.pages.limit, now):
                self._outbox.events.append(more)
            full = seq.prompt_length // self._cache.block_size
            seq.pages.save(min(receiver.arrived_until(seq.attempt), full))

    def _promote_arrivals(self, now: float) -> None:
        """Start decoding each remote prompt that has all its blocks and its first tokens."""
        for seq in list(self._queues.incoming):
            if seq.first is not None and self._receiver.is_complete(seq.attempt):
                first_ids = [token.id for token in seq.first]
                seq.prefill_drafts = self._receiver.drafts_after(seq.attempt, first_ids)
                self._receiver.close(seq.attempt)
                seq.sender, seq.scheduled = None, seq.prompt_length
                seq.table.publish(seq.scheduled)
                self._outbox.events.append(Promoted(seq.attempt))
                if seq.guided_states:  # The prefill worker advanced only its own copies.
                    for token in seq.first:
                        seq.guided_states[token.choice].accept(token.id)
                        seq.guided_states[token.choice].confident_run = token.confident_run
                self.promote(seq, seq.first, now)

    def _grow(self, seq: DecodeSequence) -> None:
        """Get the blocks for a sequence's next row, preempting the least urgent if necessary."""
        stop = (
            seq.scheduled + 1 if seq.phase is Phase.DECODING else seq.chunk_end(self._cache.chunk)
        )
        if self._paged.is_in_pass(seq):
            return
        must_page = not seq.pages and self._paged.outgrows(stop - 1)
        while seq.phase is not Phase.WAITING and (must_page or not seq.table.grow_to(stop)):
            if not self._can_preempt():
                return
            running = [*self._queues.prefilling, *self._queues.decoding]
            if seq.pages and not seq.pages.has_pages_for(stop):
                running = self._paged.among(running)
            # A sequence that has outgrown the pool is admitted again, with its blocks as pages.
            self._preempt(seq if must_page else max(running, key=attrgetter("order")))

    def _admit_waiting(self) -> None:
        """Sequences go in order, but one that lacks pages holds back only those that need some."""
        passed: set[DecodeSequence] = set()
        while seq := self._queues.next_waiting(passed):
            self._paged.prepare(seq)
            if passed and seq.pages:
                passed.add(seq)
            elif not self._try_admit(seq):
                self._make_room_for(seq)
                if self._try_admit(seq):
                    continue
                if self.is_blocked or not waits_for_pages(seq):
                    return
                passed.add(seq)

    def _batch_has_room(self) -> bool:
        return self._queues.admitted < self._max_batch_size

    def _spare(self) -> int:
        """Admission leaves each decoding sequence a free block in each group, to grow into."""
        return len(self._queues.decoding) * self._groups

    def _try_admit(self, seq: DecodeSequence) -> bool:
        if not (self._batch_has_room() and self._paged.is_worth_planning(seq, self._spare())):
            return False
        if not seq.sender and seq.allocate(1, self._spare()):
            self._queues.move(seq, Phase.PREFILLING)
        elif seq.sender and seq.table.open(seq.table.plan_receive(), self._spare()) is not None:
            self._queues.move(seq, Phase.INCOMING)
        return seq.phase is not Phase.WAITING

    def _make_room_for(self, seq: DecodeSequence) -> None:
        """Preempt as few sequences as will make room, or none if preempting all would not.

        Remote prompts are preempted last: they must be rerouted, and their blocks quarantined.
        """
        queues, quarantine = self._queues, self._receiver.quarantine
        running = _victims_of(seq, [*queues.prefilling, *queues.decoding])
        incoming = _victims_of(seq, [each for each in queues.incoming if each.first is None])
        if not (victims := running + incoming):
            return
        if waits_for_pages(seq):
            for victim in self._paged.victims_for(seq, victims):
                if self._can_preempt():
                    self._preempt(victim)
            return
        gain = self._cache.blocks.freed_by(block for each in victims for block in each.table.held)
        gain += sum(self._groups for each in running if each.phase is Phase.DECODING)
        gain += quarantine.blocks
        if self._shortfall(seq) > gain:
            return
        for victim in victims:
            returning = quarantine.blocks if victim.phase is Phase.INCOMING else 0
            if self._has_slot_for(seq) and self._shortfall(seq) <= returning:
                return
            if not self._can_preempt():
                return
            self._preempt(victim)

    def _can_preempt(self) -> bool:
        self.is_blocked = bool(self._in_flight) or self._cache.is_restoring
        return not self.is_blocked

    def _shortfall(self, seq: DecodeSequence) -> int:
        return seq.table.shortfall(_plan(seq)) + self._spare()

    def _has_slot_for(self, seq: DecodeSequence) -> bool:
        """Whether it has a place in the batch, and enough state slots with the quarantine's."""
        lacking = seq.table.state_shortfall(_plan(seq)) if seq.table.states else 0
        return self._batch_has_room() and lacking <= self._receiver.quarantine.states

    def _preempt(self, seq: DecodeSequence) -> None:
        """Its full blocks stay cached or go to the swap, so it recomputes only the rest."""
        self.preemptions += 1
        if seq.phase is Phase.INCOMING:
            self._outbox.events.append(Failed(seq.attempt, "it was preempted", "preempted"))
            self.end(seq)
            return
        seq.table.rank_by(KEEP_FOR_RETURN)
        self._in_flight.free(seq.table)
        seq.reset_after_preemption()
        self._queues.move(seq, Phase.WAITING)


def _plan(seq: DecodeSequence) -> Allocation:
    if seq.pages:  # A state that is received or cached takes a second slot.
        return seq.pages.plan_cold()._replace(is_received=True)
    return seq.table.plan_receive() if seq.sender else seq.plan(room=1)


def _victims_of(seq: DecodeSequence, others: list[DecodeSequence]) -> list[DecodeSequence]:
    return sorted(filter(seq.may_preempt, others), key=attrgetter("order"), reverse=True)


def _continue_with(seq: DecodeSequence, token: Token, now: float) -> None:
    seq.choices = (token.choice,)
    seq.tokens.append(token.id)
    seq.last_token_at, seq.interrupted = now, False
