"""The simulator's time."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any


class VirtualClock:
    def __init__(self) -> None:
        self.now = 0.0
        self.stamps: list[float] = []  # the moments that `stamp` has numbered
        self._events: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._order = itertools.count()

    def at(self, moment: float, action: Callable[[Any], None], subject: object) -> None:
        heapq.heappush(self._events, (moment, next(self._order), action, subject))

    def after(self, seconds: float, action: Callable[[Any], None], subject: object) -> None:
        self.at(self.now + seconds, action, subject)

    def stamp(self) -> int:
        """Number this moment. A simulated token's id is the stamp of the step that made it."""
        self.stamps.append(self.now)
        return len(self.stamps) - 1

    def run(self) -> None:
        while self._events:
            self.now, _, action, subject = heapq.heappop(self._events)
            action(subject)

    def stop(self) -> None:
        self._events.clear()
