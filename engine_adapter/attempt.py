"""One attempt at a request, as an adapter runs it on its engine."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from engine_adapter.choice import ChoiceGenerator
from engine_adapter.completions import Body, CompletionChunk, ComputedPrompt, TextCompletions
from engine_adapter.timing import StepSpan, TokenTimer
from guided_decoding.backend import GrammarBackend
from guided_decoding.state import GuidedDecodingState
from relay_protocol import messages as m
from relay_protocol.errors import KvRelayError
from relay_protocol.requests import Request, SamplingParams, Token

Activity = Literal["waiting", "prefilling", "pulling", "decoding"]


class AttemptContext(NamedTuple):
    """What all of an adapter's attempts share."""

    engine: TextCompletions
    grammars: GrammarBackend
    timer: TokenTimer
    activities: Counter[Activity]  # how many attempts are doing each thing
    report: Callable[[m.Event | Token], None]
    record_progress: Callable[[], None]


class EngineAttempt:
    """An attempt does one of three things: `serve`, `prefill` or `pull`."""

    def __init__(
        self, id: int, request: Request, fields: Body, cached: int | None, shared: AttemptContext
    ) -> None:
        """Each call has `fields`. `cached` is the expected cache hit, if the cache is visible."""
        self.id, self.opened = id, time.monotonic()
        self._request, self._fields, self._shared = request, fields, shared
        self.cached_tokens = cached
        self.task: asyncio.Task[None] | None = None
        self._activity: Activity = "waiting"
        shared.activities["waiting"] += 1
        self._ended_choices: set[int] = set()
        self._leader: ChoiceGenerator | None = None  # the choice whose call computes the prompt
        self._has_prompt_kv = asyncio.Event()
        self._on_prompt_kv: Callable[[], None] = lambda: None
        self._span: StepSpan | None = None  # in which the prompt was computed, until it is timed
        self._length = len(request.prompt)
        self._is_abandoned = self._reports_prefill = False

    async def serve(self, resume: Mapping[int, Sequence[int]]) -> None:
        """Compute the prompt here, and generate every unfinished choice."""
        self._reports_prefill = not resume
        self._length += len(next(iter(resume.values()), ()))
        if self._reports_prefill and self._request.sampling.prompt_logprobs is not None:
            await self._compute_prompt({})
            # The next call finds the prompt cached, which is no cache hit for the request.
            self.cached_tokens, self._reports_prefill = self._length, False
            self._report_prefilled(0)
        with self._prefilling():
            await self._generate(resume, {})

    async def prefill(self) -> None:
        """Compute the prompt, and have vLLM keep its blocks for a decode worker to read."""
        computed = await self._compute_prompt({"kv_transfer_params": {"do_remote_decode": True}})
        if not computed.kv_transfer_params:
            raise KvRelayError(f"{self._shared.engine.client.name} kept no KV for decode")
        self._report_prefilled(computed.cached_tokens, computed.kv_transfer_params)

    async def pull(self, source: dict[str, Any], on_pulled: Callable[[], None]) -> None:
        """Have vLLM read the prompt's KV from a prefill worker, and generate every choice."""
        self._on_prompt_kv = on_pulled
        await self._generate({}, {"kv_transfer_params": source})

    @property
    def is_pulling(self) -> bool:
        return self._activity == "pulling"

    def mark_pulling(self) -> None:
        self._set_activity("pulling")

    def end_choice(self, index: int) -> None:
        self._ended_choices.add(index)

    def cancel(self) -> None:
        """A pull runs on until its first token, which frees the blocks that prefill is keeping."""
        if self.is_pulling:
            self._is_abandoned = True
        elif self.task:
            self.task.cancel()

    def close(self) -> None:
        self._shared.activities[self._activity] -= 1
        self._time_prompt(self.cached_tokens)

    def on_chunk(self, choice: ChoiceGenerator, chunk: CompletionChunk) -> None:
        shared, now = self._shared, time.monotonic()
        shared.record_progress()
        if not self._has_prompt_kv.is_set():
            self._begin_decoding(now)
        if chunk.tokens:
            shared.timer.record_token(choice, choice.length, now)
        if chunk.cached_tokens is not None and choice is self._leader and choice.calls == 1:
            self._time_prompt(chunk.cached_tokens)
            if self._reports_prefill:
                shared.report(m.CachedTokens(self.id, chunk.cached_tokens))
        if choice.index in self._ended_choices:
            raise asyncio.CancelledError  # This ends only the choice's own task.

    def on_token(self, token: Token) -> None:
        self._shared.report(token)

    async def _generate(self, resume: Mapping[int, Sequence[int]], first_fields: Body) -> None:
        """One choice goes first, so that the others find the prompt in the engine's cache."""
        request, engine = self._request, self._shared.engine
        outputs = resume or dict.fromkeys(range(request.sampling.n), ())
        guided = await asyncio.to_thread(self._guided_states, outputs) if request.guidance else {}

        async def run(choice: ChoiceGenerator) -> None:
            if choice is not self._leader:
                await self._has_prompt_kv.wait()
            await choice.run(self._fields, first_fields if choice is self._leader else {})

        async with asyncio.TaskGroup() as tasks:
            for index, output in outputs.items():
                choice = ChoiceGenerator(engine, request, index, output, guided.get(index), self)
                self._leader = self._leader or choice
                tasks.create_task(run(choice))

    def _guided_states(
        self, outputs: Mapping[int, Sequence[int]]
    ) -> dict[int, GuidedDecodingState]:
        request, grammars = self._request, self._shared.grammars
        return {i: GuidedDecodingState(request, grammars, each) for i, each in outputs.items()}

    async def _compute_prompt(self, fields: Body) -> ComputedPrompt:
        shared, request = self._shared, self._request
        body = shared.engine.body(request.prompt, SamplingParams(max_tokens=1))
        with self._prefilling():
            computed = await shared.engine.compute_prompt(
                body | self._fields | fields, request.sampling.prompt_logprobs
            )
            shared.record_progress()
            self._span = shared.timer.end_prompt(time.monotonic())
            self._set_activity("waiting")
        self._time_prompt(computed.cached_tokens)
        if computed.logprobs:
            shared.report(m.PromptLogprobs(self.id, 1, computed.logprobs))
        return computed

    @contextmanager
    def _prefilling(self) -> Iterator[None]:
        timer, activities = self._shared.timer, self._shared.activities
        if not (activities["prefilling"] or activities["decoding"]):
            timer.restart(time.monotonic())
        timer.begin_prompt()
        self._set_activity("prefilling")
        try:
            yield
        finally:
            if self._activity == "prefilling":
                timer.drop_prompt(time.monotonic())

    def _begin_decoding(self, now: float) -> None:
        self._has_prompt_kv.set()
        if self.is_pulling:
            self._shared.timer.restart(now)
        else:
            self._span = self._shared.timer.end_prompt(now)
        self._set_activity("decoding")
        self._on_prompt_kv()
        if self._reports_prefill:
            self._report_prefilled(self.cached_tokens or 0)
        if self._is_abandoned:
            self.cancel()

    def _report_prefilled(self, cached: int, pull_from: dict[str, Any] | None = None) -> None:
        """The engine does not say when it began, so the time that it computed is an estimate."""
        predicted = self._shared.timer.prefill_seconds(cached, self._length)
        seconds = min(predicted, time.monotonic() - self.opened)
        self._shared.report(m.Prefilled(self.id, cached, [], seconds, pull_from))

    def _time_prompt(self, cached: int | None) -> None:
        span, self._span = self._span, None
        if span and cached is not None:
            self._shared.timer.record_prompt(span, cached, self._length)

    def _set_activity(self, activity: Activity) -> None:
        self._shared.activities[self._activity] -= 1
        self._shared.activities[activity] += 1
        self._activity = activity
