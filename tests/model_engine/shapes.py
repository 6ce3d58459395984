"""Models and mixed steps that between them reach every branch of the C code."""

import random
from itertools import pairwise, zip_longest
from typing import NamedTuple

import torch

from tests.model_engine.models.cases import DELTA, LATENT, MAMBA
from tests.model_engine.tiny import batch_of, load, random_tokens, row

# Each sequence's cuts. Step n runs the n-th span of every sequence that has one.
MIXED = [(0, 70, 259, 260, 261), (0, 1, 2, 18, 19), (0, 16, 17, 20, 117), (0, 255, 256, 257)]
LONG = [(0, 700, 1500, 1501, 1502), (0, 511, 512, 513, 600)]
CROWD = [(0, n, n + 1) for n in range(1, 41)]


class Shape(NamedTuple):
    family: str
    config: dict
    block_size: int = 16
    cuts: list = MIXED


def heads(query, kv, dim, **config):
    hidden = {"hidden_size": 12 * query}  # transformers wants a multiple of the heads
    shape = {"num_attention_heads": query, "num_key_value_heads": kv, "head_dim": dim}
    return hidden | shape | config


def experts(count, top_k, size):
    return {"num_local_experts": count, "num_experts_per_tok": top_k, "intermediate_size": size}


LONG_CONTEXT = {"max_position_embeddings": 1502}
SCALED = {"attention_multiplier": 0.1, "residual_multiplier": 0.5}
WIDEST = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "first_k_dense_replace": 2,
    "q_lora_rank": None,
}
SHAPES = {
    "groups of 1": Shape("llama", heads(3, 3, 64, tie_word_embeddings=True), 1),
    "groups of 2": Shape("qwen3", heads(4, 2, 128, attention_bias=True), 64),
    "groups of 4": Shape("mistral", heads(8, 2, 96), 5),
    "groups of 7": Shape("qwen2", heads(14, 2, 64), 24),
    "a group of 33": Shape("llama", heads(33, 1, 32)),
    "heads of 2": Shape("llama", heads(4, 2, 2, intermediate_size=1)),
    "heads of 22": Shape("qwen3", heads(6, 2, 22, hidden_size=78, intermediate_size=51), 3),
    "heads of 80": Shape("llama", heads(5, 1, 80, hidden_size=65, mlp_bias=True), 7),
    "heads of 256": Shape("llama", heads(2, 1, 256), 300),
    "a window of 1": Shape("mistral", heads(4, 2, 64, sliding_window=1)),
    "long windows": Shape("mistral", heads(2, 1, 64, **LONG_CONTEXT, sliding_window=300), 7, LONG),
    "gemma": Shape("gemma3_text", heads(4, 2, 32, sliding_window=40, sliding_window_pattern=2)),
    "sinks": Shape("gpt_oss", heads(6, 2, 64, sliding_window=19, **experts(5, 2, 51)), 5),
    "one expert each": Shape("mixtral", heads(3, 1, 22, hidden_size=39, **experts(3, 1, 1))),
    "many experts": Shape(
        "granitemoe", heads(2, 1, 64, **experts(40, 8, 32), **SCALED), cuts=CROWD
    ),
    "a latent": Shape("deepseek_v3", LATENT | {"first_k_dense_replace": 2, "q_lora_rank": 35}, 5),
    "the widest latent": Shape("deepseek_v3", LATENT | WIDEST, cuts=[(0, 40, 41, 43), (0, 1, 2)]),
    "delta": Shape("qwen3_5_text", DELTA),
    "mamba": Shape("granitemoehybrid", MAMBA | {"num_local_experts": 0, "num_experts_per_tok": 0}),
    "wide": Shape("llama", heads(3, 1, 64, intermediate_size=2100)),
    "long": Shape("llama", heads(6, 2, 64, **LONG_CONTEXT), cuts=LONG),
    "crowd": Shape("llama", heads(6, 2, 64), cuts=CROWD),
}


class Played(NamedTuple):
    logits: torch.Tensor
    pool: torch.Tensor
    states: torch.Tensor


def play(folder, backend, shape, **options):
    """Run a shape's steps on scattered blocks. Its rows want all, one or none of their logits."""
    needs = [-(-cuts[-1] // shape.block_size) for cuts in shape.cuts]
    blocks = sum(needs) + 2
    options |= {"block_size": shape.block_size, "kv_blocks": blocks, "state_slots": blocks}
    engine = load(folder, backend, **options)
    groups = engine.config.groups
    free = random.Random(0).sample(range(blocks * groups), blocks * groups)
    tables = [[free.pop() for _ in range(need * groups)] for need in needs]
    prompts = [random_tokens(cuts[-1], seed) for seed, cuts in enumerate(shape.cuts)]
    wants = [{"scored": True}, {"choices": ()}, {}]
    logits = []
    for n, spans in enumerate(zip_longest(*map(pairwise, shape.cuts))):
        rows = [
            row(prompts[i], *span, tables[i], **wants[(i + n) % 3])
            for i, span in enumerate(spans)
            if span
        ]
        batch = batch_of(rows, shape.block_size, groups=groups)
        logits.append(engine.model.logits(engine.forward(batch)))
    return Played(torch.cat(logits), engine.pool, engine.states)
