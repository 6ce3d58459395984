"""A simulated engine's step times are recovered from nothing but the arrival of its tokens."""

import random

import pytest
from msgspec import structs

from engine_adapter.timing import TokenTimer
from relay_protocol.step_time import TYPICAL_ON_CPU, StepWork
from tests.support.virtual import CPU_LIMITS, hello

CHUNK = CPU_LIMITS.max_prefill_tokens


def watch(true_seconds, seed):
    """Prompts arrive at random. Each step decodes every stream, and computes one chunk."""
    timer = TokenTimer(structs.replace(hello("decode-0"), device="cpu"))
    rng, now, contexts, prompts = random.Random(seed), 0.0, {}, []
    for step in range(3000):
        if not (contexts or prompts) or rng.random() < 0.05:
            length = rng.randrange(20, 3 * CHUNK)
            cached = rng.choice([0, length // 2])
            prompts.append([step, cached, cached, length])
            timer.begin_prompt()
        work = StepWork(len(contexts), sum(contexts.values()))
        if prompts:
            stream, cached, done, length = prompts[0]
            prompts[0][2] = min(length, done + CHUNK)
            work = work.with_chunk(done, prompts[0][2] - done)
        now += true_seconds(work)
        for each in list(contexts):
            contexts[each] += 1
            timer.record_token(each, contexts[each], now)
            if rng.random() < 0.015:
                del contexts[each]
        if prompts and prompts[0][2] == length:
            timer.record_prompt(timer.end_prompt(now), cached, length)
            timer.record_token(stream, length, now)
            contexts[prompts.pop(0)[0]] = length
    return timer


@pytest.mark.parametrize(("slowness", "seed"), [(0.2, 0), (1.0, 1), (4.0, 2)])
def test_the_fit_predicts_prompts_and_decode_steps(slowness, seed):
    def true_seconds(work):
        return slowness * TYPICAL_ON_CPU.predict(work)

    fitted = watch(true_seconds, seed).take_speeds().step
    for work in StepWork(3, 2000), StepWork().with_chunk(0, CHUNK), StepWork().with_chunk(600, 300):
        assert fitted.predict(work) == pytest.approx(true_seconds(work), rel=0.3)


def test_a_fit_is_reported_only_once_it_is_measured_and_only_when_it_changes():
    assert TokenTimer(hello("decode-0")).take_speeds() is None
    timer = watch(TYPICAL_ON_CPU.predict, 0)
    assert timer.take_speeds() and timer.take_speeds() is None
