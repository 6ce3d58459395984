"""A run of tokens with its blocks, which is what both schedulers schedule."""

import math
from typing import Any

from guided_decoding.state import GuidedDecodingState
from kv_cache.allocation import Allocation
from kv_cache.manager import CacheManager
from kv_cache.paged_table import PagedTable
from kv_cache.table import BlockTable
from model_engine.step import Row, StepResult
from relay_protocol.guidance import SamplingConstraint
from relay_protocol.messages import Pace
from relay_protocol.requests import Request, Token

GuidedStates = dict[int, GuidedDecodingState]  # by choice


class Sequence:
    """Until its first tokens are sampled, one sequence stands for all of a request's choices."""

    __slots__ = (
        "_furthest",
        "adapter",
        "attempt",
        "cached",
        "choices",
        "deadline",
        "encoded_until",
        "features",
        "guided_states",
        "images",
        "max_step",
        "pages",
        "prefill_drafts",
        "priority",
        "prompt_length",
        "request",
        "sample_index",
        "sampling",
        "scheduled",
        "started",
        "table",
        "tokens",
    )

    def __init__(
        self,
        attempt: int,
        request: Request,
        cache: CacheManager,
        guided: GuidedStates | None = None,
    ) -> None:
        self.attempt, self.request = attempt, request
        self.sampling, self.priority = request.sampling, request.priority
        self.prompt_length = len(request.prompt)
        self.tokens = list(request.prompt)
        self.choices = tuple(range(request.sampling.n))
        self.adapter, self.images = request.adapter_key, request.images
        hashes = cache.hashes_of(self.tokens, request.cache_salt, self.adapter, self.images)
        self.table = BlockTable(cache, hashes)
        self.pages: PagedTable | None = None  # That is `table` too, once it has outgrown the pool.
        # The encoder cache sets these two. No chunk may go past an image that lacks its features.
        self.features: dict[int, Any] | None = None
        self.encoded_until = 0 if self.images else math.inf
        self.guided_states = guided  # All the attempt's sequences share this.
        self.prefill_drafts: list[int] = []  # a prefill worker's drafts after the first token
        self.sample_index = 0  # its place among the tokens that its last step sampled
        self.scheduled = 0  # tokens whose KV exists once every step in flight has run
        self.cached = 0  # tokens that it never had to compute
        self.started = math.inf  # when its first step began
        self.deadline = self.max_step = math.inf  # as in `Pace`
        self._furthest = 0  # the highest `scheduled` before a preemption

    @property
    def unscheduled(self) -> int:
        return len(self.tokens) - self.scheduled

    @property
    def is_prompt(self) -> bool:
        """Whether it has no output yet."""
        return len(self.tokens) == self.prompt_length

    @property
    def guided(self) -> GuidedDecodingState | None:
        """Before the first token, all choices have equal states, so the first stands for them."""
        return self.guided_states[self.choices[0]] if self.guided_states else None

    @property
    def needs_logprobs(self) -> bool:
        """Prompt logprobs need every position's logits, so the prefix cache cannot be used."""
        return self.sampling.prompt_logprobs is not None and self.is_prompt

    def set_pace(self, pace: Pace | None, now: float) -> None:
        if pace:
            self.deadline, self.max_step = now + pace.due, pace.max_step or math.inf

    def plan(self, room: int = 0) -> Allocation:
        """What the sequence needs in order to compute its tokens, and `room` more."""
        return self.table.plan_compute(room, 0 if self.needs_logprobs else len(self.tokens))

    def allocate(self, room: int = 0, spare: int = 0) -> bool:
        """Take the blocks that the tokens need, sharing those that are cached."""
        cached = self.table.open(self.plan(room), spare)
        if cached is not None:
            self._skip_to(cached)
        return cached is not None

    def catch_up(self) -> None:
        """Skip the tokens that other sequences have computed, or that the swap has restored."""
        if not self.needs_logprobs:
            self._skip_to(self.table.catch_up(self.scheduled))

    def chunk_end(self, max_tokens: int) -> int:
        """How far its next chunk may go. A sliding window gets its blocks a chunk at a time."""
        return min(len(self.tokens), self.scheduled + max_tokens)

    def reset_after_preemption(self) -> None:
        self._furthest, self.scheduled = max(self._furthest, self.scheduled), 0

    def chunk_length(self, budget: int, block_size: int) -> int:
        """All the remaining tokens if they fit, or else up to the last block boundary that does."""
        length = self.unscheduled
        if length > budget:
            aligned = budget - (self.scheduled + budget) % block_size
            length = aligned if aligned > 0 else budget
        return (
            self._around_images(self.scheduled + length) - self.scheduled if self.images else length
        )

    def schedule_chunk(self, length: int) -> Row:
        start, features = self.scheduled, self.features
        self.scheduled += length
        if self.images and not self.unscheduled:
            self.features, self.encoded_until = None, 0
        return Row(
            self.tokens,
            start,
            self.scheduled,
            self.table.blocks,
            self.prompt_length,
            self.sampling,
            () if self.unscheduled else self.choices,
            scored=self.needs_logprobs,
            constraint=None if self.unscheduled else self.constraint(),
            adapter=self.adapter,
            images=self.images,
            features=features,
        )

    def constraint(self) -> SamplingConstraint | None:
        return guided.constraint() if (guided := self.guided) else None

    def make_token(self, choice: int, result: StepResult, sample: int) -> Token:
        """Read a choice's next token, and advance its guided state. The caller appends it."""
        token, logprobs = result.tokens[sample], result.logprobs.get(sample)
        if self.guided_states is None:
            finish = self.sampling.finish_reason(token, len(self.tokens) + 1 - self.prompt_length)
            return Token(self.attempt, choice, token, finish, logprobs)
        guided = self.guided_states[choice]
        finish = guided.accept(token, result.entropies.get(sample, 0.0))
        return Token(self.attempt, choice, token, finish, logprobs, guided.confident_run)

    def _around_images(self, stop: int) -> int:
        """Tokens that all attend to each other share a chunk, even if it is then over budget."""
        stop = int(min(stop, self.encoded_until))
        runs = (run for image in self.images if image.is_bidirectional for run in image.runs)
        for first, end in runs:
            if first < stop < end:
                return first if first > self.scheduled else end
        return stop

    def _skip_to(self, position: int) -> None:
        self.cached += max(0, position - max(self._furthest, self.scheduled))
        self.scheduled = position
