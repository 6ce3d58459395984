"""A running request as both doors see it: tokens with their text, up to any stop string."""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine, Iterable
from typing import Any, Self, TypeVar

from msgspec import Struct

from relay_protocol.requests import FinishReason, Logprobs, Request, Token
from router.relay import Reply
from router.text.stops import StopStrings
from router.text.vocabulary import Detokenizer, Vocabulary

T = TypeVar("T")

_SLICE = 256  # tokens handled at once, so that a reader's backlog does not hold the loop


class Order(Struct, kw_only=True):
    """A checked request, and how to turn its tokens into text."""

    request: Request
    stop: list[str]
    skip_special: bool
    starts_text: bool  # the output is a text of its own, and does not continue the prompt's
    prompt_only: bool = False  # workers must draw a token, but the caller wants none


class Piece(Struct, gc=False):
    """One token of one choice."""

    choice: int
    token: int | None  # None when the choice ends without one
    text: str  # what can be sent now, which may lag the token
    finish: FinishReason | None = None
    logprobs: Logprobs | None = None
    offset: int = 0  # where the token's own text begins in the choice's


class _Choice:
    __slots__ = ("detokenizer", "ended", "length", "stops", "tokens")

    def __init__(self, order: Order, vocabulary: Vocabulary) -> None:
        self.detokenizer = Detokenizer(
            vocabulary, starts_text=order.starts_text, skip_special=order.skip_special
        )
        self.stops = StopStrings(order.stop) if order.stop else None
        self.tokens = 0
        self.length = 0
        self.ended = False

    def end(self) -> str:
        """The text that was still held back."""
        self.ended = True
        return (self.stops.held if self.stops else "") + self.detokenizer.flush()


class Generation:
    """A context manager: leaving it stops whatever is still running."""

    def __init__(self, order: Order, reply: Reply, vocabulary: Vocabulary) -> None:
        self.order = order
        self.reply = reply
        self._choices = [_Choice(order, vocabulary) for _ in range(order.request.sampling.n)]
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
        return [
            Piece(index, None, choice.end(), reason)
            for index, choice in enumerate(self._choices)
            if not choice.ended
        ]

    def _read(self, tokens: list[Token]) -> list[Piece]:
        pieces = []
        for token in tokens:
            choice = self._choices[token.choice]
            if choice.ended:
                continue
            choice.tokens += 1
            finish, offset, text = token.finish, choice.length, ""
            if finish is None or finish is FinishReason.MAX_TOKENS:  # ending tokens have no text
                text = choice.detokenizer.add(token.id)
                choice.length += len(text)
            if choice.stops is not None:
                armed = choice.tokens > self.order.request.sampling.min_tokens
                text, stopped = choice.stops.feed(text, armed)
                if stopped:
                    finish, choice.ended = FinishReason.STOP, True
                    self.reply.end_choice(token.choice)
            if finish is not None and not choice.ended:
                text += choice.end()
            pieces.append(Piece(token.choice, token.id, text, finish, token.logprobs, offset))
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
