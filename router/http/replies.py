"""One call's generations as an OpenAI reply: a JSON body, or server-sent events."""

import time
from functools import partial

import msgspec
from aiohttp import web

from relay_protocol.errors import KvRelayError
from router.generation import Generation, by_choice, together
from router.http.bodies import Call
from router.http.errors import error_body, status_of
from router.http.shapes import ChatShape, Json, Shape, echoed
from router.intake import Intake
from router.pieces import Piece

_encode = msgspec.json.Encoder().encode
_WORTH_COUNTING = 2**14  # bytes: less fits the socket's own buffer
_MARK = "\0text\0"  # stands for a token's text in an event that is rendered ahead


def _event(value: object) -> bytes:
    return b"data: %b\n\n" % _encode(value)


class Answer:
    """Prompt number `p`'s choice `c` has the index `p * n + c`."""

    def __init__(
        self, intake: Intake, call: Call, shape: Shape, head: Json, generations: list[Generation]
    ) -> None:
        self._intake = intake
        self._call = call
        self._shape = shape
        self._head = head | {"created": int(time.time())}
        self._id: str = head["id"]
        self._headers = {"X-Request-Id": self._id}
        self._generations = generations
        self._sampling = generations[0].order.request.sampling

    def _choice(self, number: int, pieces: list[Piece], echo: list[Piece]) -> Json:
        """All of a choice but its text, which each form of reply wraps in its own way."""
        index = number * self._sampling.n + pieces[0].choice
        choice = self._shape.choice(index, echo + pieces, self._sampling.logprobs is not None)
        if self._call.return_token_ids:
            choice["token_ids"] = [piece.token for piece in pieces if piece.token is not None]
        return choice

    async def _echo(self, number: int) -> list[Piece]:
        """The prompt's own pieces. Its logprobs are whole once there is any output."""
        generation, prompt = self._generations[number], self._call.prompts[number]
        tokens, logprobs = generation.order.request.prompt, generation.reply.prompt_logprobs
        text = prompt if isinstance(prompt, str) else None
        work = partial(echoed, text, tokens, logprobs, self._intake.vocabulary)
        return await self._intake.render(len(tokens), self._sampling, work)

    def _usage(self) -> Json:
        prompt = sum(len(each.order.request.prompt) for each in self._generations)
        generated = sum(each.generated_tokens for each in self._generations)
        cached = sum(each.reply.receipt.cached_tokens for each in self._generations)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        if self._generations[0].order.thinking:
            reasoning = sum(each.reasoning_tokens for each in self._generations)
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return usage

    def _receipt(self) -> object:
        receipts = [each.reply.receipt for each in self._generations]
        if len(receipts) == 1:
            return receipts[0]
        return msgspec.structs.asdict(receipts[0]) | {"prompts": receipts}


def _follow(echo: list[Piece], pieces: list[Piece]) -> None:
    """Count the offsets of `pieces` from the start of the echoed prompt."""
    length = echo[-1].offset + len(echo[-1].text)
    for piece in pieces:
        piece.offset += length


class WholeAnswer(Answer):
    async def send(self) -> web.Response:
        choices = await together(map(self._choices, range(len(self._generations))))
        body = self._head | {
            "object": self._shape.object,
            "choices": [choice for group in choices for choice in group],
            "usage": self._usage(),
            "kvrelay": self._receipt(),
        }
        return web.Response(
            body=_encode(body), content_type="application/json", headers=self._headers
        )

    async def _choices(self, number: int) -> list[msgspec.Raw]:
        pieces = [piece async for ready in self._generations[number] for piece in ready]
        echo = await self._echo(number) if self._call.echo else []

        def render() -> list[msgspec.Raw]:
            if echo:
                _follow(echo, pieces)
            return [
                msgspec.Raw(
                    _encode(self._choice(number, own, echo) | self._shape.whole(echo + own))
                )
                for own in by_choice(pieces).values()
            ]

        size = len(pieces) + self._sampling.n * len(echo)
        return await self._intake.render(size, self._sampling, render)


class StreamedAnswer(Answer):
    """One event a token, and one write for all the events that are ready."""

    async def send(self, request: web.Request) -> web.StreamResponse:
        assert self._call.stream is not None
        self._options = self._call.stream
        self._head["object"] = self._shape.chunk_object
        if self._options.include_usage:
            self._head["usage"] = None
        self._unfinished = len(self._generations) * self._sampling.n
        self._last: Json = {}  # held until the receipt is final

        response = web.StreamResponse(headers=self._headers)
        response.content_type = "text/event-stream"
        response.headers["Cache-Control"] = "no-cache"
        response.headers["X-Accel-Buffering"] = "no"  # or nginx holds the events back
        await response.prepare(request)
        try:
            await together(self._relay(n, response) for n in range(len(self._generations)))
        except KvRelayError as error:
            self._intake.relay.observer.refused("http", str(status_of(error)), self._id)
            events = [error_body(error)]
        else:
            events = [self._last]
            if self._options.include_usage:
                events.append(self._head | {"choices": [], "usage": self._usage()})
            events[-1]["kvrelay"] = self._receipt()
        ending = b"".join(map(_event, events)) + b"data: [DONE]\n\n"
        with self._intake.holding(len(ending)):
            await response.write_eof(ending)
        return response

    async def _relay(self, number: int, response: web.StreamResponse) -> None:
        plain = not (
            self._sampling.logprobs is not None
            or self._call.return_token_ids
            or self._options.continuous_usage_stats
        )
        frames: dict[int, tuple[bytes, bytes]] = {}  # the bytes before and after a token's text
        begun: set[int] = set()
        echo: list[Piece] = []
        async for pieces in self._generations[number]:
            if self._call.echo:
                echo = echo or await self._echo(number)
                _follow(echo, pieces)
            events: list[bytes] = []
            for piece in pieces:
                only_text = not (piece.finish or piece.reasoning or piece.calls)
                if only_text and (frame := frames.get(piece.choice)):
                    events += frame[0], _encode(piece.text), frame[1]
                    continue
                first = piece.choice not in begun
                begun.add(piece.choice)
                if first and piece.logprobs and isinstance(self._shape, ChatShape):
                    # OpenAI's client counts logprobs twice if a choice's first chunk has any.
                    opening = self._chunk(number, Piece(piece.choice, None, ""), True, [])
                    events.append(_event(opening))
                    first = False
                if first and echo:
                    work = partial(self._chunk, number, piece, first, echo)
                    chunk = await self._intake.render(len(echo), self._sampling, work)
                else:
                    chunk = self._chunk(number, piece, first, [])
                if piece.finish is not None:
                    self._unfinished -= 1
                elif plain and piece.choice not in frames:
                    frames[piece.choice] = self._frame(number, piece.choice)
                if self._unfinished:
                    events.append(_event(chunk))
                else:
                    self._last = chunk
            if events:
                await self._write(response, b"".join(events))

    async def _write(self, response: web.StreamResponse, data: bytes) -> None:
        if len(data) < _WORTH_COUNTING:
            await response.write(data)
        else:
            with self._intake.holding(len(data)):
                await response.write(data)

    def _chunk(self, number: int, piece: Piece, first: bool, echo: list[Piece]) -> Json:
        choice = self._choice(number, [piece], echo) | self._shape.delta([*echo, piece], first)
        chunk = self._head | {"choices": [choice]}
        if self._options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return chunk

    def _frame(self, number: int, choice: int) -> tuple[bytes, bytes]:
        event = _event(self._chunk(number, Piece(choice, None, _MARK), False, []))
        before, _, after = event.rpartition(_encode(_MARK))
        return before, after
