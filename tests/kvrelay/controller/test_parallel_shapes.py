"""The flags of data and expert parallelism, and what the controller makes of them."""

import json

import pytest

from kvrelay.controller.preflight import ModelFiles, checked_context
from kvrelay.controller.resources import rank_resources
from relay_protocol.errors import SettingsError
from tests.kvrelay.test_config_vllm import settings
from tests.model_engine.models.cases import QWEN_MOE
from tests.model_engine.tiny import SHAPE


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-dp 4 -ep", "--prefill 0 --decode-dp 4"),
        ("-tp 2 -dp 4 -ep --prefill 1", "--prefill 1 --prefill-tp 2 --decode-tp 2 --decode-dp 4"),
        ("-dp 4 -ep --max-workers 6", "--prefill 0 --decode 4 --max-workers 6"),
        ("-dp 4 -ep --speculative self", "--prefill 0 --decode 4 --speculative self"),
        ("-dp 2 -ep --attach http://a:1", "--prefill 0 --decode 2 --attach http://a:1"),
        ("-dp 4 -ep --engine vllm", "--prefill 0 --decode 4 --engine vllm"),
    ],
)
def test_with_expert_parallelism_vllms_ranks_are_one_worker_where_they_can_be(theirs, ours):
    assert settings(f"m {theirs}") == settings(f"m {ours} --enable-expert-parallel")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--decode-dp 2 -ep --speculative self", "--speculative self cannot go with --enable-exp"),
        ("--prefill-dp 2 -ep --two-phase-prefill", "--two-phase-prefill cannot go with"),
        ("--decode-dp 2 --engine vllm", "--decode-dp cannot go with --engine vllm"),
        ("--decode-dp 0", "--decode-dp cannot be '0'"),
    ],
)
def test_what_such_ranks_cannot_do_is_refused_by_name(flags, cause):
    with pytest.raises(SettingsError, match=cause):
        settings(f"m {flags}")


def test_ranks_may_share_a_gpu_only_if_they_share_no_experts():
    assert rank_resources(settings("m --prefill 0 --decode-dp 4"), 8, 2).gpu_share == 0.5
    with pytest.raises(SettingsError, match="with expert parallelism each rank needs its own GPU"):
        rank_resources(settings("m --prefill 0 --decode-dp 4 -ep"), 8, 2)


@pytest.mark.parametrize(
    ("family", "ranks", "has_effect"),
    [("qwen3_moe", 7, True), ("qwen3_moe", 8, False), ("qwen3_moe", 1, False), ("qwen3", 2, False)],
)
def test_the_flag_warns_and_is_dropped_where_it_has_no_effect(
    tmp_path, caplog, family, ranks, has_effect
):
    config = SHAPE | {"model_type": family} | (QWEN_MOE if "moe" in family else {})
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert checked_context(settings(f"m --decode-dp {ranks} -ep"), tmp_path) == 512
    assert ("--enable-expert-parallel has no effect" not in caplog.text) == has_effect
    given = settings(f"m --decode-dp {ranks} -ep --load-format dummy")
    settled = ModelFiles(given, tmp_path).settle_expert_parallel(given)
    assert settled.model.enable_expert_parallel == has_effect
