"""How long steps and KV writes take, as linear models that a worker fits while it runs."""

from typing import NamedTuple

import numpy as np
from msgspec import Struct, structs

SLOWDOWN = 5  # a prompt's first-token target, unless one is set, over its time on an idle worker
RESUME_SECONDS = 0.5  # of recompute that a step may hold for streams which a fault has interrupted
HOPEFUL_LINK = 4e10  # bytes a second before any is measured: a lower guess might never be tested

_GUESS_SECONDS = 2e-4  # of writes at that speed, which is the weight of the guess
_MEMORY = 0.99  # the weight that an observation keeps at each later one of its kind
_LONG_MEMORY = 0.999
_PRIOR_WEIGHT = 0.002  # in observations
_REFIT_STEPS = 64
_SURPRISE = 1.5  # a step this many times off fades what is remembered, and is fitted at once
_NEWS = 1.1  # a link's speed is reported at once when it changes by this factor


class Work(NamedTuple):
    """What a step's time depends on."""

    rows: int = 0  # that decode
    context: int = 0  # tokens whose KV is read
    tokens: int = 0  # in chunks: the matrix products
    pairs: int = 0  # of query and key in chunks: attention's arithmetic

    def with_chunk(self, start: int, length: int) -> "Work":
        return Work(
            self.rows,
            self.context + start + length,
            self.tokens + length,
            self.pairs + length * (start + length // 2),
        )


class StepTime(Struct, frozen=True):
    """Seconds for a step, and for each unit of its work."""

    base: float
    per_row: float
    per_context: float
    per_token: float
    per_pair: float

    def predict(self, work: Work) -> float:
        rows, context, tokens, pairs = work
        decoding = self.base + self.per_row * rows + self.per_context * context
        return decoding + self.per_token * tokens + self.per_pair * pairs

    def arithmetic(self, start: int, stop: int) -> float:
        """What a prompt's tokens from `start` to `stop` add to the steps that they run in."""
        return (stop - start) * (self.per_token + self.per_pair * (start + stop) / 2)

    def prefill(self, start: int, stop: int, chunk: int) -> float:
        """The time of those tokens in steps of their own."""
        steps = -(-(stop - start) // chunk)
        return self.arithmetic(start, stop) + steps * (self.base + self.per_context * stop)


# What a worker assumes until it has run: after that only their proportions matter, and only where
# its steps leave a term open. The first is worked out for an 8B model on an H100, and not measured.
TYPICAL_ON_GPU = StepTime(6.7e-3, 2.9e-5, 5.8e-8, 2.7e-5, 1e-9)
TYPICAL_ON_CPU = StepTime(1e-2, 3e-4, 1e-6, 6e-4, 3e-7)


class Timing(Struct, frozen=True):
    """What a worker has measured of itself."""

    step: StepTime
    link_bytes_per_second: float  # of its KV writes, to all receivers together
    usual_step: StepTime | None = None  # over a longer time: a load's quiet end says little of it


class LinkFit:
    """Bytes over seconds of recent writes, so that large ones count for the most.

    It starts from a hopeful guess, whose weight halves at each write. So a first write that was
    small or held up does not condemn a link, and after a few the guess counts for nothing.
    """

    def __init__(self) -> None:
        self._bytes = self._seconds = 0.0
        self._guess_seconds = _GUESS_SECONDS

    @property
    def bytes_per_second(self) -> float:
        guess = self._guess_seconds
        return (self._bytes + guess * HOPEFUL_LINK) / (self._seconds + guess)

    def observe(self, size: int, seconds: float) -> bool:
        """True if the speed has changed by much."""
        if seconds <= 0:
            return False
        before = self.bytes_per_second
        # A small write is slow on any link, so only a fast one proves the past to be out of date.
        memory = 0.5 if size > _SURPRISE**2 * before * seconds else _MEMORY
        self._bytes = memory * self._bytes + size
        self._seconds = memory * self._seconds + seconds
        self._guess_seconds /= 2
        return not 1 / _NEWS < self.bytes_per_second / before < _NEWS


class StepTimeFit:
    """Least squares on the relative error of recent steps, with no negative term.

    The error is relative to the longer of the predicted and the true time, so no stalled or
    mistimed step can swamp the rest. Steps with and without prefill are forgotten separately, or
    a run of decodes would wipe out what is known of chunks.
    """

    def __init__(self, prior: StepTime) -> None:
        self.model = self.usual = prior
        self._prior = np.array(structs.astuple(prior))
        self._moments = np.zeros((2, 6, 6))  # of the prior's five terms, and the true time
        self._long_moments = np.zeros((2, 6, 6))
        self._unfitted: tuple[list[tuple[float, ...]], ...] = ([], [])
        self._until_refit = 1
        self.is_measured = False

    def observe(self, work: Work, seconds: float) -> bool:
        """True if `model` has changed."""
        if seconds <= 0:
            return False
        predicted = self.model.predict(work)
        kind = int(work.tokens > 0)
        self._unfitted[kind].append((1.0, *work, seconds, max(predicted, seconds)))
        self._until_refit -= 1
        if not 1 / _SURPRISE < predicted / seconds < _SURPRISE:
            self._moments[kind] /= 2
        elif self._until_refit > 0:
            return False
        self.refit()
        return True

    def refit(self) -> None:
        """Fit every step observed so far, of which there must be one."""
        self._take_in()
        self.model, self.usual = self._solve(self._moments), self._solve(self._long_moments)
        self._until_refit = int(min(self._moments[:, 5, 5].sum(), _REFIT_STEPS))
        self.is_measured = True

    def _take_in(self) -> None:
        for kind, unfitted in enumerate(self._unfitted):
            if unfitted:
                table = np.array(unfitted)
                samples = table[:, :6] / table[:, 6:]
                samples[:, :5] *= self._prior
                for moments, memory in (self._moments, _MEMORY), (self._long_moments, _LONG_MEMORY):
                    weights = memory ** np.arange(len(samples))[::-1]
                    moments[kind] *= memory ** len(samples)
                    moments[kind] += (samples.T * weights) @ samples
                unfitted.clear()

    def _solve(self, by_kind: np.ndarray) -> StepTime:
        """Each term's multiple of its prior, drawn lightly towards the best common multiple."""
        moments = by_kind.sum(axis=0)
        common = moments[:5, 5].sum() / moments[:5, :5].sum()
        gram = moments[:5, :5] * common**2 + _PRIOR_WEIGHT * np.eye(5)
        wanted = moments[:5, 5] * common + _PRIOR_WEIGHT
        while (fitted := np.linalg.solve(gram, wanted)).min() < 0:
            term = fitted.argmin()
            gram[term], gram[:, term], wanted[term] = 0, 0, 0
            gram[term, term] = 1
        return StepTime(*(fitted * common * self._prior).tolist())
