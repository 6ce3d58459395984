"""8-bit KV: its rounding, its calibration, and attention over it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec.structs import replace

from model_engine.backends.cpu.engine import cpu_engine, native_engine
from model_engine.backends.cpu.kernels import native_kernels
from model_engine.backends.cpu.library import NativeLibrary
from model_engine.backends.reference.kernels import TORCH_KERNELS
from model_engine.config import EngineConfig
from model_engine.layers.collective import DistributedCollective
from model_engine.quantization.kv import KV_DTYPES, fit_scales
from model_engine.self_check.checker import RandomInputs, batch_of, require_close
from model_engine.step import RankResources
from relay_protocol.settings import WorkerSettings
from relay_protocol.shard import Shard
from tests.model_engine.models.cases import write_case
from tests.model_engine.tiny import config_of, logits_of, random_tokens, row, write_model

pytestmark = pytest.mark.parametrize("name", KV_DTYPES)
TOKENS = random_tokens(120)


def test_the_c_code_rounds_and_saturates_every_number_as_torch_does(build, name):
    every = (
        torch.arange(2**16).to(torch.int16).view(torch.bfloat16).float().nan_to_num(0, 1e9, -1e9)
    )
    values = torch.cat([every, every[:-4] * 1.001]).view(-1, 1, 2).expand(-1, 11, 2).flatten(1)
    qkv, slots = values.repeat(1, 3), torch.arange(len(values), dtype=torch.int32)
    pools = []
    for kernels in TORCH_KERNELS, native_kernels(NativeLibrary(build, 2), torch.float32):
        pools.append(pool := torch.zeros(len(values), 1, 2, 1, 22).to(KV_DTYPES[name]))
        rope, scales = torch.empty(1, 0), torch.ones(2, 1, 22)
        kernels.rope_store(qkv, (None, None), 0, rope, pool, 0 * slots, slots, scales)
    assert torch.equal(*(pool.view(torch.uint8) for pool in pools))


@pytest.mark.parametrize("dim", [22, 64, 128])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_attention_over_the_same_pool_is_torchs(tmp_path, build, name, dim, dtype):
    write_model(tmp_path, head_dim=dim, num_hidden_layers=1)
    config = config_of(tmp_path, dtype=dtype, kv_cache_dtype=name)
    inputs, softmax = RandomInputs(config), config.model.attentions[0].softmax
    kv, scales = inputs.kv(96, *config.block_shape)[:, :, 0], inputs.kv_scales()
    batch = batch_of(config, [row(TOKENS, 90, 110), row(TOKENS, 0, 1), row(TOKENS, 119)], 1)
    q = inputs.normal(22, 6, dim)
    actual = native_kernels(NativeLibrary(build, 2), config.dtype).attention
    expected = TORCH_KERNELS.attention(q.float(), kv, batch, softmax, None, scales)
    tolerance = 1e-5 if dtype == "float32" else 0.02
    require_close("a head", actual(q, kv, batch, softmax, None, scales), expected, tolerance)


def test_large_channels_are_evened_out_within_a_factor_of_two(name):
    sizes = torch.tensor([1.0, 1, 0.01, 1, 1, 3, 1, 24])
    vectors = sizes * torch.randn(50, 2, 1, 8).sign()
    keys, values = fit_scales(vectors, slice(0), KV_DTYPES[name])[:, 0]
    divisors = (sizes / sizes.mean()).sqrt().clamp(0.5, 2)
    torch.testing.assert_close(keys / keys[0], divisors / divisors[0])
    assert torch.equal(keys, values)

    keys, values = fit_scales(vectors, slice(8), KV_DTYPES[name])[:, 0]
    assert keys[3] == keys[7] > keys[0] and values[3] == values[0]  # RoPE pairs 3 with 7.


@pytest.mark.parametrize("case", ["qwen3", "gemma", "gpt-oss", "deepseek", "qwen3.5"])
def test_a_pool_of_half_the_bytes_gives_nearly_the_same_logits(tmp_path, name, case):
    expected = write_case(tmp_path, case)(torch.tensor([TOKENS])).logits[0]
    engine = cpu_engine(config_of(tmp_path, dtype="bfloat16", kv_cache_dtype=name))
    assert not engine.self_check.fallbacks
    assert 2 * engine.format.block_bytes == config_of(tmp_path, dtype="bfloat16").format.block_bytes
    assert engine.pool[0].nbytes == engine.format.block_bytes
    errors = (logits_of(engine, row(TOKENS)) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < {"int8": 0.08, "fp8": 0.16}[name]


def test_workers_take_the_first_scales_offered_and_refuse_any_others(llama, tmp_path, build, name):
    offers, settings = {}, WorkerSettings(dtype="float32", kv_blocks=96, kv_cache_dtype=name)

    def start(*collective, agree=offers.setdefault):
        config = EngineConfig.of(llama[0], settings, RankResources(), *collective, agree=agree)
        return native_engine(config, build)

    def as_rank(rank):  # Six ranks have two KV heads between them.
        engine = start(DistributedCollective(Shard(rank, 6), str(tmp_path / "store"), None, 60))
        return engine.format, logits_of(engine, row(TOKENS))

    with ThreadPoolExecutor(6) as threads:
        (first, logits), *_ = threads.map(as_rank, range(6))
    alone, stranger = start(), start(agree=lambda _, own: own[::-1])
    assert alone.format == first
    assert (logits - logits_of(alone, row(TOKENS))).abs().median() < 0.02
    assert "kv_scales differs" in stranger.format.mismatch(first)
    assert "kv_dtype differs" in replace(first, kv_dtype="").mismatch(first)
