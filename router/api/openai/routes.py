"""The routes of OpenAI's API, and /tokenize."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial

from aiohttp import web

from relay_protocol.errors import InvalidRequestError, NotFoundError
from router.api.http.call import ACCOUNT, CALL_ID, read_body
from router.api.http.errors import json_response
from router.api.openai import bodies
from router.api.openai.bodies import CompletionParams
from router.api.openai.choices import ChatFormat, ChoiceFormat, CompletionFormat, Json
from router.api.openai.replies import StreamedReplyWriter, WholeReplyWriter
from router.processing.inputs import InputProcessor, ProcessedRequest
from router.processing.outputs import OutputProcessor
from router.telemetry.recorder import RequestStats

_MAX_TOKENIZED = 2**18  # /tokenize returns at most this many tokens, unless the context is longer.
_LABELS_PER_YIELD = 4096
_Parser = Callable[[Json], CompletionParams]


class OpenAiApi:
    def __init__(self, inputs: InputProcessor) -> None:
        self._inputs, self._router = inputs, inputs.router
        self._model_name = inputs.router.settings.model.name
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
        return await self._generate(request, bodies.parse_completion, CompletionFormat)

    async def chat_completions(self, request: web.Request) -> web.StreamResponse:
        parse = partial(bodies.parse_chat_completion, tool_format=self._inputs.tool_format)
        return await self._generate(request, parse, ChatFormat)

    async def models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._model_card()]})

    async def model(self, request: web.Request) -> web.Response:
        self._check_model(request.match_info["name"])
        return json_response(self._model_card())

    async def tokenize(self, request: web.Request) -> web.Response:
        inputs = self._inputs
        (body, prompt), _ = await read_body(request, inputs, bodies.parse_tokenize)
        self._check_model(body.model)
        context = inputs.max_context()
        limit = max(context, _MAX_TOKENIZED)
        tokens = await inputs.tokenize(prompt, limit, body.add_special_tokens)
        if tokens is None:
            raise InvalidRequestError(f"the prompt has more than {limit} tokens", "prompt")
        reply: Json = {"count": len(tokens), "max_model_len": context, "tokens": tokens}
        if body.return_token_strs:
            labels = reply["token_strs"] = list[str]()
            for start in range(0, len(tokens), _LABELS_PER_YIELD):
                await inputs.slicer.maybe_yield()
                labels += map(inputs.vocabulary.label, tokens[start : start + _LABELS_PER_YIELD])
        return json_response(reply)

    async def _generate(
        self, request: web.Request, parse: _Parser, api: type[ChoiceFormat]
    ) -> web.StreamResponse:
        stats = RequestStats(time.monotonic(), request.headers.get("traceparent"))
        inputs, account = self._inputs, request[ACCOUNT]
        params, value_bytes = await read_body(request, inputs, parse)
        self._check_model(params.model)
        reply_id = f"{api.id_prefix}-{request[CALL_ID]}"
        processed = await self._process_prompts(request, params, reply_id)
        account.add(-value_bytes)

        # A client that disconnects cancels this handler, and leaving the block aborts its requests.
        with OutputProcessor(inputs, account, stats) as outputs:
            for index in range(len(processed)):
                if index:
                    await inputs.slicer.maybe_yield()
                outputs.submit(index, processed.popleft(), params.placement)
            fmt = api(inputs.vocabulary, with_logprobs=params.options.get("logprobs") is not None)
            writer = WholeReplyWriter if params.stream is None else StreamedReplyWriter
            return await writer(self._router, request, reply_id, params, fmt, outputs).send()

    async def _process_prompts(
        self, request: web.Request, params: CompletionParams, reply_id: str
    ) -> deque[ProcessedRequest]:
        """Check every prompt before any starts. `params` keeps only the texts that it will echo."""
        inputs, account, count = self._inputs, request[ACCOUNT], len(params.prompts)
        inputs.check_prompt_count(count)
        processed: deque[ProcessedRequest] = deque()
        for index, prompt in enumerate(params.prompts):
            request_id = f"{reply_id}/{index}" if count > 1 else reply_id
            processed.append(await inputs.process(request_id, prompt, params.options, account))
            processed[-1].prompt_only = params.prompt_only
            if not (params.echo and isinstance(prompt, str)):
                params.prompts[index] = []
        inputs.check_reply_size(processed, params.echo)
        if params.placement.reservation is None:
            self._router.check_room(count)
        return processed

    def _check_model(self, name: str | None) -> None:
        if name and name != self._model_name:
            raise NotFoundError(
                f"the model {name!r:.200} is not served here: ask for {self._model_name!r}",
                code="model_not_found",
            )

    def _model_card(self) -> Json:
        return {
            "id": self._model_name,
            "object": "model",
            "created": self._created,
            "owned_by": "kvrelay",
            "max_model_len": self._router.max_context or None,
        }
