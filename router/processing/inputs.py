"""Turns a prompt into a request, for either API server: checks, tokens, defaults and guidance."""

import asyncio
from array import array
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from msgspec import Struct, structs

from model_engine.loader.summary import ModelSummary
from relay_protocol.errors import InvalidRequestError, OverloadedError
from relay_protocol.guidance import GuidedParams, ThinkingParams
from relay_protocol.options import Chat, Options, Prompt
from relay_protocol.requests import Request, SamplingParams
from router.async_router import AsyncRouter
from router.memory import CALL_BYTES, MemoryAccount, request_bytes
from router.pacing import TimeSlicer
from router.processing.checks import check_chat, check_token_ids
from router.processing.defaults import SamplingDefaults
from router.processing.guided.grammars import STRUCTURED_OPTIONS
from router.processing.guided.guidance import GuidanceFactory
from router.processing.text.tokenizer import Tokenizer
from router.processing.tools.formats import ToolChat
from router.processing.tools.parsers.factory import ParserFactory, parser_bytes, parser_factory

T = TypeVar("T")

# Cost is in characters to tokenize. One CPU core does about 3,000 a millisecond.
_MAX_COST_ON_LOOP = 4096
_MAX_SHORT_COST = 2**17  # Short work has its own thread, so that it never waits behind long work.
_MAX_QUEUED_COST = 2**27
_MESSAGE_COST = 64
_MAX_QUEUED_GRAMMARS = 1024
_TOKENS_PER_YIELD = 8192
_MAX_REPORTED = 2**22  # logprobs and echoed tokens in one call
MAX_DELAY_SECONDS = 5.0  # New calls are refused while those before them wait longer for the loop.


class ProcessedRequest(Struct, kw_only=True):
    """A checked request, and what the output processor needs to turn its tokens into text."""

    request: Request
    charged_bytes: int  # The call's account holds these until the request ends.
    stop: tuple[str, ...]
    skip_special: bool
    starts_text: bool  # The output is a text of its own, and does not continue the prompt's.
    is_structured: bool  # A schema, regex or choice applies, so every character counts.
    thinking: ThinkingParams | None  # set if reasoning is returned apart from the text
    tool_parser: ParserFactory | None  # set if the reply may have more in it than text
    prompt_only: bool = False  # Workers must sample one token, but the caller wants none.


