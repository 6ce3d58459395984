from types import SimpleNamespace

import pytest

from engine_adapter import timing
from relay_protocol.errors import KvRelayError


def engine_that_fails(times, prompts):
    async def stream(prompt):
        prompts.append(prompt)
        if len(prompts) <= times:
            raise KvRelayError("Failed to parse input")
        yield None

    return SimpleNamespace(vocab_size=50_000, body=lambda prompt, _: prompt, stream=stream)


async def test_a_failed_trial_is_repeated_with_another_prompt():
    prompts = []
    await timing._time_trial_with_retry(engine_that_fails(1, prompts), 8)
    assert len(prompts) == 2 and prompts[0] != prompts[1]


async def test_a_second_failure_is_reported():
    with pytest.raises(KvRelayError, match="Failed to parse"):
        await timing._time_trial_with_retry(engine_that_fails(2, []), 8)
