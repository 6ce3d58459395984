import random

import pytest

from relay_protocol.step_time import (
    TYPICAL_ON_CPU,
    TYPICAL_ON_GPU,
    StepTime,
    StepWork,
)
from worker_runtime.scheduling.timing import BandwidthFit, OwnCoresFit, StepTimeFit

TRUE = StepTime(0.01, 2e-4, 1e-6, 5e-4, 1e-7)  # a CPU: nothing like the prior
PROBE = StepWork(8, 4000).with_chunk(1000, 200)


def fitted(steps=3000, chunks=100):
    rng, fit = random.Random(0), StepTimeFit(TYPICAL_ON_GPU)
    for step in range(steps):
        work = StepWork(rng.randrange(1, 16), rng.randrange(1000, 9000))
        if step < chunks and step % 2:
            work = work.with_chunk(rng.randrange(2000), rng.randrange(16, 512))
        fit.observe(work, TRUE.predict(work) * rng.uniform(0.9, 1.1))
    return fit


def test_the_fit_finds_a_noisy_model_and_keeps_it_through_a_long_run_of_decodes():
    assert fitted().model.predict(PROBE) == pytest.approx(TRUE.predict(PROBE), rel=0.05)


def test_one_step_scales_the_prior():
    fit, work = StepTimeFit(TYPICAL_ON_GPU), StepWork().with_chunk(0, 30)
    assert fit.observe(work, 3 * TYPICAL_ON_GPU.predict(work))
    assert fit.model.predict(PROBE) == pytest.approx(3 * TYPICAL_ON_GPU.predict(PROBE))


@pytest.mark.parametrize("factor", [1e-4, 1e3])
def test_a_mistimed_step_hardly_moves_it(factor):
    fit = fitted(steps=200, chunks=200)
    fit.observe(PROBE, factor * TRUE.predict(PROBE))
    assert fit.model.predict(PROBE) == pytest.approx(TRUE.predict(PROBE), rel=0.1)


@pytest.mark.parametrize("factor", [0.1, 10])
def test_it_soon_follows_a_change_of_speed(factor):
    fit = fitted(steps=200, chunks=200)
    for work in [PROBE, StepWork(8, 4000)] * 20:
        fit.observe(work, factor * TRUE.predict(work))
    assert fit.model.predict(PROBE) == pytest.approx(factor * TRUE.predict(PROBE), rel=0.25)


def test_more_work_is_never_predicted_to_be_quicker():
    fit = StepTimeFit(TYPICAL_ON_GPU)
    fit.observe(StepWork(1, 10), 0.5)
    fit.observe(StepWork(9, 900), 0.1)
    assert fit.model.predict(StepWork(9, 900)) >= fit.model.predict(StepWork(1, 10)) > 0


def test_small_writes_do_not_hide_a_fast_link():
    link = BandwidthFit()
    for size in [2**14, 2**30] * 20:
        link.observe(size, 1e-3 + size / 40e9)
    assert link.bytes_per_second == pytest.approx(40e9, rel=0.1)


def test_the_usual_model_outlasts_the_quiet_end_of_a_load():
    fit, alone = fitted(), StepWork(1, 1000)
    for _ in range(200):
        fit.observe(alone, 0.7 * TRUE.predict(alone))
    busy = StepWork(4, 4000)
    assert fit.usual.predict(busy) == pytest.approx(TRUE.predict(busy), rel=0.12)
    assert fit.model.predict(alone) == pytest.approx(0.7 * TRUE.predict(alone), rel=0.05)


def test_a_link_that_collapses_is_news_at_once_and_so_is_its_recovery():
    link = BandwidthFit()
    assert not any(link.observe(4e7, 1e-3) for _ in range(200))
    assert link.observe(4e7, 8e-2)
    for _ in range(200):
        link.observe(4e7, 8e-2)
    assert link.bytes_per_second < 1e9
    assert any([link.observe(4e7, 1e-3) for _ in range(16)])  # noqa: C419
    assert link.bytes_per_second > 1.5e10


def test_steps_on_borrowed_cores_give_the_time_on_a_workers_own():
    rng, fit = random.Random(0), OwnCoresFit(StepTimeFit(TYPICAL_ON_CPU))
    fit.observe(PROBE, TRUE.predict(PROBE), 1)
    assert fit.model is None
    for step in range(500):
        work, multiple = StepWork(rng.randrange(1, 16), rng.randrange(9000)), rng.choice([2, 4, 4])
        work = work.with_chunk(rng.randrange(2000), rng.randrange(16, 512)) if step % 5 else work
        fit.observe(work, TRUE.base + (TRUE.predict(work) - TRUE.base) / multiple, multiple)
    assert fit.core_multiple == 4
    for work in PROBE, StepWork(1), StepWork(64):
        assert fit.model.predict(work) == pytest.approx(TRUE.predict(work), rel=0.05)


def test_what_was_measured_on_a_workers_own_cores_outlasts_its_first_borrowed_steps():
    fit = OwnCoresFit(plain := StepTimeFit(TYPICAL_ON_CPU))
    for work in [PROBE, StepWork(1), StepWork(16)] * 9:
        plain.observe(work, TRUE.predict(work))
    for _ in range(200):
        fit.observe(StepWork(8), TRUE.predict(StepWork(4)), 2)
    assert fit.model.predict(PROBE) == pytest.approx(TRUE.predict(PROBE), rel=0.05)
