"""Block hashes. Each is chained to its parent's, so one hash names a whole prefix."""

from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_64_intdigest


def root_hash(model_revision: str, cache_salt: str) -> int:
    """The parent of every first block."""
    return xxh3_64_intdigest(cache_salt.encode(), xxh3_64_intdigest(model_revision.encode()))


def chain_hashes(tokens: Sequence[int], block_size: int, parent: int) -> list[int]:
    """Hash each whole block of `tokens`, as little-endian u32s."""
    data = np.asarray(tokens, "<u4").tobytes()
    stride = 4 * block_size
    return [
        parent := xxh3_64_intdigest(data[end - stride : end], parent)
        for end in range(stride, len(data) + 1, stride)
    ]


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


class PrefixHashes:
    """The hashes of a sequence's prefixes. `tokens` is the sequence's own list, which may grow."""

    __slots__ = ("_root", "_size", "blocks", "tokens")

    def __init__(self, tokens: list[int], block_size: int, root: int) -> None:
        self.tokens, self._size, self._root = tokens, block_size, root
        self.blocks: list[int] = []  # of the whole blocks, as of the last `update`

    def update(self) -> int:
        """Hash the blocks that the tokens have filled. Returns the number of tokens."""
        hashed = len(self.blocks) * self._size
        self.blocks += chain_hashes(self.tokens[hashed:], self._size, self.at(hashed))
        return len(self.tokens)

    def at(self, position: int) -> int:
        """The hash of the first `position` tokens, which may end inside a block."""
        whole, rest = divmod(position, self._size)
        parent = self.blocks[whole - 1] if whole else self._root
        if not rest:
            return parent
        return chain_hashes(self.tokens[position - rest : position], rest, parent)[0]
