"""Whole forward passes: one that is a single call into C, and those that replay graphs."""

from collections.abc import Callable

import torch
import xxhash
from msgspec import structs
from torch import Tensor

from model_engine.kernels import Kernels
from model_engine.model import Model, Transformer
from model_engine.plan import Plan
from model_engine.self_check.compare import TOLERANCES, require_close
from model_engine.self_check.inputs import RandomInputs, batch_of, row
from model_engine.step import Row
from model_engine.weights import Index, Weights

_MOST_VOCAB = 1001
# Each step is its rows' spans and its number of extends. Their sizes take different code paths.
_STEPS = [([(0, 19), (19, 36), (36, 37)], 2), ([(37, 38)], 0), ([(38, 39), (39, 40), (40, 41)], 0)]
_CONTEXT = 41
_REPLAYED_TOKENS, _REPLAYED_DECODES = 16, 2  # Graphs exist for these sizes, so neither is padded.


def check_forward(plan: Plan, build: Callable[[Weights, int], Model]) -> None:
    """Compare one layer of the served shape, with made-up weights, with plain torch in float32.

    `build` takes the weights and the length of the context.
    """
    vocab = min(plan.config.vocab_size, _MOST_VOCAB)
    config = structs.replace(plan.config, layers=1, vocab_size=vocab)
    plan, inputs = structs.replace(plan, config=config), RandomInputs(plan)
    tokens = inputs.integers(vocab, _CONTEXT).tolist()
    blocks = inputs.shuffled(-(-_CONTEXT // plan.block_size))
    pool = inputs.normal(len(blocks), *plan.block_shape)
    expected_pool = pool.to(torch.float32, copy=True)

    def run(model: Model, pool: Tensor, spans: list[tuple[int, int]], extends: int) -> Tensor:
        batch = batch_of(plan, [row(tokens, *span, blocks) for span in spans], extends)
        return model.logits(model.forward(batch, pool))

    # Each model is dropped before the next is built, which bounds the memory that this takes.
    model = build(Weights(config, _made_up, plan.dtype, plan.device), _CONTEXT)
    logits = torch.cat([run(model, pool, *step) for step in _STEPS])
    del model
    model = Transformer(Weights(config, _made_up, torch.float32, plan.device), _CONTEXT, Kernels())
    expected = run(model, expected_pool, [(0, _CONTEXT)], 1)
    require_close("the stored KV", pool, expected_pool, TOLERANCES[plan.dtype])
    require_close("a row of logits", logits, expected, TOLERANCES[plan.dtype])


def check_replay(
    plan: Plan, model: Model, pool: Tensor, replay: Callable[[list[Row]], Tensor], decodes: bool
) -> None:
    """Compare a replayed step with the same step launched kernel by kernel, in the real pool.

    The kernels themselves have been compared with plain torch by then.
    """
    inputs = RandomInputs(plan)
    length = min(_REPLAYED_TOKENS, plan.max_context, len(pool) * plan.block_size)
    tokens = inputs.integers(plan.config.vocab_size, length).tolist()
    blocks = list(range(len(pool) - -(-length // plan.block_size), len(pool)))
    if decodes:
        count = min(_REPLAYED_DECODES, plan.limits.max_batch_size, length)
        rows = [row(tokens, at, at + 1, blocks) for at in range(length - count, length)]
    else:
        rows = [row(tokens, 0, length, blocks)]

    used = pool[blocks[0] :]
    context = inputs.normal(*used.shape) / 2
    used.copy_(context)
    expected = model.forward(batch_of(plan, rows, 0 if decodes else 1), pool)
    expected_kv = used.clone()
    used.copy_(context)
    # Many layers amplify any difference in rounding. A wrong replay has an error of about 1.
    tolerance = 10 * TOLERANCES[plan.dtype]
    require_close("a hidden state", replay(rows), expected, tolerance)
    require_close("the stored KV", used, expected_kv, tolerance)


def _made_up(name: str, shape: tuple[int, ...], index: Index) -> Tensor:
    """A `Source` whose rows are overlapping windows on one random vector, which is quick to make.

    Its values are exact in bfloat16, so both models get the same weights.
    """
    generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode()))
    values = torch.randn(sum(shape), generator=generator)
    values = 1 + values / 4 if name.endswith("norm.weight") else values / shape[-1] ** 0.5
    return values.bfloat16().as_strided(shape, [1] * len(shape))[index]
