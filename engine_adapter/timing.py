"""Fits the step-time model of an engine whose steps are hidden, from when its tokens arrive."""

import random
import time
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from operator import add

from engine_adapter.completions import TextCompletions
from relay_protocol.errors import KvRelayError
from relay_protocol.messages import Hello
from relay_protocol.requests import SamplingParams
from relay_protocol.step_time import (
    OPTIMISTIC_BANDWIDTH,
    TYPICAL_ON_CPU,
    TYPICAL_ON_GPU,
    MeasuredSpeeds,
    StepWork,
)
from worker_runtime.scheduling.timing import StepTimeFit

_MAX_SPAN_S = 2.0  # A span ends at the next first token after this, even if prompts are pending.
_WARM_UP_LENGTH, _TRIAL_LENGTHS = 8, (8, 64, 512)
_TRIAL_SAMPLING = SamplingParams(max_tokens=4)
_LONG_ENOUGH = 3  # A prompt that takes this many decode steps shows what a token costs.
_PASSES = 3  # The fit discounts a surprising step, and every step is surprising the first time.


@dataclass(slots=True)
class StepSpan:
    """Consecutive steps, of which only the total time and the total work are known."""

    began: float
    work: StepWork = field(default_factory=StepWork)
    decode_steps: int = 0
    seconds: float | None = None  # set when the span ends
    unknown_prompts: int = 0  # Their cache hits, and so their work, are not known yet.

    def add(self, work: StepWork) -> None:
        self.work = StepWork(*map(add, self.work, work))


class TokenTimer:
    """A step has passed whenever some stream gets its next token.

    A prompt's chunks are spread over steps in a way that cannot be seen. But the model is linear,
    so the average of all the steps that a prompt overlaps is a valid observation.
    """

    def __init__(self, hello: Hello) -> None:
        self._fit = StepTimeFit(TYPICAL_ON_CPU if hello.device == "cpu" else TYPICAL_ON_GPU)
        self._chunk, self._max_context = hello.limits.max_prefill_tokens, hello.max_context
        self._span = StepSpan(0.0)
        self._contexts: dict[Hashable, int] = {}  # of the streams that have a token in this step
        self._pending_prompts = 0
        self.has_changed = True
        self.steps = 0

    def take_speeds(self) -> MeasuredSpeeds | None:
        """The fitted model, if it has changed since the last call."""
        has_changed, self.has_changed = self.has_changed and self._fit.is_measured, False
        speeds = MeasuredSpeeds(self._fit.model, OPTIMISTIC_BANDWIDTH, self._fit.usual)
        return speeds if has_changed else None

    def prefill_seconds(self, start: int, stop: int) -> float:
        return self._fit.model.prefill(start, stop, self._chunk)

    def restart(self, now: float) -> None:
        """Forget the current span, in which the engine was idle or did unknown work."""
        self._span, self._contexts = StepSpan(now), {}

    def begin_prompt(self) -> None:
        self._pending_prompts += 1

    def drop_prompt(self, now: float) -> None:
        self._pending_prompts -= 1
        self.restart(now)

    def end_prompt(self, now: float) -> StepSpan:
        """A prompt has its first token. Give the span to `record_prompt` once its work is known."""
        span, self._contexts = self._span, {}
        self._pending_prompts -= 1
        self.steps += 1
        span.unknown_prompts += 1
        if not self._pending_prompts or now - span.began > _MAX_SPAN_S:
            self._end_span(now)
        return span

    def record_prompt(self, span: StepSpan, cached: int, length: int) -> None:
        start = min(cached, length - 1)
        span.add(StepWork().with_chunk(start, length - start))
        span.unknown_prompts -= 1
        self._observe(span)

    def record_token(self, stream: Hashable, context: int, now: float) -> None:
        if stream in self._contexts:
            self._span.add(StepWork(len(self._contexts), sum(self._contexts.values())))
            self._span.decode_steps += 1
            self.steps += 1
            self._contexts = {}
            if not self._pending_prompts:
                self._end_span(now)
        self._contexts[stream] = context

    async def calibrate(self, engine: TextCompletions) -> None:
        """Time a few random prompts, which no cache has seen, and the tokens that follow them."""
        timed: list[tuple[StepWork, float]] = []
        await _time_trial_with_retry(engine, _WARM_UP_LENGTH)
        for wanted in _TRIAL_LENGTHS:
            length = min(wanted, self._max_context // 2)
            first_token, gap = await _time_trial_with_retry(engine, length)
            timed.append((StepWork().with_chunk(0, length), first_token))
            timed.append((StepWork(1, length), gap))
            if length > _WARM_UP_LENGTH and first_token > _LONG_ENOUGH * gap:
                break
        for work, seconds in timed * _PASSES:
            self._fit.observe(work, seconds)
            self._fit.refit()

    def _end_span(self, now: float) -> None:
        span, self._span = self._span, StepSpan(now)
        span.seconds = now - span.began
        self._observe(span)

    def _observe(self, span: StepSpan) -> None:
        if span.seconds is not None and not span.unknown_prompts:
            steps = max(1, span.decode_steps, -(-span.work.tokens // self._chunk))
            average = StepWork(*(round(total / steps) for total in span.work))
            self.has_changed |= self._fit.observe(average, span.seconds / steps)


async def _time_trial_with_retry(engine: TextCompletions, length: int) -> tuple[float, float]:
    """A random prompt's reply may not be valid UTF-8, and llama.cpp then fails the request."""
    with suppress(KvRelayError):
        return await _time_trial(engine, length)
    return await _time_trial(engine, length)


async def _time_trial(engine: TextCompletions, length: int) -> tuple[float, float]:
    """The seconds to a random prompt's first token, and between the tokens after it."""
    prompt = random.choices(range(engine.vocab_size // 4, engine.vocab_size // 2), k=length)
    began = time.monotonic()
    arrivals = [time.monotonic() async for _ in engine.stream(engine.body(prompt, _TRIAL_SAMPLING))]
    return arrivals[0] - began, (arrivals[-1] - arrivals[0]) / (_TRIAL_SAMPLING.max_tokens - 1)
