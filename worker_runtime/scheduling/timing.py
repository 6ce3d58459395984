"""Fits a worker's step times and link bandwidths, at start-up and while it serves."""

from collections.abc import Callable
from copy import deepcopy

import numpy as np
from msgspec import structs

from kv_cache.hashes import blocks_for
from kv_cache.state_table import RowState
from model_engine.step import Row, Step
from relay_protocol.messages import Hello
from relay_protocol.requests import SamplingParams
from relay_protocol.step_time import OPTIMISTIC_BANDWIDTH, StepTime, StepWork

_MEMORY, _LONG_MEMORY = 0.99, 0.999  # the weight that an observation keeps at each later one
_PRIOR_WEIGHT = 0.002  # in observations
_REFIT_STEPS = 64
_SURPRISE = 1.5  # A step that is off by this factor halves the past's weight, and causes a refit.
_GUESS_SECONDS = 2e-4  # The initial guess at a bandwidth weighs as much as a write this long.
_REPORTED_CHANGE = 1.1  # A bandwidth that changes by this factor is reported at once.

_CALIBRATION_SAMPLING = SamplingParams(max_tokens=1, temperature=1.0)
_TRIES = 2  # The first step of each size also allocates its buffers.
_GROWTH = 4  # from one chunk's length to the next
_LONG_ENOUGH = 3  # A chunk that takes this many times one decode shows what a token costs.
_ROWS = 8
_PASSES = 3  # The fit discounts a surprising step, and every step is surprising the first time.


class BandwidthFit:
    """The bytes of recent writes divided by their seconds, so that large writes count most.

    It starts from an optimistic guess, whose weight halves at each write. So one small or delayed
    write does not make a new link look slow.
    """

    def __init__(self) -> None:
        self._bytes = self._seconds = 0.0
        self._guess_seconds = _GUESS_SECONDS

    @property
    def bytes_per_second(self) -> float:
        guess = self._guess_seconds
        return (self._bytes + guess * OPTIMISTIC_BANDWIDTH) / (self._seconds + guess)

    def observe(self, size: int, seconds: float) -> bool:
        """True means that the estimate has changed enough to report."""
        if seconds <= 0:
            return False
        before = self.bytes_per_second
        # A small write is slow on any link, so only a fast write shows that the past is stale.
        memory = 0.5 if size > _SURPRISE**2 * before * seconds else _MEMORY
        self._bytes = memory * self._bytes + size
        self._seconds = memory * self._seconds + seconds
        self._guess_seconds /= 2
        return not 1 / _REPORTED_CHANGE < self.bytes_per_second / before < _REPORTED_CHANGE


class StepTimeFit:
    """A non-negative least-squares fit to the relative errors of recent steps.

    The error is relative to the longer of the predicted and the true time, so one stalled step
    cannot outweigh the rest. Steps with and without prefill are forgotten separately. Otherwise a
    long run of decode steps would erase what is known about prefill.
    """

    def __init__(self, prior: StepTime) -> None:
        self.model = self.usual = prior
        self._prior = np.array(structs.astuple(prior))
        self._moments = np.zeros((2, 6, 6))  # of the prior's five terms, and the true time
        self._long_moments = np.zeros((2, 6, 6))
        self._unfitted: tuple[list[tuple[float, ...]], ...] = ([], [])
        self._until_refit = 1
        self.is_measured = False

    def observe(self, work: StepWork, seconds: float) -> bool:
        """True means that `model` has changed."""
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
        """At least one step must have been observed."""
        self._accumulate()
        self.model, self.usual = self._solve(self._moments), self._solve(self._long_moments)
        self._until_refit = int(min(self._moments[:, 5, 5].sum(), _REFIT_STEPS))
        self.is_measured = True

    def _accumulate(self) -> None:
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
        """Fit each term as a multiple of its prior, with a weak pull towards a common multiple."""
        moments = by_kind.sum(axis=0)
        common = moments[:5, 5].sum() / moments[:5, :5].sum()
        gram = moments[:5, :5] * common**2 + _PRIOR_WEIGHT * np.eye(5)
        wanted = moments[:5, 5] * common + _PRIOR_WEIGHT
        while (fitted := np.linalg.solve(gram, wanted)).min() < 0:
            term = fitted.argmin()
            gram[term], gram[:, term], wanted[term] = 0, 0, 0
            gram[term, term] = 1
        return StepTime(*(fitted * common * self._prior).tolist())


class OwnCoresFit:
    """The step time that a worker would have on its own cores, if it borrows its neighbours'.

    More cores divide a step's work. They do little for its base, which is reading the weights.
    """

    def __init__(self, plain: StepTimeFit) -> None:
        """`plain` ignores the cores, so it is right until the worker first borrows one."""
        self._plain = plain
        self._fit: StepTimeFit | None = None
        self.core_multiple = 1.0  # the most cores that a step has had, over the worker's own

    @property
    def model(self) -> StepTime | None:
        return self._fit.usual if self._fit and self._fit.is_measured else None

    def observe(self, work: StepWork, seconds: float, core_multiple: float) -> None:
        self.core_multiple = max(self.core_multiple, core_multiple)
        if self.core_multiple > 1:
            self._fit = self._fit or deepcopy(self._plain)
            self._fit.observe(StepWork._make(each / core_multiple for each in work), seconds)


def calibrate(fit: StepTimeFit, hello: Hello, seconds_for: Callable[[Step], float]) -> None:
    """Fit the step-time model to one decode, to growing chunks, and to a batch of decodes.

    The steps write to the first blocks of the pool, so this must run before any is in use.
    """
    size, limits = hello.format.block_size, hello.limits
    timed: list[tuple[StepWork, float]] = []

    def row(start: int, stop: int, slot: int = 0) -> Row:
        entries = range(blocks_for(stop, size) * len(hello.format.windows))
        blocks, state = [entry % hello.blocks for entry in entries], RowState(None, [(stop, slot)])
        return Row([0] * stop, start, stop, blocks, stop, _CALIBRATION_SAMPLING, (0,), state=state)

    def measure(step: Step) -> float:
        seconds = min(seconds_for(step) for _ in range(_TRIES))
        timed.append((step.work, seconds))
        return seconds

    alone = measure(Step([row(0, 1)], 0))
    length, longest = 1, min(limits.max_prefill_tokens, hello.max_context)
    while length < longest:
        length = min(longest, max(size, length * _GROWTH))
        if measure(Step([row(0, length)], 1)) > _LONG_ENOUGH * alone:
            break
    rows = min(_ROWS, limits.max_batch_size)
    measure(Step([row(length - 1, length, slot) for slot in range(rows)], 0))
    for work, seconds in timed * _PASSES:
        fit.observe(work, seconds)
        fit.refit()
