"""Pages: slots of the swap that hold the blocks of a running sequence."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial

from kv_cache.pool import BlockPool
from kv_cache.swap import SwapManager
from relay_protocol.messages import Tier


class PagePool:
    """A page is held like a block. A written one has its block's key, so others can share it.

    A released page stays in the swap as cache. The ids start at `first`, with those of host memory.
    Taking a page may demote a cached block to disk, and every other copy waits behind that. So a
    sequence is at first only *promised* its pages, and takes each one when it has a block for it.
    """

    def __init__(self, blocks: BlockPool, first: int) -> None:
        self._blocks, self._swap, self.first = blocks, blocks.swap or SwapManager({}), first
        sizes = self._swap.sizes
        self._first_on_disk = first + sizes.get("host", 0)
        self._ids = range(first, first + sum(sizes.values()))
        self._holds = Counter[int]()
        self._key_of: dict[int, int] = {}
        self._page_of: dict[int, int] = {}
        self.promised = 0
        self.ring_size = 0  # the sum over the open tables
        self.damaged: dict[int, bool] = {}  # held pages that are of no use, and if a write failed

    @property
    def total(self) -> int:
        return len(self._ids)

    @property
    def in_use(self) -> int:
        return len(self._holds) + self.promised

    @property
    def free(self) -> int:
        return self.total - self.in_use

    def own(self, ids: Iterable[int]) -> list[int]:
        return [each for each in ids if each in self._ids]

    def is_available(self, key: int) -> bool:
        """Whether `take` can give the key a page."""
        return key in self._swap or self._blocks.is_cached(key)

    def count_unheld(self, keys: Iterable[int]) -> int:
        return sum(key not in self._page_of for key in keys)

    def freed_by(self, holds: Iterable[int]) -> int:
        """How many pages would become free if these holds were released."""
        return sum(count == self._holds[page] for page, count in Counter(self.own(holds)).items())

    def take(self, fresh: int, keys: Sequence[int] = ()) -> list[int]:
        """Hold each key's page, and `fresh` new ones. They are `copying` until they can be used."""
        for key in keys:
            if key in self._swap and key not in self._page_of:
                self._name(self._id_of(*self._swap.pin(key)), key)
        in_pool = [key for key in keys if key not in self._page_of]
        new = [self._id_of(*slot) for slot in self._swap.reserve(len(in_pool) + fresh)]
        found = self._page_of | dict(zip(in_pool, new, strict=False)) if keys else {}
        pages = [found[key] for key in keys] + new[len(in_pool) :]
        # Moves are made in order, so this list also waits for those that fill the cached pages.
        self._follow([each for each in pages if each not in self._holds], [], [])
        self.hold(pages)
        if in_pool:
            self.write(list(map(self._blocks.block_of, in_pool)), new[: len(in_pool)], in_pool)
        return pages

    def write(self, blocks: list[int], pages: list[int], keys: list[int]) -> None:
        """Copy full blocks to held pages. All are `copying` until that is done."""
        moves = zip(keys, blocks, map(self._slot_of, pages), strict=True)
        self._swap.fill([(key, (("pool", block), slot)) for key, block, slot in moves])
        self._follow(pages, blocks, keys)

    def mark_unreadable(self, pages: list[int]) -> None:
        """One of these failed its checksum. A disk seldom damages only one, so all there go."""
        for page in pages:
            if page >= self._first_on_disk:
                self.damaged.setdefault(page, False)
                self._unname(page, keeps=False)

    def hold(self, pages: Iterable[int]) -> None:
        self._holds.update(pages)

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):
            self._holds[page] -= 1
            if not self._holds[page]:
                del self._holds[page]
                self._put_back(page)

    def _follow(self, pages: list[int], blocks: list[int], keys: list[int]) -> None:
        self.hold(pages)
        self._blocks.follow_swap_copy(blocks + pages, partial(self._finish_copy, pages, keys))

    def _finish_copy(self, pages: list[int], keys: list[int], failed: set[int]) -> None:
        for index, (page, key) in enumerate(zip(pages, keys, strict=False)):
            if index in failed:
                self.damaged[page] = True
            elif key not in self._page_of and page not in self.damaged:
                self._swap.pin(key, self._slot_of(page))
                self._name(page, key)
        self.release(pages)

    def _put_back(self, page: int) -> None:
        keeps = page in self._key_of and not self._blocks.is_cached(self._key_of[page])
        self._unname(page, keeps)
        if not keeps:
            self._swap.free(*self._slot_of(page), is_writable=not self.damaged.pop(page, False))

    def _name(self, page: int, key: int) -> None:
        self._key_of[page], self._page_of[key] = key, page

    def _unname(self, page: int, keeps: bool) -> None:
        if page in self._key_of:
            del self._page_of[key := self._key_of.pop(page)]
            self._swap.unpin(key, keeps)

    def _id_of(self, tier: Tier, slot: int) -> int:
        return slot + (self.first if tier == "host" else self._first_on_disk)

    def _slot_of(self, page: int) -> tuple[Tier, int]:
        on_disk = page - self._first_on_disk
        return ("host", page - self.first) if on_disk < 0 else ("disk", on_disk)
