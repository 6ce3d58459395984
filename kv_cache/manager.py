"""A worker's whole cache: its KV blocks, and its recurrent states if the model has any."""

from collections import Counter
from collections.abc import Sequence

from kv_cache.groups import groups_of
from kv_cache.hashes import PrefixHashes, root_hash
from kv_cache.pages import PagePool
from kv_cache.pool import BlockPool
from kv_cache.swap import SwapDone, SwapJob, SwapManager, SwapSizes
from relay_protocol.messages import CacheEvent, Cleared, KvFormat
from relay_protocol.requests import Image

CHECKPOINT_IDLE_SECONDS = 3600.0


class CacheManager:
    """KV blocks, state slots and pages are numbered in turn, so one list can hold all three."""

    def __init__(
        self, kv: KvFormat, blocks: int, states: int, chunk: int, swap: Sequence[SwapSizes] = ()
    ) -> None:
        """`chunk` is the most tokens that a sequence computes in a step. `swap` is by pool."""
        self.groups, self.block_size = groups_of(kv), kv.block_size
        self._model_revision, self.chunk = kv.model_revision, chunk
        self.copying = Counter[int]()  # No step or transfer may touch an id that is in here.
        swaps = {pool: SwapManager(sizes) for pool, sizes in enumerate(swap) if sizes}
        self.blocks = BlockPool(blocks, swaps.get(0), self.copying)
        self.states = BlockPool(states, swaps.get(1), self.copying, first=blocks)
        self._pools = [self.blocks, self.states] if states else [self.blocks]
        self.pages = PagePool(self.blocks, first=blocks + states)
        self._is_snapshot_due = False

    @property
    def is_restoring(self) -> bool:
        return self.blocks.is_restoring or self.states.is_restoring

    def hashes_of(
        self,
        tokens: list[int],
        cache_salt: str = "",
        adapter: int = 0,
        images: Sequence[Image] = (),
    ) -> PrefixHashes:
        root = root_hash(self._model_revision, cache_salt, adapter)
        return PrefixHashes(tokens, self.block_size, root, images)

    def is_cached(self, key: int) -> bool:
        return self.blocks.is_cached(key) or self.states.is_cached(key)

    def is_available(self, key: int) -> bool:
        return self.blocks.is_available(key) or self.states.is_available(key)

    def is_published(self, id: int) -> bool:
        return self.blocks.is_published(id) or self.states.is_published(id)

    def hold(self, ids: Sequence[int]) -> None:
        for pool in self._pools:
            pool.hold(pool.own(ids))

    def release(self, ids: Sequence[int]) -> None:
        for pool in self._pools:
            pool.release(pool.own(ids))
        if self.pages.in_use:
            self.pages.release(self.pages.own(ids))

    def keep(self, hashes: list[int], seconds: float) -> None:
        """Keep what every group needs in order to resume after these blocks."""
        for group in self.groups.all:
            pool = self.states if group is self.groups.state else self.blocks
            pool.keep(group.keys(hashes[group.first(len(hashes)) :]), seconds)

    def advance_to(self, now: float) -> None:
        """These calls are the pools' clock."""
        self.blocks.now = self.states.now = now
        self.states.expire(CHECKPOINT_IDLE_SECONDS)

    def clear(self) -> None:
        """Forget every prefix that no request is using."""
        for pool in self._pools:
            pool.clear()

    def take_swap_jobs(self) -> list[SwapJob]:
        swaps = ((index, pool.swap) for index, pool in enumerate(self._pools) if pool.swap)
        return [SwapJob(moves, index) for index, swap in swaps for moves in swap.take_moves()]

    def finish_swap_job(self, done: SwapDone) -> None:
        self._pools[done.pool].finish_swap_copy(done.failed)

    def snapshot(self) -> None:
        """Replace the unsent events with the whole cache."""
        self._is_snapshot_due = True
        for pool in self._pools:
            pool.snapshot()

    def take_events(self) -> list[CacheEvent]:
        events: list[CacheEvent] = [Cleared()] if self._is_snapshot_due else []
        self._is_snapshot_due = False
        for pool in self._pools:
            events += pool.take_events()
        return events
