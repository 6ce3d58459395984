"""Following lists that only grow, so that each step copies only what is new in them."""

from typing import NamedTuple

import numpy as np


class Growth(NamedTuple):
    slot: int
    start: int  # 0 if the slot now holds another list
    items: list[int]


class Slots:
    """Gives each list a slot, which it keeps until it is the one unused for longest.

    A list is known by its identity, so its owner must replace it to make any change but an append.
    """

    def __init__(self, count: int) -> None:
        self.copied = [0] * count  # how many items of each slot's list its user has taken
        self._lists: list[list[int] | None] = [None] * count  # These keep the identities unique.
        self._by_identity: dict[int, int] = {}
        self._last_used = np.zeros(count, np.int64)
        self._clock = 0

    def assign(self, lists: list[list[int]]) -> list[int]:
        try:
            slots = [self._by_identity[id(each)] for each in lists]
        except KeyError:
            self._admit(lists)
            return self.assign(lists)
        self._clock += 1
        self._last_used[slots] = self._clock
        return slots

    def follow(self, lists: list[list[int]]) -> tuple[list[int], list[Growth]]:
        """Each list's slot, and all that the lists have gained since they were last followed."""
        slots, copied, grown = self.assign(lists), self.copied, []
        for slot, items in zip(slots, lists, strict=True):
            if (start := copied[slot]) < len(items):
                grown.append(Growth(slot, start, items[start:]))
                copied[slot] = len(items)
        return slots, grown

    def forget_copies(self) -> None:
        self.copied[:] = [0] * len(self.copied)

    def _admit(self, lists: list[list[int]]) -> None:
        wanted = {id(each): each for each in lists}
        if len(wanted) > len(self._lists):
            raise ValueError(f"a step has {len(wanted)} sequences, and room for {len(self._lists)}")
        oldest_first = np.argsort(self._last_used).tolist()
        spare = (slot for slot in oldest_first if id(self._lists[slot]) not in wanted)
        for identity, items in wanted.items():
            if identity not in self._by_identity:
                slot = self._by_identity[identity] = next(spare)
                self._by_identity.pop(id(self._lists[slot]), None)
                self._lists[slot], self.copied[slot] = items, 0
