"""Estimates how often a proposer's draft tokens are accepted."""

from collections.abc import Iterator

from worker_runtime.spec_decode.proposer import LONGEST_MATCH, Draft

_MEMORY = 64  # drafted tokens, for each estimate
_PRIOR_WEIGHT = 4
_MODEL_PRIOR = 0.7


class AcceptanceEstimator:
    """The chance that a draft token is right, given that the tokens before it were right.

    There is one estimate for each length of n-gram match. A model's draft counts as length 0.
    A trained drafter gets worse as it guesses further ahead, so it has one for each depth instead.
    """

    def __init__(self, by_depth: bool = False) -> None:
        self._by_depth = by_depth
        priors = (_MODEL_PRIOR if by_depth else n / (n + 4) for n in range(1, LONGEST_MATCH + 1))
        self._chances = [_MODEL_PRIOR, *priors]
        self._weights = [_PRIOR_WEIGHT] * len(self._chances)

    def chances(self, draft: Draft) -> Iterator[float]:
        """For each token, the chance that it and all before it are right."""
        chance = 1.0
        for kind in self._kinds(draft):
            yield (chance := chance * self._chances[kind])

    def observe(self, draft: Draft, right: int, then_wrong: bool) -> None:
        for kind, hit in zip(self._kinds(draft), [1] * right + [0] * then_wrong, strict=False):
            weight = self._weights[kind] = min(self._weights[kind] + 1, _MEMORY)
            self._chances[kind] += (hit - self._chances[kind]) / weight

    def _kinds(self, draft: Draft) -> list[int]:
        """Which estimate applies to each token."""
        if not (draft.match or self._by_depth):
            return [0] * len(draft.tokens)
        return [min(draft.match + at, LONGEST_MATCH) for at in range(len(draft.tokens))]
