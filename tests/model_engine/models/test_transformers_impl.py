"""Decoders with no native family run on transformers' code, or are refused by name."""

import contextlib
import json
from itertools import pairwise

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kvrelay.config import make_settings
from kvrelay.controller.preflight import checked_context
from model_engine.backends.cpu.engine import cpu_engine
from model_engine.loader.config import load_spec
from relay_protocol.errors import SettingsError
from tests.model_engine.models.cases import OTHERS, write_case
from tests.model_engine.tiny import (
    SHAPE,
    generate,
    load,
    logits_of,
    random_tokens,
    row,
    write_model,
)

PROMPTS = [random_tokens(60, seed) for seed in range(2)]
SMALL = {
    "head_dim": 16,
    "sliding_window": 30,
    "moe_intermediate_size": 32,
    "num_experts_per_tok": 2,
}
SMALL |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4)
SMALL |= {"n_group": 1, "topk_group": 1}


def assert_two_sequences_match(engine, expected):
    """They run side by side, in chunks and decodes."""
    groups = engine.config.groups
    tables = [[7, 1, 5, 3], [2, 8, 0, 4]]
    tables = [[block * groups + group for block in x for group in range(groups)] for x in tables]
    for spans in zip(pairwise([0, 20, 58, 59, 60]), pairwise([0, 1, 2, 35, 60]), strict=True):
        rows = [row(PROMPTS[i], *span, tables[i]) for i, span in enumerate(spans)]
        wanted = torch.cat([expected[i, slice(*span)] for i, span in enumerate(spans)])
        tolerance = 5e-4 * float(expected.std())
        torch.testing.assert_close(logits_of(engine, *rows), wanted, atol=tolerance, rtol=0)


@pytest.mark.parametrize("case", [*OTHERS, "gpt-oss", "granite"])
def test_logits_match_transformers(tmp_path, case):
    model = write_case(tmp_path, case)
    engine = load(tmp_path, cpu_engine, model_impl="auto" if case in OTHERS else "transformers")
    assert engine.self_check.paths["forward"] == "transformers" and not engine.self_check.fallbacks
    assert_two_sequences_match(engine, model(torch.tensor(PROMPTS)).logits)


def write_shrunk(folder, family):
    """This raises for an architecture that these few options do not make small and valid."""
    default = transformers.AutoConfig.for_model(family)
    options = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    options |= {name: SMALL[name] for name in SMALL if type(getattr(default, name, None)) is int}
    options |= {name: None for name in SHAPE if not hasattr(default, name)}
    given = {name: value for name, value in (SHAPE | options).items() if value is not None}
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(family, **given)
        assert transformers.AutoModelForCausalLM.from_config(config).num_parameters() < 2e7
    return write_model(folder, family, **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_architecture_of_transformers_is_exact_or_refused(tmp_path):
    served = []
    for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            model = write_shrunk(tmp_path / family, family)
            expected = model(torch.tensor(PROMPTS), use_cache=False).logits
        except Exception:
            continue
        with contextlib.suppress(SettingsError):
            engine = load(tmp_path / family, cpu_engine, threads=1, model_impl="transformers")
            print(family)
            assert_two_sequences_match(engine, expected)
            served.append(family)
    assert len(served) >= 70, served


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_is_not_taken_for_a_fault(tmp_path, dtype):
    write_case(tmp_path, "olmoe")
    assert len(generate(load(tmp_path, cpu_engine, dtype=dtype), [1, 2, 3], 4)) == 4


def test_dummy_weights_agree_between_workers(tmp_path):
    write_case(tmp_path, "olmo2")
    (tmp_path / "model.safetensors").unlink()
    a, b = (load(tmp_path, cpu_engine, load_format="dummy") for _ in range(2))
    assert torch.equal(logits_of(a, row([1, 2, 3])), logits_of(b, row([1, 2, 3])))


@pytest.mark.parametrize(
    ("family", "named"),
    [
        ("qwen3_next", "linear_attention"),
        ("deepseek_v3", "latent attention"),
        ("llama4_text", "chunked_attention"),
        ("bloom", "BloomForCausalLM does not let another attention be plugged in"),
        ("gemma4_text", "heads of different shapes"),
        ("mistral3", "mistral3 is not a text-only model"),
        ("t5", "t5 is not a causal language model"),
    ],
)
def test_an_architecture_is_refused_from_its_config_alone(tmp_path, family, named):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(SettingsError, match=f"{named}.*--engine vllm"):
        load_spec(tmp_path, "transformers")


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        ("diffllama", {}, "its 2 layers attend 4 times"),
        ("jetmoe", {"head_dim": None}, "heads of another shape"),
        ("gemma2", {"is_causal": False}, "neither causal nor a sliding window"),
    ],
)
def test_attention_that_the_kernels_cannot_compute_is_refused(tmp_path, family, options, named):
    write_model(tmp_path, family, **options)
    with pytest.raises(SettingsError, match=f"{named}.*--engine vllm"):
        load(tmp_path, cpu_engine)


