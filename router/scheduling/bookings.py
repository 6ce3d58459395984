"""The work that the routers have assigned to each worker, counted before the worker reports it."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from router.scheduling.backlog import NO_DEADLINE, Deadline, PrefillBacklog, PrefillOrder
from router.scheduling.prefix_index import HashedPrompt, PromptTree
from router.scheduling.recent import RecentPrompt, RecentPrompts
from router.scheduling.reuse import ReusePredictor
from router.workers.registry import WorkerInfo


@dataclass(slots=True)
class BookedLoad:
    """The sum of one worker's bookings."""

    requests: int = 0
    sequences: int = 0  # one for each choice of each request
    by_priority: Counter[int] = field(default_factory=Counter)  # sequences
    context: int = 0  # prompt tokens, summed over the sequences
    incoming: int = 0  # prompts that another worker is computing for this one
    incoming_context: int = 0  # their tokens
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
    tokens: int  # to compute here
    load: BookedLoad
    is_incoming: bool  # Another worker computes the prompt, or its start.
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
        self.recent, self.reuse = RecentPrompts(), ReusePredictor()
        self.released = 0  # bookings so far
        self.on_advance: Callable[[Booking], None] = lambda booking: None  # prefilled or released
        self._ranks = Counter[str]()  # by role
        self._capacity = Counter[str]()  # blocks, by role
        self._written = 0.0  # new blocks booked on any worker, as a share of all the pools

    @property
    def prefill_share(self) -> float:
        """Of all the pools' blocks."""
        return self._capacity["prefill"] / self._capacity.total()

    def add_worker(self, worker: WorkerInfo) -> None:
        self.loads[worker.index] = BookedLoad()
        self._capacity[worker.role] += worker.hello.blocks
        self._ranks[worker.role] += 1

    def remove_worker(self, worker: WorkerInfo) -> None:
        self._capacity[worker.role] -= worker.hello.blocks
        self._ranks[worker.role] -= 1

    def blocks(self, worker: WorkerInfo) -> int:
        shared = worker.groups.full * self.active.size(worker.index)
        return shared + self.loads[worker.index].private_blocks

    def churn(self, worker: WorkerInfo) -> float:
        """How fast a worker's cache turns over: 0 if it is unused, and 1 at the average rate."""
        load = self.loads[worker.index]
        return load.churn * math.exp(load.churn_at - self._written)

    def prompt_rate(self, prefill: WorkerInfo, now: float) -> float:
        """The prompts a second that a prefill worker gets, if it gets an equal share."""
        return self.recent.rate(now) * self.recent.remote_share / self._ranks[prefill.role]

    def record_new_blocks(self, worker: WorkerInfo, blocks: int) -> None:
        load = self.loads[worker.index]
        self._written += blocks / self._capacity.total()
        load.churn, load.churn_at = self.churn(worker) + blocks / worker.hello.blocks, self._written

    def record_prompt(self, prompt: RecentPrompt, prefill_seconds: float) -> None:
        self.recent.append(prompt)
        self.total_prompts += 1
        self.total_prefill_seconds += prefill_seconds

    def record_output(self, tokens: float) -> None:
        self.mean_output_tokens += (tokens - self.mean_output_tokens) / 64

    def book(
        self,
        worker: WorkerInfo,
        prompt: HashedPrompt,
        now: float,
        tokens: int,
        seconds: float,
        deadline: Deadline = NO_DEADLINE,
        is_incoming: bool = False,
    ) -> Booking:
        """The worker will compute `tokens` of the prompt, which is predicted to take `seconds`."""
        load = self.loads[worker.index]
        booking = Booking(worker, prompt, tokens, load, is_incoming)
        _count(booking, 1)
        load.prefill_tokens += tokens
        if tokens:
            load.backlog.add(booking, seconds, now, PrefillOrder.of(prompt), deadline)
        if is_incoming:
            load.incoming += 1
            load.incoming_context += prompt.length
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
            if booking.is_incoming:
                booking.load.incoming -= 1
                booking.load.incoming_context -= booking.prompt.length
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
