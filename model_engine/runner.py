"""Runs steps on a model and its KV pool, on any device, without ever waiting for the device."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from msgspec import Struct
from torch import Tensor

from model_engine.batch import BlockTables, ForwardBatch, states_wanted
from model_engine.config import EngineConfig
from model_engine.drafters.base import TrainedDrafter
from model_engine.layers.decoder import CausalLM, Decoder
from model_engine.paging.passes import PagedRunner
from model_engine.sampling.penalties import TokenCounts
from model_engine.sampling.sampler import (
    LogprobsTensors,
    SamplingKernels,
    entropies,
    sample,
    takes_argmax,
)
from model_engine.step import LaunchedStep, PagedStep, Row, Step, StepResult
from model_engine.upload import upload_ints
from relay_protocol.requests import Adapter, Logprobs
from relay_protocol.views import ExpertLoad, SelfCheck

log = logging.getLogger(__name__)

_MAX_SCORED_LOGITS = 2**23  # the number held at once while a prompt is scored


class StepTensors(Struct):
    """A step's results, as tensors."""

    tokens: Tensor
    num_top: dict[int, int]  # by draw: how many top logprobs it asked for
    logprobs: list[LogprobsTensors]  # those draws' logprobs, in slices
    scores: dict[int, list[LogprobsTensors]]  # prompt logprobs by row, in slices
    entropies: list[tuple[list[int], Tensor]] = []  # draws, and a value for each
    read_damaged_page: bool = False
    confidences: Tensor | None = None
    core_multiple: float = 1.0

    def map(self, move: Callable[[Tensor], Tensor]) -> "StepTensors":
        def moved(parts: list[LogprobsTensors]) -> list[LogprobsTensors]:
            return [LogprobsTensors(*map(move, part)) for part in parts]

        scores = {row: moved(parts) for row, parts in self.scores.items()}
        entropy = [(draws, move(values)) for draws, values in self.entropies]
        confidences = None if self.confidences is None else move(self.confidences)
        tensors = move(self.tokens), self.num_top, moved(self.logprobs), scores, entropy
        return StepTensors(*tensors, self.read_damaged_page, confidences)

    def result(self) -> StepResult:
        ranked = (entry for part in self.logprobs for entry in part.read())
        logprobs = {
            draw: Logprobs(entry.logprob, entry.top[:count])
            for (draw, count), entry in zip(self.num_top.items(), ranked, strict=True)
        }
        scores = {
            row: [entry for part in parts for entry in part.read()]
            for row, parts in self.scores.items()
        }
        by_draw = {
            draw: value
            for draws, values in self.entropies
            for draw, value in zip(draws, values.tolist(), strict=True)
        }
        confidences = [] if self.confidences is None else self.confidences.tolist()
        samples = self.tokens.tolist(), logprobs, scores, by_draw
        return StepResult(*samples, self.read_damaged_page, confidences, self.core_multiple)


class _HeadOutput(Struct):
    """The LM head's output for a step."""

    logits: Tensor | None = None  # for the last token of each row that draws, if any does
    scores: dict[int, list[LogprobsTensors]] = {}
    hidden: Tensor | None = None  # of every token, if a trained drafter is to follow the step
    read_damaged_page: bool = False
    confidences: Tensor | None = None  # of a drafter's pass
    tokens: Tensor | None = None  # in place of `logits`, if they need no sampling


class _DeferredDraw:
    """A launched step whose tokens are drawn once, when they are first needed."""

    def __init__(self, draw: Callable[[], LaunchedStep]) -> None:
        self._draw: Callable[[], LaunchedStep] | None = draw
        self._drawn: LaunchedStep | None = None

    def start(self) -> None:
        # A draw changes the logits, so one that has failed must not be tried again.
        draw, self._draw = self._draw, None
        if draw:
            self._drawn = draw()

    def result(self) -> StepResult:
        self.start()
        if self._drawn is None:
            raise RuntimeError("this step's draws failed when the next step was launched")
        return self._drawn.result()