def test_a_model_that_mixes_tokens_outside_attention_is_refused(tmp_path, monkeypatch):
    write_case(tmp_path, "olmo2")
    mlp = transformers.models.olmo2.modeling_olmo2.Olmo2MLP
    monkeypatch.setattr(mlp, "forward", lambda self, x: x.cumsum(1))
    with pytest.raises(SettingsError, match="in a batch, its logits have a relative error"):
        load(tmp_path, cpu_engine)


def test_a_model_that_counts_positions_for_itself_is_refused(tmp_path, monkeypatch):
    write_case(tmp_path, "olmo2")
    rope = transformers.models.olmo2.modeling_olmo2.Olmo2RotaryEmbedding

    def from_zero(self, x, position_ids, right=rope.forward):
        return right(self, x, torch.arange(x.shape[1])[None])

    monkeypatch.setattr(rope, "forward", from_zero)
    with pytest.raises(SettingsError, match="in a batch, its logits have a relative error"):
        load(tmp_path, cpu_engine)


def test_a_missing_tensor_is_not_filled_with_random_values(tmp_path):
    write_case(tmp_path, "olmo2")
    tensors = {name: x.clone() for name, x in load_file(tmp_path / "model.safetensors").items()}
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(SettingsError, match=r"lack model\.layers\.1\.mlp\.up_proj"):
        load(tmp_path, cpu_engine)


def test_overwriting_the_checkpoint_does_not_change_a_running_model(tmp_path):
    write_case(tmp_path, "olmo2")
    engine, file = load(tmp_path, cpu_engine), tmp_path / "model.safetensors"
    before = logits_of(engine, row([1, 2, 3]))
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert torch.equal(logits_of(engine, row([1, 2, 3])), before)


def test_code_in_the_models_folder_is_never_run(tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text("raise SystemExit")
    with pytest.raises(SettingsError, match="does not know the model_type own"):
        load_spec(tmp_path)


def test_longrope_is_served_only_within_its_original_context(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    config = transformers.Phi3Config(max_position_embeddings=131072, rope_parameters=rope)
    config.save_pretrained(tmp_path)
    assert load_spec(tmp_path).max_context == 4096


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_impl": "native"}, "Olmo2ForCausalLM.* is not one of the native families"),
        ({"decode_tp": 2}, "--decode-tp must be 1 for a model that runs on transformers' code"),
        ({"speculative": "self"}, "--speculative self needs a model of a native family"),
    ],
)
def test_what_needs_a_native_family_is_refused_before_any_worker_starts(tmp_path, settings, named):
    write_case(tmp_path, "olmo2")
    with pytest.raises(SettingsError, match=named):
        checked_context(make_settings({"model": str(tmp_path)} | settings), tmp_path)
