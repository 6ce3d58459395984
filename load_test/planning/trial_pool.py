"""Runs a question's simulations on all of the machine's cores."""

import gc
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import partial
from typing import Any, Self, TypeVar

from load_test.planning.question import Question, TrialSetup
from load_test.simulator.trial import Verdict
from relay_protocol.errors import KvRelayError

T = TypeVar("T")

_MAX_PROCESSES = 8  # A search never has more trials ready at once.

OnVerdict = Callable[[TrialSetup, float, Verdict], None]


class TrialPool:
    """When its block is left, as on Ctrl-C, any thread that is waiting for a trial raises."""

    def __init__(self, question: Question, on_verdict: OnVerdict) -> None:
        self._question, self._on_verdict = question, on_verdict
        self._others = set(multiprocessing.active_children())
        processes = min(_MAX_PROCESSES, os.cpu_count() or 1)
        context = multiprocessing.get_context("spawn")
        self._executor = ProcessPoolExecutor(processes, context, _prepare_process)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error:
            for process in set(multiprocessing.active_children()) - self._others:
                process.kill()
        self._executor.shutdown()
        if isinstance(error, BrokenExecutor):
            raise KvRelayError("a simulation's process was killed, perhaps for lack of memory")

    def run_trial(self, setup: TrialSetup, rate: float) -> Verdict:
        verdict = self._executor.submit(_collected, self._question.run_trial, setup, rate).result()
        self._on_verdict(setup, rate, verdict)
        return verdict

    def map(self, work: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        return list(self._executor.map(partial(_collected, work), items))


def _prepare_process() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent process handles Ctrl-C.
    gc.disable()  # A simulation makes little garbage, and each collection visits all its objects.


def _collected(work: Callable[..., T], *arguments: Any) -> T:
    try:
        return work(*arguments)
    finally:
        gc.collect()
