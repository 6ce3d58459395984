"""The router's copy of every worker's prefix cache and swap, kept up to date by KV events."""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import NamedTuple

from relay_protocol.messages import (
    CacheEvent,
    Cleared,
    KvBatch,
    KvEvent,
    Removed,
    Report,
    Stored,
    Swapped,
    Tier,
)
from relay_protocol.step_time import SWAP_SPEEDS
from router.scheduling.prefix_index import HashedPrompt, Overlaps, PrefixIndex
from router.scheduling.residency import Residency
from router.workers.registry import WorkerInfo


class SwappedRun(NamedTuple):
    """The further blocks that a restore would make reusable, and the bytes that it would read."""

    host: int = 0  # The blocks are divided between the tiers as the bytes are.
    disk: int = 0
    host_bytes: int = 0
    disk_bytes: int = 0

    @property
    def blocks(self) -> int:
        return self.host + self.disk

    @property
    def seconds(self) -> float:
        return self.host_bytes / SWAP_SPEEDS["host"] + self.disk_bytes / SWAP_SPEEDS["disk"]


@dataclass(slots=True)
class WorkerCache:
    stored: set[int] = field(default_factory=set)
    swapped: dict[int, Tier] = field(default_factory=dict)
    next_sequence: int = 0
    is_in_sync: bool = True  # This is False from a gap in the events until the next snapshot.
    # Only a worker with no KV events has this: its blocks, from the least recently routed.
    recency: OrderedDict[int, None] = field(default_factory=OrderedDict)

    def swapped_run(self, prompt: HashedPrompt, start: int) -> SwappedRun:
        """What the swap adds to the `start` blocks at which a prompt could otherwise resume."""
        hashes, groups, stop = prompt.hashes, prompt.groups, prompt.last_boundary

        def has(key: int) -> bool:
            return key in self.swapped or key in self.stored

        if groups.paged[0].reach is None:
            stop = start + sum(1 for _ in takewhile(has, islice(hashes, start, stop)))
        stop = next(groups.resume_points(hashes, {stop: 1}, has), (0, 0))[0]
        if stop <= start:
            return SwappedRun()
        sizes = Counter[Tier | None]()
        for group in groups.all:
            for key in group.keys(hashes[max(start, group.first(stop)) : stop]):
                sizes[self.swapped.get(key)] += groups.bytes_in(group)
        on_disk = (stop - start) * sizes["disk"] // max(1, sizes["host"] + sizes["disk"])
        return SwappedRun(stop - start - on_disk, on_disk, sizes["host"], sizes["disk"])


