"""Which workers have which prefixes. A worker is its index, and a set of workers is a bitmask."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kv_cache.groups import CacheGroups, groups_of
from kv_cache.hashes import blocks_for, chain_hashes, root_hash
from relay_protocol.messages import KvFormat
from relay_protocol.requests import Adapter, Image, Request


class HashedPrompt(NamedTuple):
    """All that routing needs to know about a request."""

    length: int
    block_size: int
    blocks: int
    hashes: list[int]  # of its full blocks
    choices: int
    needs_logprobs: bool  # Every token must then be computed, whatever is cached.
    priority: int
    groups: CacheGroups
    generated: int = 0  # output tokens that a retry must recompute as well
    adapter: Adapter | None = None
    images: Sequence[Image] = ()
    waited: float = 0.0  # the seconds that it has been queued, if it is being priced again

    @classmethod
    def of(cls, request: Request, kv_format: KvFormat) -> "HashedPrompt":
        length, size, sampling = len(request.prompt), kv_format.block_size, request.sampling
        root = root_hash(kv_format.model_revision, request.cache_salt, request.adapter_key)
        hashes = chain_hashes(request.prompt, size, root, request.images)
        return cls(
            length=length,
            block_size=size,
            blocks=blocks_for(length, size),
            hashes=hashes,
            choices=sampling.n,
            needs_logprobs=sampling.prompt_logprobs is not None,
            priority=request.priority,
            groups=groups_of(kv_format),
            adapter=request.adapter,
            images=request.images,
        )

    @property
    def last_boundary(self) -> int:
        return self.groups.last_boundary(self.length)


class Overlaps(NamedTuple):
    """How many leading blocks of one prompt each worker has."""

    levels: list[tuple[int, int]]  # (blocks, the workers with exactly that many), longest first

    def of(self, worker: int) -> int:
        for blocks, workers in self.levels:
            if workers >> worker & 1:
                return blocks
        return 0

    def up_to(self, limit: int) -> "Overlaps":
        if not self.levels or self.levels[0][0] <= limit:
            return self
        return Overlaps([]).union(Overlaps([(min(n, limit), mask) for n, mask in self.levels]))

    def beyond(self, other: "Overlaps") -> "Overlaps":
        """The workers whose overlap is longer here than in `other`."""
        levels = (
            (blocks, workers & ~sum(mask for n, mask in other.levels if n >= blocks))
            for blocks, workers in self.levels
        )
        return Overlaps([level for level in levels if level[1]])

    def union(self, other: "Overlaps") -> "Overlaps":
        """The longer of each worker's two overlaps."""
        levels: dict[int, int] = {}
        seen = 0
        for blocks, workers in sorted(self.levels + other.levels, reverse=True):
            if workers & ~seen:
                levels[blocks] = levels.get(blocks, 0) | workers & ~seen
                seen |= workers
        return Overlaps(list(levels.items()))


class PrefixIndex:
    """A hash table from each block's hash to the workers that hold the block.

    For `overlaps`, each worker's hashes must form unbroken prefixes. The set of holders then only
    shrinks along a prompt, so it can use binary search.
    """

    def __init__(self) -> None:
        self._holders: dict[int, int] = {}  # by hash
        self._sizes = Counter[int]()

    def size(self, worker: int) -> int:
        return self._sizes[worker]

    def add(self, worker: int, hashes: Iterable[int]) -> None:
        """The worker must not already hold any of these hashes."""
        holders, bit, count = self._holders, 1 << worker, 0
        for block in hashes:
            holders[block] = holders.get(block, 0) | bit
            count += 1
        self._sizes[worker] += count

    def remove(self, worker: int, hashes: Iterable[int]) -> None:
        holders, bit, count = self._holders, 1 << worker, 0
        for block in hashes:
            if others := holders.pop(block) ^ bit:
                holders[block] = others
            count += 1
        self._sizes[worker] -= count

    def holders(self, block: int) -> int:
        return self._holders.get(block, 0)

    def overlaps(self, hashes: list[int], among: int = -1) -> Overlaps:
        holders = self._holders
        levels = []
        left, depth = (holders.get(hashes[0], 0) & among if hashes else 0), 0

        def some_worker_lacks(block: int) -> bool:
            return holders.get(block, 0) & left != left

        while left:
            depth = bisect_left(hashes, True, depth, key=some_worker_lacks)
            deeper = left & holders.get(hashes[depth], 0) if depth < len(hashes) else 0
            levels.append((depth, left ^ deeper))
            left = deeper
        return Overlaps(levels[::-1])


