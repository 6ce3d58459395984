"""Data-parallel ranks that share a model's experts, with ranks as threads."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.request import urlopen

import pytest
import torch
from rich.console import Console

from kvrelay.cli.commands import status
from model_engine.layers.moe import read_experts
from model_engine.step import EngineLostError
from relay_protocol.errors import InvalidRequestError, KvRelayError
from relay_protocol.shard import Shard
from tests.model_engine.models.cases import write_case
from tests.model_engine.tiny import random_tokens
from tests.support.ranked import DataParallelCluster
from tests.support.waiting import wait_for
from tests.worker_runtime.test_models import assert_is_greedy_reply

SETTINGS = {"dtype": "float32", "kv_blocks": 32, "max_prefill_tokens": 32, "bypass_ratio": 2}
SHARED = SETTINGS | {"enable_expert_parallel": True, "decode_dp": 2}
GREEDY = {"max_tokens": 10, "temperature": 0, "logprobs": 0, "ignore_eos": True}
VOCAB = 49152  # that of the router's tokenizer
slow = pytest.mark.slow


def ask_together(cluster, prompts, **options):
    with cluster.client() as client, ThreadPoolExecutor(len(prompts)) as threads:
        return list(threads.map(lambda x: client.generate(x, **GREEDY | options), prompts))


def ranks_of(cluster, role="decode"):
    return [each for each in cluster.view().workers if each.role == role]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Seven experts, so the two ranks' shares differ."""
    folder = tmp_path_factory.mktemp("experts")
    return folder, write_case(folder, "qwen3 moe", vocab_size=VOCAB)


@pytest.fixture(scope="module")
def cluster(qwen):
    with DataParallelCluster(qwen[0], **SHARED) as running:
        yield running


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        ("deepseek", {"prefill_tp": 2, "overlap": True}),
        pytest.param("granite", {"prefill_dp": 3, "decode_tp": 2}, marks=slow),
        pytest.param("gpt-oss", {"prefill_dp": 2, "prefill_tp": 2, "decode_dp": 3}, marks=slow),
        pytest.param("qwen3.5 moe", {"prefill_dp": 2, "speculative": "ngram"}, marks=slow),
        pytest.param("glm", {"enable_expert_parallel": False, "decode_tp": 2}, marks=slow),
    ],
)
def test_any_two_shapes_give_transformers_tokens_on_both_paths(tmp_path, case, shape):
    model = write_case(tmp_path, case, vocab_size=VOCAB)
    prompts = [random_tokens(length, length) for length in (1, 21, 45, 70)]
    with DataParallelCluster(tmp_path, **SHARED | shape) as cluster:
        for path, pins in {"local": {}, "remote": {"prefill_worker": "prefill-0"}}.items():
            outputs = ask_together(cluster, prompts, cache_salt=path, **pins)
            assert {(x.receipt.path, x.receipt.migrations) for x in outputs} == {(path, 0)}
            for prompt, output in zip(prompts, outputs, strict=True):
                assert_is_greedy_reply(model, prompt, output)
        cluster.wait_until_clean()
        assert all(rank.generated for rank in ranks_of(cluster))


def test_an_idle_rank_keeps_step_and_an_idle_worker_sleeps(cluster, qwen):
    before, prompt = ranks_of(cluster), random_tokens(40, 1)
    [output] = ask_together(cluster, [prompt], decode_worker="decode-0.dp1")
    assert_is_greedy_reply(qwen[1], prompt, output)
    assert (output.receipt.decode_worker, output.receipt.decode_dp_rank) == ("decode-0.dp1", 1)
    wait_for(
        lambda: (
            [x.steps - y.steps for x, y in zip(ranks_of(cluster), before, strict=True)] == [11, 11]
        )
    )
    time.sleep(0.3)
    idle, busy = ranks_of(cluster)
    assert (idle.steps, idle.generated) == (before[0].steps + 11, before[0].generated)
    assert busy.generated == before[1].generated + 10


def test_a_repeated_prefix_goes_to_the_rank_that_has_it(cluster):
    for topic, rank in enumerate([0, 1, 1, 0], 10):
        stem, pin = random_tokens(48, topic), f"dp{rank}"
        ask_together(cluster, [stem], decode_worker=f"decode-0.{pin}", prefill_worker="prefill-0")
        for pins in ({}, {"decode_worker": "decode-0"}):
            [output] = ask_together(cluster, [[*stem, 5, 6]], **pins)
            assert (output.receipt.decode_dp_rank, output.receipt.cached_tokens) == (rank, 48)


