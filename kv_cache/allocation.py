"""Works out what a sequence can reuse from the cache, and what it must take. It changes nothing."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import NamedTuple

from kv_cache.groups import CacheGroup
from kv_cache.hashes import PrefixHashes, blocks_for
from kv_cache.manager import CacheManager

HasKey = Callable[[int], bool]


class GroupRun(NamedTuple):
    """A paged group's blocks: from index `first`, those with these keys, and then fresh ones."""

    first: int
    keys: list[int]
    fresh: int


class Allocation(NamedTuple):
    """What a block table opens with. It gets all of this, or nothing."""

    position: int  # The first row will start here.
    runs: list[GroupRun]
    checkpoint: list[int]  # the key of the state at `position`, if that is cached
    matched: int = 0  # blocks that the first group has, which may be more than can be reused
    redoes_last: bool = False  # Each run's last key is a block to copy, and not to share.
    is_received: bool = False  # Another worker will write what is missing before `position`.
    page_keys: Sequence[int] = ()  # A paged table takes these pages, and `fresh_pages` more.
    fresh_pages: int = 0

    @property
    def keys(self) -> list[int]:
        return [key for run in self.runs for key in run.keys]

    @property
    def fresh(self) -> int:
        return sum(run.fresh for run in self.runs)

    @property
    def fresh_states(self) -> int:
        """One slot is for the first row to write, and one for a state that will be received."""
        return 1 + (self.is_received and not self.checkpoint)


def plan_compute(
    cache: CacheManager, hashes: PrefixHashes, length: int, room: int, reusable: int
) -> Allocation:
    """Plan for `length` tokens and `room` more, of which the first `reusable` may be cached.

    The last token is always computed, for its logits, and never in a shared block.
    """
    size = cache.block_size
    whole = min(cache.groups.last_boundary(length), reusable // size)
    if whole * size == length and resume_point(cache, hashes, whole, cache.is_cached) == whole:
        # The copies' sources take the place of `room`, so that any prompt which fits can open.
        runs = [_run(cache, group, hashes, whole, whole, length) for group in cache.groups.paged]
        runs = [run._replace(fresh=1) for run in runs]
        return Allocation(length - 1, runs, [], whole, redoes_last=True)
    limit = min(whole, (length - 1) // size)
    boundary = resume_point(cache, hashes, limit, cache.is_available)
    matched = leading_run(cache.groups.paged[0], hashes, boundary, limit, cache.is_available)
    return plan_resume(cache, hashes, boundary * size, length + room)._replace(matched=matched)


def plan_resume(
    cache: CacheManager, hashes: PrefixHashes, position: int, length: int
) -> Allocation:
    """Plan for `length` tokens. Every group must be available up to `position`."""
    boundary, state = position // cache.block_size, cache.groups.state
    runs = [_run(cache, group, hashes, boundary, boundary, length) for group in cache.groups.paged]
    checkpoint = [state.key(hashes.at(position))] if state and position else []
    return Allocation(position, runs, checkpoint, boundary)


def plan_receive(
    cache: CacheManager, hashes: PrefixHashes, length: int, room: int, has: HasKey
) -> Allocation:
    """Plan to receive `length` tokens. Each group reuses what it has, whatever the others lack."""
    boundary, state, runs = length // cache.block_size, cache.groups.state, []
    for group in cache.groups.paged:
        cached = leading_run(group, hashes, group.first(boundary), boundary, has)
        runs.append(_run(cache, group, hashes, boundary, cached, length + room))
    checkpoint = list(filter(has, [state.key(hashes.at(length))])) if state else []
    return Allocation(length, runs, checkpoint, is_received=True)


def resume_point(
    cache: CacheManager, hashes: PrefixHashes, limit: int, has: HasKey, held: int = 0
) -> int:
    """The furthest boundary, up to `limit`, at which every group has what it needs.

    The caller holds the first group's blocks before `held`, so those need not be looked up.
    """
    if (group := cache.groups.paged[0]).reach is None:
        limit = leading_run(group, hashes, min(held, limit), limit, has)
    return next(cache.groups.resume_points(hashes.blocks, {limit: 1}, has), (0, 0))[0]


def leading_run(group: CacheGroup, hashes: PrefixHashes, start: int, stop: int, has: HasKey) -> int:
    """The first block from `start` that the group lacks, or else `stop`."""
    keys = (group.key(hashes.blocks[index]) for index in range(start, stop))
    return start + sum(1 for _ in takewhile(has, keys))


def _run(
    cache: CacheManager,
    group: CacheGroup,
    hashes: PrefixHashes,
    boundary: int,
    cached: int,
    length: int,
) -> GroupRun:
    """A window takes only what it can reach and a chunk more. It then reuses that as it slides."""
    first, ahead = group.first(boundary), cache.groups.chunk_blocks(cache.chunk)
    stop = first + group.peak(blocks_for(length, cache.block_size) - first, ahead)
    return GroupRun(first, group.keys(hashes.blocks[first:cached]), stop - cached)
