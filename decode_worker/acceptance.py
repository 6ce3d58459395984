"""Estimates how often a proposer's draft tokens are accepted."""

from collections import deque
from collections.abc import Iterator

from worker_runtime.spec_decode.proposer import LONGEST_MATCH, Draft

_MEMORY = 64  # drafted tokens, for each estimate
_PRIOR_WEIGHT = 4
_MODEL_PRIOR = 0.7
_CONFIDENCE_BINS = 10
_RECENT_DRAFTS = 32


class AcceptanceEstimator:
    """The chance that a draft token is right, given that the tokens before it were right.

    There is one estimate for each length of n-gram match, and one for each range of a trained
    drafter's confidence. Another model's draft counts as a match of length 0.
    """

    def __init__(self) -> None:
        self._chances = [_MODEL_PRIOR, *(n / (n + 4) for n in range(1, LONGEST_MATCH + 1))]
        self._chances += [(n + 0.5) / _CONFIDENCE_BINS for n in range(_CONFIDENCE_BINS)]
        self._weights = [_PRIOR_WEIGHT] * len(self._chances)
        # The chances of the last drafts. A pessimistic start would mean that none was ever made.
        self._recent = deque([[1.0] * LONGEST_MATCH], _RECENT_DRAFTS)

    def chances(self, draft: Draft) -> Iterator[float]:
        """For each token, the chance that it and all before it are right."""
        chance = 1.0
        for kind in _kinds(draft):
            yield (chance := chance * self._chances[kind])

    def expected_surplus(self, width: int, price: float) -> float:
        """The net gain in tokens from a draft like the recent ones, if verifying one costs `price`.

        A token whose chance is below that price would not be verified, and so loses nothing.
        """
        gains = [max(0, chance - price) for each in self._recent for chance in each[:width]]
        return sum(gains) / len(self._recent)

    def observe(self, draft: Draft, right: int, then_wrong: bool) -> None:
        for kind, hit in zip(_kinds(draft), [1] * right + [0] * then_wrong, strict=False):
            weight = self._weights[kind] = min(self._weights[kind] + 1, _MEMORY)
            self._chances[kind] += (hit - self._chances[kind]) / weight
        self._recent.append(list(self.chances(draft)))


def _kinds(draft: Draft) -> list[int]:
    """Which estimate applies to each token."""
    if draft.confidences:
        bins = (int(confidence * _CONFIDENCE_BINS) for confidence in draft.confidences)
        return [LONGEST_MATCH + 1 + min(each, _CONFIDENCE_BINS - 1) for each in bins]
    return [draft.match and min(draft.match + at, LONGEST_MATCH) for at in range(len(draft.tokens))]
