"""A pool of equal blocks, and its prefix cache. A block holds KV, or else a recurrent state."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from kv_cache.idle import IdleBlocks
from kv_cache.swap import SwapManager
from kv_cache.tree import KeyTree
from relay_protocol.messages import CacheEvent, Removed, Stored

# With a swap, this share of the pool is evicted early, so that a new block seldom waits for a copy.
_EVICTED_AHEAD, _MAX_EVICTED_AHEAD = 1 / 32, 256


class _SwapCopy(NamedTuple):
    blocks: list[int]  # the pool's blocks that it reads or writes
    keys: Sequence[int] = ()  # what a restore brings into those blocks
    held: Sequence[int] = ()  # A restore holds its blocks and their prefix until it ends.
    on_end: Callable[[set[int]], None] | None = None  # It gets the indices of the failed moves.
    parents: Mapping[int, int] = {}  # of a restore's keys


class BlockPool:
    """Each block is held by a request, idle (kept only as cache), or blank.

    Tables are released tail first, and a key ranks no lower than its children. So a parent is never
    evicted before them, and the cached keys of full attention always form unbroken prefixes. The
    router's index relies on that.
    """

    def __init__(
        self,
        total: int,
        swap: SwapManager | None = None,
        copying: Counter[int] | None = None,
        first: int = 0,
    ) -> None:
        """The blocks are numbered from `first`. Those that the swap is using go into `copying`."""
        self.total, self.swap, self._ids = total, swap, range(first, first + total)
        self.restored = 0  # blocks brought back from the swap so far
        self._copying = Counter[int]() if copying is None else copying
        self._swap_copies: deque[_SwapCopy] = deque()
        self._restoring: set[int] = set()  # keys
        self._ahead = min(int(total * _EVICTED_AHEAD), _MAX_EVICTED_AHEAD) if swap else 0
        self._holds = [0] * self._ids.stop
        self._blank = list(reversed(self._ids))  # Ascending blocks can share one write.
        self._idle = IdleBlocks()
        self._idle_since: dict[int, float] = {}  # by block, for those that have ever been idle
        self._kept_until: dict[int, float] = {}  # by key: its rank, if that is in the future
        self._latest = 0.0  # the highest of those
        self._demoted: set[int] = set()
        self.now = 0.0  # The owner advances this.
        self._key_of: dict[int, int] = {}
        # A key has several blocks if several sequences computed the same prefix at once.
        self._blocks_of: dict[int, list[int]] = {}
        self._tree = KeyTree()
        self._events: list[CacheEvent] = []

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def is_restoring(self) -> bool:
        return bool(self._restoring)

    def own(self, ids: Iterable[int]) -> list[int]:
        """Those of the ids that are this pool's."""
        return [each for each in ids if each in self._ids]

    def is_cached(self, key: int) -> bool:
        return key in self._blocks_of

    def is_available(self, key: int) -> bool:
        """Whether the key is cached, in the swap, or on its way back from there."""
        return key in self._blocks_of or key in self._restoring or key in (self.swap or ())

    def is_published(self, block: int) -> bool:
        return block in self._key_of

    def shortfall(self, fresh: int, keys: Sequence[int] = ()) -> int:
        """How many more blocks must be free for `take` to succeed."""
        cached = self._find(keys)
        needed = fresh + len(keys) - len(cached) + sum(b in self._idle for b in cached.values())
        return needed - self.free

    def can_take(self, fresh: int, keys: Sequence[int] = ()) -> bool:
        """A key that is being restored for another caller must be waited for, and then shared."""
        is_coming = any(key in self._restoring and key not in self._blocks_of for key in keys)
        return not is_coming and self.shortfall(fresh, keys) <= 0

    def freed_by(self, holds: Iterable[int]) -> int:
        """How many blocks would become free if these holds were released."""
        counts = Counter(self.own(holds))
        return sum(count == self._holds[block] for block, count in counts.items())

    def take(self, fresh: int, keys: Sequence[int] = (), spare: int = 0) -> list[int] | None:
        """Hold each key's block and `fresh` new ones, or nothing if `spare` would not be left.

        Every key must be available. One that is in the swap is restored into a new block, which is
        published when the copy ends.
        """
        if not self.can_take(fresh + spare, keys):
            return None
        found = self._find(keys)
        self.hold(found.values())
        swapped = [key for key in keys if key not in found]
        claimed = self.swap.claim(swapped) if self.swap else []
        count = len(swapped) + fresh
        if (evicted := min(count + self._ahead - len(self._blank), len(self._idle))) > 0:
            self._evict([self._idle.pop() for _ in range(evicted)])
        new = [self._blank.pop() for _ in range(count)]
        self.hold(new)
        restored = new[: len(swapped)]
        found |= zip(swapped, restored, strict=True)
        blocks = [found[key] for key in keys]
        if self.swap and swapped:
            parents = dict(zip(keys[1:], keys, strict=False))
            self.swap.restore(claimed, list(map(self._ids.index, restored)))
            self._start_copy(_SwapCopy(restored, swapped, blocks, parents=parents))
        return blocks + new[len(swapped) :]

    def share(self, keys: Iterable[int]) -> list[int]:
        """Hold the blocks of these keys, which must be cached. This evicts nothing."""
        self.hold(blocks := [self._blocks_of[key][0] for key in keys])
        return blocks

    def finish_swap_copy(self, failed: set[int]) -> None:
        """The oldest list of moves has ended. A restore is kept up to its first failed block."""
        assert self.swap is not None
        self.swap.finish(failed)
        copy = self._swap_copies.popleft()
        self._copying -= Counter(copy.blocks)
        self._restoring.difference_update(copy.keys)
        for block, key in zip(copy.blocks[: min(failed, default=None)], copy.keys, strict=False):
            self.publish(block, key, copy.parents.get(key))
            self.restored += 1
        self.release(copy.held)
        if copy.on_end:
            copy.on_end(failed)

    def follow_swap_copy(self, ids: list[int], on_end: Callable[[set[int]], None]) -> None:
        """The caller has just planned a list of moves, which touches these ids."""
        self._start_copy(_SwapCopy(ids, on_end=on_end))

    def block_of(self, key: int) -> int:
        return self._blocks_of[key][0]

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holds[block] += 1
            self._idle.discard(block)
            self._demoted.discard(block)

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):
            if not self._holds[block]:
                raise RuntimeError(f"block {block} was released more often than held")
            self._holds[block] -= 1
            if not self._holds[block]:
                self._put_back(block)

    def publish(self, block: int, key: int, parent: int | None = None) -> None:
        """Add a held block to the prefix cache. It must be full, and never be written again."""
        if block in self._key_of:
            return  # A request's choices share their prompt's blocks.
        self._key_of[block] = key
        blocks = self._blocks_of.setdefault(key, [])
        blocks.append(block)
        if len(blocks) == 1:
            self._add_event(Stored, key)
            if parent is not None:
                self._tree.add(key, parent)
            if self.swap:
                self.swap.discard(key)

    def demote(self, key: int) -> None:
        """If the key's block is idle, evict it next, and do not save it in the swap."""
        for block in self._blocks_of.get(key, ()):
            if block in self._idle:
                self._idle.put_first(block)
                self._demoted.add(block)

    def demote_prefix(self, keys: Sequence[int]) -> None:
        """Demote as much of a prefix as no request is using, and no other prompt needs."""

        def is_idle(key: int) -> bool:
            return all(block in self._idle for block in self._blocks_of[key])

        for key in reversed(self._tree.removable_end([*takewhile(self.is_cached, keys)], is_idle)):
            self._kept_until.pop(key, None)
            self.demote(key)

    def keep(self, keys: Sequence[int], seconds: float) -> None:
        """Rank these keys as if they were used `seconds` from now. Give whole prefixes.

        Infinity stands for as late as any other key.
        """
        until = self._latest if seconds == math.inf else self.now + seconds
        self._latest, kept = max(self._latest, until), self._kept_until
        for key in reversed(keys) if until > self.now else ():
            if key in self._blocks_of and kept.get(key, until) <= until:
                kept[key] = until
                if (block := self._blocks_of[key][0]) in self._idle:
                    self._idle.discard(block)
                    self._demoted.discard(block)
                    self._idle.add(block, until)

    def expire(self, seconds: float) -> None:
        """Evict the blocks that have been idle for this long."""
        expired = [block for block in self._idle if self.now - self._idle_since[block] > seconds]
        for block in expired:
            self._idle.discard(block)
        self._evict(expired)

    def clear(self) -> None:
        """Evict every idle block, and empty the swap."""
        idle, self._idle = list(self._idle), IdleBlocks()
        self._demoted.update(idle)
        self._evict(idle)
        if self.swap:
            self.swap.clear()

    def take_events(self) -> list[CacheEvent]:
        events, self._events = self._events, []
        return [*events, *self.swap.take_events()] if self.swap else events

    def snapshot(self) -> None:
        """Replace the unsent events with all that is cached."""
        self._events = [Stored(list(self._blocks_of))]
        if self.swap:
            self.swap.snapshot()

    def _find(self, keys: Iterable[int]) -> dict[int, int]:
        return {key: blocks[0] for key in keys if (blocks := self._blocks_of.get(key))}

    def _put_back(self, block: int) -> None:
        if block not in self._key_of:
            self._blank.append(block)
            return
        blocks = self._blocks_of[key := self._key_of[block]]
        if len(blocks) > 1:
            self._unpublish(block)
            self._blank.append(block)
            if (block := blocks[0]) not in self._idle:
                return
            self._idle.discard(block)  # This duplicate takes the released block's place.
            self._demoted.discard(block)
        self._idle.add(block, max(self.now, self._kept_until.get(key, self.now)))
        self._idle_since[block] = self.now

    def _evict(self, blocks: list[int]) -> None:
        evicted = [(self._unpublish(block), block) for block in blocks]
        saved = [(k, b) for k, b in evicted if k not in self._blocks_of and b not in self._demoted]
        self._demoted.difference_update(blocks)
        if not (self.swap and saved):
            self._blank += blocks
            return
        self._blank[:0] = blocks  # These are used last, to give their copies time.
        self.swap.save([(key, self._ids.index(block)) for key, block in saved])
        self._start_copy(_SwapCopy([block for _, block in saved]))

    def _start_copy(self, copy: _SwapCopy) -> None:
        self.hold(copy.held)
        self._copying.update(copy.blocks)
        self._restoring.update(copy.keys)
        self._swap_copies.append(copy)

    def _unpublish(self, block: int) -> int:
        key = self._key_of.pop(block)
        self._blocks_of[key].remove(block)
        if not self._blocks_of[key]:
            del self._blocks_of[key]
            self._kept_until.pop(key, None)
            self._tree.remove(key)
            self._add_event(Removed, key)
        return key

    def _add_event(self, kind: type[Stored] | type[Removed], key: int) -> None:
        if self._events and isinstance(last := self._events[-1], kind):
            last.hashes.append(key)
        else:
            self._events.append(kind([key]))
