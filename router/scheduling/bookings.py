"""The work that the routers have assigned to each worker, counted before the worker reports it."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from router.scheduling.prefix_index import HashedPrompt, PromptTree
from router.workers.registry import WorkerInfo


class PrefillOrder(NamedTuple):
    """A prompt's place in a worker's queue. Lower values go first."""

    priority: int = 0
    is_new: bool = True  # False for a request that a fault interrupted while it was decoding

    @classmethod
    def of(cls, prompt: HashedPrompt) -> "PrefillOrder":
        return cls(prompt.priority, not prompt.generated)


_DEFAULT_ORDER = PrefillOrder()


class PrefillBacklog:
    """The predicted seconds of prefill that a worker has yet to do.

    The count restarts whenever a prompt finishes, so errors in the predictions never add up.
    """

    __slots__ = ("_by_order", "_prompts", "_since", "_total")

    def __init__(self) -> None:
        self._prompts: OrderedDict[object, tuple[float, PrefillOrder]] = OrderedDict()
        self._by_order: dict[PrefillOrder, tuple[int, float]] = {}  # (prompts, seconds)
        self._total = 0.0
        self._since = 0.0  # when the worker started on this backlog

    def __len__(self) -> int:
        return len(self._prompts)

    def add(
        self, key: object, seconds: float, now: float, order: PrefillOrder = _DEFAULT_ORDER
    ) -> None:
        if not self._prompts:
            self._total, self._since = 0.0, now
        self._prompts[key] = seconds, order
        self._count(order, 1, seconds)

    def remove(self, key: object, now: float) -> None:
        overtook = key is not next(iter(self._prompts))
        seconds, order = self._prompts.pop(key)
        self._count(order, -1, -seconds)
        self._since = min(now, self._since + seconds) if overtook else now

    def remaining(self, now: float) -> float:
        """An overdue backlog grows again, up to its total, because a late worker is not idle."""
        return min(abs(self._total - (now - self._since)), self._total) if self._prompts else 0.0

    def ahead_of(self, order: PrefillOrder, now: float) -> float:
        """The remaining seconds that a new prompt with this order would have to wait for."""
        ahead = [seconds for each, (_, seconds) in self._by_order.items() if each <= order]
        remaining = self.remaining(now)
        return remaining if len(ahead) == len(self._by_order) else min(remaining, sum(ahead))

    def _count(self, order: PrefillOrder, prompts: int, seconds: float) -> None:
        self._total += seconds
        count, total = self._by_order.pop(order, (0, 0.0))
        if count + prompts:
            self._by_order[order] = count + prompts, total + seconds


@dataclass(slots=True)
class BookedLoad:
    """The sum of one worker's bookings."""

    requests: int = 0
    sequences: int = 0  # one for each choice of each request
    by_priority: Counter[int] = field(default_factory=Counter)  # sequences
    context: int = 0  # prompt tokens, summed over the sequences
    incoming: int = 0  # prompts that another worker is computing for this one
    prefill_tokens: int = 0  # tokens that this worker has yet to compute
    backlog: PrefillBacklog = field(default_factory=PrefillBacklog)
    private_blocks: int = 0  # Prompts' last blocks cannot be shared, and their windows seldom are.
    churn: float = 0.0  # see `Bookings.churn`
    churn_at: float = 0.0

    def sequences_up_to(self, priority: int) -> int:
        """The number of sequences that are at least as urgent as `priority`."""
        return sum([count for each, count in self.by_priority.items() if each <= priority])


@dataclass(slots=True, eq=False)
class Booking:
    """One request's claim on one worker."""

    worker: WorkerInfo
    prompt: HashedPrompt
    tokens: int  # to compute here, or 0 if another worker computes the prompt
    load: BookedLoad
    is_prefilled: bool = False
    is_released: bool = False

    @property
    def is_paged(self) -> bool:
        """A paged prompt takes only a part of the pool, and shares none of that."""
        return self.worker.hello.pages(self.prompt.length)


