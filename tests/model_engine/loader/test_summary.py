import json

import pytest

from model_engine.loader.config import load_spec
from model_engine.loader.summary import ModelSummary
from relay_protocol.errors import SettingsError
from tests.support.models import model_path

GPT2 = {"model_type": "gpt2", "vocab_size": 9, "n_positions": 64, "n_layer": 3, "n_head": 2}
LATENT = {"vocab_size": 9, "max_position_embeddings": 64, "num_hidden_layers": 3}


def load(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return ModelSummary.load(folder)


def test_it_gives_the_size_of_the_usual_models_kv():
    assert ModelSummary.load(model_path()).kv_bytes_per_token("float32") == 30 * 2 * 3 * 64 * 4


@pytest.mark.parametrize(
    ("config", "values_per_layer"),
    [
        (GPT2 | {"n_embd": 8}, 16),
        (LATENT | {"kv_lora_rank": 5, "head_dim": None}, 5),
        ({"vision_config": {}, "text_config": LATENT | {"head_dim": 4}}, 8),
    ],
)
def test_it_reads_architectures_that_only_other_engines_run(tmp_path, config, values_per_layer):
    summary = load(tmp_path, config)
    assert (summary.vocab_size, summary.max_position_embeddings) == (9, 64)
    assert summary.kv_bytes_per_token("bfloat16") == 3 * values_per_layer * 2
    with pytest.raises(SettingsError, match="--engine vllm"):
        load_spec(tmp_path, "native")


@pytest.mark.parametrize("config", [[], {}, {"vocab_size": 0}, {"text_config": 3}])
def test_a_bad_config_is_refused_by_its_path(tmp_path, config):
    with pytest.raises(SettingsError, match=r"config\.json: "):
        load(tmp_path, config)
