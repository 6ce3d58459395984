"""A step, from when it is scheduled until its result is read."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from kv_cache.manager import CacheManager
from kv_cache.table import BlockTable
from model_engine.step import Row, Step, StepResult
from relay_protocol.messages import PromptLogprobs
from relay_protocol.requests import Token
from relay_protocol.step_time import StepWork
from worker_runtime.scheduling.sequence import Sequence

S = TypeVar("S", bound=Sequence)


@dataclass(slots=True)
class SchedulerOutput(Generic[S]):
    step: Step = field(default_factory=lambda: Step([], 0))
    sequences: list[S] = field(default_factory=list)  # one for each row
    prefill_samples: int = 0  # tokens that the prefill rows sample
    work: StepWork = field(default_factory=StepWork)
    draft_rows: int = 0  # These rows come last.
    draft_seconds: float = 0.0  # device time spent on drafting before this step
    to_release: list[list[int]] = field(default_factory=list)  # when this step ends
    # The rest is filled in when the result is read.
    started: float = 0.0
    generated: int = 0
    accepted: int = 0

    def add_chunk(self, seq: S, length: int) -> None:
        """All chunks must be added before any decode row."""
        self.add_copies(seq)
        self.work = self.work.with_chunk(seq.scheduled, length)
        row = seq.schedule_chunk(length)
        self.step.rows.append(row)
        self.step.num_extends += 1
        self.sequences.append(seq)
        self.prefill_samples += len(row.choices)

    def add_copies(self, seq: S) -> None:
        if copies := seq.table.take_copies():
            self.step.copies += copies
            self.to_release.append([source for source, _ in copies])

    def assign_states(self) -> None:
        """Give each row its state slots, once the step has all its rows."""
        for seq, row in zip(self.sequences, self.step.rows, strict=True):
            assert seq.table.states is not None
            row.state = seq.table.states.schedule(row.start, row.stop, row.own_tokens is not None)

    def chunk_results(
        self, result: StepResult, has_ended: Callable[[S], bool]
    ) -> Iterator[tuple[S, Row, PromptLogprobs | None, list[Token]]]:
        """Yield each prefill row, with its prompt logprobs and the tokens that it sampled.

        Sequences that have ended are skipped, since their rows may follow a step that failed.
        """
        end = 0
        for index, row in enumerate(self.step.rows[: self.step.num_extends]):
            seq, samples = self.sequences[index], enumerate(row.choices, end)
            end += len(row.choices)
            if has_ended(seq):
                continue
            seq.started = min(seq.started, self.started)
            scores = result.scores.get(index)
            tokens = [seq.make_token(choice, result, sample) for sample, choice in samples]
            logprobs = PromptLogprobs(seq.attempt, row.start + 1, scores) if scores else None
            yield seq, row, logprobs, tokens


class StepsInFlight(deque[SchedulerOutput[Any]]):
    """The steps that are launched and not yet read, oldest first."""

    def __init__(self, cache: CacheManager) -> None:
        self._cache = cache
        # Other ranks had decode rows in the latest step, and must wait for any chunk in this one's.
        self.peers_are_decoding = False

    def free(self, table: BlockTable) -> None:
        """Free a table's blocks as soon as no step in flight can touch them."""
        if self:
            self[-1].to_release.append(table.detach())
        else:
            self._cache.release(table.detach())

    def finish_oldest(self) -> SchedulerOutput[Any]:
        output = self.popleft()
        for blocks in output.to_release:
            self._cache.release(blocks)
        return output
