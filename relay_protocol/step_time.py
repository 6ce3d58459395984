"""How long a step takes, as a linear model that a worker fits while it runs."""

from typing import NamedTuple

import numpy as np
from msgspec import Struct

_MEMORY = 0.98  # the weight that an observation keeps at each later one of its kind


class Work(NamedTuple):
    """What a step's time depends on."""

    tokens: int = 0  # computed: the matrix products
    context: int = 0  # tokens whose KV is read
    pairs: int = 0  # query-key pairs in extend rows: attention's arithmetic

    def with_chunk(self, start: int, length: int) -> "Work":
        return Work(
            self.tokens + length,
            self.context + start + length,
            self.pairs + length * (start + length // 2),
        )


class StepTime(Struct, frozen=True):
    """Seconds for a step, and for each unit of its work."""

    base: float = 0.0
    per_token: float = 0.0
    per_context: float = 0.0
    per_pair: float = 0.0

    def predict(self, work: Work) -> float:
        return (
            self.base
            + self.per_token * work.tokens
            + self.per_context * work.context
            + self.per_pair * work.pairs
        )


class StepTimeFit:
    """Least squares over recent steps, with no negative term.

    Steps with and without prefill are forgotten separately, or a long run of decodes would wipe
    out all that is known about chunks.
    """

    def __init__(self) -> None:
        self._moments = np.zeros((2, 5, 5))  # of (1, *work, seconds), for each kind of step

    def observe(self, work: Work, seconds: float) -> None:
        sample = np.array((1.0, *work, seconds))
        moments = self._moments[int(work.pairs > 0)]
        moments *= _MEMORY
        moments += sample[:, None] * sample

    def solve(self) -> StepTime:
        moments = self._moments.sum(axis=0)
        scale = np.sqrt(moments.diagonal()[:4])
        terms = np.zeros(4)
        kept = np.flatnonzero(scale)
        while kept.size:
            gram = moments[np.ix_(kept, kept)] / np.outer(scale[kept], scale[kept])
            ridge = 1e-6 * np.eye(kept.size)  # steps that are all alike leave it singular
            fitted = np.linalg.solve(gram + ridge, moments[kept, 4] / scale[kept])
            if fitted.min() >= 0:
                terms[kept] = fitted / scale[kept]
                break
            kept = np.delete(kept, fitted.argmin())
        return StepTime(*terms.tolist())
