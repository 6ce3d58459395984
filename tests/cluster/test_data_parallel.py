"""A worker of data-parallel ranks on a real Ray. Its ranks keep step, and run no model."""

import shutil
import signal

import pytest

from kvrelay.cli.commands import drain
from tests.cluster.rig import rigged, tokens
from tests.model_engine.models.cases import write_case
from tests.support.models import model_path
from tests.support.waiting import wait_for

RANKS = "decode-0.dp0", "decode-0.dp1"


@pytest.mark.slow
def test_it_is_replaced_whole_when_a_rank_freezes_and_when_it_is_drained(tmp_path):
    write_case(tmp_path, "qwen3 moe", vocab_size=49152)
    for file in model_path().glob("tokenizer*"):
        shutil.copy(file, tmp_path)
    shape = {"prefill": 0, "decode_dp": 2, "enable_expert_parallel": True, "worker_timeout": 2}
    with rigged("cma", model=str(tmp_path), engine="simulated", **shape) as rig:
        wanted, before = rig.generate(tokens(9), 200, seed=1), list(map(rig.worker, RANKS))
        stream = iter(rig.stream(tokens(9), 200, seed=1, decode_worker=RANKS[0]))
        deltas = [next(stream)]
        rig.signal(RANKS[1], signal.SIGSTOP)
        deltas += stream
        assert [token for delta in deltas for token in delta.token_ids] == wanted.token_ids
        assert deltas[-1].receipt.migrations == 1
        for old in before:
            rig.wait_for_replacement(old)

        drain._replace(rig.client, "decode-0")
        wait_for(lambda: [rig.worker(name).restarts for name in RANKS] == [2, 2])
        assert rig.generate(tokens(9), 200, seed=1).token_ids == wanted.token_ids
        rig.settle()
