"""Decides whether a simulated cluster keeps up with some traffic, once its queues have settled."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec import structs

from load_test.outcomes import LatencyTargets, RequestOutcome, RunSummary, summarize
from load_test.search import allowed_misses
from load_test.simulator.simulation import Simulation
from load_test.workloads.traffic import MAX_REQUESTS, PromptSegment, SampleRequest, at_rate

TAIL_FACTOR = 1.5  # 99% of all token gaps must be within this many times their target.
# The warm-up lasts this many mean replies and first-token targets.
_REPLIES, _FIRST_TOKENS = 3, 5
_MIN_WINDOW = 1000  # requests
_HOPELESS = 0.25  # A warm-up in which this share of first tokens is late ends the trial.
_MAX_GROWTH = 0.03  # seconds of wait for a first token, in each second of the run
_LAST_GAPS = 16  # The window's last requests are judged by at least this many tokens.


class Verdict(NamedTuple):
    holds: bool
    summary: RunSummary | None = None  # of the window, unless it had too many misses to finish


class Window(NamedTuple):
    """Traffic at one rate. Its first `warm_up` requests only fill the batches and the caches."""

    requests: list[SampleRequest]
    warm_up: int

    @staticmethod
    def size(rate: float, seconds: float) -> int:
        """The requests that a warm-up of `seconds` needs, with a window of half as long."""
        return round(rate * seconds + max(rate * seconds / 2, _MIN_WINDOW))

    @classmethod
    def of(
        cls, traffic: list[SampleRequest], rate: float, seconds: float, min_requests: int = 0
    ) -> "Window":
        """`seconds` is from `settling_seconds`. Traffic that is too short is played again."""
        count = min(MAX_REQUESTS, max(min_requests, cls.size(rate, seconds)))
        requests = at_rate(list(itertools.islice(_repeated(traffic), count)), rate)
        return cls(requests, min(round(rate * seconds), 2 * count // 3))


def settling_seconds(traffic: list[SampleRequest], targets: LatencyTargets, gap: float) -> float:
    """How long a cluster takes to fill, if its token gaps last `gap` seconds."""
    sample = traffic[:: max(1, len(traffic) // 200)]
    reply = gap * sum(each.output_tokens for each in sample) / len(sample)
    first_token = sum(targets.ttft(each.prompt_tokens) for each in sample) / len(sample)
    return max(_REPLIES * reply, _FIRST_TOKENS * first_token)


class Trial:
    """It stops as soon as too many have missed, and does not wait for the last replies to end."""

    def __init__(self, simulation: Simulation, window: Window, targets: LatencyTargets) -> None:
        self._simulation, self._clock = simulation, simulation.clock
        self._window, self._targets = window, targets
        self._allowed = allowed_misses(len(window.requests) - window.warm_up)
        self._judged: set[int] = set()  # These two hold the ids of the window's outcomes.
        self._missed: set[int] = set()
        self._late_in_warm_up, self._is_lost = 0, False
        self._last_deadline = 0.0

    def run(self) -> Verdict:
        simulation, targets = self._simulation, self._targets
        simulation.on_arrival, simulation.on_end = self._watch, self._judge
        outcomes = simulation.run(self._window.requests)[self._window.warm_up :]
        if self._is_lost:
            return Verdict(False)
        summary = summarize(outcomes, targets)
        misses = sum(not targets.met_by(each) or id(each) in self._missed for each in outcomes)
        has_short_tail = (summary.itl_ms.p99 or 0) <= 1000 * TAIL_FACTOR * targets.itl
        is_steady = not self._is_falling_behind()
        return Verdict(misses <= self._allowed and has_short_tail and is_steady, summary)

    def _is_falling_behind(self) -> bool:
        """Under a loose first-token target, a queue can grow for the whole run and miss nothing."""
        served = [
            (x.due, x.first_token - x.due) for x in self._simulation.outcomes if x.first_token
        ]
        if len(served) < _MIN_WINDOW:
            return False
        first, middle, last = (np.median(part, axis=0) for part in np.array_split(served, 3))
        elapsed, growth = last - first
        return bool(first[1] < middle[1] < last[1] and growth > _MAX_GROWTH * elapsed)

    def _watch(self, outcome: RequestOutcome) -> None:
        arrived = len(self._simulation.outcomes)
        deadline = outcome.due + self._targets.ttft(outcome.prompt_tokens)
        self._clock.at(deadline, self._check_first_token, outcome)
        if arrived > self._window.warm_up:
            self._judged.add(id(outcome))
            self._last_deadline = max(self._last_deadline, deadline)
        if arrived == len(self._window.requests):
            self._clock.at(
                self._last_deadline + _LAST_GAPS * self._targets.itl, self._wind_up, None
            )

    def _check_first_token(self, outcome: RequestOutcome) -> None:
        if outcome.first_token is not None:
            return
        if id(outcome) in self._judged:
            self._record_miss(outcome)
            return
        self._late_in_warm_up += 1
        least = max(2 * self._allowed, _HOPELESS * len(self._simulation.outcomes))
        if self._late_in_warm_up > least:
            self._give_up()

    def _judge(self, outcome: RequestOutcome) -> None:
        if id(outcome) in self._judged and not self._targets.met_by(outcome):
            self._record_miss(outcome)

    def _record_miss(self, outcome: RequestOutcome) -> None:
        self._missed.add(id(outcome))
        if len(self._missed) > self._allowed:
            self._give_up()

    def _give_up(self) -> None:
        self._is_lost = True
        self._clock.stop()

    def _wind_up(self, _: None) -> None:
        for worker in self._simulation.workers.values():
            worker.report_every_token()
        self._clock.after(2 * self._targets.itl, lambda _: self._clock.stop(), None)


def _repeated(traffic: list[SampleRequest]) -> Iterator[SampleRequest]:
    """The traffic over and over. No round shares a prefix with another."""
    yield from traffic
    period = traffic[-1].at * len(traffic) / (len(traffic) - 1) if traffic[-1].at else 1.0
    ids = [segment.id for each in traffic for segment in each.segments]
    ids += [each.reply_id for each in traffic if each.reply_id is not None]
    span = max(ids) - min(ids) + 1
    for turn in itertools.count(1):
        for each in traffic:
            segments = tuple(PromptSegment(x.id + turn * span, x.tokens) for x in each.segments)
            reply = None if each.reply_id is None else each.reply_id + turn * span
            yield structs.replace(
                each, at=each.at + turn * period, segments=segments, reply_id=reply
            )
