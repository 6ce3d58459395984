"""Tracks which evicted blocks are in host memory or on disk. It plans copies, and makes none."""

import heapq
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Literal, NamedTuple

from relay_protocol.messages import KvFormat, Swapped, Tier
from relay_protocol.settings import WorkerSettings

Location = tuple[Tier | Literal["pool"], int]  # a tier and a slot in it, or a block of the pool
Move = tuple[Location, Location]  # (source, destination)
SwapSizes = dict[Tier, int]  # the blocks that each enabled tier holds, fastest first


def swap_sizes(settings: WorkerSettings, kv: KvFormat) -> list[SwapSizes]:
    """The size of each pool's swap. If the model has states, they get half of each tier."""
    asked: dict[Tier, int] = {"host": settings.swap_host_mib, "disk": settings.swap_disk_mib}
    units = [size for size in (kv.block_bytes, kv.state_bytes) if size]
    shares = {tier: mib * 2**20 // len(units) for tier, mib in asked.items()}
    return [
        {tier: share // unit for tier, share in shares.items() if share >= unit} for unit in units
    ]


class SwapJob(NamedTuple):
    moves: list[Move]
    pool: int = 0  # 0 is the pool of KV blocks, and 1 that of states.


class SwapDone(NamedTuple):
    """A pool's oldest job has been copied."""

    failed: set[int]  # indices into its moves
    pool: int = 0


class SwapTier:
    def __init__(self, name: Tier, size: int) -> None:
        self.name = name
        self.slots: OrderedDict[int, int] = OrderedDict()  # by hash, oldest first
        self.pinned: dict[int, int] = {}  # by hash. A paged sequence is reading these slots.
        self.freed: list[int] = []
        self._unused = iter(range(size))
        self.unwritable: list[int] = []  # This is a heap, since a file's low slots get room first.
        self._ever_failed: set[int] = set()
        self._wait = 0  # blocks to replace before it tries to grow again

    def take_slot(self) -> int | None:
        """None means that the oldest block must make room."""
        if self.freed:
            return self.freed.pop()
        if self._wait and self.slots:
            self._wait -= 1
            return None
        return heapq.heappop(self.unwritable) if self.unwritable else next(self._unused, None)

    def record_failed_write(self, slot: int) -> None:
        """A full disk can still be overwritten, so the tier keeps to the slots that worked."""
        heapq.heappush(self.unwritable, slot)
        if slot in self._ever_failed:  # A single failure may be chance.
            self._wait = len(self.slots)
        self._ever_failed.add(slot)


class SwapManager:
    """A hash is in the pool or in a tier, and in both only if pinned. Chains leave tail first.

    Moves are copied in the order that they were planned, so a slot can be reused at once.
    """

    def __init__(self, sizes: SwapSizes) -> None:
        self.sizes = sizes
        self._tiers = {name: SwapTier(name, size) for name, size in sizes.items()}
        self._changed: dict[int, Tier | None] = {}
        self._unsent: list[list[Move]] = []
        self._pending: deque[list[tuple[int, Move]]] = deque()  # Each move has its block's hash.

    def __contains__(self, block_hash: int) -> bool:
        return self._tier_of(block_hash) is not None

    def count(self, tier: Tier) -> int:
        own = self._tiers.get(tier)
        return len(own.slots) + len(own.pinned) if own else 0

    def save(self, evicted: list[tuple[int, int]]) -> None:
        """Plan one list of moves that keeps these (hash, block) pairs, as far as there is room."""
        moves: list[tuple[int, Move]] = []
        for block_hash, block in evicted:
            if block_hash not in self:
                self._demote(block_hash, ("pool", block), list(self._tiers.values()), moves)
        self._plan(moves)

    def claim(self, hashes: Iterable[int]) -> list[tuple[int, SwapTier, int]]:
        """Take out the leading hashes that are here, so that no eviction can push them out."""
        claimed = []
        for block_hash in hashes:
            if (tier := self._tier_of(block_hash)) is None:
                break
            is_pinned = block_hash in tier.pinned
            slot = tier.pinned[block_hash] if is_pinned else tier.slots.pop(block_hash)
            claimed.append((block_hash, tier, slot))
        return claimed

    def restore(self, claimed: list[tuple[int, SwapTier, int]], blocks: list[int]) -> None:
        """Plan one list of moves that brings the claimed hashes into these blocks."""
        moves: list[tuple[int, Move]] = []
        for (block_hash, tier, slot), block in zip(claimed, blocks, strict=True):
            moves.append((block_hash, ((tier.name, slot), ("pool", block))))
            if block_hash not in tier.pinned:
                tier.freed.append(slot)
                self._changed[block_hash] = None
        self._plan(moves)

    def reserve(self, count: int) -> list[tuple[Tier, int]]:
        """Take slots for pages, fastest first. This plans one list of moves, which makes room."""
        moves: list[tuple[int, Move]] = []
        taken, tiers = list[tuple[Tier, int]](), list(self._tiers.values())
        for depth, tier in enumerate(tiers):
            while (
                len(taken) < count and (slot := self._make_room(tiers[depth:], moves)) is not None
            ):
                taken.append((tier.name, slot))
        self._plan(moves)
        return taken

    def fill(self, pages: list[tuple[int, Move]]) -> None:
        """Plan one list of moves into reserved slots. Each has its block's hash."""
        self._plan(pages)

    def pin(self, block_hash: int, written: tuple[Tier, int] | None = None) -> tuple[Tier, int]:
        """Keep a block where it is until `unpin`. A reserved slot may be given as its new place."""
        if written:
            self.discard(block_hash)
            tier, slot = self._tiers[written[0]], written[1]
        else:
            [(_, tier, slot)] = self.claim([block_hash])
        tier.pinned[block_hash], self._changed[block_hash] = slot, tier.name
        return tier.name, slot

    def unpin(self, block_hash: int, keeps: bool) -> None:
        """The block stays as cache if `keeps`. Otherwise its slot stays reserved."""
        tier = self._tier_of(block_hash)
        assert tier is not None
        slot = tier.pinned.pop(block_hash)
        if keeps:
            tier.slots[block_hash] = slot
        else:
            self._changed[block_hash] = None

    def free(self, tier: Tier, slot: int, is_writable: bool) -> None:
        """Give back a reserved slot."""
        if is_writable:
            self._tiers[tier].freed.append(slot)
        else:
            self._tiers[tier].record_failed_write(slot)

    def take_moves(self) -> list[list[Move]]:
        """The lists planned since the last call. Each must be answered by `finish`, in order."""
        unsent, self._unsent = self._unsent, []
        return unsent

    def finish(self, failed: set[int]) -> None:
        moves = self._pending.popleft()
        for index in sorted(failed):
            block_hash, (_, destination) = moves[index]
            tier = self._tier_of(block_hash)
            if tier and (tier.name, tier.slots.get(block_hash)) == destination:
                tier.record_failed_write(tier.slots.pop(block_hash))
                self._changed[block_hash] = None

    def discard(self, block_hash: int) -> None:
        if (tier := self._tier_of(block_hash)) and block_hash in tier.slots:
            tier.freed.append(tier.slots.pop(block_hash))
            self._changed[block_hash] = None

    def clear(self) -> None:
        for tier in self._tiers.values():
            for block_hash in list(tier.slots):
                self.discard(block_hash)

    def take_events(self) -> list[Swapped]:
        by_tier: dict[Tier | None, list[int]] = {}
        for block_hash, tier in self._changed.items():
            by_tier.setdefault(tier, []).append(block_hash)
        self._changed = {}
        return [Swapped(hashes, tier) for tier, hashes in by_tier.items()]

    def snapshot(self) -> None:
        tiers = self._tiers.values()
        self._changed = {each: tier.name for tier in tiers for each in (*tier.slots, *tier.pinned)}

    def _plan(self, moves: list[tuple[int, Move]]) -> None:
        self._pending.append(moves)
        self._unsent.append([move for _, move in moves])

    def _tier_of(self, block_hash: int) -> SwapTier | None:
        tiers = self._tiers.values()
        return next((x for x in tiers if block_hash in x.slots or block_hash in x.pinned), None)

    def _make_room(self, tiers: list[SwapTier], moves: list[tuple[int, Move]]) -> int | None:
        """Take a slot of the first tier. If that tier is full, it demotes its own oldest block."""
        tier, *lower = tiers
        slot = tier.take_slot()
        if slot is None and tier.slots:
            oldest, slot = tier.slots.popitem(last=False)
            self._demote(oldest, (tier.name, slot), lower, moves)
        return slot

    def _demote(
        self,
        block_hash: int,
        source: Location,
        tiers: list[SwapTier],
        moves: list[tuple[int, Move]],
    ) -> None:
        """Move a block to the first tier that can make room."""
        for depth, tier in enumerate(tiers):
            if (slot := self._make_room(tiers[depth:], moves)) is not None:
                tier.slots[block_hash], self._changed[block_hash] = slot, tier.name
                moves.append((block_hash, (source, (tier.name, slot))))
                return
        self._changed[block_hash] = None
