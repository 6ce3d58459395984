"""Checks whole forward passes: the C code against plain torch, and graphs against eager mode."""

from collections.abc import Callable

import torch
import xxhash
from msgspec import structs
from torch import Tensor

from kv_cache.hashes import blocks_for
from model_engine.backends.reference.kernels import TORCH_KERNELS
from model_engine.batch import ForwardBatch
from model_engine.config import EngineConfig
from model_engine.layers.collective import SINGLE_RANK
from model_engine.layers.decoder import CausalLM, Decoder
from model_engine.layers.kernels import LayerKernels
from model_engine.loader.weights import Index, WeightLoader
from model_engine.runner import ModelRunner
from model_engine.self_check.checker import (
    TOLERANCES,
    RandomInputs,
    batch_of,
    kv_tolerance,
    require_close,
    row,
    shortened,
    widened,
)
from model_engine.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, MoeSpec, SoftmaxRouting
from model_engine.step import Row

_MAX_VOCAB, _MAX_WINDOW, _CONTEXT = 1001, 20, 600
# Each step is its rows' spans and its number of extends. Their sizes take different code paths, and
# the last row is long enough for its attention to be split.
_STEPS = [
    ([(0, 19), (19, 36), (36, 37)], 2),
    ([(37, 38)], 0),
    ([(38, 39), (39, 40), (_CONTEXT - 1, _CONTEXT)], 0),
]
_TOKENS, _DECODES = 16, 4  # Graphs are captured for exactly these sizes.
Wrap = Callable[[Decoder, torch.dtype], CausalLM]  # It gives the form in which a decoder serves.


def check_forward(config: EngineConfig, kernels: LayerKernels, wrap: Wrap) -> None:
    """Compare synthetic layers of this rank's widths with plain torch in float32.

    Each kind of attention gets a model of one layer, so that rounding errors do not add up.
    """
    for attention in config.model.attentions:
        small = _one_layer(config.model, attention)
        weights = WeightLoader(small, _synthetic_weights, config.dtype, config.device)
        alone = structs.replace(config, collective=SINGLE_RANK, max_context=_CONTEXT)
        _compare_forward(structs.replace(alone, model=small, weights=weights), kernels, wrap)


def _one_layer(model: ModelSpec, attention: AttentionSpec) -> ModelSpec:
    if window := attention.softmax.window:
        softmax = structs.replace(attention.softmax, window=min(window, _MAX_WINDOW))
        attention = structs.replace(attention, softmax=softmax)
    mlp: MlpSpec | MoeSpec = model.layers[-1].mlp
    if isinstance(mlp, MlpSpec):
        mlp = shortened(mlp, model.hidden_size)
    else:  # Every token takes both experts, because rounding could change a choice among more.
        expert = shortened(mlp.expert, model.hidden_size, copies=2)
        shared = mlp.shared and shortened(mlp.shared, model.hidden_size)
        routing = SoftmaxRouting()
        mlp = structs.replace(
            mlp, experts=2, top_k=2, routing=routing, expert=expert, shared=shared
        )
    vocab = min(model.vocab_size, _MAX_VOCAB)
    return structs.replace(model, layers=(LayerSpec(attention, mlp),), vocab_size=vocab)


def _compare_forward(config: EngineConfig, kernels: LayerKernels, wrap: Wrap) -> None:
    inputs = RandomInputs(config)
    tokens = inputs.integers(config.model.vocab_size, _CONTEXT).tolist()
    blocks = inputs.shuffled(blocks_for(_CONTEXT, config.block_size))
    pool, scales = inputs.kv(len(blocks), *config.block_shape), inputs.kv_scales()
    expected_pool = widened(pool)

    def decoder(weights: WeightLoader, kernels: LayerKernels) -> Decoder:
        model = Decoder(weights, _CONTEXT, kernels, SINGLE_RANK)
        model.kv_scales[:] = scales
        return model

    def run(model: CausalLM, pool: Tensor, spans: list[tuple[int, int]], extends: int) -> Tensor:
        batch = batch_of(config, [row(tokens, *span, blocks) for span in spans], extends)
        return model.logits(model.forward(batch, pool))

    # Each model is dropped before the next is built, which bounds the memory that this takes.
    model = wrap(decoder(config.weights, kernels), config.dtype)
    logits = torch.cat([run(model, pool, *step) for step in _STEPS])
    del model
    model = decoder(config.weights.in_float32(), TORCH_KERNELS)
    spans = [span for spans, _ in _STEPS for span in spans]
    expected = run(model, expected_pool, spans, len(spans))
    require_close("the stored KV", pool, expected_pool, kv_tolerance(config))
    require_close("a row of logits", logits, expected, kv_tolerance(config))


