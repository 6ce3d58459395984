"""Each drafter against transformers' candidate generator, at every round of a served reply."""

from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.diagnostics.offline import serve
from model_engine.backends.cpu.engine import cpu_engine, reference_engine
from relay_protocol.errors import SettingsError
from relay_protocol.requests import Request, SamplingParams
from relay_protocol.settings import WorkerSettings
from tests.model_engine.tiny import VOCAB, load, random_tokens
from tests.support.drafters import (
    DFlashReference,
    MtpReference,
    assert_match,
    edit_config,
    serve_offline,
)

SMALL = {"block_size": 4, "max_prefill_tokens": 16, "num_drafts": 3, "adaptive_drafts": False}
GREEDY = SamplingParams(max_tokens=8)
# A random drafter is often right at this temperature, because it shares the model's noise.
HOT = SamplingParams(max_tokens=14, temperature=5.0, seed=1, repetition_penalty=1.3)
REQUESTS = [Request("", random_tokens(22), GREEDY), Request("", random_tokens(7, 1), HOT)]
slow = pytest.mark.slow


def served(folder, reference, build=cpu_engine, **options):
    """The rounds of drafts. The replies must be those of an engine that has no drafter."""
    settings = SMALL | reference.settings | options
    engine, plain = load(folder, build, **settings), load(folder, build, **SMALL | options)
    replies, rounds = serve_offline(engine, WorkerSettings(**settings), REQUESTS)
    assert replies == serve(plain, WorkerSettings(**SMALL), REQUESTS).tokens
    return rounds


def assert_drafts_as(reference, rounds):
    assert_match(reference, rounds)
    greedy = [each for each in rounds if each.tokens[:22] == REQUESTS[0].prompt]
    assert all(each.drafts == each.logits.argmax(1).tolist() for each in greedy)
    lengths = [len(each.tokens) for each in rounds if each.tokens[:7] == REQUESTS[1].prompt]
    gains = {after - before for before, after in pairwise(lengths)}
    assert greedy and len(gains) > 1, "some rounds must follow accepted drafts, and some rejected"


def assert_are_near(reference, rounds):
    """Rounding to 8 bits leaves an error of a few hundredths. Unrelated logits would have 1.4."""
    wanted = torch.cat([reference.logits(each.tokens, each.drafts) for each in rounds])
    assert (torch.cat([each.logits for each in rounds]) - wanted).norm() < 0.15 * wanted.norm()


@pytest.mark.parametrize(
    "case",
    [
        *("llama", "deepseek", "qwen3.5"),
        *(pytest.param(case, marks=slow) for case in ("glm", "qwen3.5 moe", "qwen3-next")),
    ],
)
def test_mtp(tmp_path, case):
    reference = MtpReference(tmp_path, case)
    assert_drafts_as(reference, served(tmp_path, reference))


SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
DFLASH = {
    "the same heads, in z-lab's layout": ("qwen3", {}, True),
    "more and narrower heads": ("qwen3.5", {"num_key_value_heads": 6, "head_dim": 16}, False),
    "fewer heads, and a window": ("gpt-oss", SLIDING | {"num_key_value_heads": 1}, False),
    "beside a latent": ("deepseek", {"target_layer_ids": [0]}, True),
}


@pytest.mark.parametrize("name", DFLASH)
def test_dflash(tmp_path, name):
    reference = DFlashReference(tmp_path, *DFLASH[name])
    assert_drafts_as(reference, served(tmp_path, reference))


def test_z_labs_sliding_layers_are_causal(tmp_path):
    """Transformers has no such layers, so its drafter is given their mask."""
    reference = DFlashReference(tmp_path, "qwen3", SLIDING, z_lab=True)

    def with_masks(module, args, options):
        keys = options["position_ids"][0]
        behind = keys[-module.config.block_size :, None] - keys
        hidden = torch.zeros(behind.shape).masked_fill((behind < 0) | (behind >= 12), -torch.inf)
        masks = {"sliding_attention": hidden[None, None], "full_attention": None}
        return args, options | {"attention_mask": masks}

    reference.drafter.register_forward_pre_hook(with_masks, with_kwargs=True)
    assert_match(reference, served(tmp_path, reference))


