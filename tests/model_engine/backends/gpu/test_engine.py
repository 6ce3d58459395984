"""The whole GPU engine against the reference engine on the CPU."""

import sys

import msgspec
import pytest
import torch
from msgspec.structs import replace

from kvrelay.diagnostics.offline import serve
from model_engine.backends.cpu.engine import cpu_engine, reference_engine
from model_engine.backends.gpu.attention.backends import TritonAttention
from model_engine.backends.gpu.device import CudaDevice
from model_engine.backends.gpu.engine import choose_kernels, gpu_engine
from model_engine.self_check.checker import SelfChecker
from relay_protocol.requests import Request
from relay_protocol.settings import WorkerSettings
from tests.model_engine.backends.gpu.script import SAMPLINGS, SMALL, config_on, overlapped
from tests.model_engine.models.cases import write_case
from tests.model_engine.tiny import generate, load, random_tokens, write_model

OTHER_LAYERS = "glm", "gemma", "gpt-oss", "deepseek", "qwen3.5", "granite 4, dense"
# The interpreter is slow for each head of a recurrence.
FEW_HEADS = {case: {"mamba_n_heads": 2} for case in ("granite 4", "granite 4, dense")}
FEW_HEADS["qwen3.5"] = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}


def assert_same_as_reference(engine, folder, build=reference_engine):
    reference = load(folder, build, **SMALL | {"max_batch_size": 64})
    engine.pool.fill_(torch.nan)
    engine.states.fill_(torch.nan)
    for actual, expected in zip(overlapped(engine), overlapped(reference), strict=True):
        assert actual.tokens == expected.tokens
        actual, expected = msgspec.to_builtins(actual), msgspec.to_builtins(expected)
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)
    # What no row wrote is still NaN in both: padding stores nothing.
    caches = [engine.pool.cpu(), engine.states.cpu()], [reference.pool, reference.states]
    torch.testing.assert_close(*caches, atol=2e-4, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    "case",
    ["qwen3", *(pytest.param(case, marks=pytest.mark.slow) for case in OTHER_LAYERS)],
)
def test_overlapped_steps_match_the_reference(tmp_path, device, gpu, unchecked, case):
    write_case(tmp_path, case, **FEW_HEADS.get(case, {}))
    engine = gpu_engine(config_on(device, tmp_path), gpu)
    run, replayed = engine.graphs.run, []
    engine.graphs.run = lambda rows, drawn: replayed.append(len(rows)) or run(rows, drawn)
    run_pieces, mixed = engine.piecewise.run, []
    engine.piecewise.run = lambda batch: mixed.append(len(batch.tokens)) or run_pieces(batch)
    assert_same_as_reference(engine, tmp_path)
    assert (replayed, mixed) == ([2, 5, 3, 1, 1], [12, 16, 17])


@pytest.mark.slow
def test_it_passes_the_self_check_and_serves_a_scheduler_with_too_few_blocks(llama, device, gpu):
    folder, options = (
        llama[0],
        SMALL | {"kv_blocks": 6, "max_batch_size": 3, "max_prefill_tokens": 8},
    )
    requests = [
        Request(str(seed), random_tokens(5, seed), replace(sampling, max_tokens=9))
        for seed, sampling in enumerate(SAMPLINGS[1:4])
    ]
    engine = gpu_engine(config_on(device, folder, **options), gpu)
    assert engine.self_check.paths["attention"] == "triton" and not engine.self_check.fallbacks
    served = serve(engine, WorkerSettings(scheduler="fifo"), requests)
    reference = load(folder)
    assert served.tokens == [generate(reference, r.prompt, 9, r.sampling) for r in requests]
    assert served.preemptions


@pytest.mark.slow
def test_experts_windows_and_sinks_pass_the_self_check(tmp_path, device, gpu):
    write_case(tmp_path, "gpt-oss")
    config = config_on(device, tmp_path, max_batch_size=2, max_model_len=150)
    checker = SelfChecker(config)
    choose_kernels(config, gpu, checker)
    assert (
        set(checker.report().paths.values()) == {"triton"} and "experts" in checker.report().paths
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["deepseek, plain queries", "qwen3.5", "granite 4", "qwen2 windows"]
)
def test_latents_states_and_groups_pass_the_self_check_with_graphs(tmp_path, device, gpu, case):
    write_case(tmp_path, case, **FEW_HEADS.get(case, {}))
    config = config_on(device, tmp_path, max_batch_size=3, max_model_len=40, block_size=16)
    engine = gpu_engine(config, gpu)
    assert engine.graphs and engine.piecewise and not engine.self_check.fallbacks
    assert ("recurrence" in engine.self_check.paths) == bool(config.model.recurrence)


@pytest.mark.slow
def test_transformers_code_runs_with_the_triton_kernels(tmp_path, device, gpu, unchecked):
    write_case(tmp_path, "gemma2")
    engine = gpu_engine(config_on(device, tmp_path), gpu)
    assert isinstance(engine.model.attention, TritonAttention) and engine.graphs is None
    assert_same_as_reference(engine, tmp_path, cpu_engine)


@pytest.mark.parametrize("reason", ["compute capability", "head_dim", "did not start"])
def test_plain_torch_serves_where_triton_cannot(tmp_path, device, gpu, caplog, monkeypatch, reason):
    write_model(tmp_path, head_dim=272 if reason == "head_dim" else 32)
    monkeypatch.setitem(sys.modules, "triton.runtime", None)  # as if it were not installed
    if reason == "compute capability":
        gpu.capability = (7, 5)
    gpu.start_triton = lambda: CudaDevice.start_triton(gpu)
    engine = gpu_engine(config_on(device, tmp_path), gpu)
    assert "plain torch" in caplog.text and reason in caplog.text
    assert_same_as_reference(engine, tmp_path)