class InputProcessor:
    def __init__(self, router: AsyncRouter, folder: Path) -> None:
        vocab_size = ModelSummary.load(folder).vocab_size
        self.router = router
        self.slicer = TimeSlicer()
        self._tokenizer = Tokenizer(folder, vocab_size, router.settings.model.tool_format)
        self.vocabulary = self._tokenizer.vocabulary
        self.tool_format = self._tokenizer.tool_format
        self._guidance = GuidanceFactory(self.vocabulary, self.tool_format)
        self._defaults = SamplingDefaults(folder, vocab_size, self._tokenizer.end_tokens)
        self._short_thread = ThreadPoolExecutor(1, "inputs-short")
        self._long_thread = ThreadPoolExecutor(1, "inputs-long")
        self._grammar_threads = ThreadPoolExecutor(2, "inputs-grammars")
        self._queued_cost = self._queued_grammars = 0

    async def admit(self, account: MemoryAccount, size: int = 0) -> None:
        """Wait until a new call may start, or refuse it. `size` is the bytes that it brings."""
        if self.slicer.delay > MAX_DELAY_SECONDS:
            raise OverloadedError("calls are arriving faster than the router can read them")
        account.admit(CALL_BYTES + size)
        await self.slicer.maybe_yield()

    def check_prompt_count(self, prompts: int) -> None:
        if prompts > (limit := self.router.settings.server.max_requests):
            message = f"the call has {prompts} prompts, and --max-requests allows {limit}: split it"
            raise InvalidRequestError(message, "prompt")

    async def process(
        self, request_id: str, prompt: Prompt, options: Options, account: MemoryAccount
    ) -> ProcessedRequest:
        """`options` have passed `checked_options`. The request is charged to `account`."""
        await self.slicer.maybe_yield()
        context = self.max_context()
        sampling = self._defaults.sampling(options, context)
        tokens = await self._prompt_tokens(prompt, context, options)
        if isinstance(prompt, Chat):
            starts_text = not prompt.continue_final_message
        else:
            starts_text = all(self.vocabulary.plain_texts[token] == "" for token in tokens)

        grammar, is_structured = None, not options.keys().isdisjoint(STRUCTURED_OPTIONS)
        if is_structured or (isinstance(prompt, ToolChat) and prompt.needs_grammar):
            grammar = await self._compile_grammar(prompt, options, sampling)
        model = self.router.settings.model
        if options.get("stop_at_new_turn", model.stop_at_new_turn):
            stop_ids = sampling.stop_token_ids | self._guidance.turn_openers
            sampling = structs.replace(sampling, stop_token_ids=stop_ids)
        separates = isinstance(prompt, Chat) and options.get("separate_reasoning") is not False
        thinking = None
        if separates or not grammar:  # Reasoning that stayed in the text would break the grammar.
            budget = options.get("thinking_budget", model.thinking_budget)
            thinking = self._guidance.thinking(prompt, tokens, budget)
        may_call = isinstance(prompt, ToolChat) and prompt.allowed
        tool_tags = self.tool_format.tags if may_call else None
        watchdog = bool(options.get("watchdog", model.watchdog))
        adaptive = bool(options.get("adaptive_sampling", model.adaptive_sampling))
        is_guided = grammar or watchdog or adaptive or (thinking and thinking.budget is not None)
        guidance = (
            GuidedParams(grammar, thinking, tool_tags, watchdog, adaptive) if is_guided else None
        )

        salt, priority = options.get("cache_salt") or "", options.get("priority") or 0
        request = Request(request_id, tokens, sampling, salt, priority, guidance)
        size = request_bytes(request, self.router.block_size)
        size += parser_bytes(self.tool_format, prompt)
        account.admit(size)
        stop = options.get("stop") or ()
        return ProcessedRequest(
            request=request,
            charged_bytes=size,
            stop=(stop,) if isinstance(stop, str) else tuple(stop),
            skip_special=options.get("skip_special_tokens") is not False,
            starts_text=starts_text,
            is_structured=is_structured,
            thinking=thinking if separates else None,
            tool_parser=parser_factory(self.tool_format, prompt, is_structured),
        )

    def max_context(self) -> int:
        """This raises `UnavailableError` if the router is not taking requests."""
        self.router.check_open()
        return self.router.max_context

    async def tokenize(
        self, prompt: Prompt, limit: int, add_special: bool | None, cache_salt: str = ""
    ) -> list[int] | None:
        """None means that the prompt has more than `limit` tokens."""
        if isinstance(prompt, list):
            return prompt if len(prompt) <= limit else None
        if isinstance(prompt, Chat):
            check_chat(prompt)
        encode, cost = self._tokenizer.encode, _cost(prompt)
        tokens = await self.run_or_offload(
            cost, lambda: encode(prompt, limit, add_special, cache_salt)
        )
        return tokens if tokens is not None and len(tokens) <= limit else None

    async def run_or_offload(self, cost: int, work: Callable[[], T]) -> T:
        """Do cheap work at once, and other work on a thread, where it delays no stream."""
        if cost <= _MAX_COST_ON_LOOP:
            return work()
        if cost > _MAX_SHORT_COST and self._queued_cost > _MAX_QUEUED_COST:
            raise OverloadedError("too much text is waiting to be tokenized")
        self._queued_cost += cost
        try:
            thread = self._long_thread if cost > _MAX_SHORT_COST else self._short_thread
            return await asyncio.get_running_loop().run_in_executor(thread, work)
        finally:
            self._queued_cost -= cost

    def check_reply_size(self, requests: Iterable[ProcessedRequest], echo: bool = False) -> None:
        """Refuse a call whose reply could fill the router's memory."""
        reported = 0
        for processed in requests:
            prompt, sampling = len(processed.request.prompt), processed.request.sampling
            if sampling.logprobs is not None:
                output = min(sampling.max_tokens, self.router.max_context - prompt)
                reported += sampling.n * output * (1 + sampling.logprobs)
            if echo or sampling.prompt_logprobs is not None:
                copies = sampling.n if echo else 1
                reported += copies * prompt * (1 + (sampling.prompt_logprobs or 0))
        if reported > _MAX_REPORTED:
            raise InvalidRequestError(
                f"the reply could hold {reported} logprobs and echoed tokens, and the limit is "
                f"{_MAX_REPORTED}: lower max_tokens, n or logprobs",
                "logprobs",
            )

    def close(self) -> None:
        for threads in (self._short_thread, self._long_thread, self._grammar_threads):
            threads.shutdown(wait=False, cancel_futures=True)

    async def _prompt_tokens(self, prompt: Prompt, context: int, options: Options) -> Sequence[int]:
        """Tokenize and check a prompt, and pack its tokens in 4 bytes each."""
        param = "messages" if isinstance(prompt, Chat) else "prompt"
        add_special, salt = options.get("add_special_tokens"), options.get("cache_salt") or ""
        tokens = await self.tokenize(prompt, context - 1, add_special, salt)
        if tokens is None:
            raise InvalidRequestError(
                f"the prompt is too long: the maximum context length is {context} tokens, "
                "for prompt and output together",
                param,
                code="context_length_exceeded",
            )
        if not tokens or prompt == "":
            raise InvalidRequestError("the prompt is empty", param)
        packed = array("I")
        for start in range(0, len(tokens), _TOKENS_PER_YIELD):
            if len(tokens) > _TOKENS_PER_YIELD:
                await self.slicer.maybe_yield()
            chunk = tokens[start : start + _TOKENS_PER_YIELD]
            check_token_ids(chunk, self.vocabulary.size, param)
            packed.fromlist(chunk)
        return packed

    async def _compile_grammar(
        self, prompt: Prompt, options: Options, sampling: SamplingParams
    ) -> str:
        if self._queued_grammars >= _MAX_QUEUED_GRAMMARS:
            raise OverloadedError("too many grammars are waiting to be compiled")
        self._queued_grammars += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._grammar_threads, self._guidance.grammar, prompt, options, sampling
            )
        finally:
            self._queued_grammars -= 1


def _cost(prompt: str | Chat) -> int:
    if isinstance(prompt, str):
        return len(prompt)
    texts = (text for message in prompt.messages for text in message.values())
    variables = len(str(prompt.template_kwargs))
    variables += prompt.tool_bytes if isinstance(prompt, ToolChat) else 0
    return variables + _MESSAGE_COST * len(prompt.messages) + sum(map(len, texts))
