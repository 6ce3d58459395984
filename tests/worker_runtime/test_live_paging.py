"""Sequences that are longer than the pool, on a real engine, router and NIXL."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from kvrelay.client.outputs import joined
from model_engine import offload
from model_engine.paging import attention
from relay_protocol.errors import InvalidRequestError, KvRelayError
from tests.model_engine.models.cases import write_case
from tests.model_engine.tiny import random_tokens
from tests.support.adapters import checked, write_adapter
from tests.support.drafters import MtpReference
from tests.support.ranked import DataParallelCluster
from tests.support.threaded import ThreadedCluster, real_engine
from tests.support.vision import TinyVlm, chat_with, picture

POOL, PROMPT = 13, 4 * 13 * 16 + 5
SETTINGS = {"dtype": "float32", "max_prefill_tokens": 64, "bypass_ratio": 2}
OPTIONS = {"max_tokens": 20, "temperature": 1, "seed": 5, "logprobs": 0, "ignore_eos": True}
PATHS = {"local": {}, "remote": {"prefill_worker": "prefill-0"}}
SHAPE = {"vocab_size": 49152, "max_position_embeddings": 2048}  # the router's tokenizer's
HOST, DISK = {"swap_host_mib": 16}, {"swap_disk_mib": 16}
slow = pytest.mark.slow


def serving(folder, **settings):
    return DataParallelCluster(folder, **SETTINGS | {"kv_blocks": POOL} | settings)


def answer(output):
    """The CPU's kernels add in one order, so even the logprobs' bits must be the same."""
    return [(choice.token_ids, choice.logprobs) for choice in output.choices]


def with_a_large_pool(folder, requests, **settings):
    with (
        serving(folder, **settings | {"kv_blocks": 256, "prefill": 0}) as large,
        large.client() as client,
    ):
        return [answer(client.generate(x, **OPTIONS | options)) for x, options in requests]


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(attention, "TILE_BYTES", 1)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its folder, a prompt of four times the pool, and a large pool's answer to that."""
    write_case(folder := tmp_path_factory.mktemp("paging"), "llama", **SHAPE)
    prompt = random_tokens(PROMPT)
    return folder, prompt, with_a_large_pool(folder, [(prompt, {})])[0]


@pytest.mark.parametrize(
    "swap",
    [
        pytest.param(HOST, id="host"),
        pytest.param(
            {"swap_host_mib": 1, "verify_transfers": True, "overlap": True} | DISK, id="both"
        ),
        pytest.param(DISK, id="disk", marks=slow),
    ],
)
def test_a_prompt_of_four_times_the_pool_gives_a_large_pools_bits_on_both_paths(llama, swap):
    folder, prompt, wanted = llama
    with serving(folder, **swap) as cluster, cluster.client() as client:
        for path, pins in PATHS.items():
            cold, warm = (client.generate(prompt, cache_salt=path, **OPTIONS, **pins) for _ in "12")
            assert answer(cold) == answer(warm) == wanted
            assert {(x.receipt.path, x.receipt.migrations) for x in (cold, warm)} == {(path, 0)}
            assert (cold.receipt.cached_tokens, warm.receipt.cached_tokens) == (0, PROMPT - 5)
            assert cold.receipt.blocks_transferred == (4 * POOL + 1 if pins else 0)
        cluster.wait_until_clean()


@slow
@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("gpt-oss", {}),
        ("deepseek", {"kv_cache_dtype": "int8"}),
        ("qwen3.5", {"deterministic": True, "dtype": "bfloat16"}),
        ("gemma", {"kv_cache_dtype": "fp8", "dtype": "bfloat16"}),
        ("qwen3 moe", {"prefill_tp": 2, "decode_tp": 2, "enable_expert_parallel": True}),
    ],
)
def test_every_kind_of_cache_is_paged_exactly(tmp_path, case, settings):
    write_case(tmp_path, case, **SHAPE)
    prompt = random_tokens(2 * PROMPT if case in ("gpt-oss", "gemma") else PROMPT)
    [wanted] = with_a_large_pool(tmp_path, [(prompt, {})], **settings)
    with (
        serving(tmp_path, swap_host_mib=1, **DISK, **settings) as cluster,
        cluster.client() as client,
    ):
        assert cluster.workers["decode-0"].hello.pages(len(prompt))
        for path, pins in PATHS.items():
            output = client.generate(prompt, cache_salt=path, **OPTIONS, **pins)
            assert answer(output) == wanted and output.receipt.migrations == 0
        cluster.wait_until_clean()


