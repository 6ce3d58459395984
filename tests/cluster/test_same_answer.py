"""Greedy float32 output through the running cluster equals transformers', token for token."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay import FinishReason, InvalidRequestError
from tests.support.reference import greedy, prompt
from tests.support.waiting import wait_until_clean

BLOCK = 16
REMOTE = {"prefill_worker": "prefill-0"}


@pytest.fixture
def ask(client):
    """Each test has a cache salt of its own, and so starts cold."""
    salt = uuid.uuid4().hex

    def generate(tokens, count=8, **options):
        output = client.generate(
            tokens, max_tokens=count, cache_salt=salt, **{"temperature": 0} | options
        )
        wait_until_clean(client.cluster)
        return output

    return generate


@pytest.mark.parametrize("length", [1, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK, 150])
def test_cold_then_warm(ask, path, pins, length):
    tokens = prompt(length)  # 150 tokens are three chunks
    cold, warm = ask(tokens, **pins), ask(tokens, **pins)
    assert cold.token_ids == warm.token_ids == greedy(tokens, 8)
    assert cold.receipt.path == warm.receipt.path == path
    assert cold.receipt.cached_tokens == 0
    assert warm.receipt.cached_tokens == min(length // BLOCK * BLOCK, length - 1)
    if path == "remote":
        assert cold.receipt.blocks_transferred == -(-length // BLOCK)
        assert warm.receipt.blocks_transferred == (length % BLOCK > 0)


def test_partly_cached_on_decode(ask, path, pins):
    ask(prompt(40), 1)
    output = ask(prompt(150), **pins)
    assert output.token_ids == greedy(prompt(150), 8)
    moved, cached = (10 - 2, 0) if path == "remote" else (0, 2 * BLOCK)
    assert (output.receipt.blocks_transferred, output.receipt.cached_tokens) == (moved, cached)


def test_a_local_prompt_builds_on_transferred_blocks(ask):
    ask(prompt(40), 1, **REMOTE)
    output = ask(prompt(150))
    assert (output.token_ids, output.receipt.cached_tokens) == (greedy(prompt(150), 8), 2 * BLOCK)


@pytest.mark.slow
def test_sixteen_streams_on_both_paths(client):
    prompts = [prompt(20 + 5 * topic, topic) for topic in range(16)]

    def generate(topic):
        pins = REMOTE if topic % 2 else {}
        return client.generate(prompts[topic], max_tokens=12, temperature=0, **pins)

    with ThreadPoolExecutor(16) as threads:
        outputs = list(threads.map(generate, range(16)))
    assert [output.token_ids for output in outputs] == [greedy(tokens, 12) for tokens in prompts]
    assert [output.receipt.path for output in outputs] == ["local", "remote"] * 8


def test_one_token(ask, pins):
    output = ask(prompt(17), 1, **pins)
    assert output.token_ids == greedy(prompt(17), 8)[:1]
    assert output.finish_reason == FinishReason.MAX_TOKENS


def test_a_seed_gives_the_same_sample_on_both_paths(ask):
    options = {"temperature": 1.2, "top_k": 50, "top_p": 0.95, "min_p": 0.01}
    remote = ask(prompt(17), 16, seed=1, **options, **REMOTE).token_ids
    assert remote == ask(prompt(17), 16, seed=1, **options).token_ids
    assert remote != ask(prompt(17), 16, seed=2, **options).token_ids


def test_bad_requests_disturb_no_other(client, pins):
    stream = client.stream(prompt(47, 16), max_tokens=12, temperature=0, **pins)
    outputs = [next(stream)]
    for tokens, options, cause in [
        ([], {}, "empty"),
        ([5] * 4096, {}, "4096"),
        ([5, 49152], {}, "0 to 49151"),
        ([5], {"top_p": 1.5}, "top_p"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            client.generate(tokens, **options, **pins)
    outputs += stream
    tokens = [
        token for output in outputs for choice in output.choices for token in choice.token_ids
    ]
    assert tokens == greedy(prompt(47, 16), 12)
