"""Learns from the traffic how likely a prompt is to be used again, and how soon.

Suppose that a prefix returns with chance p, after a wait that is exponential with mean t. The odds
that it is still to come are then p / (1 - p) * exp(-age / t). So the best block to evict is the one
whose last use, plus t * log(p / (1 - p)), is the earliest.
"""

import math
from bisect import bisect_right
from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from relay_protocol.messages import Keep

_MAX_PROMPTS = 2**16  # that are remembered, by one hash each
_LANDMARKS = sorted({1, *(n << bits for n in (2, 3) for bits in range(30))})  # 1, 2, 3, 4, 6, 8...
_PRIOR = 8  # A kind starts with this many prompts' worth of the average chance.
_MEMORY = 4096  # observations, after which the older ones count half
_LOWEST, _HIGHEST = 0.05, 0.95  # chances


class _Kind(NamedTuple):
    """Prompts of one kind are taken to be equally likely to return."""

    turns: int  # the bits in the number of earlier uses
    is_mostly_new: bool


class _Use(NamedTuple):
    at: float
    earlier: int  # uses before this one
    kind: _Kind
    lot: float  # From 0 to 1. Each conversation draws one, and all its turns have it.
    blocks: int
    last_hash: int
    has_returned: bool = False


@dataclass(slots=True)
class _Ratio:
    """A sum over a count, in which old observations fade."""

    total: float = 0.0
    count: float = 0.0
    _additions: int = 0

    @property
    def mean(self) -> float:
        return self.total / self.count

    def add(self, total: float, count: float) -> None:
        self.total, self.count = self.total + total, self.count + count
        self._additions += 1
        if self._additions % _MEMORY == 0:
            self.total, self.count = self.total / 2, self.count / 2


class ReusePredictor:
    """A prompt counts as used again when a later one shares about half of it, or more.

    Only its hash at one *landmark* is kept, as the next turn may lack the prompt's last tokens.
    """

    def __init__(self) -> None:
        self._uses = OrderedDict[int, _Use]()  # by the hash at a landmark, from the oldest
        # A long prompt counts for more in these two, as it takes more of the cache.
        self._returns, self._all_returns = defaultdict[_Kind, _Ratio](_Ratio), _Ratio()
        self._wait = _Ratio()  # seconds
        self._whole = _Ratio()  # returns that had the prompt's very end, and so perhaps its reply

    def observe(self, hashes: list[int], now: float) -> None:
        last = self._record_return(hashes, now)
        if (key := _own_key(hashes)) is None:
            return
        earlier, lot = (last.earlier + 1, last.lot) if last else (0, key / 2**64)
        kind = _Kind(earlier.bit_length(), last is None or 2 * last.blocks < len(hashes))
        for ratio in self._returns[kind], self._all_returns:
            ratio.add(0, len(hashes))
        self._uses.pop(key, None)
        self._uses[key] = _Use(now, earlier, kind, lot, len(hashes), hashes[-1])
        if len(self._uses) > _MAX_PROMPTS:
            self._uses.popitem(last=False)

    def predict(self, hashes: list[int]) -> tuple[Keep, float]:
        """How much longer than the least promising an observed prompt should stay, and its lot."""
        key = _own_key(hashes)
        if key is None or key not in self._uses or not self._wait.count:
            return Keep(), 0.0
        use = self._uses[key]
        own, prior = self._returns[use.kind], _PRIOR * len(hashes)
        chance = (own.total + prior * self._all_returns.mean) / (own.count + prior)
        return Keep(self._seconds(chance), self._seconds(chance * self._whole.mean)), use.lot

    def _seconds(self, chance: float) -> float:
        odds = _odds(min(_HIGHEST, max(_LOWEST, chance)))
        return self._wait.mean * math.log(odds / _odds(_LOWEST))

    def _record_return(self, hashes: list[int], now: float) -> _Use | None:
        """Find the prompt that this one continues, if any."""
        for depth in reversed(_landmarks(len(hashes))):
            if (last := self._uses.get(key := hashes[depth - 1])) is None:
                continue
            if last.has_returned and 4 * depth < len(hashes):  # This is only a common start.
                break
            if not last.has_returned:
                self._uses[key] = last._replace(has_returned=True)
                for ratio in self._returns[last.kind], self._all_returns:
                    ratio.add(last.blocks, 0)
                self._wait.add((now - last.at) * last.blocks, last.blocks)
                self._whole.add(hashes[last.blocks - 1 : last.blocks] == [last.last_hash], 1)
            return last
        return None


def _landmarks(blocks: int) -> list[int]:
    return _LANDMARKS[: bisect_right(_LANDMARKS, blocks)]


def _own_key(hashes: list[int]) -> int | None:
    """The hash at a landmark between a half and three quarters of the prompt."""
    depth = max(_landmarks(3 * len(hashes) // 4), default=0)
    return hashes[depth - 1] if depth else None


def _odds(chance: float) -> float:
    return chance / (1 - chance)
