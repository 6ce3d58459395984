"""The prompts that a worker has yet to compute, in the order that it will compute them."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from router.scheduling.prefix_index import HashedPrompt

_MAX_LISTED = 32  # A longer backlog is priced as a whole, so that a decision's time is bounded.


class PrefillOrder(NamedTuple):
    """A prompt's class in a worker's queue. Lower values go first."""

    priority: int = 0
    is_new: bool = True  # False for a request that a fault interrupted while it was decoding

    @classmethod
    def of(cls, prompt: HashedPrompt) -> "PrefillOrder":
        return cls(prompt.priority, not prompt.generated)


class Deadline(NamedTuple):
    """Within a class, the earliest goes first."""

    at: float
    allowed: float  # the seconds from the request's arrival until then


NO_DEADLINE = Deadline(math.inf, math.inf)
_DEFAULT_ORDER = PrefillOrder()


class QueuePlace(NamedTuple):
    ahead: float  # the seconds of work that come first
    overtaken: Sequence[tuple[float, Deadline]] = ()  # each with the seconds until it would end


class _Queued(NamedTuple):
    order: PrefillOrder
    deadline: Deadline
    seconds: float


class PrefillBacklog:
    """The predicted seconds of prefill that a worker has yet to do.

    The count restarts whenever a prompt finishes, so errors in the predictions never add up.
    """

    __slots__ = ("_by_order", "_prompts", "_since", "_total")

    def __init__(self) -> None:
        self._prompts: OrderedDict[object, _Queued] = OrderedDict()
        self._by_order: dict[PrefillOrder, tuple[int, float]] = {}  # (prompts, seconds)
        self._total = 0.0
        self._since = 0.0  # when the worker started on this backlog

    def __len__(self) -> int:
        return len(self._prompts)

    def add(
        self,
        key: object,
        seconds: float,
        now: float,
        order: PrefillOrder = _DEFAULT_ORDER,
        deadline: Deadline = NO_DEADLINE,
    ) -> None:
        if not self._prompts:
            self._total, self._since = 0.0, now
        self._prompts[key] = _Queued(order, deadline, seconds)
        self._count(order, 1, seconds)

    def remove(self, key: object, now: float) -> None:
        overtook = key is not next(iter(self._prompts))
        order, _, seconds = self._prompts.pop(key)
        self._count(order, -1, -seconds)
        self._since = min(now, self._since + seconds) if overtook else now

    def remaining(self, now: float) -> float:
        """An overdue backlog grows again, up to its total, because a late worker is not idle."""
        return min(abs(self._total - (now - self._since)), self._total) if self._prompts else 0.0

    def place_of(self, order: PrefillOrder, deadline: Deadline, now: float) -> QueuePlace:
        """Where a new prompt would stand."""
        remaining = self.remaining(now)
        if deadline is NO_DEADLINE or len(self._prompts) > _MAX_LISTED:
            first = [seconds for each, (_, seconds) in self._by_order.items() if each <= order]
            is_last = len(first) == len(self._by_order)
            return QueuePlace(remaining if is_last else min(remaining, sum(first)))
        ahead, end, overtaken = 0.0, 0.0, []
        for each in sorted(self._unfinished(self._total - remaining)):
            end += each.seconds
            if (each.order, each.deadline) <= (order, deadline):
                ahead = end
            elif each.order == order and each.deadline is not NO_DEADLINE:
                overtaken.append((end, each.deadline))
        return QueuePlace(ahead, overtaken)

    def unstarted(self, now: float) -> dict[object, tuple[float, float]]:
        """Some waiting prompts, each with the seconds until it starts and until it ends."""
        listed = list(islice(self._prompts, _MAX_LISTED))
        left = self._unfinished(self._total - self.remaining(now))
        found, end = {}, 0.0
        for key, each in sorted(zip(listed, left, strict=True), key=lambda pair: pair[1][:2]):
            if key is not listed[0] and each.seconds == self._prompts[key].seconds:
                found[key] = end, end + each.seconds
            end += each.seconds
        return found

    def _unfinished(self, done: float) -> list[_Queued]:
        """The time that the worker has spent is credited to the prompts that it has had longest."""
        left = []
        for order, deadline, seconds in islice(self._prompts.values(), _MAX_LISTED):
            left.append(_Queued(order, deadline, max(0.0, seconds - done)))
            done = max(0.0, done - seconds)
        return left

    def _count(self, order: PrefillOrder, prompts: int, seconds: float) -> None:
        self._total += seconds
        count, total = self._by_order.pop(order, (0, 0.0))
        if count + prompts:
            self._by_order[order] = count + prompts, total + seconds