class KvIndex:
    def __init__(self) -> None:
        self.caches: dict[WorkerInfo, WorkerCache] = {}
        self.stored = PrefixIndex()
        self.swapped = PrefixIndex()  # Swapped runs start mid-prompt, so only `holders` is valid.
        self.resident = Residency()
        self._batches: list[KvBatch] = []
        self._grouped = 0  # a mask of the workers that have a window or a state

    def add(self, worker: WorkerInfo) -> None:
        self.caches[worker] = WorkerCache()
        self._grouped |= (not worker.groups.is_plain) << worker.index

    def remove(self, worker: WorkerInfo) -> None:
        self._clear(worker)
        self.resident.remove(worker)
        self._grouped &= ~(1 << worker.index)
        sequence = self.caches.pop(worker).next_sequence
        self._batches.append(KvBatch(worker.name, worker.incarnation, sequence, [Cleared()]))

    def apply(self, worker: WorkerInfo, report: Report) -> bool:
        """Apply a report's KV events. False means that some were lost, and a snapshot is needed."""
        cache, events = self.caches[worker], report.kv_events
        if report.resident is not None:
            self.resident.record_report(worker, report.resident)
        has_gap = report.kv_sequence != cache.next_sequence
        cache.next_sequence = report.kv_sequence + len(events)
        if events and isinstance(events[0], Cleared):
            cache.is_in_sync = True
        elif has_gap:
            cache.is_in_sync = False
            self._clear(worker)
            return False
        if events and cache.is_in_sync:
            self._apply_events(worker, events, report.kv_sequence)
        return True

    def overlaps(self, prompt: HashedPrompt) -> tuple[Overlaps, Overlaps]:
        """The blocks that each worker would not need sent, and those that it need not compute.

        The second is the furthest boundary at which all the worker's cache groups can resume.
        """
        hashes, groups, grouped = prompt.hashes, prompt.groups, self._grouped
        if groups.is_plain:
            return (found := self.stored.overlaps(hashes)), found
        # Full attention bounds the search. With windows alone, it starts from the prompt's end.
        has_full = groups.paged[0].reach is None
        present = self.stored.overlaps(hashes, grouped if has_full else 0)
        limits = dict(present.up_to(prompt.last_boundary).levels)
        if not has_full and grouped:
            limits = {prompt.last_boundary: grouped}
        resumable = Overlaps(list(groups.resume_points(hashes, limits, self.stored.holders)))
        resumable = resumable.union(self.stored.overlaps(hashes, ~grouped))  # attached servers
        return present.union(resumable), resumable

    def record_route(self, worker: WorkerInfo, hashes: list[int]) -> None:
        """Estimate the cache of a worker with no KV events, as an LRU cache of its prompts."""
        cache = self.caches[worker]
        hashes, recency = hashes[: worker.hello.blocks], cache.recency
        new = [block for block in hashes if block not in recency]
        for block in reversed(hashes):  # A prompt's tail is evicted first.
            recency[block] = None
            recency.move_to_end(block)
        evicted = [
            recency.popitem(last=False)[0] for _ in range(len(recency) - worker.hello.blocks)
        ]
        if new:
            events: list[CacheEvent] = [Removed(evicted), Stored(new)] if evicted else [Stored(new)]
            self._apply_events(worker, events, cache.next_sequence)

    def take_batches(self) -> list[KvBatch]:
        """The events applied since the last call, for gateways that watch them."""
        batches, self._batches = self._batches, []
        return batches

    def _apply_events(self, worker: WorkerInfo, events: list[CacheEvent], sequence: int) -> None:
        cache = self.caches[worker]
        for event in events:
            match event:
                case Stored(hashes):
                    cache.stored.update(hashes)
                    self.stored.add(worker.index, hashes)
                case Removed(hashes):
                    cache.stored.difference_update(hashes)
                    self.stored.remove(worker.index, hashes)
                case Swapped(hashes, tier):
                    self._set_tier(worker, hashes, tier)
                case Cleared():
                    self._clear(worker)
        public = [event for event in events if not isinstance(event, Swapped)]
        if public := public if worker.groups.is_plain else _of_first_group(public):
            self._batches.append(KvBatch(worker.name, worker.incarnation, sequence, public))

    def _set_tier(self, worker: WorkerInfo, hashes: list[int], tier: Tier | None) -> None:
        swapped = self.caches[worker].swapped
        self.swapped.remove(worker.index, [block for block in hashes if swapped.pop(block, None)])
        if tier is not None:
            swapped.update(dict.fromkeys(hashes, tier))
            self.swapped.add(worker.index, hashes)

    def _clear(self, worker: WorkerInfo) -> None:
        cache = self.caches[worker]
        self._set_tier(worker, list(cache.swapped), None)
        self.stored.remove(worker.index, cache.stored)
        cache.stored.clear()


def _of_first_group(events: list[KvEvent]) -> list[KvEvent]:
    """Gateways are told only of block hashes, and not of the later groups' keys."""
    kept: list[KvEvent] = []
    for event in events:
        if isinstance(event, Cleared):
            kept.append(event)
        elif hashes := [key for key in event.hashes if key >= 0]:
            kept.append(type(event)(hashes))
    return kept
