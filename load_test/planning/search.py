"""Simulates the deployments that the estimates favour, to answer either question of a plan."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, zip_longest
from typing import NamedTuple, TypeVar

from load_test.outcomes import RunSummary
from load_test.planning.deployments import Deployment
from load_test.planning.estimates import Estimate, Estimator
from load_test.planning.question import Question, TrialSetup
from load_test.search import highest_rate
from load_test.simulator.trial import Verdict

A = TypeVar("A")
B = TypeVar("B")

PRECISION, _STRIDE = 0.05, 1.1
_USUAL_SHARE = 0.95  # of its estimate, which is where the search for a deployment's rate begins
# As many finalists are simulated as have this many requests in one trial each, within these bounds.
_FINALIST_REQUESTS, _MIN_FINALISTS, _MAX_FINALISTS = 14_000, 4, 8
_MAX_SIZES = 4  # that are simulated of each kind, in the search for the fewest GPUs

RunTrial = Callable[[TrialSetup, float], Verdict]  # at a rate. Several threads call it at once.


class Result(NamedTuple):
    deployment: Deployment
    rate: float  # the highest that it sustains, in requests a second
    estimate: float
    summary: RunSummary | None  # at that rate


class Search:
    def __init__(self, question: Question, run_trial: RunTrial) -> None:
        self._question, self._run_trial = question, run_trial
        self._estimator = Estimator(question)

    def most_traffic(self, gpus: int) -> list[Result]:
        """From the fastest. There are two splits for each deployment with none."""
        ranked = [each for each in self._estimator.ranked(gpus) if each.rate]
        if not ranked:  # Averages may misjudge a target that only some prompts can meet.
            relaxed = Estimator(self._question, ttft=math.inf).ranked(gpus)
            ranked = [Estimate(rate / 2, each) for rate, each in relaxed[:2] if rate]
        if not ranked:
            return []
        splits, others = ([x for x in ranked if x.deployment.is_split == y] for y in (True, False))
        turns = filter(None, chain(*zip_longest(splits[::2], others, splits[1::2])))
        question, (rate, first) = self._question, ranked[0]
        size = max(question.min_requests, question.trial_setup(first, rate).requests(rate))
        count = min(_MAX_FINALISTS, max(_MIN_FINALISTS, _FINALIST_REQUESTS // size))
        results = _all_at_once(self._measure, list(turns)[:count])
        return sorted(results, key=lambda each: (-each.rate, each.deployment.gpus))

    def fewest_gpus(self, rate: float) -> list[Result]:
        """Those that sustain the rate come first, from the smallest."""
        results = chain(*_all_at_once(partial(self._approach, rate), [True, False]))
        return sorted(results, key=lambda x: (x.rate < rate, x.deployment.gpus, -x.rate))

    def _approach(self, rate: float, is_split: bool) -> list[Result]:
        """Each simulation shows how far off the estimates are, and so which size to try next."""
        results: dict[Deployment, Result] = {}
        share = _USUAL_SHARE
        while share and len(results) < _MAX_SIZES:
            smallest = self._estimator.smallest(rate / share, is_split)
            if smallest is None or smallest.deployment in results:
                break
            results[smallest.deployment] = result = self._measure(smallest)
            share = result.rate / result.estimate
        return list(results.values())

    def _measure(self, candidate: Estimate) -> Result:
        guess, verdicts = _USUAL_SHARE * candidate.rate, dict[float, Verdict]()
        setup = self._question.trial_setup(candidate.deployment, guess)

        def holds(rate: float) -> bool:
            if rate > guess / 8:  # A slower trial would take long, and show no more.
                verdicts[rate] = self._run_trial(setup, rate)
            return rate in verdicts and verdicts[rate].holds

        rate = highest_rate(holds, guess, PRECISION, _STRIDE)
        summary = verdicts[rate].summary if rate else None
        return Result(candidate.deployment, rate, candidate.rate, summary)


def _all_at_once(work: Callable[[A], B], items: list[A]) -> list[B]:
    """It does not wait for the threads if it is interrupted."""
    threads = ThreadPoolExecutor(len(items))
    try:
        return list(threads.map(work, items))
    finally:
        threads.shutdown(wait=False)
