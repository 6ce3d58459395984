"""Every family and option gives transformers' logits."""

import json

import msgspec
import pytest
import torch
import transformers
from safetensors.torch import load_file

from model_engine.config import EngineConfig
from model_engine.loader.config import FAMILIES
from model_engine.models.glm import Glm4Moe
from model_engine.step import RankResources
from relay_protocol.errors import SettingsError
from relay_protocol.settings import WorkerSettings
from tests.model_engine.models.cases import MIXED, NATIVE, rope, write_case
from tests.model_engine.tiny import config_of, load, logits_of, random_tokens, row, write_model


def assert_matches(folder, model, backend):
    tokens = random_tokens(100)
    expected = model(torch.tensor([tokens])).logits[0]
    assert expected.std() > 1
    actual = logits_of(load(folder, backend), row(tokens))
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("case", NATIVE)
def test_logits_match_transformers(tmp_path, backend, case):
    model = write_case(tmp_path, case)
    assert (tmp_path / "model.safetensors").exists() != ("shard" in NATIVE[case][1])
    assert_matches(tmp_path, model, backend)


def test_the_older_config_spelling_means_the_same(tmp_path, backend):
    model = write_model(tmp_path, **rope("linear"))
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 5000, "rope_scaling": {"type": "linear", "factor": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_matches(tmp_path, model, backend)


def test_a_mistral_with_layer_types_has_windows_only_where_they_say(tmp_path, backend):
    model = write_model(tmp_path, "ministral", **MIXED)
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_matches(tmp_path, model, backend)


def test_gemma_never_runs_in_float16(tmp_path, monkeypatch):
    write_case(tmp_path, "gemma").bfloat16().save_pretrained(tmp_path)
    with pytest.raises(SettingsError, match="overflows in float16"):
        config_of(tmp_path, dtype="float16")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert EngineConfig.of(tmp_path, WorkerSettings(), RankResources(gpu=0)).dtype == torch.float32


def test_gemma_with_a_vision_tower_and_its_published_config(tmp_path, backend):
    text = write_case(tmp_path / "text", "gemma")
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision |= {"num_hidden_layers": 1, "image_size": 16, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=text.config, vision_config=vision)
    model = transformers.Gemma3ForConditionalGeneration(config).eval().requires_grad_(False)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(tmp_path)
    assert "language_model.model.norm.weight" in load_file(tmp_path / "model.safetensors")

    saved = json.loads((tmp_path / "config.json").read_text())
    for newer in "rope_parameters", "layer_types":
        del saved["text_config"][newer]
    saved["text_config"] |= {"sliding_window_pattern": 2, "rope_local_base_freq": 100}
    saved["text_config"] |= {
        "rope_theta": 5000,
        "rope_scaling": {"rope_type": "linear", "factor": 4},
    }
    (tmp_path / "config.json").write_text(json.dumps(saved))
    assert_matches(tmp_path, model, backend)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.model_type)
def test_a_key_that_config_json_lacks_has_transformers_default(family):
    heads = {"num_attention_heads": 32} if family is Glm4Moe else {}  # Its default gives odd heads.
    full = transformers.AutoConfig.for_model(family.model_type, **heads).to_dict()
    text = full.get("text_config", full)
    required = [field.name for field in msgspec.structs.fields(family) if field.required]
    sparse = {name: text[name] for name in required}
    assert family.read(sparse) == family.read(full)
