"""Conversations, choices, drafts and preemption on real models with windows, latents and states."""

import shutil
import signal
from functools import partial

import pytest

from kvrelay.client.outputs import joined
from tests.cluster import tampering
from tests.cluster.rig import rigged
from tests.model_engine.models.cases import write_case
from tests.model_engine.tiny import random_tokens
from tests.support.models import model_path
from tests.support.threaded import ThreadedCluster, real_engine
from tests.worker_runtime.test_models import GREEDY, PATHS, SETTINGS, VOCAB, assert_is_greedy_reply

SAMPLED = {"max_tokens": 40, "temperature": 1, "top_k": 2, "seed": 1, "n": 2, "ignore_eos": True}


def serve(folder, **settings):
    def engine(path, worker_settings):
        return real_engine(path if path.is_relative_to(folder) else folder, worker_settings)

    return ThreadedCluster(engine, **SETTINGS | settings)


@pytest.mark.parametrize("case", ["qwen3.5", "granite 4"])
def test_a_hybrids_second_turn_recomputes_under_a_block_of_the_first(tmp_path, case):
    model, prompt = write_case(tmp_path, case, vocab_size=VOCAB), random_tokens(70)
    with serve(tmp_path) as cluster, cluster.client() as client:
        first = client.generate(prompt, **GREEDY | PATHS["remote"] | {"max_tokens": 37})
        prompt += first.token_ids + random_tokens(9, seed=1)
        second = client.generate(prompt, **GREEDY)
        cluster.wait_until_clean()
        assert cluster.view().workers[1].states.cached
    assert second.receipt.cached_tokens == 96
    assert_is_greedy_reply(model, prompt, second)


def test_at_ten_times_the_window_only_the_window_and_a_block_are_sent(tmp_path):
    """One layer is full, and two have a window of two blocks."""
    model = write_case(tmp_path, "gemma", vocab_size=VOCAB, sliding_window=32)
    with serve(tmp_path) as cluster, cluster.client() as client:
        output = client.generate(prompt := random_tokens(325), **GREEDY | PATHS["remote"])
        cluster.wait_until_clean()
        layer_block = cluster.workers["decode-0"].hello.format.block_bytes
        assert layer_block == 2 * 2 * 16 * 32 * 4
        assert cluster.view().workers[0].sent_bytes == (21 + 2 * 3) * layer_block
    assert_is_greedy_reply(model, prompt, output)


FEATURES = {
    "self-drafts": {"speculative": "self", "adaptive_drafts": False, "overlap": True},
    "a draft model": {"speculative": "draft", "adaptive_drafts": False},
    "preemption": {"kv_blocks": 8, "state_slots": 6, "swap_host_mib": 8, "overlap": True},
    "two phases": {"two_phase_prefill": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gemma", "mistral", "deepseek", "qwen3-next", "granite 4"])
def test_no_feature_changes_a_token(tmp_path, case):
    # With five layers, a self-draft skips one, and some of its drafts are wrong.
    layers = {"num_hidden_layers": 5}
    if case not in ("mistral", "deepseek"):
        other = "sliding_attention" if case == "gemma" else "linear_attention"
        layers["layer_types"] = [other, "full_attention", other, other, other]
    write_case(tmp_path, case, vocab_size=VOCAB, **layers)
    write_case(tmp_path / "draft", case, vocab_size=VOCAB, **layers)
    prompts = [random_tokens(length, length) for length in (70, 33, 48)]

    def answers(**settings):
        with serve(tmp_path, **settings) as cluster, cluster.client() as client:
            outputs = [client.generate(prompts[0], **SAMPLED)]
            for pins in PATHS.values():
                outputs += client.generate_batch(prompts, **SAMPLED | pins)
            cluster.wait_until_clean()
            decode = cluster.view().workers[1]
        return [[choice.token_ids for choice in output.choices] for output in outputs], decode

    wanted, _ = answers()
    for feature, settings in FEATURES.items():
        if feature == "a draft model":
            settings = settings | {"draft_model": str(tmp_path / "draft")}
        found, decode = answers(**settings)
        assert found == wanted, feature
        if feature == "self-drafts":
            assert 0 < decode.accepted < decode.drafted
        elif feature == "a draft model":
            assert decode.accepted > 0.9 * decode.drafted > 100
        elif feature == "preemption":
            assert decode.preemptions


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gemma", "deepseek", "qwen3.5 moe", "granite 4"])
def test_on_ray_a_remote_reply_survives_the_kill_of_its_worker(tmp_path, case):
    model, prompt = write_case(tmp_path, case, vocab_size=VOCAB), random_tokens(70)
    shutil.copy(model_path() / "tokenizer.json", tmp_path)
    with rigged("cma", model=str(tmp_path), decode=2, kv_blocks=32, disagg="always") as rig:
        rig.inside("decode-0", partial(tampering.pause_steps, after=10))
        stream = rig.stream(prompt, 30, decode_worker="decode-0", logprobs=0)
        first = next(stream)
        rig.inside("decode-0", tampering.wait_until_holding)
        rig.signal("decode-0", signal.SIGKILL)
        output = joined([first, *stream])
    assert (output.receipt.decode_worker, output.receipt.migrations) == ("decode-1", 1)
    assert_is_greedy_reply(model, prompt, output)
