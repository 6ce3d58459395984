"""Tracks append-only lists, such as block tables, so that a step copies only their new items."""

from typing import NamedTuple

import numpy as np


class ListDelta(NamedTuple):
    list_index: int
    start: int  # the position of the first new item; 0 if the index now holds another list
    items: list[int]


class ListTracker:
    """Gives each list an index into a table of fixed size, and evicts the least recently used.

    A list is known by its identity, so its owner must replace it to make any change but an append.
    """

    def __init__(self, count: int) -> None:
        self.copied = [0] * count  # by index: how many items the caller has copied
        self._lists: list[list[int] | None] = [None] * count  # References keep the ids unique.
        self._by_identity: dict[int, int] = {}
        self._last_used = np.zeros(count, np.int64)
        self._clock = 0

    def assign(self, lists: list[list[int]]) -> list[int]:
        try:
            indices = [self._by_identity[id(each)] for each in lists]
        except KeyError:
            self._admit(lists)
            return self.assign(lists)
        self._clock += 1
        self._last_used[indices] = self._clock
        return indices

    def follow(self, lists: list[list[int]]) -> tuple[list[int], list[ListDelta]]:
        """Each list's index, and the items that the lists have gained since the last call."""
        indices, copied, deltas = self.assign(lists), self.copied, []
        for index, items in zip(indices, lists, strict=True):
            if (start := copied[index]) < len(items):
                deltas.append(delta := ListDelta(index, start, items[start:]))
                copied[index] += len(delta.items)
        return indices, deltas

    def forget_copies(self) -> None:
        self.copied[:] = [0] * len(self.copied)

    def _admit(self, lists: list[list[int]]) -> None:
        wanted = {id(each): each for each in lists}
        if len(wanted) > len(self._lists):
            raise ValueError(f"a step has {len(wanted)} sequences, and room for {len(self._lists)}")
        oldest_first = np.argsort(self._last_used).tolist()
        spare = (index for index in oldest_first if id(self._lists[index]) not in wanted)
        for identity, items in wanted.items():
            if identity not in self._by_identity:
                index = self._by_identity[identity] = next(spare)
                self._by_identity.pop(id(self._lists[index]), None)
                self._lists[index], self.copied[index] = items, 0
