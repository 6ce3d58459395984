"""Estimates the highest rate that some workers sustain, from averages and queueing theory.

It takes a few milliseconds, where a simulation takes seconds. The live planner chooses a split by
it, and `kvrelay plan` chooses which shapes to simulate.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from relay_protocol.step_time import StepWork

_CLASSES = 20  # Prompts are sorted by their uncached length into this many equal classes.
_ALLOWED_MISSES = 0.1
_FULLEST = 0.92  # A batch, a pool or a mean gap varies, so on average it stays under this share.
_HALVINGS = 9  # in each search

Capacity = Callable[[int], float]  # as `RoleModel.capacity`


class Prompt(NamedTuple):
    new: float  # tokens that must be computed
    cached: float
    target: float  # seconds to the first token


class Traffic(NamedTuple):
    prompts: list[Prompt]  # the mean of each class, from the shortest
    steps: float  # decode steps in a mean reply
    context: float  # that a mean decode row reads
    gap: float  # the target, in seconds

    @classmethod
    def of(cls, prompts: Iterable[Prompt], steps: float, context: float, gap: float) -> "Traffic":
        ordered = sorted(prompts)
        count = min(_CLASSES, len(ordered))
        ends = [len(ordered) * number // count for number in range(count + 1)]
        classes = map(ordered.__getitem__, map(slice, ends, ends[1:]))
        means = [Prompt(*map(fmean, zip(*each, strict=True))) for each in classes]
        return cls(means, steps, context, gap)


class RankPool(NamedTuple):
    """The data-parallel ranks of one role, which are all alike."""

    ranks: int
    step_seconds: Callable[[Sequence[StepWork]], float]  # given the work of each rank in lockstep
    max_rows: float  # that fit a rank's batch and its KV pool
    max_chunk: int
    in_lockstep: int = 1  # ranks that run each step together


class RoleModel:
    """The workers of one role, under some traffic."""

    def __init__(self, pool: RankPool, traffic: Traffic, decodes: bool) -> None:
        self._pool, self._traffic, self._decodes = pool, traffic, decodes
        self._known: dict[int, float] = {}

    def capacity(self, local: int) -> float:
        """The requests a second that it sustains, if decode computes this many shortest classes."""
        if local not in self._known:
            classes = self._traffic.prompts
            own = classes[:local] if self._decodes else classes[local:]
            self._known[local] = _Steady(self._pool, self._traffic, own, self._decodes).capacity()
        return self._known[local]


def split_capacity(prefill: Capacity | None, decode: Capacity, traffic: Traffic) -> float:
    """The more prompts are local, the more prefill sustains and the less decode does."""
    cuts = range(len(traffic.prompts) + 1)
    if prefill is None:
        return decode(cuts[-1])
    crossing = bisect_left(cuts, True, key=lambda local: prefill(local) >= decode(local))
    return max(min(prefill(local), decode(local)) for local in {max(0, crossing - 1), crossing})


class _Steady:
    """A role at a steady rate, at which each step has its mean number of rows and of prompts."""

    def __init__(
        self, pool: RankPool, traffic: Traffic, prompts: list[Prompt], decodes: bool
    ) -> None:
        self._pool, self._traffic, self._prompts, self._decodes = pool, traffic, prompts, decodes
        self._share = len(prompts) / len(traffic.prompts)  # of all requests
        self._new = fmean(each.new for each in prompts) if prompts else 0.0
        pairs = sum(each.new * (each.cached + each.new / 2) for each in prompts)
        self._depth = pairs / (self._new * len(prompts)) if prompts else 0.0  # of a mean token

    def capacity(self) -> float:
        pool, traffic = self._pool, self._traffic
        ceilings = [pool.max_rows / (traffic.steps * self._step(1, 0))] if self._decodes else []
        if self._prompts:
            tokens = pool.max_chunk / self._step(0, pool.max_chunk)
            ceilings.append(tokens / (self._new * self._share))
        return pool.ranks * _largest(self._sustains, min(ceilings)) if ceilings else math.inf

    def _sustains(self, rate: float) -> bool:
        """`rate` is one rank's share of all the requests."""
        traffic, step = self._traffic, 0.0
        for _ in range(4 * _HALVINGS):  # Longer steps hold more rows, which makes them longer.
            rows = rate * traffic.steps * step if self._decodes else 0.0
            plain = self._step(rows, 0)
            room = self._room(rows, plain)
            if rows > _FULLEST * self._pool.max_rows or (self._prompts and room < 1):
                return False
            before, (step, mixed) = step, self._mean_step(rate, rows, plain, room, step or plain)
            if self._decodes and step > _FULLEST * traffic.gap:
                return False
            if step < 1.01 * before:
                break
        return not self._prompts or self._misses(rate, rows, room, step, mixed) <= _ALLOWED_MISSES

    def _step(self, rows: float, tokens: float, others_tokens: float | None = None) -> float:
        """By default, the other ranks in lockstep have the same work."""

        def work(tokens: float) -> StepWork:
            context = rows * self._traffic.context + (self._depth + tokens / 2 if tokens else 0)
            return StepWork(*map(round, (rows, context, tokens, tokens * self._depth)))

        others = [] if others_tokens is None else [work(others_tokens)]
        return self._pool.step_seconds([work(tokens), *others * (self._pool.in_lockstep - 1)])

    def _room(self, rows: float, plain: float) -> float:
        """The prompt tokens that fit a step."""
        room, spare = float(self._pool.max_chunk), self._traffic.gap - plain
        if not (self._decodes and self._prompts):
            return room
        for _ in range(3):  # A step's time is nearly linear in its tokens.
            if spare > 0 and (added := self._step(rows, room, 0) - plain) > 0:
                room = min(self._pool.max_chunk, room * spare / added)
        return room if spare > 0 else 0.0

    def _mean_step(
        self, rate: float, rows: float, plain: float, room: float, step: float
    ) -> tuple[float, float]:
        """The mean time of all steps, and of those that have a prompt's chunk on some rank."""
        if not self._prompts:
            return plain, plain
        arrivals, together = rate * self._share * step, self._pool.in_lockstep
        chunks = arrivals * fmean(max(1.0, each.new / room) for each in self._prompts)
        is_mixed = 1 - (1 - min(1.0, chunks)) ** together
        tokens = min(room, arrivals * self._new / max(is_mixed, 1e-9))
        # The slowest rank is the one that has the longest of the step's chunks.
        longest = self._prompts[int(len(self._prompts) * (1 - 1 / (1 + max(1, chunks * together))))]
        peak = max(tokens, min(room, longest.new)) if together > 1 else tokens
        mixed = self._step(rows, peak, tokens)
        return is_mixed * mixed + (1 - is_mixed) * plain if self._decodes else mixed, mixed

    def _misses(self, rate: float, rows: float, room: float, step: float, mixed: float) -> float:
        """The share of first tokens that come late, if the ranks are the servers of one queue."""
        ranks, prompts, is_lockstep = self._pool.ranks, self._prompts, self._pool.in_lockstep > 1
        full = self._step(rows, room, min(room, rate * self._share * step * self._new))
        service = self._new / room * full
        if (busy := ranks * rate * self._share * service) >= ranks:
            return 1.0
        residual = service * fmean((each.new / self._new) ** 2 for each in prompts) / 2
        waits, late = _erlang_c(ranks, busy), 0.0
        for new, _, target in prompts:
            own = new / room * full if new > room else self._step(rows, new, 0)
            own = max(own, mixed) if is_lockstep else own
            slack = target - own - (step / 2 if self._decodes or is_lockstep else 0)
            late += waits * math.exp((busy - ranks) * slack / residual) if slack > 0 else 1
        return late / len(prompts)


def _largest(holds: Callable[[float], bool], most: float) -> float:
    """The highest value that holds, found between `most` and a thousandth of it."""
    low, high, found = most / 1000, most, 0.0
    for _ in range(_HALVINGS):
        if holds(middle := math.sqrt(low * high)):
            low = found = middle
        else:
            high = middle
    return found


def _erlang_c(servers: int, busy: float) -> float:
    """The chance that an arrival finds every server busy, when `busy` of them are on average."""
    blocked = 1.0
    for count in range(1, servers + 1):
        blocked = busy * blocked / (count + busy * blocked)
    return blocked / (1 - busy / servers * (1 - blocked))