class Bookings:
    def __init__(self) -> None:
        self.loads: dict[int, BookedLoad] = {}  # by worker index
        self.active = PromptTree()  # every booked prompt
        # A prompt counts as cached until its worker reports it, so that a burst goes to one worker.
        self.pending = PromptTree()
        self.mean_output_tokens = 256.0  # a moving average over the choices that have ended
        self.total_prompts, self.total_prefill_seconds = 0, 0.0
        self.released = 0  # bookings so far
        self.on_advance: Callable[[Booking], None] = lambda booking: None  # prefilled or released
        self._capacity = 0  # blocks in all pools
        self._written = 0.0  # new blocks booked on any worker, in units of `_capacity`

    def add_worker(self, worker: WorkerInfo) -> None:
        self.loads[worker.index] = BookedLoad()
        self._capacity += worker.hello.blocks

    def remove_worker(self, worker: WorkerInfo) -> None:
        self._capacity -= worker.hello.blocks

    def blocks(self, worker: WorkerInfo) -> int:
        shared = worker.groups.full * self.active.size(worker.index)
        return shared + self.loads[worker.index].private_blocks

    def churn(self, worker: WorkerInfo) -> float:
        """How fast a worker's cache turns over: 0 if it is unused, and 1 at the average rate."""
        load = self.loads[worker.index]
        return load.churn * math.exp(load.churn_at - self._written)

    def record_new_blocks(self, worker: WorkerInfo, blocks: int) -> None:
        load = self.loads[worker.index]
        self._written += blocks / self._capacity
        load.churn, load.churn_at = self.churn(worker) + blocks / worker.hello.blocks, self._written

    def record_prompt(self, prefill_seconds: float) -> None:
        self.total_prompts += 1
        self.total_prefill_seconds += prefill_seconds

    def record_output(self, tokens: float) -> None:
        self.mean_output_tokens += (tokens - self.mean_output_tokens) / 64

    def book(
        self, worker: WorkerInfo, prompt: HashedPrompt, now: float, tokens: int, seconds: float
    ) -> Booking:
        """The worker will compute `tokens` of the prompt, which is predicted to take `seconds`."""
        load = self.loads[worker.index]
        booking = Booking(worker, prompt, tokens, load)
        _count(booking, 1)
        load.prefill_tokens += tokens
        if tokens:
            load.backlog.add(booking, seconds, now, PrefillOrder.of(prompt))
        else:
            load.incoming += 1
        if not booking.is_paged:
            self.active.add(worker.index, prompt.hashes)
        self.pending.add(worker.index, prompt.hashes)
        return booking

    def mark_prefilled(self, booking: Booking, now: float) -> None:
        """The worker now has the prompt's KV. This and `release` may repeat, in any order."""
        if not booking.is_prefilled:
            booking.is_prefilled = True
            booking.load.prefill_tokens -= booking.tokens
            if booking.tokens:
                booking.load.backlog.remove(booking, now)
            else:
                booking.load.incoming -= 1
            self.pending.remove(booking.worker.index, booking.prompt.hashes)
            self.on_advance(booking)

    def release(self, booking: Booking, now: float) -> None:
        if not booking.is_released:
            self.mark_prefilled(booking, now)
            booking.is_released = True
            self.released += 1
            _count(booking, -1)
            if not booking.is_paged:
                self.active.remove(booking.worker.index, booking.prompt.hashes)
            self.on_advance(booking)


def _count(booking: Booking, sign: int) -> None:
    load, prompt, groups = booking.load, booking.prompt, booking.worker.groups
    load.requests += sign
    load.sequences += sign * prompt.choices
    load.context += sign * prompt.choices * prompt.length
    if booking.is_paged:
        load.private_blocks += sign * booking.worker.blocks_when_paged(prompt.blocks)
    else:
        load.private_blocks += sign * (
            groups.held(prompt.blocks) - groups.full * len(prompt.hashes)
        )
    load.by_priority[prompt.priority] += sign * prompt.choices
    if not load.by_priority[prompt.priority]:
        del load.by_priority[prompt.priority]
