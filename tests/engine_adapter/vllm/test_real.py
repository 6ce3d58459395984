"""What no recording can show. These tests run only if KVRELAY_TEST_VLLM_PYTHON is set."""

import contextlib
import json
import random
import shutil
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

import kvrelay
from kvrelay.client.outputs import joined
from tests.cluster.serve_process import FREE_PORTS, serving, survivors
from tests.cluster.test_serve_command import is_loopback
from tests.engine_adapter.vllm.rig import REAL_PYTHON, REMOTE, needs_real_vllm, vllm_rig
from tests.model_engine.tiny import write_model
from tests.support.models import model_path
from tests.support.reference import greedy, prompt
from tests.support.waiting import wait_for, wait_until_clean

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500), needs_real_vllm]

FLAGS = "--engine", "vllm", "--engine-python", REAL_PYTHON, "--dtype", "float32", "--enforce-eager"


@pytest.fixture(scope="class")
def running():
    with vllm_rig(REAL_PYTHON) as rig:
        yield rig


class TestOneCluster:
    @pytest.fixture
    def rig(self, running):
        yield running
        running.settle()

    def test_a_hundred_cancels_leak_no_block_and_disturb_no_other_request(self, rig):
        """A cancel lands in the queue, in prefill, in the handoff or in decode."""

        def cancel(seed):
            rng = random.Random(seed)
            options = {"cache_salt": str(seed), "ignore_eos": True} | (REMOTE if seed % 4 else {})
            tokens = prompt(rng.randrange(5, 90))
            with ThreadPoolExecutor(1) as thread:
                reply = thread.submit(rig.generate, tokens, 400, request_id=str(seed), **options)
                time.sleep(rng.uniform(0, 1.3) ** 3)
                wait_for(lambda: rig.client.abort(str(seed)) or reply.done(), "the abort")
                assert reply.result().finish_reason == "cancelled"
                return bool(reply.result().token_ids)

        def bystander(topic):
            return rig.generate(prompt(50, topic), 12, **REMOTE).token_ids

        wanted = [greedy(prompt(50, topic), 12) for topic in range(6)]
        with ThreadPoolExecutor(4) as cancels, ThreadPoolExecutor(1) as others:
            replies = others.map(bystander, range(6))
            had_tokens = set(cancels.map(cancel, range(100)))
            assert list(replies) == wanted and had_tokens == {False, True}
        time.sleep(4)  # The blocks in use are vLLM's own figure, which is read every few seconds.
        wait_until_clean(rig.client.cluster)
        assert not any(worker.restarts for worker in rig.client.cluster().workers)

    @pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
    def test_a_stream_outlives_the_engine_core_behind_a_live_api_server(self, rig, number):
        tokens, wanted = prompt(20, 3), greedy(prompt(20, 3), 60)
        processes = rig.engine_processes("decode-0")
        stream = rig.stream(tokens, 60, decode_worker="decode-0", **REMOTE)
        first = next(stream)
        next(each for each in processes if "Engine" in each.name()).send_signal(number)
        output = joined([first, *stream])
        assert output.token_ids == wanted
        assert (output.receipt.decode_worker, output.receipt.migrations) == ("decode-1", 1)
        wait_for(lambda: not survivors(processes), "the old engine to end", 200)

    def test_a_killed_adapter_leaves_no_engine(self, rig):
        processes = rig.engine_processes("prefill-0")
        psutil.Process(rig.worker("prefill-0").pid).kill()
        wait_for(lambda: not survivors(processes), "the old engine to end")
        assert rig.generate(prompt(40), 4).token_ids == greedy(prompt(40), 4)


def leftovers():
    return {*Path("/dev/shm").iterdir(), *Path(tempfile.gettempdir()).glob("kvrelay-vllm-*")}


def test_serve_listens_on_loopback_survives_chaos_and_leaves_nothing(tmp_path):
    before = leftovers()
    flags = *FLAGS, *FREE_PORTS, "--decode", "2", "--worker-timeout", "3"
    with serving(tmp_path, *flags) as serve:
        serve.wait_to_print("Ctrl-C stops it")
        sockets = (s for process in serve.process_tree() for s in process.net_connections())
        listening = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        assert listening and all(map(is_loopback, listening))
        assert "Every worker: vLLM" in serve.run("status").stdout
        serve.run("doctor")
        load = "--length-scale 0.05 --requests 12 --concurrency 2 --ttft-target 1000"
        report = json.loads(serve.run("bench", "--chaos", "2", "--json", *load.split()).stdout)
        processes = serve.process_tree()
    chaos = report["chaos"]
    assert report["requests"] == report["completed"] == chaos["compared"]
    assert (len(chaos["faults"]), chaos["wrong"], chaos["clean"]) == (2, 0, True)
    wait_for(lambda: not survivors(processes) and leftovers() <= before, leftovers)


def test_a_flag_that_vllm_refuses_ends_serve_with_vllms_own_words(tmp_path):
    with serving(tmp_path, *FLAGS, *FREE_PORTS, "--engine-args", "--no-such-flag") as serve:
        assert serve.process.wait(300) == 1
    assert "unrecognized arguments: --no-such-flag" in serve.printed.splitlines()[-1]
    assert "Traceback" not in serve.printed


def test_an_architecture_that_only_vllm_runs_is_served_on_both_paths(tmp_path):
    shape = {"hidden_size": 128, "num_attention_heads": 4, "head_dim": 32, "vocab_size": 49152}
    model = write_model(tmp_path, "starcoder2", **shape, bos_token_id=1, eos_token_id=2)
    for file in model_path().glob("tokenizer*"):
        shutil.copy(file, tmp_path)
    tokens = prompt(70)
    wanted = model.generate(torch.tensor([tokens]), max_new_tokens=8, do_sample=False)[0, 70:]
    with vllm_rig(REAL_PYTHON, tmp_path, decode=1, max_model_len=256) as rig:
        for path, pins in ("local", {}), ("remote", REMOTE):
            output = rig.generate(tokens, 8, cache_salt=path, **pins)
            assert (output.token_ids, output.receipt.path) == (wanted.tolist(), path)


def test_a_vllm_that_already_runs_can_be_attached_and_gives_logprobs():
    with vllm_rig(REAL_PYTHON, prefill=0, decode=1) as rig, contextlib.ExitStack() as stack:
        server = rig.engine_processes("decode-0")[0]
        words = server.cmdline()
        key = server.environ()["VLLM_API_KEY"]
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("KVRELAY_ATTACH_API_KEY", key)
        url = f"http://127.0.0.1:{words[words.index('--port') + 1]}"
        cluster = stack.enter_context(kvrelay.Cluster(model_path(), attach=url))
        client = stack.enter_context(cluster.client())
        [worker] = client.cluster().workers
        assert (worker.capabilities.engine, worker.blocks.total) == ("vLLM", 128)
        cold, warm = (
            client.generate(prompt(70), max_tokens=6, temperature=0, logprobs=1) for _ in range(2)
        )
    assert cold.token_ids == warm.token_ids == greedy(prompt(70), 6)
    assert (warm.receipt.cached_tokens, len(warm.choices[0].logprobs)) == (64, 6)
