"""Runs the start commands of machines.yaml on three hosts, deals faults, and rolls out a model.

unshare --net ... python -m tests.deploy.three_nodes MODEL_FOLDER ANSWER_AS_JSON NEW_MODEL_FOLDER
"""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config

from kvrelay import Client, KvRelayError
from tests.cluster.rig import Rig, tokens, wait_for_start
from tests.deploy.hosts import Host, make_bridge
from tests.support.waiting import wait_for

DEPLOY = Path(__file__).parents[2] / "deploy"
KEY = "a-key"
ENVIRONMENT = {
    "RAY_HEAD_IP": "10.0.0.1",
    "RAY_OVERRIDE_RESOURCES": '{"CPU": 1, "TPU": 0}',  # room for one worker
    "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(2**27),
    "RAY_health_check_timeout_ms": "2000",  # so a machine is given up in about 20 s
}


def settings_for(model):
    cluster = {"prefill": 1, "decode": 2, "disagg": "always", "kv_blocks": 128, "routers": 3}
    return cluster | {"model": model, "dtype": "float32", "device": "cpu", "worker_timeout": 3}


def install(host, model):
    """What `ray up` would have copied and installed. Its autoscaler gets no machines to start."""
    shutil.copytree(DEPLOY, host.files / "kvrelay/deploy")
    (host.files / "kvrelay-venv").symlink_to(sys.prefix)
    (host.files / ".ray").mkdir(0o700)
    launcher = yaml.safe_load((DEPLOY / "machines.yaml").read_text())
    alone = launcher | {"file_mounts": {}, "provider": launcher["provider"] | {"worker_ips": []}}
    for name, text in {
        ".bashrc": ". ~/kvrelay/deploy/env.sh\n",
        ".kvrelay-api-key": KEY + "\n",
        ".ray/auth_token": "ab" * 32,
        "kvrelay/deploy/kvrelay.yaml": yaml.dump(settings_for(model)),
        "ray_bootstrap_config.yaml": yaml.dump(prepare_config(alone)),
    }.items():
        (host.files / name).write_text(text)
    return launcher


def launch(hosts, model):
    head, *others = hosts
    launcher, *_ = [install(host, model) for host in hosts]
    *start_ray, serve = launcher["head_start_ray_commands"]
    head.run(" && ".join(start_ray))
    with ThreadPoolExecutor(3) as threads:
        serving = threads.submit(head.run, serve)
        list(
            threads.map(lambda h: h.run(" && ".join(launcher["worker_start_ray_commands"])), others)
        )
        serving.result()


def check_serving(head, rig, answer):
    view = json.loads(head.run("kvrelay status --json", stdout=subprocess.PIPE).stdout)
    assert len({worker["machine"]["address"] for worker in view["workers"]}) == 3
    assert len({router["address"] for router in view["routers"]}) == 3
    for name in "decode-0", "decode-1":
        wait_for(lambda: len(rig.worker("prefill-0").links) == 2)
        output = rig.generate(tokens(50), len(answer), decode_worker=name)
        assert (output.token_ids, output.receipt.transport) == (answer, "tcp")
        assert (output.receipt.path, output.receipt.migrations) == ("remote", 0)
    with Client(rig.client.address) as stranger, pytest.raises(KvRelayError, match="key"):
        stranger.cluster()


def carry_on(*loads):
    for outputs, served in [(each, len(each)) for each in loads]:
        wait_for(lambda: len(outputs) > served + 12, timeout=120)  # noqa: B023


@contextlib.contextmanager
def load_through(*hosts):
    """Each host gets a client that starts on its router, and may move to the others."""
    addresses = [f"{host.address}:50051" for host in hosts]
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Client(addresses, KEY)) for _ in hosts]
        for index, client in enumerate(clients):
            client._routers.current = index
        yield [stack.enter_context(Rig(None, each, "tcp").load(users=2)) for each in clients]


