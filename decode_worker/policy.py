"""How much prefill to mix into a step that decoding sequences are waiting for, and whose."""

import math
from functools import partial
from typing import NamedTuple, Protocol

from decode_worker.queues import DecodeSequence
from relay_protocol.step_time import StepWork
from worker_runtime.scheduling.pacing import longest_chunk
from worker_runtime.scheduling.timing import StepTimeFit

HEADROOM = 0.8  # Once the gap has used this share of its target, decodes run alone.
# If decoding alone uses up the target, each step still prefills this share of a full chunk.
_MIN_SLICE = 1 / 16
_NEGLIGIBLE = 1 / 8  # A slice under this share of the minimum counts as none.


class TokenGap(NamedTuple):
    """The time between tokens for the sequences that a step must keep on time, in seconds."""

    elapsed: float  # the longest that any of them has waited for its next token
    target: float
    always_mixed: bool


class SlicePolicy(Protocol):
    def order(self, prefilling: list[DecodeSequence]) -> list[DecodeSequence]: ...

    def slice(self, limit: int, gap: TokenGap, decodes: StepWork, start: int) -> int:
        """How many prompt tokens to mix with `decodes`, for a chunk that begins at `start`."""

    def allows(self, work: StepWork, gap: TokenGap) -> bool:
        """Whether a further chunk may grow the step to `work`."""


class FifoPolicy:
    def order(self, prefilling: list[DecodeSequence]) -> list[DecodeSequence]:
        return sorted(prefilling, key=lambda seq: (_urgency(seq), seq.order))

    def slice(self, limit: int, gap: TokenGap, decodes: StepWork, start: int) -> int:
        return limit

    def allows(self, work: StepWork, gap: TokenGap) -> bool:
        return True


class SlaiPolicy:
    """Prefills only as much as still lets every decoding sequence meet its token-gap target."""

    def __init__(self, step_time: StepTimeFit, max_prefill_tokens: int) -> None:
        self._step_time = step_time
        self._min_slice = max(1, int(max_prefill_tokens * _MIN_SLICE))

    def order(self, prefilling: list[DecodeSequence]) -> list[DecodeSequence]:
        """By deadline, or else the oldest first, so that none starves, and then the shortest."""
        oldest = min(prefilling, key=lambda seq: seq.order)
        return sorted(
            prefilling, key=lambda s: (_urgency(s), _deadline(s), s is not oldest, s.unscheduled)
        )

    def slice(self, limit: int, gap: TokenGap, decodes: StepWork, start: int) -> int:
        if gap.elapsed >= gap.target * (1 if gap.always_mixed else HEADROOM):
            return 0
        longest = partial(longest_chunk, self._step_time.model, decodes, start, limit)
        fits = longest(gap.target - gap.elapsed)
        if fits >= min(limit, self._min_slice * _NEGLIGIBLE):
            return fits
        # Deep in a long prompt, fewer tokens add as much time as the minimum does at its start.
        floor = decodes.with_chunk(start, 1).with_chunk(0, self._min_slice)
        minimum = min(longest(self._step_time.model.predict(floor)), self._min_slice)
        return fits if fits >= minimum * _NEGLIGIBLE else minimum

    def allows(self, work: StepWork, gap: TokenGap) -> bool:
        return self._step_time.model.predict(work) <= gap.target - gap.elapsed


def _urgency(seq: DecodeSequence) -> tuple[int, float]:
    """Every policy goes by priority first, and then takes interrupted sequences, shortest first."""
    return seq.priority, seq.unscheduled if seq.interrupted else math.inf


def _deadline(seq: DecodeSequence) -> float:
    """Among prompts that have deadlines, a sequence with none is a stream that must resume."""
    return -math.inf if seq.deadline == math.inf else seq.deadline
