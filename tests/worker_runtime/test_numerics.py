"""Quantized weights, 8-bit KV and --deterministic, through a real router, workers and NIXL."""

import random
import shutil
import signal
from functools import partial
from pathlib import Path

import psutil
import pytest

from kvrelay import SettingsError
from kvrelay.client.outputs import joined
from kvrelay.config import make_settings
from tests.cluster import tampering
from tests.cluster.rig import REMOTE, rigged, tokens
from tests.model_engine.models.cases import write_case
from tests.model_engine.tiny import random_tokens
from tests.support.models import model_path
from tests.worker_runtime.test_model_features import serve
from tests.worker_runtime.test_models import PATHS, VOCAB, cut_link_in_mid_reply

SAMPLED = {"max_tokens": 24, "temperature": 1, "top_k": 3, "seed": 1, "logprobs": 2}
SAMPLED |= {"ignore_eos": True}


def bits(output):
    return output.token_ids, [(x.logprob, x.top) for x in output.choices[0].logprobs]


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("qwen3", {"quantization": "int8", "kv_cache_dtype": "fp8"}),
        pytest.param("gpt-oss", {"quantization": "int4"}, marks=pytest.mark.slow),
        pytest.param("deepseek", {"kv_cache_dtype": "int8"}, marks=pytest.mark.slow),
        pytest.param("qwen3-next", {}, marks=pytest.mark.slow),
        pytest.param("granite 4", {"quantization": "fp8"}, marks=pytest.mark.slow),
    ],
)
def test_no_path_batch_cache_draft_or_failover_changes_a_bit(tmp_path, case, options):
    write_case(tmp_path, case, vocab_size=VOCAB)
    options = options | {"dtype": "bfloat16", "deterministic": True, "decode": 2}
    rng = random.Random(case)
    prompts = [random_tokens(rng.randrange(20, 120), seed) for seed in range(4)]
    with serve(tmp_path, **options) as cluster, cluster.client() as client:
        alone = [bits(client.generate(prompt, **SAMPLED)) for prompt in prompts]
        assert cluster.view().deterministic

    options |= {"speculative": "self", "adaptive_drafts": False, "overlap": True}
    options |= {"max_prefill_tokens": 21, "kv_blocks": 12, "swap_host_mib": 8}
    with serve(tmp_path, **options) as cluster, cluster.client() as client:
        for path, pins in PATHS.items():
            for _ in "cold", "warm":
                asked = SAMPLED | pins | {"cache_salt": path, "decode_worker": "decode-1"}
                assert list(map(bits, client.generate_batch(prompts, **asked))) == alone
        decode = cluster.view().workers[2]
        assert decode.accepted and decode.restored and cluster.view().workers[0].sent_bytes

    with serve(tmp_path, **options | {"speculative": "off"}) as cluster, cluster.client() as client:
        cut_link_in_mid_reply(cluster.workers["decode-0"], len(prompts[0]) + 9)
        moved = joined(list(client.stream(prompts[0], decode_worker="decode-0", **SAMPLED)))
        assert moved.receipt.migrations == 1 and bits(moved) == alone[0]


@pytest.mark.slow
def test_on_ray_workers_of_two_sizes_agree_on_kv_scales_and_a_new_one_joins_them(tmp_path):
    write_case(tmp_path, "llama", vocab_size=VOCAB, intermediate_size=256, head_dim=64)
    shutil.copy(model_path() / "tokenizer.json", tmp_path)
    options = {"prefill_tp": 2, "kv_cache_dtype": "int8", "quantization": "int8"}
    with rigged("cma", model=str(tmp_path), kv_blocks=32, **options) as rig:
        rig.wait_for_replacement(rig.signal("decode-0", signal.SIGKILL))
        rig.settle()
        local, remote = (rig.generate(tokens(70), 8, **pins) for pins in ({}, REMOTE))
        assert remote.receipt.path == "remote" and remote.token_ids == local.token_ids
        assert rig.worker("prefill-0").sent_bytes == 5 * 16 * (2 * 2 * 2 * 64)
        assert rig.client.cluster().dtype == "int8"


def weight_files(pid):
    """The memory files that a process has mapped, with the bytes that it has touched in each."""
    maps = psutil.Process(pid).memory_maps()
    return {x.path: x.rss for x in maps if "memfd:kvrelay" in x.path and "cores" not in x.path}


@pytest.mark.slow
def test_on_ray_a_trained_model_keeps_its_bits_through_a_kill_with_one_copy_of_its_weights():
    options = {"dtype": "bfloat16", "deterministic": True, "kv_cache_dtype": "fp8", "decode": 2}
    with rigged("cma", model=str(model_path()), kv_blocks=64, **options) as rig:
        ask = partial(rig.stream, tokens(70), 24, temperature=1, seed=5, logprobs=2)
        local = joined(list(ask(decode_worker="decode-1")))
        rig.inside("decode-0", partial(tampering.pause_steps, after=10))
        stream = ask(decode_worker="decode-0", **REMOTE)
        first = next(stream)
        rig.inside("decode-0", tampering.wait_until_holding)

        pids = [worker.pid for worker in rig.client.cluster().workers]
        mapped = [weight_files(pid) for pid in pids]
        assert all(list(each) == list(mapped[0]) and sum(each.values()) > 260e6 for each in mapped)
        lines = [x for pid in pids for x in Path(f"/proc/{pid}/maps").read_text().splitlines()]
        assert len({line.split()[4] for line in lines if next(iter(mapped[0])) in line}) == 1

        rig.signal("decode-0", signal.SIGKILL)
        moved = joined([first, *stream])
    assert moved.receipt.migrations == 1 and bits(moved) == bits(local)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"deterministic": True, "prefill_tp": 2}, "--prefill-tp and --decode-tp to be equal"),
        ({"deterministic": True, "attach": "http://localhost:1", "decode": 1}, "with --attach"),
        ({"quantization": "int8", "engine": "vllm"}, "--quantization cannot go with --engine vllm"),
        ({"kv_cache_dtype": "fp8", "engine": "simulated"}, "cannot go with --engine simulated"),
    ],
)
def test_pairs_that_cannot_work_are_refused_by_name(options, message):
    with pytest.raises(SettingsError, match=message):
        make_settings({"model": "m"} | options)
