"""The block pool and its prefix cache."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

from kv_cache.swap import Swap
from relay_protocol.messages import CacheEvent, Cleared, Removed, Stored


class BlockPool:
    """Every block is held, idle (unheld, but kept for its hash) or blank.

    Tables are released tail first, so a parent is never evicted before its children, and the
    cached hashes are always unbroken prefixes. The router's index relies on that.
    """

    def __init__(self, total: int, block_size: int, swap: Swap | None = None) -> None:
        self.total = total
        self.block_size = block_size
        self.swap = swap
        self._holds = [0] * total
        self._blank = list(reversed(range(total)))  # popped ascending: neighbours share a write
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._hash_of: dict[int, int] = {}
        # Sequences that compute the same prefix at once each publish a copy of it.
        self._copies: dict[int, list[int]] = {}
        self._events: list[CacheEvent] = []

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def match(self, hashes: Iterable[int]) -> list[int]:
        """The blocks of the longest cached run at the start of `hashes`."""
        blocks = []
        for block_hash in hashes:
            if block_hash not in self._copies:
                break
            blocks.append(self._copies[block_hash][0])
        return blocks

    def shortfall(self, fresh: int, shared: Iterable[int]) -> int:
        """How many more blocks must be free to hold `shared` and take `fresh` new ones."""
        return fresh + sum(block in self._idle for block in shared) - self.free

    def freed_by(self, holds: Iterable[int]) -> int:
        """How many blocks would be free that are not now, if these holds were released."""
        return sum(count == self._holds[block] for block, count in Counter(holds).items())

    def take(
        self, fresh: int, shared: Sequence[int] = (), spare: int = 0, wanted: Sequence[int] = ()
    ) -> list[int] | None:
        """Hold `shared` and return `fresh` new blocks, if `spare` stay free. All or nothing.

        The leading `wanted` hashes that the swap has come back, published, in the first of them.
        """
        if self.shortfall(fresh + spare, shared) > 0:
            return None
        self.hold(shared)
        claim = self.swap.claim(wanted) if self.swap else []
        if fresh > len(self._blank):
            self._evict(fresh - len(self._blank))
        blocks = [self._blank.pop() for _ in range(fresh)]
        self.hold(blocks)
        for index in range(self.swap.restore(claim, blocks) if self.swap and claim else 0):
            self.publish(blocks[index], wanted[index])
        return blocks

    def is_published(self, block: int) -> bool:
        return block in self._hash_of

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holds[block] += 1
            self._idle.pop(block, None)

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):
            if not self._holds[block]:
                raise RuntimeError(f"block {block} was released more often than held")
            self._holds[block] -= 1
            if not self._holds[block]:
                self._put_back(block)

    def publish(self, block: int, block_hash: int) -> None:
        """Offer a held block, now full and never to be written again, to later prompts."""
        if block in self._hash_of:
            return  # choices share their prompt's blocks
        self._hash_of[block] = block_hash
        copies = self._copies.setdefault(block_hash, [])
        copies.append(block)
        if len(copies) == 1:
            self._note(Stored, block_hash)
            if self.swap:
                self.swap.discard(block_hash)

    def take_events(self) -> list[CacheEvent]:
        events, self._events = self._events, []
        return [*events, *self.swap.take_events()] if self.swap else events

    def snapshot(self) -> None:
        """Replace the unsent events with the whole cache."""
        self._events = [Cleared(), Stored(list(self._copies))]
        if self.swap:
            self.swap.snapshot()

    def _put_back(self, block: int) -> None:
        if block not in self._hash_of:
            self._blank.append(block)
            return
        copies = self._copies[self._hash_of[block]]
        if len(copies) == 1:
            self._idle[block] = None
            return
        self._forget(block)
        if copies[0] in self._idle:
            self._idle.move_to_end(copies[0])  # it now stands for a parent that was just used

    def _evict(self, count: int) -> None:
        leaving = []
        for _ in range(count):
            block = self._idle.popitem(last=False)[0]
            block_hash = self._hash_of[block]
            self._forget(block)
            if self.swap and block_hash not in self._copies:
                leaving.append((block_hash, block))
        if self.swap:
            self.swap.save(leaving)

    def _forget(self, block: int) -> None:
        block_hash = self._hash_of.pop(block)
        self._copies[block_hash].remove(block)
        if not self._copies[block_hash]:
            del self._copies[block_hash]
            self._note(Removed, block_hash)
        self._blank.append(block)

    def _note(self, kind: type[Stored] | type[Removed], block_hash: int) -> None:
        if self._events and isinstance(last := self._events[-1], kind):
            last.hashes.append(block_hash)
        else:
            self._events.append(kind([block_hash]))
