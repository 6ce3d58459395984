"""Quantized checkpoints. Each sample was written by its format's own library, which also gave the
product of each dequantized matrix with a fixed probe. See scripts/write_quantized_samples.py.
"""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from model_engine.backends.cpu.engine import cpu_engine, reference_engine
from model_engine.config import EngineConfig
from model_engine.layers.collective import DistributedCollective
from model_engine.loader.config import load_spec
from model_engine.loader.weights import Dim
from model_engine.step import RankResources
from relay_protocol.errors import SettingsError
from relay_protocol.settings import WorkerSettings
from relay_protocol.shard import Shard
from tests.model_engine.models.cases import write_case
from tests.model_engine.tiny import config_of, load, logits_of, random_tokens, row

SAMPLES = Path(__file__).with_name("samples")
NAMES = sorted(folder.name for folder in SAMPLES.iterdir() if folder.is_dir())
TOKENS = random_tokens(40, vocab=64)


def dequantized(folder):
    """Each quantized matrix as kvrelay reads it, and its makers' sketch of it."""
    config = json.loads((folder / "config.json").read_text())
    weights = config_of(folder).weights
    for name, sketch in load_file(folder / "expected.safetensors").items():
        inputs = config["intermediate_size" if "down_proj" in name else "hidden_size"]
        dims = map(Dim, (*sketch.shape[:-1], inputs))
        yield name, weights.stored_quantized(name.removesuffix(".weight"), *dims), sketch


def in_transformers(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    tensors = load_file(folder / "model.safetensors")
    for name, matrix, _ in dequantized(folder):
        tensors[name] = matrix.dequantize().mT if "experts" in name else matrix.dequantize()
    model.load_state_dict({name: tensors[name] for name in model.state_dict()})
    return model.requires_grad_(False)


def relative_errors(actual, expected):
    return (actual - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize("name", NAMES)
def test_every_matrix_is_what_its_makers_dequantize_and_stays_packed(name):
    matrices = list(dequantized(SAMPLES / name))
    assert len(matrices) >= 4
    for _, matrix, sketch in matrices:
        probe = torch.arange(matrix.inputs * 4.0).view(-1, 4).cos()
        torch.testing.assert_close(matrix.dequantize() @ probe, sketch, atol=2e-5, rtol=1e-5)
        bits = 4 if "4" in name or "awq" in name else 8
        assert matrix.codes.nbytes * 8 == bits * matrix.dequantize().numel()


@pytest.mark.parametrize("name", NAMES)
def test_every_backend_gives_transformers_logits(name, backends):
    expected = in_transformers(SAMPLES / name)(torch.tensor([TOKENS])).logits[0]
    for backend in backends:
        exact, rounded = (
            logits_of(load(SAMPLES / name, backend, dtype=dtype), row(TOKENS))
            for dtype in ("float32", "bfloat16")
        )
        assert relative_errors(exact, expected).max() < 1e-4
        assert relative_errors(rounded, expected).median() < 0.04


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("awq_gemm", 4),
        ("ct_fp8_block", 4),
        ("ct_int8_channel", 2),
        ("ct_int4_g_idx", 2),
        ("gptq_int4_desc_act", 4),
        ("modelopt_nvfp4", 2),
        ("gpt_oss_mxfp4", 2),
    ],
)
def test_ranks_that_cut_through_groups_give_one_ranks_logits(tmp_path, name, ranks):
    def logits(rank):
        collective = DistributedCollective(Shard(rank, ranks), str(tmp_path / "store"), None, 60)
        settings = WorkerSettings(dtype="float32", kv_blocks=96)
        engine = cpu_engine(EngineConfig.of(SAMPLES / name, settings, RankResources(), collective))
        assert not engine.self_check.fallbacks and "linear" in engine.self_check.paths
        return logits_of(engine, row(TOKENS))

    with ThreadPoolExecutor(ranks) as threads:
        first, *_ = threads.map(logits, range(ranks))
    assert relative_errors(first, logits_of(load(SAMPLES / name), row(TOKENS))).max() < 1e-4


