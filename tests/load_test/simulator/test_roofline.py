"""The arithmetic of calculated step times and pool sizes."""

import statistics

import pytest
from msgspec import structs

from benchmarks.cluster import published
from benchmarks.cluster.models import MODELS
from load_test.simulator.gpus import GPUS
from load_test.simulator.roofline import Parallelism, Roofline
from relay_protocol.settings import WorkerSettings
from relay_protocol.step_time import StepWork


def rank(model, *shape, gpu=GPUS["h100"], **settings):
    return Roofline(MODELS[model], gpu, Parallelism(*shape), WorkerSettings(**settings))


def test_it_stays_close_to_the_published_measurements():
    pairs = [pair for *_, pairs in published.comparisons() for pair in pairs]
    errors = [abs(predicted / measured - 1) for measured, predicted in pairs]
    assert statistics.median(errors) < 0.15 and max(errors) < 0.4


@pytest.mark.parametrize(
    ("model", "gigabytes"),
    [("Llama 8B", 16.06), ("Llama 70B", 141.1), ("DeepSeek-V3", 673), ("gpt-oss-120b", 65.2)],
)
def test_the_weights_are_as_large_as_the_checkpoints(model, gigabytes):
    assert rank(model).weight_bytes / 1e9 == pytest.approx(gigabytes, rel=0.06)


def test_ranks_divide_kv_heads_but_each_holds_every_latent():
    llama, deepseek = rank("Llama 70B", 8), rank("DeepSeek-V3", 8, 4, True)
    assert llama.profile.kv_bytes_per_token == 320 * 1024
    assert llama.profile.kv_tokens == pytest.approx(8 * llama.free_bytes / (320 * 1024), abs=1)
    assert deepseek.profile.kv_tokens == pytest.approx(deepseek.free_bytes / (61 * 576 * 2), abs=1)
    assert (
        llama.link_speed(8, False)
        == 8 * llama.link_speed(1, False)
        == 8 * deepseek.link_speed(8, False)
    )
    assert (
        rank("Llama 70B", 8, kv_cache_dtype="fp8").profile.kv_tokens
        > 1.99 * llama.profile.kv_tokens
    )
    assert rank("Llama 70B").profile.kv_tokens == 0


def test_a_step_reads_more_experts_as_its_batch_grows_until_it_reads_them_all():
    device = rank("gpt-oss-120b")
    one, some, many, more = (device.step_seconds([StepWork(n)]) for n in (1, 16, 128, 256))
    assert some > 2.5 * one and more < 1.2 * many


def test_a_window_bounds_what_its_layers_read():
    device = rank("gpt-oss-120b")
    short, long, longer = (device.step_seconds([StepWork(8, 8 * n)]) for n in (0, 128, 256))
    assert long - short == pytest.approx(2 * (longer - long))  # Half of the layers have one.


def test_experts_cost_more_to_reach_on_other_machines_and_one_ranks_prompt_delays_all():
    works = [StepWork(32, 32_000)] * 16
    spanning = rank("DeepSeek-V3", 1, 16, True)
    within = rank("DeepSeek-V3", 1, 16, True, gpu=structs.replace(GPUS["h100"], per_machine=16))
    assert spanning.step_seconds(works) > 1.1 * within.step_seconds(works)
    mixed = [works[0].with_chunk(0, 2048), *works[1:]]
    assert spanning.step_seconds(mixed) > 3 * spanning.step_seconds(works)


def test_all_reduces_over_pcie_undo_tensor_parallelism_for_a_prompt():
    def speedup(gpu):
        one, four = (rank("Llama 8B", tp, gpu=GPUS[gpu]) for tp in (1, 4))
        prompt = [StepWork().with_chunk(0, 4096)]
        return one.step_seconds(prompt) / four.step_seconds(prompt)

    assert speedup("h100") > 2.8 and speedup("l40s") < 1.7
