"""Decode rows that are only counted, which makes a simulation several times as fast."""

import random
from collections.abc import Generator, Iterable, Sequence

from decode_worker.queues import DecodeSequence, Phase
from decode_worker.rows import DecodeRows, DraftRows, EndSequence, Output
from load_test.simulator.hardware import Drafting
from model_engine.step import StepResult
from relay_protocol.requests import Token
from relay_protocol.step_time import StepWork
from worker_runtime.scheduling.interface import SchedulerArgs
from worker_runtime.spec_decode.proposer import DraftRequest

_PUBLISH_TOKENS = 128  # A reply's blocks are cached, and its windows moved, at least this often.


class TokenRun(Token):
    """A token, with those that its sequence has made since it last reported one."""

    earlier: Sequence[int] = ()
    request: str = ""


class CountedRows(DecodeRows):
    """No rows are built, and a sequence's tokens reach the router in one run when it ends.

    Admission, preemption and the slicing of prompts are the scheduler's own, and see no difference.
    The last sample of a step's result is the id for all of its decode rows.
    """

    def __init__(self, args: SchedulerArgs, drafting: Drafting | None, rng: random.Random) -> None:
        super().__init__(args)
        self._drafting, self._random, self._step_time = drafting, rng.random, args.step_time
        self._stride = -(-_PUBLISH_TOKENS // self._block_size) * self._block_size
        self._decodes: list[DecodeSequence] = []  # of the one step in flight
        self._width = 0  # the drafts that each of those verifies
        self._running: list[DecodeSequence] = []  # those that the last step left unfinished
        self._coasted = 0  # tokens that no step's output has counted yet
        self._unreported: dict[DecodeSequence, list[int]] = {}

    def draft(
        self, output: Output, decodes: list[DecodeSequence], room: int
    ) -> Generator[DraftRequest, None, DraftRows]:
        """All sequences get the same number of drafts: that which makes tokens the fastest."""
        assert self._drafting is not None
        drafting, settings = self._drafting, self.speculator.settings
        predict, plain = self._step_time.model.predict, output.work

        def speed(width: int) -> float:
            verifying = predict(drafting.verified(plain, width))
            return drafting.tokens(width) / (drafting.passes(width) * predict(plain) + verifying)

        most = max(0, min(settings.num_drafts, room // len(decodes)))
        self._width = width = max(range(1 + most), key=speed) if settings.adaptive_drafts else most
        output.work = drafting.verified(plain, width)
        output.draft_seconds = drafting.passes(width) * predict(plain)
        output.draft_rows = width * len(decodes)
        yield from ()
        return {}

    def add(self, output: Output, decodes: list[DecodeSequence], drafts: DraftRows) -> None:
        self._decodes = decodes

    def read(self, output: Output, result: StepResult, now: float, end: EndSequence) -> None:
        decodes, self._decodes, token = self._decodes, [], result.tokens[-1]
        self._advance(decodes, token, now, end)
        output.generated += len(decodes) + self._coasted
        self._running, self._coasted = decodes, 0
        for _ in range(self._width if output.draft_rows else 0):
            decodes = [seq for seq in decodes if self._accepts_draft(seq, len(decodes))]
            self._advance(decodes, token, now, end)
            output.accepted += len(decodes)
        output.generated += output.accepted

    def forget(self, seq: DecodeSequence) -> None:
        self._unreported.pop(seq, None)

    def uneventful_steps(self, decoding: int) -> tuple[int, StepWork]:
        """How often the last step could repeat before a block fills or a reply ends, and its work.

        `decoding` is how many sequences the scheduler has in that phase.
        """
        running, size = self._running, self._block_size
        is_same = 0 < decoding == len(running) < size and not any(x.has_ended() for x in running)
        if self._drafting or not is_same:
            return 0, StepWork()
        rooms = (min(-seq.scheduled % size, seq.last_position - seq.scheduled) for seq in running)
        steps = max(0, min(rooms) - 1)
        return steps, StepWork(decoding, sum([seq.scheduled + steps // 2 for seq in running]))

    def coast(self, tokens: list[int], now: float) -> None:
        """Some of those uneventful steps have run without the scheduler, and made these tokens."""
        for seq in self._running:
            if not seq.has_ended():
                seq.scheduled, seq.last_token_at = seq.scheduled + len(tokens), now
                seq.tokens += tokens
                self._unreported.setdefault(seq, []).extend(tokens)
                self._coasted += len(tokens)

    def report_tokens(self) -> None:
        """Bring the router up to date on every sequence."""
        for seq in list(self._unreported):
            self._report(seq)

    def _accepts_draft(self, seq: DecodeSequence, spare: int) -> bool:
        assert self._drafting is not None
        is_right = self._random() < self._drafting.acceptance and not seq.has_ended()
        return is_right and seq.table.grow_to(seq.scheduled + 1, spare)

    def _advance(
        self, decodes: Iterable[DecodeSequence], token: int, now: float, end: EndSequence
    ) -> None:
        unreported, stride, ended = self._unreported, self._stride, Phase.ENDED
        for seq in decodes:
            if seq.phase is ended:
                continue
            seq.scheduled = at = seq.scheduled + 1
            seq.last_token_at = now
            if at % stride == 0 or at == seq.last_position:
                self._publish(seq)
            seq.tokens.append(token)
            try:
                unreported[seq].append(token)
            except KeyError:
                unreported[seq] = [token]
            if at == seq.last_position:
                self._report(seq)
                end(seq)

    def _publish(self, seq: DecodeSequence) -> None:
        if states := seq.table.states:  # One row stands for all those since its newest state.
            states.schedule(next(reversed(states.slots)), seq.scheduled)
        seq.table.publish(seq.scheduled)

    def _report(self, seq: DecodeSequence) -> None:
        *earlier, last = self._unreported.pop(seq)
        finish = seq.sampling.finish_reason(last, len(seq.tokens) - seq.prompt_length)
        run = TokenRun(seq.attempt, 0, last, finish, earlier=earlier, request=seq.request.id)
        self._outbox.tokens.append(run)
