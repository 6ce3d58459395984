"""Fixes the scales of an 8-bit KV pool, before the engine serves."""

import math

import torch
import xxhash
from msgspec.structs import replace
from torch import Tensor

from kv_cache.hashes import blocks_for
from model_engine.config import EngineConfig
from model_engine.layers.decoder import Decoder
from model_engine.quantization.kv import fit_scales
from model_engine.self_check.checker import batch_of, row
from model_engine.spec import AttentionSpec
from relay_protocol.errors import SettingsError
from relay_protocol.shard import Shard

_PROMPTS, _TOKENS = 4, 128


def calibrate(config: EngineConfig, model: Decoder) -> EngineConfig:
    """Give the model its scales, and return the config that names them. Every rank must call it.

    Devices round differently, so no two kinds of worker would measure quite the same scales. Each
    therefore offers its own to the cluster, and takes those that were offered first.
    """
    if config.kv_dtype == config.dtype:
        return config
    offered = _of_all_ranks(config, _measure(config, model)).cpu()
    if not offered.isfinite().all():
        raise SettingsError("--kv-cache-dtype found keys or values that are not finite")
    key = f"kv-scales/{config.resources.cluster}/{config.revision}"
    agreed = config.agree(key, offered.numpy().tobytes())
    scales = torch.frombuffer(bytearray(agreed), dtype=torch.float32).view_as(offered)
    heads = config.collective.shard.part(scales.shape[2])
    model.kv_scales.copy_(scales[:, :, heads.start : heads.stop])
    return replace(config, kv_scales=xxhash.xxh3_64_hexdigest(agreed))


@torch.inference_mode()
def _measure(config: EngineConfig, model: Decoder) -> Tensor:
    """Run a few prompts into a small pool of the served type, and fit scales to what it holds."""
    length, groups = min(_TOKENS, config.max_context), config.groups
    count = blocks_for(length, config.block_size) * groups
    pool = torch.zeros(
        _PROMPTS * count, *config.block_shape, dtype=config.dtype, device=config.device
    )
    states = pool.new_zeros(int(config.state_bytes > 0), *config.state_shape, dtype=torch.float32)
    slots = []
    for index, tokens in enumerate(_prompts(config.model.vocab_size, length)):
        blocks = list(range(index * count, (index + 1) * count))
        batch = batch_of(config, [row(tokens, 0, length, blocks)], 1, groups)
        model.forward(batch, pool, states)
        slots.append(torch.stack([each.slots for each in batch.by_group()]))

    scales, size = torch.ones_like(model.kv_scales), config.block_size
    caches = model.layout.views(pool, states)
    for index, layer in enumerate(config.model.layers):
        if isinstance(layer.mixer, AttentionSpec):
            own = torch.cat(slots, dim=1)[model.layout.tables[index]]
            vectors = caches[index][own // size, :, :, own % size].transpose(1, 2)
            turning = slice(layer.mixer.rope.width(config.model.head_dim))
            if layer.mixer.latent:
                turning = slice(layer.mixer.latent.kv_rank, None)
            scales[index] = fit_scales(vectors, turning, config.kv_dtype)
    return scales


def _prompts(vocab_size: int, length: int) -> list[list[int]]:
    """Random tokens by Zipf's law. A tokenizer gives its commonest tokens the lowest ids."""
    draws = torch.rand(_PROMPTS, length, generator=torch.Generator().manual_seed(0))
    prompts: list[list[int]] = ((draws * math.log(vocab_size)).exp().long() - 1).tolist()
    return prompts


def _of_all_ranks(config: EngineConfig, own: Tensor) -> Tensor:
    """Join the ranks' KV heads. Where several ranks have one head, it appears once."""
    ranks, heads = config.collective.shard.ranks, config.weights.model.kv_heads
    gathered = config.collective.all_gather(own.flatten(2)).view(*own.shape[:2], -1, own.shape[3])
    owners = [head for rank in range(ranks) for head in Shard(rank, ranks).part(heads)]
    return gathered[:, :, [owners.index(head) for head in range(heads)]].contiguous()
