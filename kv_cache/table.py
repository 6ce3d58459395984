"""One sequence's blocks."""

from collections.abc import Sequence
from itertools import takewhile

from kv_cache.hashes import blocks_for, chain_hashes
from kv_cache.pool import BlockPool

# Models with sliding windows or recurrent state will have a table in further cache groups.
FULL_ATTENTION = "full_attention"


class BlockTable:
    """Owns one hold on each of `blocks`, and on `source`, until `surrender`."""

    __slots__ = ("_hashes", "_pool", "_published", "_root", "_size", "blocks", "source")

    def __init__(self, pool: BlockPool, root: int) -> None:
        self._pool = pool
        self._size = pool.block_size
        self._root = root
        self._hashes: list[int] = []
        self._published = 0  # leading blocks that are in the prefix cache
        self.blocks: list[int] = []
        # A block to copy into the first private one, before anything is computed there.
        self.source: int | None = None

    @property
    def next_hash(self) -> int | None:
        """The hash of the next whole block to compute. None if there is none, or it is a copy."""
        if self.source is not None or self._published >= len(self._hashes):
            return None
        return self._hashes[self._published]

    def open_to_compute(self, tokens: list[int], room: int, spare: int, reuse: bool) -> int | None:
        """Take blocks for `tokens` and `room` more. Returns how many need no computing.

        The last token is always computed, for its logits, and never in a block that is shared.
        """
        hashes = self._hashed(tokens)
        cached = self._pool.match(hashes) if reuse else []
        if len(cached) * self._size < len(tokens):
            swapped = hashes[len(cached) : (len(tokens) - 1) // self._size] if reuse else []
            opened = self._open(cached, len(tokens) + room, spare, wanted=swapped)
            return self._published * self._size if opened else None
        # The source stands in for the room, so that a prompt which fits the pool still opens.
        return len(tokens) - 1 if self._open(cached[:-1], len(tokens), spare, cached[-1]) else None

    def open_to_receive(self, tokens: list[int], spare: int) -> int | None:
        """Take blocks for `tokens` and one more. Returns how many need no sending."""
        cached = self._pool.match(self._hashed(tokens))
        opened = self._open(cached, len(tokens) + 1, spare, wanted=self._hashes[len(cached) :])
        return self._published * self._size if opened else None

    def open_as_fork(self, parent: "BlockTable", length: int) -> bool:
        """Share the whole blocks of `parent`'s first `length` tokens, and copy the partial one."""
        whole, partial = divmod(length, self._size)
        self._hashes = parent._hashes[:whole]
        source = parent.blocks[whole] if partial else None
        return self._open(parent.blocks[:whole], length + 1, 0, source)

    def shortfall(self, tokens: list[int], room: int, reuse: bool) -> int:
        """How many more blocks must be free before this table can open."""
        cached = self._pool.match(self._hashed(tokens)) if reuse else []
        fresh = blocks_for(len(tokens) + room, self._size) - len(cached)
        return self._pool.shortfall(fresh, cached)

    def catch_up(self, tokens: list[int], computed: int) -> int:
        """Swap in what others have cached since this table opened. Returns the new `computed`.

        No launched step may have a row of this table, because its own blocks are given back.
        """
        first, hashes = self._published, self._hashes
        cached = self._pool.match(hashes[index] for index in range(first, len(hashes)))
        if not cached or computed >= len(tokens) - 1:
            return computed
        self._pool.hold(cached)
        reached = (first + len(cached)) * self._size
        if reached == len(tokens):  # the last token is computed again, in a copy of its block
            self.source, reached = cached.pop(), reached - 1
        self._published += len(cached)
        self._pool.release(self.blocks[first : self._published])
        # This makes a new list, because an engine takes one that it has seen to have only grown.
        self.blocks = [*self.blocks[:first], *cached, *self.blocks[self._published :]]
        return reached

    def cover(self, length: int, spare: int = 0) -> bool:
        """Grow to hold `length` tokens, if `spare` blocks stay free."""
        lacking = blocks_for(length, self._size) - len(self.blocks)
        fresh = self._pool.take(lacking, spare=spare) if lacking > 0 else []
        self.blocks += fresh or ()
        return fresh is not None

    def take_copy(self) -> tuple[int, int] | None:
        """The (source, destination) copy that is due. The hold on the source goes with it."""
        source, self.source = self.source, None
        return None if source is None else (source, self.blocks[self._published])

    def publish(self, tokens: list[int], computed: int) -> None:
        """Cache the blocks that the first `computed` tokens fill."""
        hashes = self._hashed(tokens)
        for index in range(self._published, computed // self._size):
            self._pool.publish(self.blocks[index], hashes[index])
            self._published = index + 1

    def surrender(self) -> list[int]:
        """Empty the table, and hand its holds to the caller."""
        held = self.blocks if self.source is None else [*self.blocks, self.source]
        self.blocks, self.source, self._published = [], None, 0
        return held

    def _open(
        self,
        shared: list[int],
        length: int,
        spare: int,
        source: int | None = None,
        wanted: Sequence[int] = (),
    ) -> bool:
        held = shared if source is None else [*shared, source]
        fresh = self._pool.take(blocks_for(length, self._size) - len(shared), held, spare, wanted)
        if fresh is None:
            return False
        restored = list(takewhile(self._pool.is_published, fresh))
        self.blocks, self.source = shared + fresh, source
        self._published = len(shared) + len(restored)
        return True

    def _hashed(self, tokens: list[int]) -> list[int]:
        parent = self._hashes[-1] if self._hashes else self._root
        self._hashes += chain_hashes(tokens[len(self._hashes) * self._size :], self._size, parent)
        return self._hashes
