"""Reads a manifest group by group, and checks it before any write."""

from itertools import accumulate, cycle, islice
from typing import NamedTuple

from kv_cache.groups import CacheGroup, CacheGroups, groups_of
from kv_cache.hashes import blocks_for
from relay_protocol.messages import Hello, KvFormat, Manifest


class ManifestPart(NamedTuple):
    """One group's blocks, which run to the prompt's end."""

    group: CacheGroup
    start: int  # the first block's index in the prompt
    offset: int  # and in the manifest
    blocks: list[int]


def parts_of(manifest: Manifest, length: int, groups: CacheGroups) -> list[ManifestPart]:
    stop, later = blocks_for(length, groups.block_size), manifest.later_counts
    counts = [len(manifest.blocks) - sum(later), *later]
    return [
        ManifestPart(group, stop - count, end - count, manifest.blocks[end - count : end])
        for group, count, end in zip(groups.all, counts, accumulate(counts), strict=True)
    ]


def first_missing(manifest: Manifest, length: int, groups: CacheGroups) -> int:
    """The first block that the receiver lacks in any group of full attention."""
    later = manifest.later_counts
    counts = [len(manifest.blocks) - sum(later), *later][: groups.full]
    return max(0, blocks_for(length, groups.block_size) - max(counts, default=0))


def wants_no_state(manifest: Manifest, groups: CacheGroups) -> bool:
    """Whether the model has a state, and the receiver has found it in its own cache."""
    return groups.state is not None and manifest.later_counts[-1:] == [0]


def manifest_error(manifest: Manifest, length: int, kv: KvFormat, peer: Hello | None) -> str | None:
    """Why a worker with this format must not write a prompt of `length` tokens, if it must not."""
    if peer is None or peer.incarnation != manifest.incarnation:
        return f"agent {manifest.agent} is not a known peer"
    if mismatch := kv.mismatch(peer.format):
        return mismatch
    size, groups, later = kv.block_size, groups_of(kv), manifest.later_counts
    if manifest.prefix % size or not 0 <= manifest.prefix <= length:
        return f"prefix {manifest.prefix} is not a block boundary of the prompt"
    if len(later) != len(groups.all) - 1 or min(later, default=0) < 0:
        return f"it should count the blocks of {len(groups.all)} cache groups"
    stop = blocks_for(length, size)
    needed = stop - manifest.prefix // size + sum(later)
    if needed != len(manifest.blocks) or not _are_distinct(manifest, length, groups):
        return f"it should name {needed} distinct blocks"
    blocks, states = peer.endpoint.blocks, peer.endpoint.states
    for part in parts_of(manifest, length, groups):
        is_state = part.group is groups.state
        if part.start < (stop - 1 if is_state else part.group.first(length // size)):
            return f"it asks for more of {part.group.name} than a sequence keeps"
        pool = range(blocks, blocks + states) if is_state else range(blocks)
        if not all(block in pool for block in part.blocks):
            return f"it names a block outside the pool of {len(pool)}"
    return None


def _are_distinct(manifest: Manifest, length: int, groups: CacheGroups) -> bool:
    """Under a limit, a group of full attention repeats the blocks that come before the limit."""
    named = []
    for part in parts_of(manifest, length, groups):
        is_ring = manifest.limit is not None and part.group.reach is None
        ring = part.blocks[: (manifest.limit or 0) - part.start] if is_ring else part.blocks
        if part.blocks != list(islice(cycle(ring), len(part.blocks))):
            return False
        named += ring
    return len(named) == len(set(named))