@pytest.mark.parametrize("write", [MtpReference, DFlashReference])
def test_in_plain_torch_and_beside_8_bit_kv(tmp_path, write):
    reference = write(tmp_path, "llama")
    assert_match(reference, served(tmp_path, reference, reference_engine))
    assert_are_near(reference, served(tmp_path, reference, kv_cache_dtype="int8"))


@pytest.mark.parametrize("write", [MtpReference, DFlashReference])
def test_with_dummy_weights_up_to_the_end_of_the_context(tmp_path, write):
    reference = write(tmp_path, "llama")
    for file in tmp_path.rglob("*.safetensors"):
        file.unlink()
    rounds = served(tmp_path, reference, load_format="dummy", max_model_len=30)
    assert all(each.logits.isfinite().all() for each in rounds)
    assert max(len(each.tokens) for each in rounds) >= 27


def test_a_short_head_scores_only_its_own_tokens(tmp_path):
    reference, file = MtpReference(tmp_path, "llama"), tmp_path / "model.safetensors"
    tokens, weights = torch.arange(1, VOCAB, 3), load_file(file)
    weights["model.layers.2.shared_head.head.weight"] = weights["lm_head.weight"][tokens]
    weights["model.layers.2.d2t"] = tokens - torch.arange(len(tokens))
    save_file(weights, file)
    edit_config(tmp_path, draft_vocab_size=len(tokens))
    for history, drafts, logits, _ in served(tmp_path, reference):
        wanted = torch.full_like(logits, -torch.inf)
        wanted[:, tokens] = reference.logits(history, drafts)[:, tokens]
        torch.testing.assert_close(logits, wanted, atol=1e-3, rtol=0)
        assert set(drafts) <= set(tokens.tolist())
        assert history[:22] != REQUESTS[0].prompt or drafts == wanted.argmax(1).tolist()

    weights["model.layers.2.d2t"][-1] += 3
    save_file(weights, file)
    with pytest.raises(SettingsError, match=r"mtp did not load: .* outside the vocabulary"):
        load(tmp_path, speculative="mtp")


def test_a_next_token_layer_in_deepseeks_fp8(tmp_path):
    """Transformers gets the same weights, dequantized. Every block of a matrix has a scale."""
    reference, file = MtpReference(tmp_path, "deepseek"), tmp_path / "model.safetensors"
    weights, rounded = load_file(file), load_file(file)
    for name, x in rounded.items():
        if "proj" in name and "eh_proj" not in name:
            scale = x.abs().max() / 448
            weights[name] = (x / scale).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = scale.repeat([-(-side // 128) for side in x.shape])
            x.copy_(weights[name].float() * scale)
    file.unlink()  # The tensors above still map it.
    save_file(rounded, file, {"format": "pt"})
    reference.read(tmp_path)
    file.unlink()
    save_file(weights, file)
    edit_config(
        tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [128] * 2}
    )
    assert_are_near(reference, served(tmp_path, reference))


def test_nan_in_a_drafters_kv_costs_only_its_drafts(tmp_path):
    settings = SMALL | MtpReference(tmp_path, "llama").settings
    engine = load(tmp_path, cpu_engine, **settings)
    follow = engine.drafter.follow
    engine.drafter.follow = lambda *step: follow(*step) or engine.pool[:, :, -1].fill_(torch.nan)
    replies, rounds = serve_offline(engine, WorkerSettings(**settings), REQUESTS)
    assert replies == serve(load(tmp_path), WorkerSettings(), REQUESTS).tokens
    assert rounds and all(0 <= token < VOCAB for each in rounds for token in each.drafts)
