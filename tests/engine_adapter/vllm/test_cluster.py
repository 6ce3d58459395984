"""A cluster of vLLM workers. These tests replay recordings, or else run on a real vLLM.

CONTRIBUTING.md says how to record them again, which any change to the adapter's requests needs.
"""

import json
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
import torch

from kvrelay import InvalidRequestError
from kvrelay.client.outputs import joined
from tests.engine_adapter.vllm.rig import (
    REAL_PYTHON,
    REMOTE,
    WORKER_TIMEOUT,
    through_stand_in,
    versions,
)
from tests.engine_adapter.vllm.stand_in import UNRECORDED_LENGTH
from tests.support import reference
from tests.support.reference import greedy, prompt
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "age": {"enum": [31, 47]}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
ON_FIRST = {"decode_worker": "decode-0"}


@pytest.fixture(scope="module", params=versions())
def running(request, tmp_path_factory):
    with through_stand_in(tmp_path_factory.mktemp("vllm"), request.param) as rig:
        yield rig


@pytest.fixture
def rig(running):
    yield running
    running.settle()


@pytest.fixture(params=["local", "remote"])
def path(request):
    return request.param


@pytest.fixture
def pins(path):
    """Each path has a cache of its own."""
    return ON_FIRST | {"cache_salt": path} | (REMOTE if path == "remote" else {})


def test_workers_declare_their_engine_and_their_pool(rig):
    for worker in rig.client.cluster().workers:
        assert worker.capabilities.engine == f"vLLM {rig.version}"
        assert (worker.capabilities.handoff, worker.blocks.total) == ("pull", 128)
        if REAL_PYTHON:  # A replay takes no longer for a longer prompt.
            assert worker.profile.step.per_token > 0


