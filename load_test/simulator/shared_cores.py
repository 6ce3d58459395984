"""The cores of a simulated machine whose workers lend them to each other."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from load_test.simulator.clock import VirtualClock
from relay_protocol.views import Profile


def on_more_cores(profile: Profile, seconds: float, multiple: float) -> float:
    """The time of a step that takes `seconds` on the worker's own cores. Its base stays."""
    return seconds - max(0.0, seconds - profile.step.base) * (1 - 1 / multiple)


@dataclass(eq=False, slots=True)
class _RunningStep:
    profile: Profile
    seconds: float  # on its worker's own cores
    action: Callable[[Any], None]
    subject: object
    left: float = 1.0  # a share of the whole


class SharedCores:
    """The steps that are running divide all the cores, in proportion to their workers' ranks."""

    def __init__(self, clock: VirtualClock, ranks: int) -> None:
        """The machine has the cores of this many ranks."""
        self._clock, self._ranks = clock, ranks
        self._running: list[_RunningStep] = []
        self._multiple, self._since = 1.0, clock.now
        self._turn = 0  # A step that begins cancels the end that was foreseen before it.

    def run(
        self, profile: Profile, seconds: float, action: Callable[[Any], None], subject: object
    ) -> None:
        """Call `action` after a step that would take `seconds` on its worker's own cores."""
        self._catch_up()
        self._running.append(_RunningStep(profile, seconds, action, subject))
        self._foresee_end()

    def _duration(self, step: _RunningStep) -> float:
        return on_more_cores(step.profile, step.seconds, self._multiple)

    def _time_left(self, step: _RunningStep) -> float:
        return step.left * self._duration(step)

    def _catch_up(self) -> None:
        elapsed, self._since = self._clock.now - self._since, self._clock.now
        for step in self._running if elapsed else ():
            step.left = max(0.0, step.left - elapsed / self._duration(step))

    def _foresee_end(self) -> None:
        self._turn += 1
        if busy := sum(step.profile.tp or 1 for step in self._running):
            self._multiple = max(1.0, self._ranks / busy)
            self._running.sort(key=self._time_left)
            self._clock.after(self._time_left(self._running[0]), self._end, self._turn)

    def _end(self, turn: int) -> None:
        if turn == self._turn:
            self._catch_up()
            step = self._running.pop(0)
            self._foresee_end()
            step.action(step.subject)
