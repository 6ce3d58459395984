"""Under `--deterministic`, a token gets the same bits however it is batched."""

import random
from itertools import pairwise

import pytest
import torch
from msgspec.structs import replace

from model_engine.backends.gpu.attention.backends import chosen_adapter
from model_engine.backends.gpu.engine import choose_kernels, gpu_engine
from model_engine.backends.gpu.kernels.attention import attention
from model_engine.backends.gpu.kernels.gumbel import gumbel_max
from model_engine.backends.reference.kernels import TorchAttention
from model_engine.sampling.gumbel import SamplingMetadata
from model_engine.self_check.checker import SelfChecker
from model_engine.spec import SoftmaxSpec
from model_engine.step import Step
from relay_protocol.errors import SettingsError
from tests.model_engine.backends.gpu.script import HOT, config_on
from tests.model_engine.backends.gpu.test_engine import FEW_HEADS
from tests.model_engine.models.cases import write_case
from tests.model_engine.tiny import batch_of, load, logits_of, random_tokens, row

pytestmark = pytest.mark.usefixtures("ordered_dots")
SMALLER = FEW_HEADS | {"gpt-oss": {"num_local_experts": 3, "intermediate_size": 32}}


@pytest.mark.parametrize("window", [None, 70])
def test_attention_gives_the_same_bits_for_any_cut(device, window):
    torch.manual_seed(0)
    q, pool = torch.randn(150, 3, 16, device=device), torch.randn(150, 1, 2, 1, 16, device=device)
    softmax, sinks = SoftmaxSpec(0.5, window), torch.randn(3, device=device)

    def attend(start, stop, kernel=attention, options=(16, 1, None, True)):
        kv = torch.full_like(pool, torch.nan)  # No kernel may read a block that is free.
        seen = slice(max(0, start + 1 - (window or stop)), stop)
        kv[seen] = pool[seen]
        span = row([0] * 150, start, stop, list(range(150)))
        batch = batch_of([span], 1, device, decodes=int(stop - start == 1))
        return kernel(q[start:stop], kv, batch, softmax, sinks, *options)

    whole = attend(0, 150)
    torch.testing.assert_close(whole, attend(0, 150, TorchAttention(), ()))
    assert torch.equal(torch.cat([attend(*s) for s in pairwise([0, 37, 64, 65, 149, 150])]), whole)


def test_a_draw_does_not_depend_on_the_other_rows(device):
    logits = torch.randn(3, 301, generator=torch.Generator().manual_seed(0)).to(device)
    draws = [(replace(HOT, top_p=0.7, top_k=top_k), 0, 5) for top_k in (0, 9, 0)]

    def draw(rows):
        return gumbel_max(logits[rows], SamplingMetadata.of(draws[rows], 301, device)).item()

    together = gumbel_max(logits, SamplingMetadata.of(draws, 301, device))
    assert [draw(slice(i, i + 1)) for i in range(3)] == together.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gpt-oss", "deepseek", "qwen3.5", "granite 4, dense"])
def test_logits_and_caches_do_not_depend_on_the_steps(
    tmp_path, device, gpu, unchecked, monkeypatch, case
):
    write_case(tmp_path, case, **SMALLER.get(case, {}))
    monkeypatch.setattr("model_engine.backends.gpu.engine._profile_run", lambda _: None)
    engine = gpu_engine(config_on(device, tmp_path, deterministic=True, max_model_len=8), gpu)
    assert gpu.name in engine.format.numerics
    groups, tokens = engine.config.groups, random_tokens(7)
    own, others = (list(range(first, first + 2 * groups)) for first in (0, 2 * groups))

    def play(*steps):
        engine.pool.zero_()
        hidden = [engine.compute(step)[:count].clone() for step, count in steps]
        logits = torch.cat([engine.model.logits(each) for each in hidden])
        return logits, engine.pool[: len(own)].clone(), engine.states[:1].clone()

    def span(start, stop, blocks=own):
        return row(tokens, start, stop, blocks, scored=True)

    whole = play((Step([span(0, 7)], 1), 7))
    cut = random.Random(case).randrange(1, 5)
    in_pieces = play(
        (Step([span(0, cut), span(0, 2, others)], 2), cut),
        (Step([span(cut, 5)], 1), 5 - cut),
        (Step([span(5, 6), span(6, 7), span(2, 3, others)], 0), 2),  # a draft, and a padding row
    )
    assert all(map(torch.equal, whole, in_pieces))
    expected = logits_of(load(tmp_path, block_size=4), span(0, 7))
    torch.testing.assert_close(whole[0].cpu(), expected, atol=2e-4, rtol=0)


def test_a_gpu_without_the_kernels_is_refused(llama, device, gpu):
    config, gpu.capability = config_on(device, llama[0], deterministic=True), (7, 5)
    with pytest.raises(SettingsError, match=r"--deterministic needs .* attention, .*Ampere"):
        choose_kernels(config, gpu, SelfChecker(config))


@pytest.mark.parametrize("library", ["flash-attn", "flashinfer"])
@pytest.mark.parametrize(
    ("options", "flag"),
    [({"deterministic": True}, "--deterministic"), ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype")],
)
def test_a_library_is_refused(llama, device, gpu, library, options, flag):
    with pytest.raises(SettingsError, match=f"{library} cannot serve: .*{flag}"):
        chosen_adapter(config_on(device, llama[0], attention_backend=library, **options), gpu)
