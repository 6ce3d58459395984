"""How much prefill to put in a step that running streams are waiting for, and whose."""

from bisect import bisect_right
from typing import Protocol

from decode_worker.roster import Stream
from relay_protocol.step_time import Work
from worker_runtime.state import WorkerState

_HEADROOM = 0.8  # of the deadline: with a longer gap, slai lets decodes run alone
_FLOOR = 1 / 16  # of a full chunk: what keeps prefill moving when the deadline cannot be met
_CRAWL = 1 / 8  # of that: meeting the deadline with less counts as not meeting it


class Policy(Protocol):
    def order(self, prefilling: list[Stream]) -> list[Stream]: ...

    def slice(self, most: int, gap: float, decodes: Work, start: int) -> int:
        """Prefill tokens to fuse with `decodes`, for a chunk that begins at `start`.

        `gap` is the longest that a running stream has waited for its next token.
        """

    def allows(self, work: Work, gap: float) -> bool:
        """Whether a step may grow to this, by a further chunk."""


class Fifo:
    def __init__(self, state: WorkerState) -> None:
        pass

    def order(self, prefilling: list[Stream]) -> list[Stream]:
        return sorted(prefilling, key=lambda stream: stream.rank)

    def slice(self, most: int, gap: float, decodes: Work, start: int) -> int:
        return most

    def allows(self, work: Work, gap: float) -> bool:
        return True


class Slai:
    """Prefill only as much as still lets every running stream meet its token deadline."""

    def __init__(self, state: WorkerState) -> None:
        self._state = state
        self._fit = state.step_time
        self._floor = max(1, int(state.limits.max_prefill_tokens * _FLOOR))

    @property
    def _deadline(self) -> float:
        return self._state.settings.itl_target / 1000  # a lever, so it may change

    def order(self, prefilling: list[Stream]) -> list[Stream]:
        """The oldest first, so that none starves, and then the shortest."""
        oldest = min(prefilling, key=lambda stream: stream.rank)
        return sorted(
            prefilling, key=lambda stream: (stream is not oldest, stream.rank[0], stream.unplanned)
        )

    def slice(self, most: int, gap: float, decodes: Work, start: int) -> int:
        if gap >= self._deadline * (1 if self._state.settings.always_mixed else _HEADROOM):
            return 0
        predict = self._fit.model.predict
        fits = bisect_right(
            range(1, most + 1),
            self._deadline - gap,
            key=lambda length: predict(decodes.with_chunk(start, length)),
        )
        return fits if fits >= min(most, self._floor * _CRAWL) else min(most, self._floor)

    def allows(self, work: Work, gap: float) -> bool:
        return self._fit.model.predict(work) <= self._deadline - gap


POLICIES: dict[str, type[Fifo] | type[Slai]] = {"fifo": Fifo, "slai": Slai}