@pytest.mark.parametrize(("length", "topic"), [(1, 0), (32, 1), (33, 2), (70, 3)])
def test_greedy_tokens_are_those_of_transformers_cold_and_warm(rig, path, pins, length, topic):
    tokens = prompt(length, topic)
    cold, warm = (rig.generate(tokens, 8, **pins) for _ in range(2))
    assert cold.token_ids == warm.token_ids == greedy(tokens, 8)
    assert cold.receipt.path == warm.receipt.path == path
    assert (cold.receipt.cached_tokens, warm.receipt.cached_tokens) == (0, (length - 1) // 32 * 32)
    assert 0 <= cold.receipt.queue_ms <= cold.receipt.ttft_ms
    assert cold.receipt.blocks_transferred == (-(-length // 16) if path == "remote" else 0)


@pytest.mark.parametrize(("holder", "topic"), [("decode-0", 4), ("decode-1", 5)])
def test_a_repeated_prompt_goes_to_the_worker_that_has_it(rig, holder, topic):
    tokens = prompt(200, topic)
    rig.generate(tokens, 2, decode_worker=holder)

    def cached(**options):
        candidates = rig.client.preview_route(tokens, **options).candidates
        return {each.worker: each.cached_tokens for each in candidates if each.cached_tokens}

    wait_for(lambda: cached() == {holder: 192}, cached)
    receipt = rig.generate(tokens, 2).receipt
    assert (receipt.decode_worker, receipt.cached_tokens) == (holder, 192)
    assert cached(cache_salt="another/tenant@example") == {}


def test_logprobs_are_those_of_transformers(rig, pins):
    tokens = prompt(12, 6)
    output = rig.generate(tokens, 3, logprobs=2, prompt_logprobs=2, **pins)
    whole = tokens + output.token_ids
    with torch.no_grad():
        wanted = reference._model()(torch.tensor([whole[:-1]])).logits[0].log_softmax(-1)
    entries = output.prompt_logprobs + output.choices[0].logprobs
    for entry, token, row in zip(entries, whole[1:], wanted, strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert [each for each, _ in entry.top] == row.topk(2).indices.tolist()


def test_seeded_choices_differ_from_each_other_and_not_between_paths(rig):
    options = {"n": 3, "temperature": 1.0, "seed": 7, "ignore_eos": True} | ON_FIRST
    local = rig.generate(prompt(40, 7), 6, cache_salt="a", **options)
    remote = rig.generate(prompt(40, 7), 6, cache_salt="b", **options, **REMOTE)
    assert local.choices == remote.choices
    assert len({tuple(choice.token_ids) for choice in local.choices}) == 3


def test_a_reply_ends_at_a_stop_token_or_string(rig, pins):
    tokens = prompt(20, 8)
    whole = rig.generate(tokens, 8, **pins)
    by_token = rig.generate(tokens, 8, stop_token_ids=[whole.token_ids[0]], **pins)
    assert (by_token.token_ids, by_token.finish_reason) == (whole.token_ids[:1], "stop")
    word = whole.text.split()[2]
    by_text = rig.generate(tokens, 8, stop=word, **pins)
    assert (by_text.text, by_text.finish_reason) == (whole.text.partition(word)[0], "stop")


def test_schemas_and_tools_work_through_the_openai_client(rig, pins):
    salt = pins.pop("cache_salt")
    with openai.OpenAI(base_url=f"{rig.cluster.http_url}/v1", api_key="none") as client:

        def ask(**options):
            return client.chat.completions.create(
                model=rig.cluster.settings.model_name,
                messages=[{"role": "user", "content": "Invent a person."}],
                temperature=0,
                max_tokens=60,
                extra_body={"cache_salt": salt, "kvrelay": pins},
                **options,
            ).choices[0]

        schema = {"name": "person", "schema": PERSON}
        answer = ask(response_format={"type": "json_schema", "json_schema": schema})
        jsonschema.validate(json.loads(answer.message.content), PERSON)
        tool = {"type": "function", "function": {"name": "add", "parameters": PERSON}}
        called = ask(tools=[tool], tool_choice="required", parallel_tool_calls=False)
        [call] = called.message.tool_calls
        assert (called.finish_reason, call.function.name) == ("tool_calls", "add")
        jsonschema.validate(json.loads(call.function.arguments), PERSON)


def test_what_vllm_cannot_do_is_refused_by_name(rig):
    with pytest.raises(InvalidRequestError, match=f"adaptive_sampling .* vLLM {rig.version}"):
        rig.generate(prompt(5), 2, adaptive_sampling=True)
    with pytest.raises(InvalidRequestError, match="speculative needs kvrelay's own engine"):
        rig.client.levers(speculative="ngram")


def test_metrics_count_the_cache_hits_that_vllm_reports(rig):
    def hits():
        with urllib.request.urlopen(f"{rig.cluster.http_url}/metrics") as page:
            lines = page.read().decode().splitlines()
        return next(float(x.split()[1]) for x in lines if x.startswith("kvrelay_cache_hit_tokens"))

    before = hits()
    for _ in range(2):
        rig.generate(prompt(100, 9), 2, **ON_FIRST)
    assert hits() - before == 96


@pytest.mark.parametrize(
    "options",
    [{}, {"presence_penalty": 1.5, "frequency_penalty": 0.5}, {"json_schema": PERSON}],
    ids=["plain", "penalties", "schema"],
)
def test_a_greedy_reply_goes_on_unchanged_when_its_decode_engine_is_killed(rig, options):
    tokens = prompt(40, 10)
    wanted = rig.generate(tokens, 24, **options, **ON_FIRST).token_ids
    assert options or wanted == greedy(tokens, 24)
    rig.hold("tokens", 3)
    stream, outputs = rig.stream(tokens, 24, **options, **ON_FIRST), []
    while sum(len(output.token_ids) for output in outputs) < 3:
        outputs.append(next(stream))
    rig.wait_until_holding()
    processes = rig.engine_processes("decode-0")
    processes[0].kill()
    output = joined([*outputs, *stream])
    assert output.token_ids == wanted
    assert (output.receipt.decode_worker, output.receipt.migrations) == ("decode-1", 1)
    wait_for(lambda: not any(each.is_running() for each in processes), "the old engine to end")


def test_a_request_survives_the_death_of_prefill_in_mid_handoff(rig):
    tokens = prompt(70, 11)
    rig.hold("pull")
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(rig.generate, tokens, 8, **REMOTE, **ON_FIRST)
        rig.wait_until_holding()
        rig.kill_engine("prefill-0")
        assert rig.release_pull() == greedy(tokens, 8)  # vLLM recomputes what it cannot read.
        assert reply.result().token_ids == greedy(tokens, 8)
    assert rig.generate(tokens, 8, **ON_FIRST).token_ids == greedy(tokens, 8)


def test_scaling_starts_and_stops_engines(rig):
    old = rig.engine_processes("decode-1")
    view = rig.client.scale(prefill=2, decode=1)
    assert [worker.id for worker in view.workers] == ["prefill-0", "prefill-1", "decode-0"]
    tokens = prompt(40, 12)
    assert rig.generate(tokens, 4, prefill_worker="prefill-1").token_ids == greedy(tokens, 4)
    wait_for(lambda: not any(each.is_running() for each in old), "the drained engine to end")
    rig.client.scale(prefill=1, decode=2)


def test_a_handoff_that_outlasts_its_lease_gives_no_wrong_token(rig):
    tokens, right = prompt(100, 13), greedy(prompt(100, 13), 8)
    rig.hold("pull")
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(rig.generate, tokens, 8, **REMOTE, **ON_FIRST)
        rig.wait_until_holding()
        time.sleep(6 * WORKER_TIMEOUT + 1)
        if REAL_PYTHON:
            overwrite_the_pool_of_prefill(rig)
        late = rig.release_pull()
        assert reply.result().token_ids == right
    # This shows that the test does make older versions read another prompt's KV.
    assert (late == right) == (not rig.version.startswith(("0.33", "0.34")))
    rig.settle()
    assert rig.generate(tokens, 8, **ON_FIRST).token_ids == right


def overwrite_the_pool_of_prefill(rig):
    for start in range(2000, 5000, 1000):
        tokens = list(range(start, start + UNRECORDED_LENGTH))
        rig.generate(tokens, 1, decode_worker="decode-1", **REMOTE)
