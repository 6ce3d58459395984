"""Real processes: routers and a controller that die, and models and keys that change under load."""

import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from kvrelay import Client, ForbiddenError, InvalidRequestError, KvRelayError, NotFoundError
from kvrelay.cli.main import main
from tests.cluster.rig import rigged, tokens, wait_for_start
from tests.model_engine.tiny import copy_of, generate, load
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

KEYS = "version: 1\nkeys:\n  - {name: team, key: team-key, role: infer}\n"


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    (path := tmp_path_factory.mktemp("keys") / "keys.yaml").write_text(KEYS)
    return path


@pytest.fixture(scope="module")
def rig(tiny_model, keys):
    settings = {"routers": 2, "api_key": "own", "api_keys": str(keys), "served_model_name": "it"}
    with rigged("cma", model=tiny_model, kv_blocks=256, **settings) as running:
        yield running


def command(rig, *words):
    port = rig.deployment.grpc_address.rpartition(":")[2]
    return main([*map(str, words), "--grpc-port", port, "--api-key", "own"])


def restarts(rig):
    return sum(router.restarts for router in rig.client.cluster().routers)


def test_no_request_fails_when_a_router_or_the_controller_is_killed(rig):
    rig.client.levers(itl_target=77)
    before = rig.client.cluster()
    with rig.load() as outputs:
        for killed, router in enumerate(before.routers, 1):
            os.kill(router.pid, signal.SIGKILL)
            if killed == 1:
                os.kill(before.controller.pid, signal.SIGKILL)
            wait_for_start(lambda killed=killed: restarts(rig) == killed)
        served = len(outputs)
        wait_for(lambda: len(outputs) > served + 8)
    assert "router_lost" in {output.receipt.reason for output in outputs}
    after = rig.client.cluster()
    assert [w.incarnation for w in after.workers] == [w.incarnation for w in before.workers]
    assert (after.controller.restarts, after.levers.itl_target) == (1, 77)
    rig.wait_for_replacement(rig.signal("prefill-0", signal.SIGKILL))  # one that was adopted
    rig.settle()


def test_keys_follow_their_file_and_outlast_a_bad_one(rig, keys):
    def answers(key):
        with Client(rig.deployment.grpc_address, key) as client:
            try:
                return bool(client.generate([5], max_tokens=1))
            except KvRelayError:
                return False

    keys.write_text(KEYS.replace("infer", "boss"))
    [warning] = wait_for(lambda: rig.client.cluster().warnings)
    assert "line 3: role must be" in warning and answers("team-key")
    keys.write_text(KEYS.replace("team-key", "new-key"))
    wait_for(lambda: answers("new-key") and not answers("team-key"))
    with Client(rig.deployment.grpc_address, "new-key") as client, pytest.raises(ForbiddenError):
        client.drain()


def test_a_model_is_added_and_removed_while_another_serves(rig, tiny_model, tmp_path, capsys):
    other = copy_of(tiny_model, tmp_path / "other", lambda w: w["model.norm.weight"].neg_())
    flags = "--served-model-name b --aliases c --prefill 0 --dtype float32 --kv-blocks 64"
    with rig.load(model="it"):
        assert command(rig, "models", "add", other, *flags.split(), "--json") == 0
        assert [model["name"] for model in json.loads(capsys.readouterr().out)] == ["it", "b"]
        output = rig.generate(tokens(20), 8, model="c")
        assert (output.token_ids, output.receipt.model) == (
            generate(load(other), tokens(20), 8),
            "b",
        )
        [worker] = [each for each in rig.client.cluster().workers if each.model == "b"]
        assert command(rig, "status") == command(rig, "levers", "--model", "b", "--watchdog") == 0
        assert "b: ready" in capsys.readouterr().out and not rig.client.levers().watchdog
        with pytest.raises(InvalidRequestError, match="name a model: it, b"):
            rig.client.scale(decode=2)
        with pytest.raises(InvalidRequestError, match="another model is named 'c'"):
            rig.client.add_model(other, served_model_name="c")
        next(stream := rig.stream(tokens(20), 600, model="b", ignore_eos=True))
        assert command(rig, "models", "remove", "b") == 0
        assert list(stream)[-1].finish_reason == "max_tokens" and not psutil.pid_exists(worker.pid)
    with pytest.raises(NotFoundError, match="ask for 'it'"):
        rig.generate(tokens(20), 1, model="b")
    with pytest.raises(InvalidRequestError, match="the only model"):
        rig.client.remove_model("it")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda weights: weights.pop("model.norm.weight"), "did not start: .*model.norm.weight"),
        (lambda weights: weights["model.norm.weight"].fill_(torch.nan), "are not numbers"),
    ],
    ids=["a missing tensor", "NaN"],
)
def test_a_rollout_to_broken_weights_changes_nothing(rig, tiny_model, tmp_path, damage, cause):
    before = rig.client.cluster()
    with rig.load(), pytest.raises(InvalidRequestError, match=f"old revision serves on: .*{cause}"):
        rig.client.rollout(copy_of(tiny_model, tmp_path / "broken", damage))
    rig.settle()
    after = rig.client.cluster()
    assert after.models == before.models
    assert [w.incarnation for w in after.workers] == [w.incarnation for w in before.workers]


def test_a_rollout_fails_no_request_and_outlives_its_controller(rig, tiny_model, tmp_path):
    new = copy_of(tiny_model, tmp_path / "new", lambda weights: weights["model.norm.weight"].neg_())
    before, stop = rig.client.cluster(), threading.Event()

    def user():
        outputs = []
        while not stop.is_set() or len(outputs) < 2:
            outputs.append(rig.generate(tokens(30), 40))
            pause()
        return [*outputs, rig.generate(tokens(30), 40)]

    def kill_controller_once(step):
        if step.startswith("Starting new workers"):
            time.sleep(0.5)  # Their actors then exist, and have yet to run.
            os.kill(before.controller.pid, signal.SIGTERM)

    with rig.pacing() as pause, ThreadPoolExecutor(3) as threads:
        users = [threads.submit(user) for _ in range(3)]
        try:
            rig.client.rollout(new, progress=kill_controller_once)
        finally:
            stop.set()
    [model] = (after := rig.client.cluster()).models
    answers = {x.receipt.revision: set() for each in users for x in each.result()}
    for output in (x for each in users for x in each.result()):
        answers[output.receipt.revision].add(tuple(output.token_ids))
    assert answers == {
        before.models[0].revision: {tuple(generate(load(tiny_model), tokens(30), 40))},
        model.revision: {tuple(generate(load(new), tokens(30), 40))},
    }
    assert (model.name, model.source, after.levers) == ("it", str(new), before.levers)
    assert [w.id for w in after.workers] == ["prefill-0", "decode-0"]
    assert not any(psutil.pid_exists(worker.pid) for worker in before.workers)