def _synthetic_weights(name: str, shape: tuple[int, ...], index: Index) -> Tensor:
    """Weights whose rows are overlapping windows on one random vector, which is quick to make.

    The values are exact in bfloat16, so both models get the same weights.
    """
    generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode()))
    values = torch.randn(sum(shape), generator=generator)
    if name.endswith("norm.weight"):
        values = 1 + values / 4
    elif name.endswith("sinks"):
        values += 3  # A sink then takes about as much weight as a short row's keys.
    else:
        values /= shape[-1] ** 0.5
    return values.bfloat16().as_strided(shape, [1] * len(shape))[index]


def check_mixed_replay(runner: ModelRunner, replay: Callable[[ForwardBatch], Tensor]) -> None:
    trial = _ReplayCheck(runner)

    def batch(stop: int) -> ForwardBatch:
        return trial.batch([row(trial.tokens, 0, stop, trial.blocks)], num_extends=1)

    trial.compare(0, lambda stop: trial.eager(batch(stop)), lambda stop: replay(batch(stop)))


def check_decode_replay(runner: ModelRunner, replay: Callable[[list[Row], Tensor], Tensor]) -> None:
    """`replay` takes the rows and the previous step's draws. The last row's token is fed."""
    trial = _ReplayCheck(runner)
    start = max(0, len(trial.tokens) - min(_DECODES, runner.limits.max_batch_size))

    def rows(stop: int) -> list[Row]:
        return [row(trial.tokens, at, at + 1, trial.blocks) for at in range(start, stop)]

    def replay_fed(stop: int) -> Tensor:
        step = rows(stop)
        step[-1].feed = stop - 1
        return replay(step, torch.tensor(trial.tokens, device=runner.config.device))

    trial.compare(start, lambda stop: trial.eager(trial.batch(rows(stop), 0)), replay_fed)


class _ReplayCheck:
    """Runs one random sequence in the real pool's last blocks, eagerly and by graph replay.

    Eager mode is a sound reference, because its kernels have been compared with plain torch.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._runner, config, pool = runner, runner.config, runner.pool
        inputs, size, groups = RandomInputs(config), config.block_size, config.groups
        length = min(_TOKENS, config.max_context, len(pool) // groups * size)
        self.tokens = inputs.integers(config.model.vocab_size, length).tolist()
        self.blocks = list(range(len(pool) - groups * blocks_for(length, size), len(pool)))
        self._kv, self._state = pool[self.blocks[0] :], runner.states[:1]
        shape, is_8_bit = self._kv.shape, config.kv_dtype != config.dtype
        self._before = inputs.kv(*shape).float() if is_8_bit else inputs.normal(*shape) / 2
        positions = torch.arange(len(self.blocks) // groups * size, device=config.device)
        self._positions = positions.view(-1, 1, 1, 1, size, 1).repeat_interleave(groups, dim=0)
        # Many layers amplify any difference in rounding. A wrong replay has an error of about 1.
        tolerance = max(10 * TOLERANCES[config.dtype], kv_tolerance(config))
        self._tolerance = 0 if config.deterministic else tolerance

    def batch(self, rows: list[Row], num_extends: int) -> ForwardBatch:
        return batch_of(self._runner.config, rows, num_extends, self._runner.config.groups)

    def eager(self, batch: ForwardBatch) -> Tensor:
        return self._runner.model.forward(batch, self._runner.pool, self._runner.states)

    def compare(
        self, start: int, launch: Callable[[int], Tensor], replay: Callable[[int], Tensor]
    ) -> None:
        """Compare `replay` with `launch`. Each computes from `start` to the stop that it is given.

        The second replay is a token short, so it is padded, and must leave that token's KV alone.
        """
        length = len(self.tokens)
        hidden, kv = self._run(launch, length)
        # All replays come before any comparison, so that every rank runs the same collectives.
        replays = {stop: self._run(replay, stop) for stop in (length, length - 1) if stop > start}
        for stop, (replayed_hidden, replayed_kv) in replays.items():
            expected_kv = torch.where(self._positions < stop, kv, self._before)
            require_close(
                "a hidden state", replayed_hidden, hidden[: stop - start], self._tolerance
            )
            require_close("the stored KV", replayed_kv, expected_kv, self._tolerance)

    def _run(self, forward: Callable[[int], Tensor], stop: int) -> tuple[Tensor, Tensor]:
        self._kv.copy_(self._before)
        self._state.fill_(0.1)
        return forward(stop).clone(), self._kv.to(self._before.dtype, copy=True)
