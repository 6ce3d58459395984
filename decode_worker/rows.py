"""Gives the decoding sequences their rows in a step, with any drafts, and reads their tokens."""

from collections.abc import Callable, Generator

from decode_worker.queues import DecodeSequence
from decode_worker.speculation import Speculator, is_accepted
from model_engine.step import Row, StepResult
from worker_runtime.scheduling.interface import SchedulerArgs
from worker_runtime.scheduling.output import SchedulerOutput
from worker_runtime.spec_decode.proposer import DraftRequest

Output = SchedulerOutput[DecodeSequence]
DraftRows = dict[DecodeSequence, list[Row]]
EndSequence = Callable[[DecodeSequence], None]


class DecodeRows:
    """This is the part of a step that grows with the batch, so the simulator has a cheaper one."""

    def __init__(self, args: SchedulerArgs) -> None:
        self.speculator = Speculator(args.settings, args.step_time, args.drafters)
        self._outbox, self._in_flight = args.outbox, args.in_flight
        self._block_size = args.cache.block_size
        self._has_states = args.cache.groups.state is not None

    def draft(
        self, output: Output, decodes: list[DecodeSequence], room: int
    ) -> Generator[DraftRequest, None, DraftRows]:
        """Return up to `room` draft rows, and add their work to `output`."""
        return self.speculator.draft(output, decodes, room, is_overlapped=bool(self._in_flight))

    def add(self, output: Output, decodes: list[DecodeSequence], drafts: DraftRows) -> None:
        rows = output.step.rows
        for sample, seq in enumerate(decodes, output.prefill_samples):
            if seq.table.has_copies:
                output.add_copies(seq)
            at, tokens, blocks = seq.scheduled, seq.tokens, seq.table.blocks
            feed = seq.sample_index if at == len(tokens) else None
            rows.append(
                Row(tokens, at, at + 1, blocks, seq.prompt_length, seq.sampling, seq.choices, feed)
            )
            if seq.adapter or seq.images:
                rows[-1].adapter, rows[-1].images = seq.adapter, seq.images
            if seq.guided_states and feed is not None:
                output.step.defers_draws = True
            elif seq.guided_states:
                rows[-1].constraint = seq.constraint()
            seq.scheduled, seq.sample_index = at + 1, sample
        output.sequences += decodes
        for seq, drafted in drafts.items():
            rows += drafted
            output.sequences += [seq] * len(drafted)

    def read(self, output: Output, result: StepResult, now: float, end: EndSequence) -> None:
        decodes = output.sequences[
            output.step.num_extends : len(output.sequences) - output.draft_rows
        ]
        tokens_before = len(self._outbox.tokens)
        for sample, seq in enumerate(decodes, output.prefill_samples):
            if not seq.has_ended():
                self._append_token(seq, result, sample, now, end)
        for back in range(-output.draft_rows, 0):
            seq, row = output.sequences[back], output.step.rows[back]
            if not seq.has_ended() and is_accepted(seq, row):
                output.accepted += 1
                seq.scheduled, seq.sample_index = row.stop, len(result.tokens) + back
                self._append_token(seq, result, seq.sample_index, now, end)
        output.generated += len(self._outbox.tokens) - tokens_before
        for following in self._in_flight:
            if following.step.defers_draws:
                _fill_in_constraints(following)

    def forget(self, seq: DecodeSequence) -> None:
        self.speculator.forget(seq)

    def _append_token(
        self, seq: DecodeSequence, result: StepResult, sample: int, now: float, end: EndSequence
    ) -> None:
        tokens, token = seq.tokens, seq.make_token(seq.choices[0], result, sample)
        if len(tokens) % self._block_size == 0 or self._has_states:
            seq.table.publish(len(tokens))
        tokens.append(token.id)
        seq.last_token_at = now
        self._outbox.tokens.append(token)
        if token.finish is not None:
            end(seq)


def _fill_in_constraints(output: Output) -> None:
    """These rows were launched before their last tokens were read, which their masks depend on."""
    for seq, row in zip(output.sequences, output.step.rows, strict=True):
        if row.feed is not None and not seq.has_ended():
            row.constraint = seq.constraint()
