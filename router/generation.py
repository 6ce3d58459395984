"""A running request as both doors see it: tokens with their text, up to any stop string."""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine, Iterable
from typing import Any, Self, TypeVar

from relay_protocol.requests import FinishReason, Token
from router.pieces import ChoiceReader, Order, Piece
from router.relay import Reply
from steering.vocabulary import Vocabulary

T = TypeVar("T")

_SLICE = 256  # tokens handled at once, so that a reader's backlog does not hold the loop


class Generation:
    """A context manager: leaving it stops whatever is still running."""

    def __init__(self, order: Order, reply: Reply, vocabulary: Vocabulary) -> None:
        self.order = order
        self.reply = reply
        self._choices = [
            ChoiceReader(index, order, vocabulary) for index in range(order.request.sampling.n)
        ]
        self._started = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.reply.close()

    @property
    def generated_tokens(self) -> int:
        """Those that the caller was given: none that ran on past a stop string."""
        return sum(choice.tokens for choice in self._choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self._choices)

    @property
    def ended(self) -> bool:
        return all(choice.ended for choice in self._choices)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    async def __aiter__(self) -> AsyncIterator[list[Piece]]:
        """Yield what is ready. Every choice gets one last piece, unless the request fails."""
        async for tokens in self.reply:
            if self.order.prompt_only:
                continue
            for start in range(0, len(tokens), _SLICE):
                if start:
                    await asyncio.sleep(0)
                if pieces := self._read(tokens[start : start + _SLICE]):
                    yield pieces
        if pieces := self.cut_short(self.reply.cut_short or FinishReason.MAX_TOKENS):
            yield pieces

    def cut_short(self, reason: FinishReason) -> list[Piece]:
        return [choice.cut_short(reason) for choice in self._choices if not choice.ended]

    def _read(self, tokens: list[Token]) -> list[Piece]:
        pieces = []
        for token in tokens:
            choice = self._choices[token.choice]
            if not choice.ended:
                pieces.append(choice.read(token))
                if choice.ended and token.finish is None:
                    self.reply.end_choice(token.choice)
        return pieces


def by_choice(pieces: list[Piece]) -> dict[int, list[Piece]]:
    groups: dict[int, list[Piece]] = {}
    for piece in pieces:
        groups.setdefault(piece.choice, []).append(piece)
    return dict(sorted(groups.items()))


async def together(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `gather`, but the first failure cancels the rest, and a lone job needs no task."""
    jobs = list(work)
    if len(jobs) == 1:
        return [await jobs[0]]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
