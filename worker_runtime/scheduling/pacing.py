"""Fills a step with the chunks of prompts that have deadlines."""

from bisect import bisect_right
from typing import NamedTuple

from relay_protocol.step_time import MIN_CHUNK_SHARE, StepTime, StepWork
from worker_runtime.scheduling.output import S, SchedulerOutput

_MARGIN = 0.8  # A step that completes a prompt may use this share of the time to its deadline.


class Pacer(NamedTuple):
    step_time: StepTime
    block_size: int
    now: float

    def fill(self, output: SchedulerOutput[S], prompts: list[S], tokens: int) -> None:
        """Fill a step that no decoding sequence is waiting for."""
        first = prompts[0]
        fits = longest_chunk(self.step_time, output.work, first.scheduled, tokens, first.max_step)
        self.add(
            output, prompts, max(1, fits, int(tokens * MIN_CHUNK_SHARE)), tokens, first.max_step
        )

    def add(
        self, output: SchedulerOutput[S], prompts: list[S], room: int, tokens: int, seconds: float
    ) -> None:
        """Give the first prompt up to `room` tokens, and later ones what time and tokens are left.

        No later prompt may make an earlier one miss its deadline.
        """
        for seq in prompts:
            if seq is not prompts[0]:
                left = tokens - output.work.tokens
                room = longest_chunk(self.step_time, output.work, seq.scheduled, left, seconds)
                if room < min(seq.unscheduled, self.block_size):
                    return
                if seq.chunk_length(room, self.block_size) > room:  # It must take a whole image.
                    return
            output.add_chunk(seq, seq.chunk_length(room, self.block_size))
            if seq.unscheduled:
                return
            if (until := seq.deadline - self.now) > self.step_time.predict(output.work):
                seconds = min(seconds, _MARGIN * until)


def longest_chunk(
    step_time: StepTime, work: StepWork, start: int, limit: int, seconds: float
) -> int:
    """The most tokens from `start` that a step can add to `work`, and still take `seconds`."""
    lengths = range(1, limit + 1)
    return bisect_right(
        lengths, seconds, key=lambda n: step_time.predict(work.with_chunk(start, n))
    )
