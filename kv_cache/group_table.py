"""One sequence's blocks in one paged group."""

from kv_cache.groups import CacheGroup
from kv_cache.pool import BlockPool

NO_BLOCK = 0  # Nothing reads the entries before a window, but each must be a valid id.


class GroupTable:
    """`blocks` is indexed by position. The table holds those from `first` on, and `copy_source`."""

    __slots__ = ("_pool", "blocks", "copy_source", "first", "group", "published")

    def __init__(self, group: CacheGroup, pool: BlockPool) -> None:
        self.group, self._pool = group, pool
        self.blocks: list[int] = []
        self.first = 0
        self.published = 0  # The held blocks before this one are in the prefix cache.
        # This shared block must be copied into the first private block before a step writes there.
        self.copy_source: int | None = None

    def open(self, first: int, cached: list[int], fresh: list[int], redoes_last: bool) -> None:
        self.copy_source = cached.pop() if redoes_last else None
        self.blocks = [*[NO_BLOCK] * first, *cached, *fresh]
        self.first = self.published = first
        self.find_published()

    def find_published(self) -> int:
        """Advance `published`, also over blocks that the swap has restored, and return it."""
        blocks, is_published = self.blocks, self._pool.is_published
        while self.published < len(blocks) and is_published(blocks[self.published]):
            self.published += 1
        return self.published

    def skip_to(self, hashes: list[int], boundary: int, redoes_last: bool) -> None:
        """Take the cached blocks before `boundary` in place of the table's unfinished ones."""
        first, own = self.group.first(boundary), self.blocks
        start = max(first, self.published)
        cached = self._pool.share(self.group.keys(hashes[start:boundary]))
        self.copy_source = cached.pop() if redoes_last else None
        stop, kept = start + len(cached), own[first:start]
        self._pool.release([*own[self.first : first], *own[start:stop]])
        self.blocks = [*[NO_BLOCK] * first, *kept, *cached, *own[stop:]]
        self.first, self.published = first, stop

    def publish(self, hashes: list[int], boundary: int, anchors: list[int]) -> None:
        """Cache the blocks before `boundary`, and release those that a window has left behind.

        Those stay cached, but they are the first to go unless a prompt needs them to resume at
        one of the `anchors`, which are boundaries.
        """
        key = self.group.key
        for index in range(self.published, boundary):
            parent = key(hashes[index - 1]) if index else None
            self._pool.publish(self.blocks[index], key(hashes[index]), parent)
            self.published = index + 1
        for index in range(self.first, self.group.first(boundary)):
            self._pool.release([self.blocks[index]])
            self.first = index + 1
            if not any(self.group.first(anchor) <= index <= anchor for anchor in anchors):
                self._pool.demote(key(hashes[index]))

    def clear(self) -> None:
        self.blocks, self.copy_source = [], None
        self.first = self.published = 0
