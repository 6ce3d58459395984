"""A worker times a few steps before it joins."""

import pytest

from load_test.simulator.simulation import Simulation
from model_engine.engine import load_engine
from model_engine.step import RankResources
from relay_protocol.requests import Placement, Request, SamplingParams
from relay_protocol.settings import Settings
from relay_protocol.step_time import TYPICAL_ON_CPU, StepTime
from relay_protocol.views import Blocks
from tests.model_engine.tiny import write_model
from tests.support.simulated import hardware_of, linear_gpu
from tests.support.threaded import ThreadedCluster
from tests.support.virtual import VirtualWorker
from worker_runtime.scheduling.timing import calibrate


@pytest.mark.parametrize("gpu", [linear_gpu(bandwidth=400), linear_gpu(bandwidth=9000, peak=100)])
@pytest.mark.parametrize("length", [20, 2000])
def test_the_first_prediction_is_close_on_hardware_unlike_the_prior(gpu, length):
    run = Simulation(Settings.from_flat(model="8B"), hardware_of(gpu))
    route = run.router.preview(
        Request("", [1] * length, SamplingParams(max_tokens=1)), Placement(), 0
    )
    true = gpu.step.prefill(0, length, gpu.limits.max_prefill_tokens)
    assert route.predicted_ttft_ms == pytest.approx(1000 * true, rel=0.25)


@pytest.mark.parametrize(
    "settings",
    [{}, {"kv_blocks": 1, "block_size": 2}, {"max_prefill_tokens": 1, "max_batch_size": 1}],
    ids=str,
)
def test_its_steps_keep_to_the_limits_and_cost_a_few_dozen_decodes(settings):
    core = VirtualWorker(
        "decode-0", Settings.from_flat(**{"model": "toy", "kv_blocks": 99} | settings)
    ).core
    true, steps = StepTime(0.03, 2e-3, 1e-6, 2e-3, 3e-7), []
    calibrate(
        core.step_time, core.hello, lambda step: steps.append(step) or true.predict(step.work)
    )
    for step in steps:
        assert len(step.rows) <= core.hello.limits.max_batch_size
        assert step.work.tokens <= core.hello.limits.max_prefill_tokens
        assert max(block for row in step.rows for block in row.blocks) < core.cache.blocks.total
    assert sum(true.predict(step.work) for step in steps) < 25 * true.base


def test_a_real_worker_joins_with_a_profile_and_no_trace_of_its_steps(tmp_path):
    write_model(tmp_path)

    def engine(_, settings):
        return load_engine(tmp_path, settings, RankResources())

    with ThreadedCluster(engine, dtype="float32", kv_blocks=8) as cluster:
        for worker in cluster.view().workers:
            assert worker.profile.step != TYPICAL_ON_CPU
            assert (worker.blocks, worker.steps, worker.generated) == (Blocks(8), 0, 0)
