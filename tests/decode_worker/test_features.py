"""Speculation, guidance and swap on a real engine, router and NIXL, with a tiny random model."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from benchmarks.cluster import schemas
from tests.model_engine.tiny import random_tokens, write_model
from tests.support.thinker import CLOSE, OPEN, VOCAB
from tests.support.threaded import ThreadedCluster, real_engine
from tests.support.waiting import wait_for

REMOTE = {"prefill_worker": "prefill-0"}
HELLO = [{"role": "user", "content": "Hello"}]
FEW = dict.fromkeys(range(500, 504), 12)  # so that a reply repeats itself, and lookups find it
ASKED = [
    {"temperature": 0, "logit_bias": FEW},
    {"temperature": 0.7, "seed": 1, "logit_bias": FEW, "n": 2, "frequency_penalty": 0.05},
    {"temperature": 1, "seed": 2, "top_k": 3, "logprobs": 2, "adaptive_sampling": True},
    {"temperature": 1, "seed": 3, "regex": r"(alpha beta |gamma delta ){9}"},
]


def serve(folder, **settings):
    defaults = {"dtype": "float32", "kv_blocks": 256, "bypass_ratio": 2, "max_prefill_tokens": 32}
    return ThreadedCluster(real_engine, path=folder, **defaults | settings)


def decode_view(cluster):
    return cluster.view().workers[1]


def answers(cluster, **pins):
    def ask(options):
        output = client.generate(
            random_tokens(70) + [500, 501] * 2, max_tokens=32, **options | pins
        )
        assert output.receipt.path == ("remote" if pins else "local")
        return [
            (choice.token_ids, [[token for token, _ in each.top] for each in choice.logprobs])
            for choice in output.choices
        ]

    with cluster.client() as client, ThreadPoolExecutor(4) as threads:
        return list(threads.map(ask, ASKED))


@pytest.fixture(scope="module")
def cluster(thinker):
    with serve(thinker, draft_model=str(thinker), adaptive_drafts=False, overlap=True) as running:
        yield running


@pytest.fixture
def client(cluster):
    with cluster.client() as connected:
        yield connected
        connected.levers(speculative="off")
    cluster.wait_until_clean()


@pytest.fixture(params=[{}, REMOTE], ids=["local", "remote"])
def pins(request):
    return request.param


@pytest.fixture(scope="module")
def plain_answers(cluster):
    return answers(cluster)


@pytest.mark.parametrize("proposer", ["ngram", "prompt-lookup", "shared-lookup", "self", "draft"])
def test_no_proposer_changes_a_token(cluster, client, plain_answers, proposer):
    before = decode_view(cluster)
    client.levers(speculative=proposer)
    for _ in range(2):  # Under overlap, how often a lookup is tried depends on timing.
        assert answers(cluster) == answers(cluster, **REMOTE) == plain_answers
    cluster.wait_until_clean()
    after = decode_view(cluster)
    assert after.accepted - before.accepted > 10


def test_a_model_drafting_for_itself_is_always_right(cluster, client):
    before = decode_view(cluster)
    client.levers(speculative="draft")
    client.generate(random_tokens(30), max_tokens=60, seed=1, temperature=1, ignore_eos=True)
    cluster.wait_until_clean()
    after = decode_view(cluster)
    assert after.accepted - before.accepted == after.drafted - before.drafted > 30


def test_a_drafter_that_is_never_right_is_soon_not_asked(thinker, tmp_path):
    write_model(tmp_path, vocab_size=VOCAB, num_hidden_layers=1)
    with serve(thinker, draft_model=str(tmp_path), speculative="draft") as cluster:
        with cluster.client() as client:
            client.generate([5], max_tokens=300, temperature=0, ignore_eos=True)
        assert 0 < decode_view(cluster).drafted < 100


def test_regex_and_choice(client, pins):
    words = ["yes", 'a "b" / c', "日本\n"]
    output = client.generate(
        HELLO,
        choice=words,
        n=32,
        seed=1,
        temperature=2,
        min_tokens=9,
        separate_reasoning=False,
        **pins,
    )
    assert {choice.text for choice in output.choices} == set(words)
    pattern = r"^\d{3}/[a-f]{2,5}\n\s$"
    output = client.generate("Hello", regex=pattern, seed=1, logit_bias={OPEN: 100}, **pins)
    assert re.fullmatch(pattern, output.text) and output.finish_reason == "eos"


def test_thinking_is_cut_at_its_budget_and_the_grammar_takes_over(client, pins):
    bias = {OPEN: 40, 30: 30}  # it thinks in full stops, and would open the span for ever
    options = {"temperature": 0, "thinking_budget": 0, "choice": ["done"], "logit_bias": bias}
    output = client.generate(HELLO, **options | pins)
    assert (output.token_ids[:2], output.text) == ([OPEN, CLOSE], "done")
    output = client.generate(HELLO, **options | pins | {"thinking_budget": 5})
    assert output.token_ids.index(CLOSE) == 6
    assert (output.text, output.usage.reasoning_tokens) == ("done", 7)


def test_the_watchdog_ends_a_loop(client, pins):
    output = client.generate("Hi", temperature=0, logit_bias={500: 100}, watchdog=True, **pins)
    assert (output.token_ids, output.finish_reason) == ([500] * 16, "loop")


@pytest.mark.parametrize("form", ["hermes", "llama3", "mistral", "mistral-args", "granite"])
def test_a_required_named_or_strict_call_is_enforced(thinker, form, tmp_path):
    if form == "granite":  # The vocabulary is full, so Granite's tag takes the token of Llama's.
        thinker = shutil.copytree(thinker, tmp_path / form)
        tokenizer = thinker / "tokenizer.json"
        tokenizer.write_text(tokenizer.read_text().replace("<|python_tag|>", "<|tool_call|>"))
    parameters = {
        "properties": {"n": {"$ref": "#/$defs/n"}},
        "required": ["n"],
        "additionalProperties": False,
        "$defs": {"n": {"enum": [1, 2]}},
    }
    tools = [
        {
            "type": "function",
            "function": {"name": "count", "parameters": parameters, "strict": True},
        },
        {"type": "function", "function": {"name": "rest", "strict": True}},
    ]
    right = {("count", '{"n": 1}'), ("count", '{"n": 2}'), ("rest", "{}")}
    with serve(thinker, tool_format=form, prefill=0) as cluster:
        create = openai.OpenAI(
            base_url=f"{cluster.http_url}/v1", api_key="-"
        ).chat.completions.create

        def calls(bias=(), **fields):
            bias = {OPEN: -100, **dict(bias)}
            reply = create(
                model="", messages=HELLO, tools=tools, n=8, seed=1, logit_bias=bias, **fields
            )
            assert {choice.finish_reason for choice in reply.choices} == {"tool_calls"}
            assert {choice.message.content for choice in reply.choices} == {None}
            return [
                [
                    (call.function.name, call.function.arguments)
                    for call in choice.message.tool_calls
                ]
                for choice in reply.choices
            ]

        made = calls(tool_choice="required", temperature=2)
        assert {call for each in made for call in each} <= right
        assert (max(map(len, made)) > 1) == (form != "llama3")
        named = calls(tool_choice={"type": "function", "function": {"name": "count"}})
        assert {call for [call] in named} == right - {("rest", "{}")}
        opener = (
            OPEN + {"hermes": 2, "mistral": 4, "mistral-args": 4, "llama3": 5, "granite": 5}[form]
        )
        chosen = calls({opener: 100}, parallel_tool_calls=False)
        assert all(len(each) == 1 and each[0] in right for each in chosen)


def test_replies_to_generated_schemas_validate_though_decode_is_lost(thinker):
    with (
        serve(thinker, decode=2, speculative="ngram") as cluster,
        cluster.client() as client,
        ThreadPoolExecutor(16) as threads,
    ):
        options = {"logit_bias": {OPEN: -100}, "adaptive_sampling": True}
        asked = [threads.submit(schemas.ask, client, s, **options, **REMOTE) for s in range(48)]
        wait_for(lambda: (view := decode_view(cluster)).decoding > 3 and view.generated > 50)
        cluster.workers["decode-0"].loop.close()
        replies = [each.result() for each in asked]
        moved = [seed for seed, (_, output) in enumerate(replies) if output.receipt.migrations]
        assert moved
        for seed in moved[:4]:
            assert schemas.ask(client, seed, **options)[1].token_ids == replies[seed][1].token_ids
    for schema, output in replies:
        assert output.finish_reason == "eos" and schemas.is_valid(schema, output.text)


def test_a_set_has_no_repeats_with_drafts_and_on_both_paths(client):
    colours = ["red", "reddish", "blue", "black"]
    schema = {"type": "array", "items": {"enum": colours}, "uniqueItems": True, "minItems": 4}
    options = {"json_schema": schema, "logit_bias": {OPEN: -100}, "max_tokens": 64}
    plain = [client.generate("Colours:", seed=seed, **options).text for seed in range(3)]
    client.levers(speculative="draft")
    for seed, text in enumerate(plain):
        assert sorted(json.loads(text)) == sorted(colours)
        assert client.generate("Colours:", seed=seed, **options, **REMOTE).text == text


@pytest.mark.parametrize("tier", ["host", "disk", "damaged", "full"])
def test_an_evicted_prefix_comes_back_or_is_recomputed(thinker, tier, monkeypatch):
    def ask(seed):
        return client.generate(random_tokens(100, seed), max_tokens=8, temperature=0)

    sizes = {"swap_host_mib": 4} if tier == "host" else {"swap_disk_mib": 4}
    with serve(thinker, kv_blocks=8, **sizes) as cluster, cluster.client() as client:
        if tier == "full":
            monkeypatch.setattr(os, "pwrite", lambda file, data, offset: len(data) // 2)
        cold = ask(1)
        ask(2), ask(3)
        cluster.wait_until_clean()
        seen = client.preview_route(random_tokens(100, 1)).candidates[0]
        wanted = {"host": (6, 0), "full": (0, 0)}.get(tier, (0, 6))
        assert (seen.host_blocks, seen.disk_blocks) == wanted
        if tier == "damaged":
            file = cluster.workers["decode-0"].swap._copy.__self__.stores[0]._file
            for offset in range(0, os.fstat(file.fileno()).st_size, 4096):
                os.pwrite(file.fileno(), b"\x7f" * 4, offset)
        again = ask(1)
    assert again.token_ids == cold.token_ids
    assert again.receipt.cached_tokens == (96 if tier in ("host", "disk") else 0)


def test_preempted_streams_come_back_from_the_swap(thinker, client):
    prompts = [random_tokens(20, seed) for seed in range(4)]
    options = {"max_tokens": 90, "seed": 1, "ignore_eos": True}
    wanted = [output.token_ids for output in client.generate_batch(prompts, **options)]
    with serve(thinker, kv_blocks=12, swap_host_mib=4) as small, small.client() as squeezed:
        assert [o.token_ids for o in squeezed.generate_batch(prompts, **options)] == wanted
        small.wait_until_clean()
        assert decode_view(small).preemptions and decode_view(small).restored