def test_replies_outgrow_the_pool_and_choices_share_pages_beside_short_requests(llama):
    folder, prompt, _ = llama
    requests = [(prompt[:200], {"max_tokens": 30}), (prompt[1:400], {"n": 2, "prompt_logprobs": 0})]
    requests += [(random_tokens(9, topic), {}) for topic in range(2)]
    with (
        serving(folder, prefill=0, speculative="ngram", **HOST) as cluster,
        cluster.client() as client,
    ):
        with ThreadPoolExecutor(len(requests)) as threads:
            outputs = [threads.submit(client.generate, x, **OPTIONS | o) for x, o in requests]
        cluster.wait_until_clean()
    assert [answer(each.result()) for each in outputs] == with_a_large_pool(folder, requests)


def test_a_damaged_disk_costs_a_recompute_and_a_full_one_a_clear_error(llama, monkeypatch):
    folder, prompt, wanted = llama
    with serving(folder, prefill=0, **DISK) as cluster, cluster.client() as client:
        engine = cluster.engines["decode-0", 0]

        def launch(step):
            if step.rows[0].start == PROMPT + 7:
                del engine.launch
                os.pwrite(engine.paging._store._file.fileno(), b"?" * 9, 300_000)
            return type(engine).launch(engine, step)

        engine.launch = launch
        output = joined(list(client.stream(prompt, **OPTIONS)))
        assert answer(output) == wanted and output.receipt.migrations == 1

        def no_space(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(offload.os, "pwrite", no_space)
        with pytest.raises(KvRelayError, match="on decode-0, the swap's disk is full or damaged"):
            client.generate(prompt, cache_salt="new", **OPTIONS)
        assert len(client.generate(prompt[:50], **OPTIONS).token_ids) == 20
        monkeypatch.undo()
        assert answer(client.generate(prompt, cache_salt="new", **OPTIONS)) == wanted
        cluster.wait_until_clean()


def test_the_swap_sets_the_context(llama):
    with serving(llama[0], prefill=0, swap_host_mib=1) as cluster, cluster.client() as client:
        context = 2**20 // cluster.workers["decode-0"].hello.format.block_bytes * 16
        assert cluster.view().max_context == context
        assert len(client.generate([1] * (context - 3), **OPTIONS).token_ids) == 3
        with pytest.raises(InvalidRequestError, match=f"maximum context length is {context}"):
            client.generate([1] * context, **OPTIONS)


@slow
def test_a_paged_sequence_keeps_its_adapter_beside_a_trained_drafters_streams(tmp_path):
    model = MtpReference(tmp_path, "glm", **SHAPE).model
    write_adapter(tmp_path / "adapter", model, target_modules=["q_proj", "o_proj"])
    adapter = checked(tmp_path / "adapter", tmp_path)
    requests = [(random_tokens(500), {"model": "adapter"}), (random_tokens(9), {"max_tokens": 60})]
    outputs = []
    for settings in {"kv_blocks": 256}, HOST | {"speculative": "mtp", "adaptive_drafts": False}:
        with serving(tmp_path, **settings) as cluster, cluster.client() as client:
            cluster.router.serve_adapters(adapter)
            with ThreadPoolExecutor(2) as threads:
                options = OPTIONS | PATHS["remote"]
                both = [threads.submit(client.generate, x, **options | o) for x, o in requests]
            outputs.append([answer(each.result()) for each in both])
            cluster.wait_until_clean()
            drafted = cluster.view().workers[-1].drafted
    assert outputs[0] == outputs[1] and drafted


@slow
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_images_are_paged_unless_their_tokens_attend_to_each_other(tmp_path, family):
    vlm, parts = TinyVlm(tmp_path, family), ("Look: " * 40, picture(1), "What is it? " * 20)
    settings = SETTINGS | HOST | {"kv_blocks": 8, "block_size": 8, "max_prefill_tokens": 16}
    with (
        ThreadedCluster(real_engine, path=vlm.folder, **settings) as cluster,
        cluster.client() as client,
    ):
        assert cluster.workers["decode-0"].hello.pages(vlm.inputs(*parts)["input_ids"].shape[1])
        ask = partial(client.generate, chat_with(*parts), max_tokens=8, temperature=0)
        if family == "gemma3":
            with pytest.raises(InvalidRequestError, match="this model's images cannot be paged"):
                ask()
        else:
            for path, pins in PATHS.items():
                assert ask(cache_salt=path, **pins).token_ids == vlm.greedy(*parts)[0]
