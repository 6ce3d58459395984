"""The interface between the decode scheduler and a source of draft tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from worker_runtime.scheduling.sequence import Sequence

LONGEST_MATCH = 16
LOOKUP_WIDTH = 8

Widths = Mapping[Sequence, int]  # the most draft tokens wanted for each sequence


class Draft(NamedTuple):
    tokens: list[int]
    match: int = 0  # for a lookup, the length of the n-gram that matched
    confidences: tuple[float, ...] = ()  # for a trained drafter, as in `StepResult`


# Given some drafts so far, this says whose are worth another pass.
ChooseLonger = Callable[[Mapping[Sequence, Draft]], Collection[Sequence]]


class Proposer(ABC):
    """It drafts for a whole batch at once, when no step is in flight and every token is known.

    A proposer that needs hidden states can therefore still find the last step's in the engine.
    """

    pass_seconds: float | None = None  # a model's time for each pass; None for a lookup
    is_trained = False  # Its drafts have confidences.
    block_size = 0  # as in `Drafter`. It wants room for a whole block, whatever the width.

    def can_draft(self, seq: Sequence) -> bool:
        """A model is asked only for sequences of which this is true."""
        return True

    @abstractmethod
    def propose(self, widths: Widths) -> dict[Sequence, Draft]:
        """Each sequence's table already has room for its width."""

    def propose_while(self, widths: Widths, choose: ChooseLonger) -> dict[Sequence, Draft]:
        """As `propose`, but a proposer that drafts a token at a time may stop short of a width."""
        return self.propose(widths)

    def observe(self, seq: Sequence, right: int, then_wrong: bool) -> None:  # noqa: B027
        """Learn how many leading tokens of the sequence's last draft were right."""

    def remember(self, seq: Sequence) -> None:  # noqa: B027
        """The sequence has ended while this proposer was enabled. `forget` is called next."""

    def forget(self, seq: Sequence) -> None:  # noqa: B027
        """The sequence has ended. This proposer may never have seen it."""


@dataclass(slots=True)
class DraftRequest:
    """Asks the step loop to run a draft model, and to fill in `drafts` and `seconds`."""

    proposer: Proposer
    widths: Widths
    choose_longer: ChooseLonger = list
    drafts: dict[Sequence, Draft] = field(default_factory=dict)
    seconds: float = 0.0