@dataclass(slots=True)
class _Node:
    """A run of blocks that the same prompts pass through."""

    hashes: list[int]
    claims: dict[int, int] = field(default_factory=dict)  # the number of prompts, by worker
    workers: int = 0  # the keys of `claims`, as a mask
    children: dict[int, "_Node"] = field(default_factory=dict)  # by their first hashes

    def shared_with(self, hashes: list[int], start: int) -> int:
        """How many blocks match `hashes` from `start`. Chained hashes differ after a mismatch."""
        limit = min(len(self.hashes), len(hashes) - start)
        if self.hashes[limit - 1] == hashes[start + limit - 1]:
            return limit
        return bisect_left(range(limit), True, key=lambda at: self.hashes[at] != hashes[start + at])

    def split(self, length: int) -> None:
        tail = _Node(self.hashes[length:], dict(self.claims), self.workers, self.children)
        self.hashes, self.children = self.hashes[:length], {tail.hashes[0]: tail}

    def join_only_child(self) -> None:
        if len(self.children) == 1:
            [child] = self.children.values()
            if child.claims == self.claims:
                self.hashes, self.children = self.hashes + child.hashes, child.children


class PromptTree:
    """The prompts booked on workers, as a radix tree.

    Adding or removing a prompt takes one step for each branch on its path, however long it is.
    """

    def __init__(self) -> None:
        self._root = _Node([])
        self._sizes = Counter[int]()

    def size(self, worker: int) -> int:
        """The number of distinct blocks booked on the worker."""
        return self._sizes[worker]

    def add(self, worker: int, hashes: list[int]) -> None:
        node, depth = self._root, 0
        while depth < len(hashes):
            if hashes[depth] not in node.children:
                node.children[hashes[depth]] = _Node(hashes[depth:])
            node = node.children[hashes[depth]]
            if (shared := node.shared_with(hashes, depth)) < len(node.hashes):
                node.split(shared)
            if worker not in node.claims:
                node.workers |= 1 << worker
                self._sizes[worker] += shared
            node.claims[worker] = node.claims.get(worker, 0) + 1
            depth += shared

    def remove(self, worker: int, hashes: list[int]) -> None:
        path = [self._root, *(node for node, _ in self._walk(hashes))]
        while len(path) > 1:
            node = path.pop()
            if count := node.claims.pop(worker) - 1:
                node.claims[worker] = count
            else:
                node.workers ^= 1 << worker
                self._sizes[worker] -= len(node.hashes)
            if node.claims:
                node.join_only_child()
            else:
                del path[-1].children[node.hashes[0]]

    def overlaps(self, hashes: list[int]) -> Overlaps:
        levels, deeper = [], 0
        for node, depth in reversed(list(self._walk(hashes))):
            if node.workers != deeper:
                levels.append((depth, node.workers ^ deeper))
                deeper = node.workers
        return Overlaps(levels)

    def _walk(self, hashes: list[int]) -> Iterator[tuple[_Node, int]]:
        """Yield each node on the prompt's path, with the number of blocks matched so far."""
        node, depth = self._root, 0
        while depth < len(hashes) and (child := node.children.get(hashes[depth])):
            node, shared = child, child.shared_with(hashes, depth)
            depth += shared
            yield node, depth
            if shared < len(node.hashes):
                return