class ModelRunner:
    """The `Engine` that runs a model. A backend may override `compute`, `forward` and `finish`."""

    def __init__(
        self,
        config: EngineConfig,
        model: CausalLM,
        pool: Tensor,
        kernels: SamplingKernels,
        states: Tensor | None = None,
        drafter: TrainedDrafter | None = None,
    ) -> None:
        self.config, self.model, self.pool, self.kernels = config, model, pool, kernels
        self.limits, self.max_context = config.limits, config.max_context
        self.format, self.kv_heads = config.format, config.weights.model.kv_heads
        self.states = config.allocate_states() if states is None else states
        self.state_heads = config.state_shape[0] * config.collective.shard.ranks
        self.self_check = SelfCheck()  # The code that chose the kernels fills this in.
        self.take_core_multiple: Callable[[], float] = lambda: 1.0  # It may replace this too.
        sequences = config.limits.max_batch_size
        sizes = sequences, config.max_context, config.block_size
        self.tables = BlockTables(*sizes, config.device, config.groups)
        self.drafter = drafter
        if drafter:
            drafter.attach(pool, self.tables)
        self._counts = TokenCounts(sequences, config.model.vocab_size, config.device)
        self._drawn = torch.empty(0, dtype=torch.int64, device=config.device)
        self._deferred: _DeferredDraw | None = None  # the previous step's draws, if deferred
        self._expert_parallel = model.decoder and model.decoder.expert_parallel
        self.paging: PagedRunner | None = None
        if config.may_page and model.decoder:
            self.paging = PagedRunner(model.decoder, pool, self.states)

    def launch(self, step: Step) -> LaunchedStep:
        deferred, self._deferred = self._deferred, None
        if deferred:
            deferred.start()
        with self._launching():
            for source, destination in step.copies:
                self.pool[destination] = self.pool[source]
            head = self._run(step) if step.rows else _HeadOutput()
            if self._expert_parallel and not step.rows:
                self._expert_parallel.serve_other_ranks()
        if not step.defers_draws:
            return self._draw(step.rows, head)
        self._deferred = _DeferredDraw(partial(self._draw, step.rows, head))
        return self._deferred

    def load_adapter(self, adapter: Adapter, evicted: int | None = None) -> None:
        assert self.model.adapters is not None
        self.model.adapters.load(adapter, evicted)

    def expert_load(self) -> ExpertLoad | None:
        return self._expert_parallel.load() if self._expert_parallel else None

    def compute(self, step: Step) -> Tensor:
        """The final hidden states that the step's rows want, or that a trained drafter does."""
        batch = ForwardBatch.of(step, self.tables, self._drawn, self._drafter_follows(step))
        return self._in_two_phases(step, batch) if step.two_phase_chunk else self.forward(batch)

    def forward(self, batch: ForwardBatch) -> Tensor:
        return self.model.forward(batch, self.pool, self.states)

    def finish(self, outputs: StepTensors) -> LaunchedStep:
        """On the CPU a step is done once it is launched."""
        outputs.core_multiple = self.take_core_multiple()
        return outputs

    @contextmanager
    def _launching(self) -> Iterator[None]:
        try:
            with torch.inference_mode():
                yield
        except Exception:
            # The step may have failed between recording an upload and making it.
            self.tables.tracker.forget_copies()
            self._counts.tracker.forget_copies()
            raise

    def _run(self, step: Step) -> _HeadOutput:
        if step.paging:
            return self._run_stages(step, step.paging)
        if step.drafter_pass:
            return self._run_drafter(step)
        return self._run_head(step.rows, self.compute(step), self._drafter_follows(step))

    def _run_stages(self, step: Step, stages: PagedStep) -> _HeadOutput:
        assert self.paging is not None
        if stages.start == 0:
            self.paging.begin(ForwardBatch.of(step, self.tables, self._drawn), stages)
        hidden = self.paging.advance(stages)
        if self.paging.found_damage(stages):
            return _HeadOutput(read_damaged_page=True)
        return _HeadOutput() if hidden is None else self._run_head(step.rows, hidden, False)

    def _run_drafter(self, step: Step) -> _HeadOutput:
        """A pass is so short that skipping the sampler, where it can be, saves much of its time."""
        assert self.drafter is not None
        guess = self.drafter.guess(step.rows, step.drafter_pass)
        if all(map(takes_argmax, step.rows)):
            return _HeadOutput(confidences=guess.confidences(), tokens=guess.likeliest())
        logits = guess.by_token(self.config.model.vocab_size)
        return _HeadOutput(logits, confidences=guess.confidences())

    def _drafter_follows(self, step: Step) -> bool:
        return self.drafter is not None and not step.shallow

    def _in_two_phases(self, step: Step, whole: ForwardBatch) -> Tensor:
        assert isinstance(self.model, Decoder)
        rows = step.rows[0].in_chunks(step.two_phase_chunk)
        chunks = [ForwardBatch.of(Step([row], 1), self.tables, self._drawn) for row in rows]
        try:
            return self.model.forward_in_two_phases(whole, chunks, self.pool, self.states)
        except (RuntimeError, MemoryError) as error:  # Torch raises the first for lack of memory.
            log.warning("a two-phase prefill failed, so its prompt is chunked: %s", error)
        return [self.forward(chunk) for chunk in chunks][-1]

    def _run_head(self, rows: list[Row], hidden: Tensor, has_all: bool) -> _HeadOutput:
        """Compute logits and prompt logprobs. Every rank must, as each has part of the head."""
        scores = {}
        last_states, end = [], 0
        for index, row in enumerate(rows):
            if row.scored:
                start, end = end, end + states_wanted(row)
                scores[index] = self._score(row, hidden[start:end])
            elif has_all:
                end += row.stop - row.start
            elif row.choices:
                end += 1
            if row.choices:
                last_states.append(end - 1)
        drawing = _select(hidden, last_states) if len(last_states) < len(hidden) else hidden
        logits = self.model.logits(drawing) if last_states else None
        return _HeadOutput(logits, scores, hidden if has_all else None)

    def _draw(self, rows: list[Row], head: _HeadOutput) -> LaunchedStep:
        with self._launching():
            tokens = self._drawn[:0] if head.tokens is None else head.tokens
            outputs = StepTensors(tokens, {}, [], head.scores, [], head.read_damaged_page)
            outputs.confidences = head.confidences
            if head.logits is not None and self.config.collective.shard.leads:
                self._sample(rows, head.logits, outputs)
            self._drawn = outputs.tokens
            if self.drafter and head.hidden is not None:
                self.drafter.follow(rows, head.hidden, outputs.tokens)
            return self.finish(outputs)

    def _sample(self, rows: list[Row], by_row: Tensor, outputs: StepTensors) -> None:
        draws = [(row, choice) for row in rows for choice in row.choices]
        sources = None
        if len(draws) > len(by_row):
            drawing = [row for row in rows if row.choices]
            sources = [index for index, row in enumerate(drawing) for _ in row.choices]
        # Choices can far outnumber rows, and a GPU keeps room for only a batch's logits.
        for first in range(0, len(draws), self.limits.max_batch_size):
            part = slice(first, first + self.limits.max_batch_size)
            logits = by_row[part] if sources is None else _select(by_row, sources[part])
            if entropy := entropies(logits, draws[part]):
                outputs.entropies.append(([first + draw for draw in entropy[0]], entropy[1]))
            tokens, num_top, top = sample(
                logits, draws[part], self._drawn, self._counts, self.kernels
            )
            outputs.tokens = torch.cat([outputs.tokens, tokens]) if first else tokens
            outputs.num_top |= {first + draw: count for draw, count in num_top.items()}
            outputs.logprobs += [top] if top else []

    def _score(self, row: Row, hidden: Tensor) -> list[LogprobsTensors]:
        following = row.tokens[row.start + 1 : min(row.stop + 1, row.prompt_length)]
        if not following:
            return []
        (targets,) = upload_ints(hidden.device, following)
        size = max(1, _MAX_SCORED_LOGITS // self.config.model.vocab_size)
        alternatives = row.sampling.prompt_logprobs or 0
        return [
            LogprobsTensors.of(self.model.logits(states).log_softmax(dim=1), tokens, alternatives)
            for states, tokens in zip(
                torch.split(hidden[: len(following)], size), torch.split(targets, size), strict=True
            )
        ]


def _select(matrix: Tensor, rows: list[int]) -> Tensor:
    return matrix[upload_ints(matrix.device, rows)[0]]
