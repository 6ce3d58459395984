"""Follows vLLM's prefix cache through its KV events, under kvrelay's own block hashes."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import msgspec
from msgspec import Struct

from kv_cache.hashes import chain_hashes, root_hash
from relay_protocol.messages import CacheEvent, Cleared, KvFormat, Removed, Stored

log = logging.getLogger(__name__)

_VllmHash = int | bytes
_GPU = (None, "GPU")  # vLLM's name for the main pool, on any device
# A model may have several cache groups. Those that keep every token show a prefix best.
_WHOLE_PREFIX_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention")


class BlockStored(Struct, tag=True):
    block_hashes: list[_VllmHash]
    token_ids: list[int]
    parent_block_hash: _VllmHash | None = None
    medium: str | None = None
    extra_keys: list[list[Any] | None] | None = None  # The first block's has the salt.
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None


class BlockRemoved(Struct, tag=True):
    block_hashes: list[_VllmHash]
    medium: str | None = None
    group_idx: int | None = None


class AllBlocksCleared(Struct, tag=True):
    pass


class _EventBatch(Struct, array_like=True):
    time: float
    events: list[BlockStored | BlockRemoved | AllBlocksCleared]


_decode_batch = msgspec.msgpack.Decoder(_EventBatch).decode


@dataclass(slots=True)
class _MirroredBlock:
    hashes: list[int]  # ours: several, if vLLM's blocks are larger
    copies: int = 0  # vLLM can hold one prefix in several blocks.


class CacheMirror:
    """Every request's salt is the mirror's epoch and the root of our hashes.

    So an event says by itself how to hash its tokens, and a new epoch hides all earlier blocks from
    later requests, as if the cache had been cleared.
    """

    def __init__(self, kv_format: KvFormat) -> None:
        self._revision, self._block_size = kv_format.model_revision, kv_format.block_size
        self._epoch = self._next_batch = 0
        self._blocks: dict[tuple[int | None, _VllmHash], _MirroredBlock] = {}  # by group and hash
        self._holders = Counter[int]()  # the number of vLLM's blocks that have each of our hashes
        self._events: list[CacheEvent] = []
        self._kinds: Sequence[str | None] = ["sliding_window"]  # until a better group is seen

    def __len__(self) -> int:
        return len(self._holders)

    def salt_for(self, cache_salt: str) -> str:
        return f"{self._epoch}-{root_hash(self._revision, cache_salt):x}"

    def cached_tokens(self, prompt: Sequence[int], cache_salt: str, granule: int) -> int:
        """vLLM reuses whole blocks of `granule` tokens, and always computes the last token."""
        hashes = chain_hashes(prompt[:-1], self._block_size, root_hash(self._revision, cache_salt))
        tokens = self._block_size * sum(1 for _ in takewhile(self._holders.get, hashes))
        return tokens - tokens % granule

    def take_events(self) -> list[CacheEvent]:
        events, self._events = self._events, []
        return events

    def snapshot(self) -> None:
        self._events = [Cleared(), Stored(list(self._holders))]

    def begin_epoch(self) -> None:
        self._epoch += 1
        self._clear()

    def apply(self, sequence: int, payload: bytes) -> None:
        """Apply one of vLLM's batches. vLLM offers no snapshot, so a gap empties the mirror."""
        if sequence != self._next_batch:
            self._clear()
        self._next_batch = sequence + 1
        try:
            batch = _decode_batch(payload)
        except msgspec.DecodeError as error:
            log.warning("cannot read vLLM's KV events: %s", error)
            return
        kinds = (each.kv_cache_spec_kind for each in batch.events if isinstance(each, BlockStored))
        if any(kind in _WHOLE_PREFIX_KINDS for kind in kinds):
            self._kinds = _WHOLE_PREFIX_KINDS
        for event in batch.events:
            if isinstance(event, AllBlocksCleared):
                self._clear()
            elif event.medium not in _GPU:
                continue
            elif isinstance(event, BlockRemoved):
                self._remove(event)
            elif event.kv_cache_spec_kind in self._kinds and event.block_hashes:
                self._store(event)

    def _store(self, event: BlockStored) -> None:
        if (parent := self._parent(event)) is None:
            return
        hashes = chain_hashes(event.token_ids, self._block_size, parent)
        each, new = len(hashes) // len(event.block_hashes), []
        for index, theirs in enumerate(event.block_hashes if each else ()):
            ours = _MirroredBlock(hashes[index * each : (index + 1) * each])
            block = self._blocks.setdefault((event.group_idx, theirs), ours)
            block.copies += 1
            new += [value for value in block.hashes if value not in self._holders]
            self._holders.update(block.hashes)
        if new:
            self._events.append(Stored(new))

    def _parent(self, event: BlockStored) -> int | None:
        """Our hash of what comes before the event's blocks, or None if their epoch has ended."""
        if event.parent_block_hash is not None:
            parent = self._blocks.get((event.group_idx, event.parent_block_hash))
            return parent.hashes[-1] if parent else None
        keys = (event.extra_keys or [None])[0] or [""]
        epoch, _, root = str(keys[-1]).partition("-")
        return int(root, 16) if epoch == str(self._epoch) else None

    def _remove(self, event: BlockRemoved) -> None:
        gone = []
        for key in ((event.group_idx, theirs) for theirs in event.block_hashes):
            if block := self._blocks.get(key):
                block.copies -= 1
                if not block.copies:
                    del self._blocks[key]
                self._holders.subtract(block.hashes)
                for value in block.hashes:
                    if not self._holders[value]:
                        del self._holders[value]
                        gone.append(value)
        if gone:
            self._events.append(Removed(gone))

    def _clear(self) -> None:
        self._blocks, self._holders, self._events = {}, Counter(), [Cleared()]
