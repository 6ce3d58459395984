"""Cache groups. A group is the layers whose cache a sequence keeps for equally long."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from kv_cache.hashes import blocks_for
from relay_protocol.messages import KvFormat

FULL_ATTENTION, SLIDING_WINDOW, STATE = "full_attention", "sliding_window", "state"
_MIN_RING = 2


class CacheGroup(NamedTuple):
    name: str
    number: int
    # To resume at a block boundary, a sequence needs this many blocks before it. None means all.
    reach: int | None

    def key(self, block_hash: int) -> int:
        """A block's name in the prefix cache. Only the first group's keys are not negative."""
        return ~(block_hash >> 1 ^ self.number) if self.number else block_hash

    def keys(self, hashes: list[int]) -> list[int]:
        return list(map(self.key, hashes)) if self.number else hashes

    def first(self, boundary: int) -> int:
        """The first block that a sequence needs once it has `boundary` full blocks."""
        return 0 if self.reach is None else max(0, boundary - self.reach)

    def peak(self, blocks: int, ahead: int) -> int:
        """The most that a sequence of `blocks` holds, with `ahead` of them being computed."""
        return blocks if self.reach is None else min(blocks, self.reach + ahead)


class CacheGroups:
    """A model's groups. The paged ones share the pool of KV blocks, and states have their own.

    A state checkpoint acts as a block with a reach of 1: it is all that came before its boundary.
    """

    def __init__(self, kv: KvFormat) -> None:
        self._format, self.block_size = kv, kv.block_size
        self.paged: list[CacheGroup] = []
        for number, window in enumerate(kv.windows):
            kind = SLIDING_WINDOW if window else FULL_ATTENTION
            reach = blocks_for(window, kv.block_size) or None
            self.paged.append(CacheGroup(f"{kind}.{number}" if number else kind, number, reach))
        self.state = CacheGroup(STATE, len(self.paged), 1) if kv.state_bytes else None
        self.all = [*self.paged, self.state] if self.state else self.paged
        self.full = kv.windows.count(0)  # the number of groups that keep every block
        self.is_plain = self.full == len(self.all) == 1

    def held(self, blocks: int, ahead: int = 1) -> int:
        """The pool's blocks that a sequence takes, if it is `blocks` long."""
        return blocks if self.is_plain else sum(each.peak(blocks, ahead) for each in self.paged)

    def bytes_in(self, group: CacheGroup) -> int:
        """The size of one of the group's blocks."""
        return self._format.state_bytes if group is self.state else self._format.block_bytes

    def transfer_bytes(self, blocks: int) -> int:
        """The size of a transfer that lengthens a cached prefix by `blocks`."""
        size = self.held(blocks) * self._format.block_bytes
        return size + self._format.state_bytes if blocks else 0

    def last_boundary(self, length: int) -> int:
        """The most blocks that a prompt can reuse. A state cannot step back to redo a token."""
        return (length - 1 if self.state else length) // self.block_size

    def chunk_blocks(self, chunk: int) -> int:
        """The most blocks that a chunk of this many tokens touches."""
        return blocks_for(chunk, self.block_size) + 1

    def longest_sequence(self, pool: int, chunk: int, limit: int) -> int:
        """How many tokens, up to `limit`, fit in a pool of this many blocks."""
        ahead, lengths = self.chunk_blocks(chunk), range(1, blocks_for(limit, self.block_size) + 1)
        fitting = bisect_right(lengths, pool, key=lambda blocks: self.held(blocks, ahead))
        return min(limit, fitting * self.block_size)

    def ring_size(self, pool: int, chunk: int, others: int = 0) -> int:
        """The blocks that a paged sequence keeps of each full group. 0 means that it cannot run.

        Rings may fill half of the pool, and each takes half of what the `others` leave of that.
        """
        ahead = self.chunk_blocks(chunk)
        left = pool - sum(group.reach + ahead for group in self.paged if group.reach)
        size = left // self.full if self.full else 0
        return max(_MIN_RING, (size // 2 - others) // 2) if size >= _MIN_RING else 0

    def held_when_paged(self, blocks: int, pool: int, chunk: int) -> int:
        return self.held(blocks) + self.full * (self.ring_size(pool, chunk) - blocks)

    def resume_points(
        self, hashes: list[int], limits: dict[int, int], holders: Callable[[int], int]
    ) -> Iterator[tuple[int, int]]:
        """Find the furthest boundary of a prompt at which each of several caches has every group.

        A set of caches is a bitmask, and `holders` gives those that have a key. `limits` maps a
        boundary to the caches that cannot pass it. If the first group is full attention, they must
        have all its blocks up to there. This yields (boundary, caches), furthest first.
        """
        # Groups with a short reach go first, because they are quick to rule a boundary out.
        checked = self.all[::-1] if self.paged[0].reach else self.all[:0:-1]
        limits = dict(limits)
        while boundary := max(limits, default=0):
            caches = limits.pop(boundary)
            needed = ((g, at) for g in checked for at in range(g.first(boundary), boundary))
            for group, index in needed:
                # Every boundary from here back to the missing block needs that block too.
                if lacking := caches ^ (caches & holders(group.key(hashes[index]))):
                    limits[index] = limits.get(index, 0) | lacking
                    if not (caches := caches ^ lacking):
                        break
            else:
                yield boundary, caches


@cache
def groups_of(kv: KvFormat) -> CacheGroups:
    return CacheGroups(kv)
