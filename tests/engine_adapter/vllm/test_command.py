import json

import pytest

from engine_adapter.vllm.command import VllmAddresses, environment, serve_flags
from kvrelay.config import make_settings
from model_engine.step import RankResources

ADDRESSES = VllmAddresses(8123, "ipc://events", "10.0.0.2", 5600)
CPU, GPU = RankResources(threads=3), RankResources(gpu=0)


def flags(resources=GPU, ranks=1, role="decode", **values):
    """Each flag's last value, which is the one that vLLM takes."""
    settings = make_settings({"model": "m", "engine": "vllm"} | values).worker
    words = serve_flags(settings, resources, ranks, role, ADDRESSES)
    return {
        word[2:]: after if not after.startswith("--") else True
        for word, after in zip(words, [*words[1:], "--"], strict=True)
        if word.startswith("--")
    }


def test_type_context_parallelism_and_limits_translate():
    given = flags(
        ranks=4, dtype="float16", max_model_len=4096, max_batch_size=9, enforce_eager=True
    )
    assert (given["dtype"], given["max-model-len"], given["max-num-seqs"]) == (
        "float16",
        "4096",
        "9",
    )
    assert (given["tensor-parallel-size"], given["enforce-eager"]) == ("4", True)


def test_vllm_chooses_what_was_not_asked_for():
    unset = {"block-size", "num-gpu-blocks-override", "max-num-seqs", "max-num-batched-tokens"}
    assert not flags().keys() & (unset | {"enforce-eager", "load-format"})


@pytest.mark.parametrize(("resources", "size", "blocks"), [(GPU, "16", "101"), (CPU, "32", "51")])
def test_the_pool_has_as_many_usable_tokens_as_was_asked(resources, size, blocks):
    given = flags(resources, kv_blocks=100)
    assert (given["block-size"], given["num-gpu-blocks-override"]) == (size, blocks)


def test_engines_that_share_a_gpu_share_its_memory():
    half = RankResources(gpu=0, gpu_share=0.5)
    assert flags(half)["gpu-memory-utilization"] == "0.45"
    assert flags(half, gpu_memory_utilization=0.6)["gpu-memory-utilization"] == "0.3"


def test_engine_args_override_translated_flags_and_not_those_that_the_adapter_needs():
    text = """--dtype bfloat16 \\\n --hf-overrides '{"a": "b c"}' --hos 0.0.0.0"""
    given = flags(dtype="float32", engine_args=text + " --scheduling-policy fcfs")
    assert (given["dtype"], given["hf-overrides"]) == ("bfloat16", '{"a": "b c"}')
    assert list(given).index("hos") < list(given).index("host")  # argparse takes abbreviations.
    assert (given["host"], given["scheduling-policy"]) == ("127.0.0.1", "priority")


def test_the_connector_pulls_recomputes_and_leases_for_six_worker_timeouts():
    connector = json.loads(flags(role="prefill", worker_timeout=2)["kv-transfer-config"])
    assert (connector["kv_connector"], connector["kv_role"]) == ("NixlConnector", "kv_producer")
    assert connector["kv_load_failure_policy"] == "recompute"
    assert connector["kv_connector_extra_config"]["kv_lease_duration"] == 12
    assert "kv-transfer-config" not in flags(role=None)


def test_only_nixl_is_given_the_machines_address():
    variables = environment(CPU, 1, "decode", ADDRESSES)
    assert [name for name, value in variables.items() if value == "10.0.0.2"] == [
        "VLLM_NIXL_SIDE_CHANNEL_HOST"
    ]
    assert variables["VLLM_NO_USAGE_STATS"] == "1"


@pytest.mark.parametrize(
    ("cores", "ranks", "role", "threads"),
    [(8, 1, None, "8"), (8, 1, "decode", "7"), (8, 2, "decode", "6"), (1, 1, "prefill", "1")],
)
def test_the_model_leaves_a_core_to_each_thread_that_spins(cores, ranks, role, threads):
    variables = environment(RankResources(threads=cores), ranks, role, ADDRESSES)
    assert variables["OMP_NUM_THREADS"] == threads
    assert ("VLLM_ENABLE_V1_MULTIPROCESSING" in variables) == (ranks == 1)
