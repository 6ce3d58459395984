"""The cache of a sequence that is longer than the pool."""

import math
from itertools import chain, cycle, islice

from kv_cache import allocation
from kv_cache.allocation import Allocation, GroupRun
from kv_cache.group_table import GroupTable
from kv_cache.hashes import PrefixHashes, blocks_for
from kv_cache.manager import CacheManager
from kv_cache.table import BlockTable


class RingTable(GroupTable):
    """A fixed set of blocks, each of which is used again once its tokens are safe in a page."""

    __slots__ = ()

    def publish(self, hashes: list[int], boundary: int, anchors: list[int]) -> None:
        """The pool may cache only unbroken prefixes, so a ring's blocks stay private."""

    def advance(self, boundary: int) -> None:
        """Give the blocks before `boundary` to the next positions."""
        while self.first < boundary:
            self.blocks.append(self.blocks[self.first])
            self.first = self.published = self.first + 1


class PagedTable(BlockTable):
    """Each group of full attention keeps its newest blocks in a ring, and all full ones in pages.

    A block is copied to its page as soon as it is full, and the table is not ready until then.
    Windows and states are small, and are held as in any table.
    """

    __slots__ = (
        *("_opened_at", "_pages", "_ring_size"),
        *("_rings", "_saved", "_sent", "_wanted", "promised"),
    )

    def __init__(self, cache: CacheManager, hashes: PrefixHashes) -> None:
        super().__init__(cache, hashes)
        full = cache.groups.paged[: cache.groups.full]
        self.groups[: len(full)] = self._rings = [RingTable(each, cache.blocks) for each in full]
        self._ring_size = 0
        self._pages: list[int] = []  # As in `blocks`, the groups take turns.
        self.promised = 0
        self._wanted = 0  # the free pages that it needed when it last failed to open
        self._opened_at = self._saved = 0  # boundaries
        self._sent = math.inf

    @property
    def held(self) -> list[int]:
        return super().held + self._pages

    @property
    def is_ready(self) -> bool:
        copying = self._cache.copying.keys()
        return super().is_ready and (not copying or copying.isdisjoint(self._pages))

    @property
    def is_damaged(self) -> bool:
        damaged = self._cache.pages.damaged.keys()
        return bool(damaged) and not damaged.isdisjoint(self._pages)

    @property
    def claims(self) -> set[int]:
        return set()

    @property
    def page_shortfall(self) -> int:
        """How many more pages must be free before `open` is worth trying again."""
        return self._wanted - self._cache.pages.free

    @property
    def limit(self) -> int:
        """The boundary up to which the rings have room."""
        return self._rings[0].first + self._ring_size

    def pages_before(self, start: int, stop: int) -> tuple[list[int], int]:
        """A row's pages, counted from 0, and the first block that the row finds in the rings."""
        first, count = self._cache.pages.first, start // self._size * len(self._rings)
        resident = max(self._opened_at, blocks_for(stop, self._size) - self._ring_size)
        return [page - first for page in self._pages[:count]], resident

    # Opening

    def plan_compute(self, room: int, reusable: int) -> Allocation:
        cache, hashes, length = self._cache, self.hashes, self.hashes.update()
        limit = self._paged_prefix(min(reusable, length - 1) // self._size)
        full = {key for ring in self._rings for key in ring.group.keys(hashes.blocks[:limit])}
        boundary = allocation.resume_point(
            cache, hashes, limit, lambda key: key in full or cache.is_cached(key), limit
        )
        plan = allocation.plan_resume(cache, hashes, boundary * self._size, length + room)
        return self._with_pages(plan, boundary, length)

    def plan_cold(self) -> Allocation:
        """A plan with no reuse is quick to make, and needs hardly more of the pool than another."""
        return self.plan_compute(room=1, reusable=0)

    def plan_receive(self) -> Allocation:
        cache, length = self._cache, self.hashes.update()
        plan = allocation.plan_receive(cache, self.hashes, length, 1, cache.is_cached)
        return self._with_pages(plan, self._paged_prefix(length // self._size), length)

    def open(self, plan: Allocation, spare: int = 0) -> int | None:
        """The pages are taken first, because the rings may evict a prefix that they copy."""
        cache = self._cache
        self._wanted = plan.fresh_pages + cache.pages.count_unheld(plan.page_keys)
        if not (
            self.page_shortfall <= 0
            and cache.blocks.can_take(plan.fresh + spare, plan.keys)
            and (not self.states or cache.states.can_take(plan.fresh_states, plan.checkpoint))
        ):
            return None
        self._pages, self._wanted = cache.pages.take(0, plan.page_keys), 0
        self._promise(plan.fresh_pages)
        self._opened_at = self._saved = plan.runs[0].first
        self._ring_size = plan.runs[0].fresh
        cache.pages.ring_size += self._ring_size
        return super().open(plan, spare)

    def open_as_fork(self, parent: BlockTable, length: int) -> bool:
        """The fork has its turn, and makes its copy, before the parent's rings can come round."""
        assert isinstance(parent, PagedTable)
        if has_opened := super().open_as_fork(parent, length):
            self._pages = list(parent._pages)
            self._cache.pages.hold(self._pages)
        return has_opened

    def missing(self, length: int) -> list[list[int]]:
        """The rings' blocks repeat, so a sender must not pass `limit`."""
        count = blocks_for(length, self._size) - self._opened_at
        rings = [list(islice(cycle(ring.blocks[ring.first :]), count)) for ring in self._rings]
        return rings + super().missing(length)[len(rings) :]

    # Computing

    def catch_up(self, computed: int) -> int:
        return computed

    def grow_to(self, length: int, spare: int = 0) -> bool:
        """A row cannot pass `limit`, so this takes nothing beyond it."""
        self._advance_rings()
        length = min(length, self.limit * self._size)
        if not self.has_pages_for(length):
            return False
        self._promise(max(0, self._pages_missing(length)))
        return super().grow_to(length, spare)

    def has_pages_for(self, length: int) -> bool:
        return self._pages_missing(length) <= self._cache.pages.free

    def publish(self, computed: int) -> None:
        super().publish(computed)
        self.save(computed // self._size)

    def save(self, boundary: int) -> None:
        """Start to copy the full blocks before `boundary` to their pages."""
        if (start := self._saved) < boundary:
            rings, self._saved = self._rings, boundary
            blocks = [ring.blocks[at] for at in range(start, boundary) for ring in rings]
            self._promise(-len(blocks))
            self._pages += (pages := self._cache.pages.take(len(blocks)))
            self._cache.pages.write(blocks, pages, self._keys(start, boundary))
            self._advance_rings()

    def record_sent(self, boundary: int) -> None:
        """From the first call on, a ring's block is used again only once it has been sent.

        An engine may be reading `blocks` now, so the rings advance only in `grow_to` and `save`.
        """
        self._sent = boundary

    def mark_unreadable(self) -> None:
        self._cache.pages.mark_unreadable(self._pages)

    def detach(self) -> list[int]:
        held = super().detach()
        self._promise(-self.promised)
        self._cache.pages.ring_size -= self._ring_size
        self._pages, self._ring_size, self._opened_at, self._saved = [], 0, 0, 0
        return held

    def _promise(self, count: int) -> None:
        self.promised += count
        self._cache.pages.promised += count

    def _advance_rings(self) -> None:
        for ring in self._rings:
            ring.advance(int(min(self._saved, self._sent)))
        self._list_new_blocks()

    def _pages_missing(self, length: int) -> int:
        return length // self._size * len(self._rings) - len(self._pages) - self.promised

    def _paged_prefix(self, limit: int) -> int:
        """The boundary, up to `limit`, before which every ring's blocks can be had as pages."""
        has = self._cache.pages.is_available
        return min(allocation.leading_run(x.group, self.hashes, 0, limit, has) for x in self._rings)

    def _keys(self, start: int, stop: int) -> list[int]:
        by_group = (ring.group.keys(self.hashes.blocks[start:stop]) for ring in self._rings)
        return list(chain(*zip(*by_group, strict=True)))

    def _plan_fork(self, length: int) -> Allocation:
        return self._with_rings(super()._plan_fork(length), length // self._size)

    def _with_pages(self, plan: Allocation, boundary: int, length: int) -> Allocation:
        """A prompt is promised all its pages at once, so that two cannot block each other."""
        return self._with_rings(plan, boundary)._replace(
            page_keys=self._keys(0, boundary),
            fresh_pages=(length // self._size - boundary) * len(self._rings),
        )

    def _with_rings(self, plan: Allocation, boundary: int) -> Allocation:
        cache, count = self._cache, len(self._rings)
        size = cache.groups.ring_size(cache.blocks.total, cache.chunk, cache.pages.ring_size)
        return plan._replace(runs=[GroupRun(boundary, [], size)] * count + plan.runs[count:])
