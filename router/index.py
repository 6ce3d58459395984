"""Which workers have which prefixes."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple


class Overlaps(NamedTuple):
    """How many leading blocks of one prompt each worker has."""

    levels: list[tuple[int, int]]  # (blocks, bitmask of the workers with just so many), most first

    def of(self, worker: int) -> int:
        for blocks, workers in self.levels:
            if workers >> worker & 1:
                return blocks
        return 0


class PrefixIndex:
    """Block hashes by worker, counted, so that several claims can overlap.

    Workers are small integers. Each one's hashes must form unbroken prefixes: then the set of
    workers only shrinks along a prompt's chain, and a lookup can bisect it.
    """

    def __init__(self) -> None:
        self._holders: dict[int, int] = {}  # hash -> bitmask of workers
        self._claims: defaultdict[int, dict[int, int]] = defaultdict(dict)  # worker -> hash -> n

    def size(self, worker: int) -> int:
        return len(self._claims[worker])

    def add(self, worker: int, hashes: Iterable[int]) -> None:
        holders, claims, bit = self._holders, self._claims[worker], 1 << worker
        for block in hashes:
            if block in claims:
                claims[block] += 1
            else:
                claims[block] = 1
                holders[block] = holders.get(block, 0) | bit

    def remove(self, worker: int, hashes: Iterable[int]) -> None:
        holders, claims, bit = self._holders, self._claims[worker], 1 << worker
        for block in hashes:
            if count := claims.pop(block) - 1:
                claims[block] = count
            elif others := holders.pop(block) ^ bit:
                holders[block] = others

    def holders(self, block: int) -> int:
        return self._holders.get(block, 0)

    def overlaps(self, hashes: list[int]) -> Overlaps:
        holders = self._holders
        levels = []
        left, depth = (holders.get(hashes[0], 0) if hashes else 0), 0

        def one_lacks(block: int) -> bool:
            return holders.get(block, 0) & left != left

        while left:
            depth = bisect_left(hashes, True, depth, key=one_lacks)
            deeper = left & holders.get(hashes[depth], 0) if depth < len(hashes) else 0
            levels.append((depth, left ^ deeper))
            left = deeper
        return Overlaps(levels[::-1])