def test_each_rank_holds_only_its_share_of_the_experts(cluster):
    def held(rank):
        experts = cluster.engines[rank, 0].model.layers[0].mlp.experts
        return getattr(experts, "_own", experts)._experts.count

    assert [held(rank) for rank in ("decode-0.dp0", "decode-0.dp1", "prefill-0")] == [3, 4, 7]
    config = cluster.engines["prefill-0", 0].config
    parts = config.weights.module("model.layers.0"), config.model.moes[0]
    whole, own = read_experts(*parts), read_experts(*parts, Shard(1, 2))
    assert all(torch.equal(a.weight[3:], b.weight) for a, b in zip(whole, own, strict=True))


def test_each_experts_load_is_what_the_model_routes_to_it(cluster, qwen):
    def load():
        ranks = [rank.experts for rank in ranks_of(cluster)]
        return torch.cat([torch.tensor([x.tokens for x in each.layers]) for each in ranks], 1)

    def current():
        own = [cluster.engines[rank.id, 0].expert_load() for rank in ranks_of(cluster)]
        return [rank.experts for rank in ranks_of(cluster)] == own

    wait_for(current)
    before, prompt = load(), random_tokens(30, 2)
    ask_together(cluster, [prompt], max_tokens=1, decode_worker="decode-0.dp0")
    wait_for(current)
    logits = qwen[1](torch.tensor([prompt]), output_router_logits=True).router_logits
    wanted = [layer.topk(3).indices.flatten().bincount(minlength=7) for layer in logits]
    assert torch.equal(load() - before, torch.stack(wanted))

    metrics = urlopen(f"{cluster.http_url}/metrics").read().decode()
    [line] = [x for x in metrics.splitlines() if "expert_tokens" in x and 'expert="5"' in x]
    assert 'worker="decode-0.dp1"' in line and float(line.split()[-1]) == load()[:, 5].sum()
    console = Console(width=120)
    with cluster.client() as client, console.capture() as shown:
        console.print(status._render(client.cluster()))
    assert "decode-0: a layer's busiest rank gets 1." in shown.get()
    assert "waiting to have" not in shown.get()


def test_the_lever_refuses_self_drafting(cluster):
    with cluster.client() as client, pytest.raises(InvalidRequestError, match="expert-parallel"):
        client.levers(speculative="self")


def test_a_drain_waits_for_every_ranks_requests_and_then_ends_them_all(qwen):
    with DataParallelCluster(qwen[0], **SHARED, prefill=0) as cluster, cluster.client() as client:
        prompt, options = random_tokens(9), GREEDY | {"max_tokens": 150}
        stream = client.stream(prompt, decode_worker="decode-0.dp1", **options)
        first = next(iter(stream))
        cluster.workers["decode-0.dp0"].link.leave()
        *_, last = [first, *stream]
        assert (last.usage.generated_tokens, last.receipt.migrations) == (150, 0)
        assert [each.result(30) for each in cluster.serving.values()] == [None, None]


def test_one_ranks_failed_step_ends_every_rank(qwen):
    with DataParallelCluster(qwen[0], **SHARED, prefill=0) as cluster:
        engine = cluster.engines["decode-0.dp0", 0]
        engine.finish = lambda outputs: 1 / 0
        with cluster.client() as client, suppress(KvRelayError):
            client.generate([1, 2], decode_worker="decode-0.dp1", timeout=0.5, **GREEDY)
        errors = [cluster.serving[f"decode-0.dp{rank}"].exception(30) for rank in range(2)]
        cluster._serving.clear()
    assert all(isinstance(error, EngineLostError) for error in errors)
    assert "ZeroDivisionError" in str(errors[0]) and "rank 0 has ended" in str(errors[1])


@slow
def test_a_lone_rank_and_several_give_the_same_bits_under_deterministic(qwen):
    settings = SHARED | {"deterministic": True, "dtype": "bfloat16"}
    prompts = [random_tokens(length, length) for length in (21, 45, 70)]
    with DataParallelCluster(qwen[0], **settings) as cluster:
        alone = [ask_together(cluster, [each], cache_salt="a")[0] for each in prompts]
        remote = ask_together(cluster, prompts, prefill_worker="prefill-0")
    assert [x.choices[0].logprobs for x in alone] == [x.choices[0].logprobs for x in remote]
