"""Which evicted blocks are kept in host memory and on disk, and in which slots."""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Literal

from relay_protocol.messages import Swapped, Tier

Place = tuple[Tier | Literal["pool"], int]
Move = tuple[Place, Place]
Carry = Callable[[list[Move]], set[int]]  # makes the moves in order, and returns which failed
Claim = list[tuple[int, "Level", int]]  # of each block: its hash, level and slot


class Level:
    def __init__(self, tier: Tier, size: int) -> None:
        self.tier = tier
        self.held: OrderedDict[int, int] = OrderedDict()  # hash -> slot, oldest first
        self.freed: list[int] = []
        self._unused = iter(range(size))
        self.unwritable: list[int] = []  # a heap, as a file has room from its start
        self._failed: set[int] = set()  # ever
        self._wait = 0  # blocks to turn over before it grows again

    def take_slot(self) -> int | None:
        """None if the oldest block must give way."""
        if self.freed:
            return self.freed.pop()
        if self._wait and self.held:
            self._wait -= 1
            return None
        return heapq.heappop(self.unwritable) if self.unwritable else next(self._unused, None)

    def lose(self, block_hash: int) -> None:
        """Its write failed. A full disk can still overwrite, so use the slots that worked."""
        heapq.heappush(self.unwritable, slot := self.held.pop(block_hash))
        if slot in self._failed:  # once may be chance
            self._wait = len(self.held)
        self._failed.add(slot)


class Swap:
    """A hash is in the pool or in one tier, never both.

    Blocks sink in the order of their eviction, so a chain leaves each tier from its tail.
    """

    def __init__(self, sizes: dict[Tier, int], carry: Carry) -> None:
        self._levels = [Level(tier, size) for tier, size in sizes.items()]
        self._carry = carry
        self._changed: dict[int, Tier | None] = {}
        self.restored = 0

    def count(self, tier: Tier) -> int:
        return sum(len(level.held) for level in self._levels if level.tier == tier)

    def save(self, evicted: list[tuple[int, int]]) -> None:
        """Keep these (hash, block) pairs, as far as there is room. It is done on return."""
        moves: list[tuple[int, Move]] = []
        for block_hash, block in evicted:
            self._sink(block_hash, ("pool", block), self._levels, moves)
        for failed in self._carry([move for _, move in moves]) if moves else ():
            if level := self._level_of(lost := moves[failed][0]):
                level.lose(lost)
                self._changed[lost] = None

    def claim(self, hashes: Iterable[int]) -> Claim:
        """Take out the leading run that is here, so that making room for it cannot push it out."""
        claim = []
        for block_hash in hashes:
            if (level := self._level_of(block_hash)) is None:
                break
            claim.append((block_hash, level, level.held.pop(block_hash)))
        return claim

    def restore(self, claim: Claim, blocks: list[int]) -> int:
        """Bring a claim into these blocks. Returns how many, from its start, came back intact."""
        moves: list[Move] = [
            ((level.tier, slot), ("pool", block))
            for (_, level, slot), block in zip(claim, blocks, strict=False)
        ]
        intact = min(self._carry(moves), default=len(moves))
        for block_hash, level, slot in claim:
            level.freed.append(slot)
            self._changed[block_hash] = None
        self.restored += intact
        return intact

    def discard(self, block_hash: int) -> None:
        if level := self._level_of(block_hash):
            level.freed.append(level.held.pop(block_hash))
            self._changed[block_hash] = None

    def take_events(self) -> list[Swapped]:
        by_tier: dict[Tier | None, list[int]] = {}
        for block_hash, tier in self._changed.items():
            by_tier.setdefault(tier, []).append(block_hash)
        self._changed = {}
        return [Swapped(hashes, tier) for tier, hashes in by_tier.items()]

    def snapshot(self) -> None:
        self._changed = {each: level.tier for level in self._levels for each in level.held}

    def _level_of(self, block_hash: int) -> Level | None:
        return next((level for level in self._levels if block_hash in level.held), None)

    def _sink(
        self, block_hash: int, source: Place, levels: list[Level], moves: list[tuple[int, Move]]
    ) -> None:
        """Into the first of `levels` that has a slot, or whose oldest block can sink in turn."""
        for depth, level in enumerate(levels, 1):
            slot = level.take_slot()
            if slot is None and level.held:
                oldest, slot = level.held.popitem(last=False)
                self._sink(oldest, (level.tier, slot), levels[depth:], moves)
            if slot is not None:
                level.held[block_hash], self._changed[block_hash] = slot, level.tier
                moves.append((block_hash, (source, (level.tier, slot))))
                return
        self._changed[block_hash] = None
