"""The routes of OpenAI's API, and /tokenize."""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

from aiohttp import web

from relay_protocol.errors import InvalidRequestError, NotFoundError
from relay_protocol.options import MAX_BODY_BYTES
from router.http import bodies
from router.http.errors import json_response
from router.http.replies import StreamedAnswer, WholeAnswer
from router.http.shapes import ChatShape, Json, Shape, TextShape
from router.intake import Intake
from router.telemetry.records import Stopwatch

T = TypeVar("T")

CALL = web.RequestKey("call", str)  # names a call in its reply and in the logs

_CHUNK_BYTES = 2**16
_CHUNK_OVERHEAD = 1024  # what counting a chunk itself takes, so that a trickle counts too
_MAX_TOKENIZED = 2**18  # by /tokenize, unless the context is longer
_BYTES_A_COST = 8  # checking a body is this much quicker than tokenizing it


class OpenAiApi:
    def __init__(self, intake: Intake, model_name: str) -> None:
        self._intake = intake
        self._model_name = model_name
        self._created = int(time.time())

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/completions", self.completions),
            web.post("/v1/chat/completions", self.chat_completions),
            web.get("/v1/models", self.models),
            web.get("/v1/models/{name:.+}", self.model),
            web.post("/tokenize", self.tokenize),
        ]

    async def completions(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, bodies.completion, TextShape(self._intake.vocabulary))

    async def chat_completions(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(
            request, bodies.chat_completion, ChatShape(self._intake.vocabulary)
        )

    async def models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._model_card()]})

    async def model(self, request: web.Request) -> web.Response:
        self._check_model(request.match_info["name"])
        return json_response(self._model_card())

    async def tokenize(self, request: web.Request) -> web.Response:
        body, prompt = await self._read(request, bodies.tokenize)
        self._check_model(body.model)
        context = self._intake.max_context()
        most = max(context, _MAX_TOKENIZED)
        tokens = await self._intake.tokenize(prompt, most, body.add_special_tokens)
        if tokens is None:
            raise InvalidRequestError(f"the prompt has more than {most} tokens", "prompt")
        reply: Json = {"count": len(tokens), "max_model_len": context, "tokens": tokens}
        if body.return_token_strs:
            reply["token_strs"] = list(map(self._intake.vocabulary.label, tokens))
        return json_response(reply)

    async def _answer(
        self, request: web.Request, parse: Callable[[Json], bodies.Call], shape: Shape
    ) -> web.StreamResponse:
        watch = Stopwatch(time.monotonic(), request.headers.get("traceparent"))
        call = await self._read(request, parse)
        self._check_model(call.model)
        call_id = f"{shape.id_prefix}-{request[CALL]}"
        orders = []
        for number, prompt in enumerate(call.prompts):
            if number:
                await asyncio.sleep(0)
            request_id = f"{call_id}/{number}" if len(call.prompts) > 1 else call_id
            orders.append(await self._intake.order(request_id, prompt, call.options))
            orders[-1].prompt_only = call.prompt_only
        self._intake.check_reply_size(orders, call.echo)

        # A client that disconnects cancels this handler, and so its requests.
        with ExitStack() as running:
            generations = [
                running.enter_context(self._intake.start(order, call.placement, watch))
                for order in orders
            ]
            head = {"id": call_id, "model": self._model_name}
            if call.stream is None:
                return await WholeAnswer(self._intake, call, shape, head, generations).send()
            return await StreamedAnswer(self._intake, call, shape, head, generations).send(request)

    async def _read(self, request: web.Request, parse: Callable[[dict[str, Any]], T]) -> T:
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
        body = bytearray()
        with ExitStack() as held:
            try:
                async for chunk in request.content.iter_chunked(_CHUNK_BYTES):
                    self._intake.check_room()
                    held.enter_context(self._intake.holding(len(chunk) + _CHUNK_OVERHEAD))
                    body += chunk
                    if len(body) > MAX_BODY_BYTES:
                        raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, len(body))
            except web.RequestPayloadError as error:
                raise InvalidRequestError("the body does not match its encoding headers") from error
            cost = len(body) // _BYTES_A_COST
            return await self._intake.compute(cost, lambda: parse(bodies.decode(bytes(body))))

    def _check_model(self, name: str | None) -> None:
        if name and name != self._model_name:
            raise NotFoundError(
                f"the model {name!r:.200} is not served here: ask for {self._model_name!r}",
                code="model_not_found",
            )

    def _model_card(self) -> Json:
        relay = self._intake.relay
        return {
            "id": self._model_name,
            "object": "model",
            "created": self._created,
            "owned_by": "kvrelay",
            "max_model_len": relay.max_context if relay.core.fleet.assembled else None,
        }