@pytest.mark.parametrize("case", ["deepseek", "qwen3 moe", "qwen3-next", "qwen3.5", "granite 4"])
def test_families_load_from_fp8_blocks(tmp_path, case):
    """As in the published checkpoints, routers and small projections are left as they were."""
    write_case(plain := tmp_path / "plain", case)
    packed = shutil.copytree(plain, tmp_path / "packed")
    tensors, stored = load_file(plain / "model.safetensors"), {}
    for name, weight in tensors.items():
        is_small = name.endswith(("_a.weight", "_b.weight", "_ba.weight", "_mqa.weight"))
        if weight.dim() == 2 and ("proj" in name or "_linear" in name) and not is_small:
            scales = (torch.rand([-(-size // 32) for size in weight.shape]) + 1) / 200
            each = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)
            each = each[: weight.shape[0], : weight.shape[1]]
            codes = (weight / each).to(torch.float8_e4m3fn)
            stored |= {name: codes, f"{name}_scale_inv": scales}
            tensors[name] = codes.float() * each
    save_file(tensors, plain / "model.safetensors")
    save_file(tensors | stored, packed / "model.safetensors")
    edit_config(packed, {"quant_method": "fp8", "weight_block_size": [32, 32]})

    expected = logits_of(load(plain), row(TOKENS))
    for backend in (reference_engine, cpu_engine):
        actual = logits_of(load(packed, backend), row(TOKENS))
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def edit_config(folder, changes):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = changes and config.get("quantization_config", {}) | changes
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: shutil.copytree(SAMPLES / name, tmp_path / name)


def test_an_older_modelopt_export_is_known_by_its_own_file(copy_of):
    edit_config(folder := copy_of("modelopt_nvfp4"), None)
    assert load_spec(folder).quantization == load_spec(SAMPLES / "modelopt_nvfp4").quantization


def test_gptq_may_name_its_version_by_format_alone(copy_of):
    edit_config(folder := copy_of("gptq_v2_int4"), {"checkpoint_format": None})
    assert load_spec(folder).quantization.method == "gptq_v2"


def test_eight_ranks_cut_gpt_oss_experts_only_where_groups_can_be_cut():
    weights = config_of(SAMPLES / "gpt_oss_mxfp4").weights
    parts = [weights._replace(shard=Shard(rank, 8)).split_mlp(2880).kept for rank in range(8)]
    assert [part.start for part in parts] + [2880] == [0] + [part.stop for part in parts]
    assert {part.stop - part.start for part in parts} == {352, 368}


def weights(**options):
    return {"config_groups": {"all": {"weights": options}}}


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("awq_gemm", {"quant_method": "bitsandbytes"}, "quant_method = 'bitsandbytes'"),
        ("awq_gemm", {"version": "GEMV"}, "version = 'gemv'"),
        ("awq_gemm", {"group_size": 24}, "a group of 24"),
        ("gptq_int4", {"bits": 3}, "bits = 3"),
        ("gptq_int4", {"checkpoint_format": "marlin"}, "checkpoint_format = 'marlin'"),
        ("gptq_int4", {"dynamic": {".*mlp.*": {"bits": 8}}}, "dynamic"),
        ("fp8_block", {"fmt": "e5m2"}, "fmt = 'e5m2'"),
        ("fp8_block", {"weight_block_size": "128"}, "Expected `array"),
        ("modelopt_fp8", {"quant_algo": "W4A8_AWQ"}, "quant_algo = 'w4a8_awq'"),
        ("ct_int4_group", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("ct_int4_group", {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        ("ct_int4_group", weights(num_bits=6), "num_bits = 6"),
        ("ct_int4_group", weights(num_bits=4) | {"format": "marlin-24"}, "marlin-24"),
    ],
)
def test_any_other_scheme_is_refused_by_name(copy_of, name, changes, named):
    edit_config(folder := copy_of(name), changes)
    with pytest.raises(SettingsError, match=f"quantization_config.*{named}.*--engine vllm"):
        load_spec(folder)


@pytest.mark.parametrize(
    ("name", "suffix", "spoil", "cause"),
    [
        ("awq_gemm", "qzeros", None, "lacks qzeros"),
        ("awq_gemm", "qweight", lambda x: x[:64], "has shape"),
        ("ct_int4_group", "weight_scale", lambda x: x.repeat(1, 3), "6 scales for 256 inputs"),
        ("ct_int8_channel", "weight_scale", lambda x: x[:100], "does not suit its rows"),
        ("gptq_int4", "g_idx", lambda x: x.flip(0), "g_idx does not suit"),
        ("fp8_block", "weight", lambda x: x.to(torch.float8_e5m2), "float8_e5m2"),
    ],
)
def test_a_damaged_matrix_is_named(copy_of, name, suffix, spoil, cause):
    file, module = copy_of(name) / "model.safetensors", "model.layers.0.mlp.down_proj"
    tensors = load_file(file)
    tensor = tensors.pop(f"{module}.{suffix}")
    save_file(tensors | ({f"{module}.{suffix}": spoil(tensor)} if spoil else {}), file)
    with pytest.raises(SettingsError, match=f"{module} cannot be read: .*{cause}"):
        load(file.parent)


def test_naming_fp8_changes_nothing_for_a_checkpoint_that_is_in_fp8():
    named, plain = (config_of(SAMPLES / "fp8_block", quantization=x) for x in ("fp8", None))
    assert (named.format, named.weights.quantize_to) == (plain.format, None)


def test_a_quantized_checkpoint_is_not_quantized_again_nor_run_on_transformers_code():
    with pytest.raises(SettingsError, match=r"already quantized \(awq\)"):
        config_of(SAMPLES / "awq_gemm", quantization="int8")
    with pytest.raises(SettingsError, match="not supported on transformers' code"):
        config_of(SAMPLES / "awq_gemm", model_impl="transformers")


@pytest.mark.parametrize("name", ["awq_gemm", "ct_nvfp4", "fp8_block"])
def test_dummy_weights_take_the_checkpoints_format(name):
    engine = load(SAMPLES / name, load_format="dummy")
    matrix, [form] = engine.model.layers[0].mlp.down_proj.base.weight, engine.config.weight_formats
    assert (matrix.kind, matrix.group) == load_spec(SAMPLES / name).quantization.formats[0][:2]
    assert form.kind == matrix.kind and logits_of(engine, row(TOKENS)).isfinite().all()
