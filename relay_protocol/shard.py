"""A worker's ranks: which part of a model each holds, and what each is called."""

from collections.abc import Iterator
from typing import NamedTuple


class Shard(NamedTuple):
    rank: int = 0
    ranks: int = 1

    @property
    def leads(self) -> bool:
        """Rank 0 also samples the tokens, and talks to the router."""
        return self.rank == 0

    def part(self, whole: int) -> range:
        """This rank's share of `whole` items. With fewer items than ranks, ranks hold copies."""
        start = whole * self.rank // self.ranks
        return range(start, max(start + 1, whole * (self.rank + 1) // self.ranks))

    def sends(self, kv_heads: int, receivers: int) -> Iterator[tuple["Shard", range]]:
        """Each rank of another worker that this one writes to, with the KV heads that it writes."""
        mine, copies = self.part(kv_heads), max(1, self.ranks // kv_heads)
        # Ranks that hold the same head divide the receivers.
        for rank in range(self.rank % copies, receivers, copies):
            theirs = Shard(rank, receivers).part(kv_heads)
            if shared := range(max(mine.start, theirs.start), min(mine.stop, theirs.stop)):
                yield Shard(rank, receivers), shared


WHOLE = Shard()
_DP = ".dp"


def rank_ids(worker: str, ranks: int) -> list[str]:
    """The ids of a worker's data-parallel ranks, such as decode-0.dp1. A lone rank has its id.

    The ranks' incarnations are made from the worker's in the same way.
    """
    return [f"{worker}{_DP}{rank}" for rank in range(ranks)] if ranks > 1 else [worker]


def worker_of(rank_id: str) -> str:
    return rank_id.partition(_DP)[0]


def dp_rank_of(rank_id: str) -> int:
    return int(rank_id.partition(_DP)[2] or 0)
