"""A trained drafter that cannot serve is refused by name, before any weights are loaded."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from kvrelay.config import make_settings
from kvrelay.controller.preflight import find_files
from model_engine.config import EngineConfig
from model_engine.step import RankResources
from relay_protocol.errors import SettingsError

# These have the shapes of Qwen3-8B, and of z-lab's drafter for it.
QWEN = {"model_type": "qwen3", "vocab_size": 151_936, "hidden_size": 4096, "head_dim": 128}
QWEN |= {"intermediate_size": 12_288, "num_attention_heads": 32, "num_key_value_heads": 8}
NESTED = {"mask_token_id": 151_669, "target_layer_ids": [1, 9, 17, 25, 33]}
DRAFTER = QWEN | {"architectures": ["DFlashDraftModel"], "num_hidden_layers": 5, "block_size": 16}
DRAFTER |= {"num_target_layers": 36, "dflash_config": NESTED}
QWEN |= {"num_hidden_layers": 36}
GLM = QWEN | {"model_type": "glm4_moe", "num_nextn_predict_layers": 1}


def write(folder, config, tensor="weight", value=0):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({tensor: np.full(8, value, np.float32)}, folder / "model.safetensors")
    return str(folder)


@pytest.fixture
def with_dflash(tmp_path):
    def settings(drafter=DRAFTER, model=QWEN, **more):
        folders = {
            "model": write(tmp_path / "m", model),
            "draft_model": write(tmp_path / "d", drafter),
        }
        return make_settings(folders | {"speculative": "dflash"} | more)

    return settings


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"hidden_size": 2560},
            "another model: its hidden_size is 2560, where this model needs 4096",
        ),
        ({"vocab_size": 248_320}, "another model: its vocab_size is 248320"),
        ({"num_target_layers": 48}, "another model: its num_target_layers is 48"),
        ({"dflash_config": NESTED | {"target_layer_ids": [36]}}, "it reads layer 36"),
        ({"dflash_config": NESTED | {"mask_token_id": 151_936}}, "its mask token is 151936"),
        ({"num_attention_heads": 24, "num_key_value_heads": 12}, "12 KV heads do not split"),
        (
            {"dflash_config": NESTED | {"conv_kernel_size": 2}},
            "conv_kernel_size = 2 is not supported",
        ),
        ({"dflash_config": {}}, "missing required field `mask_token_id`"),
        ({"dflash_config": [1]}, "cannot be used: .*config.json"),
        ({"block_size": 1}, "cannot be used: .*block_size"),
        ({"architectures": ["Qwen3ForCausalLM"]}, "architecture is DFlashDraftModel or"),
    ],
)
def test_a_drafter_must_be_dflash_and_made_for_the_model(with_dflash, change, cause):
    with pytest.raises(SettingsError, match=cause):
        find_files(with_dflash(DRAFTER | change))


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"speculative": "draft"}, "is a block drafter: serve with --speculative dflash"),
        ({"speculative": "dflash,mtp"}, "cannot have both dflash and mtp"),
        ({"speculative": "draft,dflash"}, "cannot have both dflash and draft"),
        ({"draft_model": None}, "dflash needs a cluster started with --draft-model"),
        ({"engine": "simulated"}, "dflash needs a model, and --engine simulated has none"),
        ({"two_phase_prefill": True}, "dflash cannot go with --two-phase-prefill"),
        ({"attention_backend": "flashinfer"}, "cannot go with --attention-backend flashinfer"),
        ({"model": QWEN | {"model_type": "mistral", "sliding_window": 64}}, "all have sliding"),
    ],
)
def test_settings_that_cannot_go_with_a_drafter(with_dflash, more, cause):
    with pytest.raises(SettingsError, match=cause):
        find_files(with_dflash(**more))


def test_a_block_drafters_weights_are_part_of_the_kv_format(with_dflash, tmp_path):
    settings = with_dflash()
    files = find_files(settings)
    before = EngineConfig.of(files.model, settings.worker, RankResources()).format
    assert before.block_bytes == (36 + 5) * 8 * 2 * 16 * 128 * 4
    files.check_unchanged()
    write(tmp_path / "d", DRAFTER, value=1)
    after = EngineConfig.of(files.model, settings.worker, RankResources()).format
    assert before.mismatch(after).startswith("drafter differs")
    with pytest.raises(SettingsError, match=r"the drafter in .* changed"):
        files.check_unchanged()


def test_mtp_needs_next_token_layers_in_the_config_and_in_the_weights(tmp_path):
    def check(config, tensor="model.layers.36.hnorm.weight"):
        find_files(make_settings({"model": write(tmp_path, config, tensor), "speculative": "mtp"}))

    check(GLM)
    for config in QWEN, GLM | {"num_nextn_predict_layers": 0}, GLM | {"num_mtp_layers": 0}:
        with pytest.raises(SettingsError, match=r"next-token layers.*declares none"):
            check(config)
    with pytest.raises(SettingsError, match=r"the weights in .* lack model\.layers\.36\.hnorm"):
        check(GLM, "model.layers.35.input_layernorm.weight")
