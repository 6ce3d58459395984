"""The sequences on a decode worker, and the phases that they pass through."""

import heapq
import itertools
from collections.abc import Container
from enum import Enum, auto

from kv_cache.manager import CacheManager
from relay_protocol.requests import Request, Token
from worker_runtime.scheduling.sequence import GuidedStates, Sequence


class Phase(Enum):
    WAITING = auto()  # It holds no blocks.
    INCOMING = auto()  # It holds blocks for a prefill worker to write.
    PREFILLING = auto()
    DECODING = auto()
    ENDED = auto()


_TRANSITIONS = {
    Phase.WAITING: {Phase.INCOMING, Phase.PREFILLING, Phase.DECODING, Phase.ENDED},
    Phase.INCOMING: {Phase.DECODING, Phase.ENDED},
    Phase.PREFILLING: {Phase.DECODING, Phase.WAITING, Phase.ENDED},
    Phase.DECODING: {Phase.WAITING, Phase.ENDED},
    Phase.ENDED: set(),
}


class DecodeSequence(Sequence):
    __slots__ = (
        "first",
        "interrupted",
        "last_position",
        "last_token_at",
        "order",
        "phase",
        "sender",
    )

    def __init__(
        self,
        attempt: int,
        request: Request,
        cache: CacheManager,
        guided: GuidedStates | None = None,
        sender: str | None = None,
        moved: bool = False,
        interrupted: bool = False,
    ) -> None:
        super().__init__(attempt, request, cache, guided)
        # Its client has had tokens from another worker, and is waiting for the first from this one.
        self.interrupted = interrupted
        self.phase = Phase.WAITING
        # Lower goes first. Attempt ids count up, so the last term means first come, first served.
        self.order = (request.priority, not interrupted, not moved, attempt)
        self.sender = sender  # the prefill worker, until the whole prompt has arrived
        self.first: list[Token] | None = None  # the first tokens, which that worker sampled
        self.last_position = self.prompt_length + self.sampling.max_tokens - 1
        self.last_token_at = 0.0

    def has_ended(self) -> bool:
        """A sequence can end while a step in flight has a row of it. That row is discarded."""
        return self.phase is Phase.ENDED

    def may_preempt(self, other: "DecodeSequence") -> bool:
        """A victim always comes later in `order`, so it can never take its place back."""
        if self.priority != other.priority:
            return self.priority < other.priority
        return self.interrupted and other.is_prompt and not other.interrupted


class RequestQueues:
    def __init__(self) -> None:
        # These dicts serve as ordered sets.
        self.waiting: dict[DecodeSequence, None] = {}
        self.incoming: dict[DecodeSequence, None] = {}
        self.prefilling: dict[DecodeSequence, None] = {}
        self.decoding: dict[DecodeSequence, None] = {}
        self.preempted: set[DecodeSequence] = set()  # a subset of `waiting`
        self._by_phase = {
            Phase.WAITING: self.waiting,
            Phase.INCOMING: self.incoming,
            Phase.PREFILLING: self.prefilling,
            Phase.DECODING: self.decoding,
        }
        self._by_attempt: dict[int, list[DecodeSequence]] = {}
        self._heap: list[tuple[tuple[int, ...], int, DecodeSequence]] = []  # Entries may be stale.
        self._tiebreak = itertools.count()

    @property
    def admitted(self) -> int:
        return len(self.incoming) + len(self.prefilling) + len(self.decoding)

    def attempts(self) -> list[int]:
        return list(self._by_attempt)

    def of_attempt(self, attempt: int) -> list[DecodeSequence]:
        return list(self._by_attempt.get(attempt, ()))

    def add(self, seq: DecodeSequence) -> None:
        self._by_attempt.setdefault(seq.attempt, []).append(seq)
        self._enter(seq, Phase.WAITING)

    def next_waiting(self, passed: Container[DecodeSequence] = ()) -> DecodeSequence | None:
        """The first in order that is not among those `passed` over."""
        heap, skipped = self._heap, []
        while heap and (heap[0][2].phase is not Phase.WAITING or heap[0][2] in passed):
            if (entry := heapq.heappop(heap))[2].phase is Phase.WAITING:
                skipped.append(entry)
        first = heap[0][2] if heap else None
        for entry in skipped:
            heapq.heappush(heap, entry)
        return first

    def move(self, seq: DecodeSequence, phase: Phase) -> None:
        if phase not in _TRANSITIONS[seq.phase]:
            raise RuntimeError(f"attempt {seq.attempt} cannot go from {seq.phase} to {phase}")
        del self._by_phase[seq.phase][seq]
        if phase is Phase.WAITING:
            self.preempted.add(seq)
        else:
            self.preempted.discard(seq)
        self._enter(seq, phase)

    def _enter(self, seq: DecodeSequence, phase: Phase) -> None:
        seq.phase = phase
        if phase is Phase.ENDED:
            self._by_attempt[seq.attempt].remove(seq)
            if not self._by_attempt[seq.attempt]:
                del self._by_attempt[seq.attempt]
            return
        self._by_phase[phase][seq] = None
        if phase is Phase.WAITING:
            heapq.heappush(self._heap, (seq.order, next(self._tiebreak), seq))