def check_killed_processes(hosts, rig):
    """The starter goes first, and the controller goes together with a router."""
    head, before = hosts[0], rig.client.cluster()
    starter, _ = json.loads((head.files / ".local/state/kvrelay/cluster.json").read_text())["pid"]
    victim = before.routers[1]
    [its_host] = [host for host in hosts if host.address == victim.address]
    with rig.load(users=2) as steady, load_through(its_host, head) as moving:
        head.run(f"kill -9 {starter}")
        carry_on(steady, *moving)
        head.run(f"kill -9 {before.controller.pid}")
        its_host.run(f"kill -9 {victim.pid}")
        wait_for_start(lambda: sum(x.restarts for x in rig.client.cluster().routers))
        carry_on(steady, *moving)
    after = rig.client.cluster()
    assert after.controller.restarts == 1
    assert [w.incarnation for w in after.workers] == [w.incarnation for w in before.workers]
    again = head.run("kvrelay serve ~ --detach", check=False, stderr=subprocess.PIPE)
    assert again.returncode == 1 and "kvrelay down" in again.stderr


def check_faults(hosts, rig, model):
    others = {host.address: host for host in hosts[1:]}
    away = [w for w in rig.client.cluster().workers if w.machine.address in others]
    killed, cut = away  # prefill comes first, so the second is a decode worker

    doomed = others[killed.machine.address]
    with rig.load() as outputs, load_through(doomed, hosts[0]) as moving:
        carry_on(outputs)
        others[cut.machine.address].set_link("down")
        wait_for(lambda: rig.worker(cut.id).state == "lost")
        others[cut.machine.address].set_link("up")
        wait_for_start(lambda: rig.worker(cut.id).state == "ready")
        carry_on(outputs, *moving)
        doomed.power_off()
        wait_for(lambda: rig.worker(killed.id).state == "lost")
        carry_on(outputs, *moving)
    assert any(output.receipt.migrations for output in outputs)
    spare = Host(4, hosts[0].files.parent, ENVIRONMENT)
    hosts.append(spare)
    spare.run(" && ".join(install(spare, model)["worker_start_ray_commands"]))
    hosts[0].run(f"kvrelay drain {cut.id}")  # its process is ended, and seen to end, from afar
    rig.wait_for_replacement(killed)
    wait_for_start(lambda: doomed.address not in router_addresses(rig))
    wait_for_start(lambda: len(router_addresses(rig)) == 3)
    rig.settle()


def router_addresses(rig):
    return [router.address for router in rig.client.cluster().routers]


def check_rollout(head, rig, new):
    """No host has room for a second worker, so they are replaced one at a time."""
    [old], stop = rig.client.cluster().models, threading.Event()

    def user():
        outputs = []
        while not stop.wait(0.05):
            outputs.append(rig.generate(tokens(30), 16))
            pause()
        return outputs

    with rig.pacing() as pause, ThreadPoolExecutor(2) as threads:
        users = [threads.submit(user) for _ in range(2)]
        try:
            said = head.run(f"kvrelay rollout {new}", stderr=subprocess.PIPE).stderr
        finally:
            stop.set()
    outputs = [output for each in users for output in each.result()]
    print(f"{said}{len(outputs)} requests ran meanwhile, and none failed.")
    [model] = (view := rig.client.cluster()).models
    assert said.count("Making room") == 2 and model.source == new and len(view.workers) == 3
    answers = {(output.receipt.revision, *output.token_ids) for output in outputs}
    assert sorted(revision for revision, *_ in answers) == sorted([old.revision, model.revision])


def main(model, answer, new):
    make_bridge()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short, for Ray's sockets
        hosts = [Host(number, Path(folder), ENVIRONMENT) for number in (1, 2, 3)]
        try:
            launch(hosts, model)
            with Client("10.0.0.1:50051", KEY) as client:
                rig = Rig(None, client, "tcp")
                check_serving(hosts[0], rig, json.loads(answer))
                check_killed_processes(hosts, rig)
                check_faults(hosts, rig, model)
                check_rollout(hosts[0], rig, new)
            hosts[0].run("kvrelay down && ! kvrelay status")
            for host in (each for each in hosts if each.is_on):
                wait_for(lambda: not host.has_process("ray::(Rank|Router|Controller)"))  # noqa: B023
        finally:
            logs = ".local/state/kvrelay/serve.log ray/session_latest/logs/worker-*.err"
            hosts[0].run(f"cat {logs}", check=False)
            for host in hosts:
                host.power_off()


if __name__ == "__main__":
    main(*sys.argv[1:])
