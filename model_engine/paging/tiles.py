"""Cuts a paged row's keys into tiles, each of which a kernel can read from one tensor."""

import math
from itertools import groupby
from typing import Literal, NamedTuple

# Tiles begin at multiples of this many tokens. It is a multiple of every kernel's own tile, so the
# kernels add in the same order as they do for a sequence that fits the pool.
ALIGNMENT = 192
TILE_BYTES = 16 * 2**20  # the most that is copied at once

Source = Literal["pool", "host", "copy"]  # A copy is gathered, from anywhere, for one use.


class Tile(NamedTuple):
    blocks: range  # by position
    source: Source
    pages: list[int]  # of its leading blocks. The pool has the rest.


def plan_tiles(
    pages: list[int], resident: int, stop: int, block_size: int, readable: int, most: int
) -> list[Tile]:
    """Cover `stop` blocks. The pool has those from `resident` on, and `pages` reach at least there.

    A kernel can read the pages below `readable` where they are. A copy has about `most` blocks.
    """
    unit = math.lcm(ALIGNMENT, block_size) // block_size
    pages = pages[: -(-resident // unit) * unit]

    def source(first: int) -> Source:
        own = pages[first : first + unit]
        if not own:
            return "pool"
        return "host" if len(own) == min(unit, stop - first) and max(own) < readable else "copy"

    tiles = []
    for kind, units in groupby(range(0, stop, unit), source):
        firsts = list(units)
        end = min(stop, firsts[-1] + unit)
        size = max(unit, most - most % unit) if kind == "copy" else stop
        for first in range(firsts[0], end, size):
            last = min(end, first + size)
            tiles.append(Tile(range(first, last), kind, pages[first:last]))
    return tiles
