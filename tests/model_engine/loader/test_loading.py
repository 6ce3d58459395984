"""Finding, fingerprinting and refusing models."""

import json
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from model_engine.engine import load_engine
from model_engine.loader.checkpoint import locate, revision
from model_engine.loader.config import load_spec
from model_engine.step import RankResources
from relay_protocol.errors import SettingsError
from relay_protocol.settings import WorkerSettings
from tests.model_engine.tiny import SMOL, config_of, generate, load, write_model


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama[0], tmp_path / "copy")


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_weights(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


MIXTRAL = {"model_type": "mixtral", "architectures": None}
GLM = {"model_type": "glm4_moe", "architectures": None}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "novel"}, "does not know the model_type novel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "yarn"}}, "needs a factor"),
        ({"rope_parameters": {"novel": 1}}, "novel"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"layer_types": ["full_attention"]}, "layer_types must have one entry for each"),
        ({"num_hidden_layers": 10**9}, "<= 1024 .*num_hidden_layers"),
        (MIXTRAL | {"num_experts_per_tok": 9}, "num_experts_per_tok is 9, of only 8"),
        (MIXTRAL, "lack model.layers.0.block_sparse_moe.gate.weight"),
        (GLM | {"n_group": 3}, "128 experts do not suit n_group = 3"),
        (GLM | {"n_group": 32}, "num_experts_per_tok is 8, of only 4"),
        (GLM | {"partial_rotary_factor": 0.1}, "rotary part of a head must be even"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"intermediate_size": 64}, "gate_proj.weight has shape"),
    ],
)
def test_what_cannot_run_is_refused_by_name(folder, backend, changes, named):
    edit_config(folder, **changes)
    with pytest.raises(SettingsError, match=named):
        load(folder, backend)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("kept", [0, 0.001, 0.9])
def test_a_cut_file_is_refused_by_name(folder, name, kept):
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(SettingsError, match=name):
        load(folder)


def test_integer_weights_are_refused(folder):
    edit_weights(folder, lambda t: t.update({"lm_head.weight": t["lm_head.weight"].to(torch.int8)}))
    with pytest.raises(SettingsError, match="quantized"):
        load(folder)


YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    ("changes", "context"),
    [
        ({}, 512),
        ({"rope_scaling": YARN}, 2048),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, 512),
        ({"model_type": "mistral", "architectures": None, "sliding_window": 64}, 512),
    ],
)
def test_the_context_ends_where_the_engine_stops_being_exact(folder, changes, context):
    edit_config(folder, **changes)
    config = load_spec(folder)
    assert config.context(WorkerSettings()) == context
    assert config.context(WorkerSettings(max_model_len=10)) == 10
    with pytest.raises(SettingsError, match=f"at most {context}"):
        config.context(WorkerSettings(max_model_len=context + 1))


def test_a_missing_folder_config_or_shard_is_named(tmp_path):
    with pytest.raises(SettingsError, match="does not exist"):
        locate(str(tmp_path / "absent"))
    with pytest.raises(SettingsError, match=r"no config\.json"):
        locate(str(tmp_path))
    write_model(tmp_path, shard="100KB")
    assert locate(str(tmp_path)) == tmp_path
    shard = max(tmp_path.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(SettingsError, match=shard.name):
        locate(str(tmp_path))
    assert locate(str(tmp_path), weights=False) == tmp_path


def test_the_hub_is_asked_only_for_what_is_not_cached(monkeypatch):
    cached = locate(SMOL)
    download, asked = huggingface_hub.snapshot_download, []

    def unreachable(name, **options):
        if options["local_files_only"]:
            return download(name, **options)
        asked.append(name)
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", unreachable)
    assert locate(SMOL) == cached
    with pytest.raises(SettingsError, match=r"nobody/nothing.*no route"):
        locate("nobody/nothing")
    assert asked == ["nobody/nothing"]


def test_the_revision_follows_content_not_place(llama, folder):
    edit_weights(folder, lambda tensors: None)
    revisions = [revision(folder)]
    assert revisions == [revision(llama[0])]
    edit_weights(folder, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].mul_(1.01))
    revisions.append(revision(folder))
    edit_config(folder, rms_norm_eps=0.1)
    assert len({*revisions, revision(folder)}) == 3


def test_dummy_weights_need_only_a_config_and_agree(llama, folder, backend):
    (folder / "model.safetensors").unlink()
    a, b = (load(path, backend, load_format="dummy") for path in (folder, llama[0]))
    assert a.format == b.format != load(llama[0]).format
    assert generate(a, [1, 2, 3], 8) == generate(b, [1, 2, 3], 8)
    assert a.pool[90, :, :, :, :8].isfinite().all()


@pytest.mark.parametrize(("saved", "run"), [("bfloat16", "bfloat16"), ("float16", "float32")])
def test_defaults_on_a_cpu(folder, saved, run):
    edit_config(folder, dtype=saved)
    engine = load_engine(folder, WorkerSettings(), RankResources())
    assert engine.format.dtype == run
    assert engine.pool.shape[1:] == (2, 2, 2, 16, 32)
    assert engine.pool.is_contiguous()
    assert engine.pool.nbytes == 512 * 2**20 == len(engine.pool) * engine.format.block_bytes


def test_a_pool_beyond_any_memory_is_refused(folder):
    with pytest.raises(SettingsError, match="kv_blocks"):
        config_of(folder, kv_blocks=2**31 - 1, block_size=1024).allocate_pool()


def test_imports_stay_light():
    script = (
        "import sys, model_engine.loader.checkpoint\n"
        "import model_engine.loader.config, model_engine.step\n"
        "assert 'torch' not in sys.modules\n"
        "import model_engine.engine\n"
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
