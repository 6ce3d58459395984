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
