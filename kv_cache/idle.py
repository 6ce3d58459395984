"""The order in which a pool evicts its idle blocks."""

import heapq
from collections import OrderedDict
from collections.abc import Iterator


class IdleBlocks:
    """The lowest rank goes first, and within a rank the block that came first.

    A table's blocks nearly all share a rank, so the heap has about one entry for each table.
    """

    def __init__(self) -> None:
        self._rank_of: dict[int, float] = {}
        self._by_rank: dict[float, OrderedDict[int, None]] = {}  # None of these is empty.
        self._ranks: list[float] = []  # a heap, which may have more than `_by_rank`

    def __len__(self) -> int:
        return len(self._rank_of)

    def __contains__(self, block: int) -> bool:
        return block in self._rank_of

    def __iter__(self) -> Iterator[int]:
        """In the order of eviction."""
        return (block for rank in sorted(self._by_rank) for block in self._by_rank[rank])

    def add(self, block: int, rank: float) -> None:
        if rank not in self._by_rank:
            if len(self._ranks) > 2 * len(self._by_rank):
                self._ranks = sorted(self._by_rank)
            self._by_rank[rank] = OrderedDict()
            heapq.heappush(self._ranks, rank)
        self._by_rank[rank][block], self._rank_of[block] = None, rank

    def put_first(self, block: int) -> None:
        self.discard(block)
        self.add(block, first := -float("inf"))
        self._by_rank[first].move_to_end(block, last=False)

    def discard(self, block: int) -> None:
        if (rank := self._rank_of.pop(block, None)) is not None:
            blocks = self._by_rank[rank]
            del blocks[block]
            if not blocks:
                del self._by_rank[rank]

    def pop(self) -> int:
        while self._ranks[0] not in self._by_rank:
            heapq.heappop(self._ranks)
        self.discard(block := next(iter(self._by_rank[self._ranks[0]])))
        return block
