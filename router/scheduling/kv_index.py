"""The router's copy of every worker's prefix cache and swap, kept up to date by KV events."""

from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import islice, takewhile

from relay_protocol.messages import (
    CacheEvent,
    Cleared,
    KvBatch,
    Removed,
    Report,
    Stored,
    Swapped,
    Tier,
)
from router.scheduling.prefix_index import PrefixIndex
from router.workers.registry import WorkerInfo


@dataclass(slots=True)
class WorkerCache:
    stored: set[int] = field(default_factory=set)
    swapped: dict[int, Tier] = field(default_factory=dict)
    next_sequence: int = 0
    is_in_sync: bool = True  # This is False from a gap in the events until the next snapshot.
    # Only a worker with no KV events has this: its blocks, from the least recently routed.
    recency: OrderedDict[int, None] = field(default_factory=OrderedDict)

    def swapped_run(self, hashes: list[int], start: int) -> tuple[int, int]:
        """How many consecutive blocks from `start` are in host memory, and how many on disk."""
        tiers = list(takewhile(bool, map(self.swapped.get, islice(hashes, start, None))))
        return tiers.count("host"), tiers.count("disk")


class KvIndex:
    def __init__(self) -> None:
        self.caches: dict[WorkerInfo, WorkerCache] = {}
        self.stored = PrefixIndex()
        self.swapped = PrefixIndex()  # Swapped runs start mid-prompt, so only `holders` is valid.
        self._batches: list[KvBatch] = []

    def add(self, worker: WorkerInfo) -> None:
        self.caches[worker] = WorkerCache()

    def remove(self, worker: WorkerInfo) -> None:
        self._clear(worker)
        sequence = self.caches.pop(worker).next_sequence
        self._batches.append(KvBatch(worker.name, worker.incarnation, sequence, [Cleared()]))

    def apply(self, worker: WorkerInfo, report: Report) -> bool:
        """Apply a report's KV events. False means that some were lost, and a snapshot is needed."""
        cache, events = self.caches[worker], report.kv_events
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
        if public := [event for event in events if not isinstance(event, Swapped)]:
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
