"""What became of each call, and the figures that a run comes down to."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec import UNSET, Struct, UnsetType

from relay_protocol.step_time import SLOWDOWN

_STALL = 10  # times the gap target, for any one gap


@dataclass(slots=True)
class Outcome:
    """Times are seconds into the run."""

    due: float  # when it was scheduled, however late it left
    prompt_tokens: int
    cached_tokens: int = 0
    output_tokens: int = 0
    first_token: float | None = None
    last_token: float = 0.0
    gaps: "array[float]" = field(default_factory=lambda: array("f"))  # the handoff's included
    path: str | None = None  # where the server gives a receipt
    queued: float | None = None  # seconds before a worker began the prompt, by that receipt
    error: str | None = None
    refused: bool = False  # the error is one that the same request would get at any rate

    def deliver(self, now: float, tokens: int = 1) -> None:
        if self.first_token is None:
            self.first_token = now
        else:
            self.gaps.append(now - self.last_token)
        if tokens > 1:
            self.gaps.extend([0.0] * (tokens - 1))
        self.last_token = now
        self.output_tokens += tokens


class Targets(NamedTuple):
    """In seconds. A request meets them by its first token and its mean gap, if it never stalls."""

    first_token: Callable[[int], float]  # for a prompt of this many tokens
    gap: float

    @classmethod
    def of(
        cls, ttft_ms: float | None, itl_ms: float, unloaded: Callable[[int], float]
    ) -> "Targets":
        """`unloaded` is a prompt's first-token time on an idle cluster that has none of it."""
        if ttft_ms is None:
            return cls(lambda tokens: SLOWDOWN * unloaded(tokens), itl_ms / 1000)
        return cls(lambda tokens: ttft_ms / 1000, itl_ms / 1000)

    def met_by(self, outcome: Outcome) -> bool:
        """So far, if it is still running."""
        return self.miss(outcome) is None

    def miss(self, outcome: Outcome) -> str | None:
        """How it missed them, in words that fit every request which missed in that way."""
        first = outcome.first_token
        if outcome.error is not None:
            return outcome.error
        if first is None or first - outcome.due > self.first_token(outcome.prompt_tokens):
            return "the first token comes later than --ttft-target"
        if outcome.last_token - first > self.gap * (outcome.output_tokens - 1):
            return "tokens come further apart than --itl-target"
        if max(outcome.gaps, default=0) > self.gap * _STALL:
            return f"one gap lasts over {_STALL} times --itl-target"
        return None

    def commonest_miss(self, outcomes: Iterable[Outcome]) -> str | None:
        misses = Counter(filter(None, map(self.miss, outcomes)))
        return misses.most_common(1)[0][0] if misses else None


class Spread(Struct, frozen=True):
    """In milliseconds. All are None if there was nothing to measure."""

    mean: float | None = None
    p50: float | None = None
    p90: float | None = None
    p99: float | None = None

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Spread":
        if not seconds:
            return cls()
        ms = 1000 * np.asarray(seconds, np.float64)
        return cls(*np.round([ms.mean(), *np.percentile(ms, [50, 90, 99])], 3).tolist())


class Summary(Struct, frozen=True, kw_only=True):
    requests: int
    completed: int
    seconds: float  # from the first call to the last token
    requests_per_second: float
    output_tokens_per_second: float
    within_target: float  # the share of all requests
    goodput: float  # requests a second that met both targets
    cache_hit_rate: float  # prompt tokens computed nowhere, over all prompt tokens
    ttft_ms: Spread
    itl_ms: Spread
    handoff_gap_ms: Spread  # between a remote request's first two tokens
    paths: dict[str, int]
    errors: dict[str, int]
    queue_ms: Spread | UnsetType = UNSET  # the part of `ttft_ms` spent waiting, if receipts say


def summarize(outcomes: list[Outcome], targets: Targets) -> Summary:
    done = [outcome for outcome in outcomes if outcome.error is None]
    seconds = max(max(outcome.due, outcome.last_token) for outcome in outcomes)
    met, per_second = sum(map(targets.met_by, outcomes)), 1 / seconds if seconds else 0.0
    gaps = array("f")
    for outcome in done:
        gaps += outcome.gaps
    prompt_tokens = sum(outcome.prompt_tokens for outcome in done)
    queued = [outcome.queued for outcome in done if outcome.queued is not None]
    return Summary(
        requests=len(outcomes),
        completed=len(done),
        seconds=seconds,
        requests_per_second=len(done) * per_second,
        output_tokens_per_second=sum(outcome.output_tokens for outcome in done) * per_second,
        within_target=met / len(outcomes),
        goodput=met * per_second,
        cache_hit_rate=sum(outcome.cached_tokens for outcome in done) / max(prompt_tokens, 1),
        ttft_ms=Spread.of([o.first_token - o.due for o in done if o.first_token is not None]),
        itl_ms=Spread.of(gaps),
        handoff_gap_ms=Spread.of([o.gaps[0] for o in done if o.path == "remote" and o.gaps]),
        paths=dict(Counter(outcome.path for outcome in done if outcome.path is not None)),
        errors=dict(Counter(outcome.error for outcome in outcomes if outcome.error is not None)),
        queue_ms=Spread.of(queued) if queued else UNSET,
    )
