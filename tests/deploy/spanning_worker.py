"""Serves a mixture of experts with a decode worker whose two ranks are on two hosts.

unshare --net ... python -m tests.deploy.spanning_worker MODEL_FOLDER ANSWER_AS_JSON
"""

import json
import sys
import tempfile
from pathlib import Path

from kvrelay import Client
from tests.cluster.rig import Rig, tokens
from tests.deploy.hosts import Host, make_bridge
from tests.support.waiting import wait_for

RANKS = "decode-0.dp0", "decode-0.dp1"
ENVIRONMENT = {
    "PATH": f"{sys.prefix}/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "PYTHONPATH": str(Path(__file__).parents[2]),
    "RAY_AUTH_MODE": "disabled",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",
    "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(2**27),
    "KVRELAY_API_KEY": "a-key",
}
FLAGS = (
    "--prefill-tp 2 --decode-dp 2 --enable-expert-parallel --dtype float32 --device cpu --threads 1"
    " --kv-blocks 128 --disagg isl-bounding --bypass-ratio 2 --address auto --detach --host 0.0.0.0"
)


def launch(head, other, model):
    """The prefill worker leaves each host one core."""
    (head.files / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    resources = """--resources '{"TPU": 0}'"""
    head.run(f"ray start --head --include-dashboard=false --num-cpus 3 {resources}")
    other.run(f"ray start --address {head.address}:6379 --num-cpus 1 {resources}")
    head.run(f"kvrelay serve {model} {FLAGS}")


def check_answers(rig, answer):
    """While one rank answers, the other has nothing to do but serve its experts."""
    for rank, name in enumerate(RANKS):
        for path, pins in {"local": {}, "remote": {"prefill_worker": "prefill-0"}}.items():
            output = rig.generate(tokens(50), len(answer), decode_worker=name, **pins)
            receipt = output.receipt
            assert output.token_ids == answer
            assert (receipt.path, receipt.decode_dp_rank, receipt.migrations) == (path, rank, 0)


def check_killed_rank(hosts, rig, answer):
    """The stream is on the rank that survives, and must move all the same."""
    survivor, victim = map(rig.worker, RANKS)
    wanted = rig.generate(tokens(50), 120, ignore_eos=True).token_ids
    stream = iter(rig.stream(tokens(50), 120, decode_worker=survivor.id, ignore_eos=True))
    deltas = [next(stream)]
    hosts[victim.machine.address].run(f"kill -9 {victim.pid}")
    deltas += stream
    assert [token for delta in deltas for token in delta.token_ids] == wanted
    assert wanted[: len(answer)] == answer and deltas[-1].receipt.migrations == 1
    for old in (survivor, victim):
        rig.wait_for_replacement(old)
        hosts[old.machine.address].run(f"! kill -0 {old.pid} 2>/dev/null")
    rig.settle()


def main(model, answer):
    make_bridge()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short, for Ray's sockets
        head, other = (Host(number, Path(folder), ENVIRONMENT) for number in (1, 2))
        hosts = {host.address: host for host in (head, other)}
        try:
            launch(head, other, model)
            with Client(f"{head.address}:50051", "a-key") as client:
                rig = Rig(None, client, "tcp")
                assert {rig.worker(name).machine.address for name in RANKS} == hosts.keys()
                check_answers(rig, json.loads(answer))
                check_killed_rank(hosts, rig, json.loads(answer))
                check_answers(rig, json.loads(answer))
            head.run("kvrelay down")
            wait_for(lambda: not any(x.has_process("ray::Rank") for x in hosts.values()))
        finally:
            head.run("cat .local/state/kvrelay/serve.log", check=False)
            for host in hosts.values():
                host.power_off()


if __name__ == "__main__":
    main(*sys.argv[1:])
