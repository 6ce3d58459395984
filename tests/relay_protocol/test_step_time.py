import random

import pytest

from relay_protocol.step_time import StepTime, StepTimeFit, Work

TRUE = StepTime(0.01, 5e-4, 1e-6, 1e-7)


def test_the_fit_finds_a_noisy_model_and_keeps_it_through_a_long_run_of_decodes():
    rng, fit = random.Random(0), StepTimeFit()
    for step in range(3000):
        work = Work(8, rng.randrange(1000, 9000))
        if step < 100:
            work = work.with_chunk(rng.randrange(2000), rng.randrange(16, 512))
        fit.observe(work, TRUE.predict(work) * rng.uniform(0.9, 1.1))
    probe = Work(8, 4000).with_chunk(1000, 200)
    assert fit.solve().predict(probe) == pytest.approx(TRUE.predict(probe), rel=0.05)


def test_more_work_is_never_predicted_to_be_quicker():
    fit = StepTimeFit()
    assert fit.solve() == StepTime()
    fit.observe(Work(1, 10), 0.5)
    fit.observe(Work(9, 900), 0.1)
    assert fit.solve().predict(Work(9, 900)) >= fit.solve().predict(Work(1, 10)) > 0
