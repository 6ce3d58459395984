"""One sequence's recurrent states."""

from collections.abc import Callable
from typing import NamedTuple

from kv_cache.manager import CacheManager


class RowState(NamedTuple):
    """Where a row's recurrent state comes from, and where it goes. These count the state slots."""

    source: int | None  # None starts from zeros.
    writes: list[tuple[int, int]]  # (position, slot), in order. The last is at the row's end.


class StateTable:
    """A row overwrites the state that it starts from, unless that state is worth keeping.

    The state at a block boundary is frozen if there is a slot to go on in, and it becomes a
    checkpoint once it is computed. So the sequence can always take its next step: its newest state
    is either private, or has a spare slot behind it.
    """

    def __init__(
        self, cache: CacheManager, key_at: Callable[[int], int], anchors: set[int]
    ) -> None:
        """`anchors` are the positions at which a later prompt is likely to resume."""
        self._cache, self._pool = cache, cache.states
        self._key_at, self._anchors = key_at, anchors
        self.slots: dict[int, int] = {}  # by position, ascending. The last may not be computed yet.
        self._frozen: set[int] = set()  # positions
        self._spares: list[int] = []  # The newest comes first, as the swap may still be copying it.
        self._last_checkpoint = 0  # its position

    @property
    def held(self) -> list[int]:
        return [*self.slots.values(), *self._spares]

    def keeps(self, position: int) -> bool:
        """Whether a row from this position writes to another slot than it reads."""
        return position in self._frozen or position not in self.slots

    def open(self, position: int, slots: list[int]) -> None:
        """`slots` are the state at `position`, unless that is 0, and then one spare."""
        if position:
            self.slots[position] = slots.pop(0)
            self._frozen.add(position)
        self._spares = slots
        self.adjust_spares()

    def skip_to(self, position: int) -> None:
        """Go on from the cached checkpoint at `position`, or from nothing if that is 0."""
        checkpoint = self._pool.share([self._key_at(position)] if position else [])
        self._pool.release([self.slots.pop(at) for at in self._frozen])
        private = self.held
        self.slots, self._frozen = {}, set()
        self.open(position, checkpoint + private)

    def freeze(self, position: int) -> bool:
        """Make the newest state a checkpoint now. False means that there is no slot to go on in."""
        if has_spare := self._take_spares(1):
            self._frozen.add(position)
            self.publish(position)
        return has_spare

    def room_for_drafts(self, position: int, wanted: int) -> int:
        """Take a slot for each draft that follows the row from `position`. Returns how many."""
        self._discard_after(position)
        own = self._wanted_after(position)
        self._take_spares(own + wanted)
        return max(0, min(wanted, len(self._spares) - own))

    def schedule(self, start: int, stop: int, is_draft: bool = False) -> RowState:
        """A draft leaves the state before it as it was, because the draft may be rejected."""
        self._discard_after(start)
        source = self.slots.get(start)
        last = self._spares.pop() if is_draft or self.keeps(start) else self.slots.pop(start)
        writes = {}
        for position in sorted(at for at in self._anchors if start < at < stop):
            if self._spares and self._spares[-1] not in self._cache.copying:
                writes[position] = self._spares.pop()
        self._frozen.update(writes)
        self.slots |= writes | {stop: last}
        if stop % self._cache.block_size == 0 and self._take_spares(1):
            self._frozen.add(stop)
        first = self._cache.blocks.total
        written = [(at, self.slots[at] - first) for at in (*writes, stop)]
        return RowState(None if source is None else source - first, written)

    def publish(self, computed: int) -> None:
        """Cache the frozen states up to `computed`, and release those before it."""
        for position in [at for at in self.slots if at <= computed]:
            if position in self._frozen:
                self._pool.publish(self.slots[position], self._key_at(position))
            if position < computed:
                self._retire(position)
        self.adjust_spares()

    def adjust_spares(self) -> None:
        """Take or release spares, to have as many as the rows after the newest state want."""
        wanted = self._wanted_after(next(reversed(self.slots), 0))
        self._take_spares(wanted)
        if (extra := len(self._spares) - wanted) > 0:
            self._pool.release(self._spares[:extra])
            del self._spares[:extra]

    def clear(self) -> None:
        self.slots, self._frozen, self._spares, self._last_checkpoint = {}, set(), [], 0

    def _wanted_after(self, position: int) -> int:
        """The next row needs a spare if it keeps this state, and each anchor ahead can use one."""
        return self.keeps(position) + sum(anchor > position for anchor in self._anchors)

    def _retire(self, position: int) -> None:
        """A checkpoint supersedes the sequence's previous one, unless that is at an anchor."""
        self._pool.release([self.slots.pop(position)])
        if position in self._frozen:
            self._frozen.remove(position)
            previous, self._last_checkpoint = self._last_checkpoint, position
            if previous and previous not in self._anchors:
                self._pool.demote(self._key_at(previous))

    def _discard_after(self, position: int) -> None:
        """The slots of rejected drafts become spares."""
        while next(reversed(self.slots), 0) > position:
            rejected, slot = self.slots.popitem()
            self._frozen.discard(rejected)
            self._spares.append(slot)

    def _take_spares(self, count: int) -> bool:
        """Take as many of the missing spares as are free. True means that there are `count`."""
        if (missing := min(count - len(self._spares), self._pool.free)) > 0:
            self._spares[:0] = self._pool.take(missing) or ()
        return len(self._spares) >= count
