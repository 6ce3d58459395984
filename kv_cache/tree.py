"""Which cached keys follow which, for a model that has only full attention."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

_SIDE_SHARE = 1 / 4  # Branches may go with a prefix if they are no larger than this share of it.


class KeyTree:
    def __init__(self) -> None:
        self._parents: dict[int, int] = {}
        self._children: dict[int, list[int]] = {}

    def add(self, key: int, parent: int) -> None:
        self._parents[key] = parent
        self._children.setdefault(parent, []).append(key)

    def remove(self, key: int) -> None:
        if (parent := self._parents.pop(key, None)) is not None:
            self._children[parent].remove(key)
            if not self._children[parent]:
                del self._children[parent]

    def removable_end(self, prefix: Sequence[int], is_idle: Callable[[int], bool]) -> list[int]:
        """The end of a cached prefix that little else depends on, with children before parents.

        Each turn of a conversation leaves a short branch, which must go before the blocks under it.
        A shared system prompt has too many, and so it stays.
        """
        found: list[int] = []
        allowance, following = int(_SIDE_SHARE * len(prefix)), None
        for key in reversed(prefix):
            branches = list(islice(self._descendants(key, following), allowance + 1))
            allowance -= len(branches)
            if allowance < 0 or not all(map(is_idle, (key, *branches))):
                break
            found += (*reversed(branches), key)
            following = key
        return found

    def _descendants(self, key: int, skipped: int | None) -> Iterator[int]:
        """Each comes before its own children."""
        left = [iter(self._children.get(key, ()))]
        while left:
            if (child := next(left[-1], None)) is None:
                left.pop()
            elif child != skipped:
                yield child
                left.append(iter(self._children.get(child, ())))
