"""`kvrelay serve` as a user runs it: what it touches, what it costs, and how it ends."""

import ipaddress
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import kvrelay
from kvrelay.client.outputs import joined
from tests.cluster.serve_process import FREE_PORTS, KVRELAY, ServeProcess, serving, survivors
from tests.support.models import model_path
from tests.support.waiting import wait_for

SMALL = ["--engine", "simulated", "--prefill", "0", *FREE_PORTS]
ADDRESS = re.compile(r'inet_addr\("([^"]+)"\)|inet_pton\(AF_INET6, "([^"]+)"')
# A network of the test's own, with a default route that leads nowhere. Ray and UCX would take
# its address if they could, and whatever they sent would go no further.
ISOLATED = (
    "ip link set lo up && ip link add out type veth peer name nowhere"
    " && ip addr add 192.0.2.2/24 dev out && ip link set out up && ip link set nowhere up"
    ' && ip route add default via 192.0.2.1 && exec "$@"'
)


@pytest.mark.slow
def test_from_start_to_ctrl_c(tmp_path):
    (tmp_path / "kvrelay.yaml").write_text(
        "served-model-name: smol\ndecode: 5\ndisagg: isl-bounding\n"
    )
    for module in "router", "guided_decoding", "relay_protocol", "torch", "msgspec", "secrets":
        (tmp_path / f"{module}.py").write_text("raise SystemExit('a file of the user was run')")
    flags = "--config", "kvrelay.yaml", "--decode", "1", *FREE_PORTS
    with serving(tmp_path, *flags) as serve:
        serve.wait_to_print("Ctrl-C stops it")
        assert re.search("Context +8,192 tokens", serve.printed)
        assert "Warning" not in serve.printed
        pasted = re.search(r"curl .*\n.*", serve.printed)[0]
        reply = json.loads(subprocess.run(pasted, shell=True, capture_output=True).stdout)
        assert reply["choices"][0]["message"]["content"]
        assert (reply["model"], reply["kvrelay"]["path"]) == ("smol", "remote")

        turns = "What is the capital of France?\nAnd of Italy?\n"
        chat = serve.run("chat", "--temperature", "0", "--max-tokens", "16", input=turns)
        assert "Paris" in chat.stdout and "Rome" in chat.stdout
        assert "bypass_allowed" in chat.stderr.splitlines()[-1]
        status = json.loads(serve.run("status", "--json").stdout)
        assert [worker["id"] for worker in status["workers"]] == ["prefill-0", "decode-0"]
        assert "decode-0" in serve.run("status").stdout

        process_tree = serve.process_tree()
        assert {psutil.Process(w["pid"]).nice() for w in status["workers"]} == {os.nice(0)}
        pools = 2 * 2**29  # not yet touched, so not yet resident
        assert sum(process.memory_full_info().pss for process in process_tree) + pools < 4e9
        used = [sum(process.cpu_times()[:2]) for process in process_tree]
        time.sleep(5)
        assert (
            sum(sum(process.cpu_times()[:2]) for process in process_tree) - sum(used)
        ) / 5 < 0.15

        os.killpg(serve.process.pid, signal.SIGINT)
        assert serve.process.wait(60) == 0
        assert survivors(process_tree) == []
    assert "Traceback" not in serve.printed
    assert list((tmp_path / "home").iterdir()) == []


@pytest.mark.slow
def test_sigterm_during_the_start_leaves_no_process(tmp_path):
    with serving(tmp_path, "--engine", "simulated", *FREE_PORTS) as serve:
        serve.wait_to_print("Starting the router")
        process_tree = serve.process_tree()
        serve.process.terminate()
        assert serve.process.wait(60) == 0
        assert len(process_tree) > 3
        assert survivors(process_tree) == []


@pytest.mark.parametrize("how", ["SIGTERM", "kvrelay drain"])
@pytest.mark.slow
def test_a_drain_finishes_open_requests_refuses_new_ones_and_exits(tmp_path, how):
    flags = "--engine", "simulated", "--prefill", "0", "--drain-timeout", "8", *FREE_PORTS
    with serving(tmp_path, *flags) as serve, ThreadPoolExecutor(1) as threads:
        serve.wait_to_print("Ctrl-C stops it")
        process_tree = serve.process_tree()
        with kvrelay.Client(f"127.0.0.1:{serve.port}") as client:
            lengths = (600, 8000) if how == "SIGTERM" else (600,)  # 7 ms a token
            short, *endless = [client.stream("Hi", max_tokens=n) for n in lengths]
            first = next(short)
            list(map(next, endless))
            if how == "SIGTERM":  # to the whole group, as a shell or `timeout` sends it
                draining = threads.submit(os.killpg, serve.process.pid, signal.SIGTERM)
            else:
                draining = threads.submit(serve.run, "drain")
            wait_for(lambda: not client.cluster().ready)
            with pytest.raises(kvrelay.UnavailableError, match="draining"):
                client.generate("Hi")
            assert len(joined([first, *short]).token_ids) == 600
            for stream in endless:
                with pytest.raises(kvrelay.UnavailableError, match="waited 8 s"):
                    list(stream)
        draining.result()
        assert serve.process.wait(60) == 0
        assert survivors(process_tree) == []


@pytest.mark.parametrize("hang_up", [False, True])
@pytest.mark.slow
def test_a_hang_up_drains_and_ctrl_c_stops_at_once(tmp_path, hang_up, request):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, `serve` would ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, before))
    with serving(tmp_path, *SMALL, "--drain-timeout", "600") as serve:
        serve.wait_to_print("Ctrl-C stops it")
        process_tree = serve.process_tree()
        with kvrelay.Client(f"127.0.0.1:{serve.port}") as client:
            short, endless = [client.stream("Hi", max_tokens=n) for n in (400, 8000)]
            began, _ = next(short), next(endless)
            if hang_up:
                os.killpg(serve.process.pid, signal.SIGHUP)
                serve.wait_to_print("Draining")
                os.killpg(serve.process.pid, signal.SIGHUP)
            assert len(joined([began, *short]).token_ids) == 400
            os.killpg(serve.process.pid, signal.SIGINT)
            with pytest.raises(kvrelay.UnavailableError, match=r"shutting down$"):
                list(endless)
        assert serve.process.wait(60) == 0
        assert survivors(process_tree) == []


@pytest.mark.parametrize("victim", ["raylet", "gcs_server"])
@pytest.mark.slow
def test_when_a_daemon_of_ray_is_killed_serve_says_so_and_leaves_nothing(tmp_path, victim):
    with serving(tmp_path, *SMALL) as serve:
        serve.wait_to_print("Ctrl-C stops it")
        process_tree, folder = serve.process_tree(), serve.ray_folder()
        serve.daemon(victim).kill()
        assert serve.process.wait(30) == 1
        assert survivors(process_tree) == [] and not folder.exists()
    assert f"kvrelay: the cluster has ended: Ray's {victim} (pid" in serve.printed


@pytest.mark.slow
def test_when_serve_is_killed_nothing_is_left(tmp_path):
    (tmp_path / "router.py").write_text("raise SystemExit('a file of the user was run')")
    script = [Path(sys.executable).with_name("kvrelay")]
    with serving(tmp_path, *SMALL, "--kv-blocks", "10", command=script) as serve:
        serve.wait_to_print("Ctrl-C stops it")
        process_tree, folder = serve.process_tree(), serve.ray_folder()
        serve.process.kill()
        wait_for(lambda: not survivors(process_tree), lambda: survivors(process_tree), timeout=20)
        wait_for(lambda: not folder.exists(), "the reaper, which is no child of serve", timeout=20)
    assert re.search("Context +160 tokens", serve.printed)
    assert re.search("Warning: .* 8,192 tokens to 160.*--kv-blocks 512 ", serve.printed)


@pytest.mark.slow
def test_a_python_cluster_raises_the_cause_when_ray_is_killed():
    with kvrelay.Cluster(model_path(), engine="simulated", prefill=0) as cluster:
        serve = ServeProcess(cluster._child, None)
        serve.daemon("raylet").kill()
        serve.process.wait(30)
        with pytest.raises(kvrelay.UnavailableError, match="has ended: Ray's raylet"):
            cluster.client()


@pytest.mark.slow
def test_down_now_does_not_wait_for_open_requests(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    flags = *SMALL, "--detach", "--drain-timeout", "600", "--simulated-time-scale", "10"
    with serving(tmp_path, *flags) as serve:
        assert serve.process.wait(200) == 0
    with kvrelay.Client(f"127.0.0.1:{serve.port}") as client:
        try:
            next(endless := client.stream("Hi", max_tokens=8000))
        finally:
            subprocess.run([*KVRELAY, "down", "--now"], check=True, timeout=60)
        with pytest.raises(kvrelay.UnavailableError, match=r"shutting down$"):
            list(endless)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16 --deterministic"])
def test_bench_chaos_injects_faults_and_compares_every_answer(tmp_path, tiny_model, dtype):
    flags = "--dtype", *dtype.split(), "--decode", "2", "--worker-timeout", "2", *FREE_PORTS
    with serving(tmp_path, *flags, model=tiny_model) as serve:
        serve.wait_to_print("Ctrl-C stops it")
        load = "--length-scale 0.1 --requests 12 --concurrency 3 --ttft-target 1000"
        report = json.loads(serve.run("bench", "--chaos", "2", "--json", *load.split()).stdout)
    chaos = report["chaos"]
    assert report["requests"] == report["completed"] == chaos["compared"] > 12
    assert (len(chaos["faults"]), chaos["wrong"], chaos["clean"]) == (2, 0, True)


@pytest.mark.slow
def test_a_port_in_use_is_one_clear_error(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        with serving(tmp_path, "--http-port", "0", "--grpc-port", port) as serve:
            assert serve.process.wait(120) == 1
    assert serve.printed.endswith(f"--grpc-port {port}: Address already in use\n")
    assert "Traceback" not in serve.printed


@pytest.mark.slow
def test_it_listens_on_and_connects_to_loopback_only(tmp_path):
    isolate = ["unshare", "--net", "sh", "-c", ISOLATED, "sh"]
    if not all(map(shutil.which, ("strace", "unshare", "nsenter", "ip", "ss"))):
        pytest.skip("needs strace, util-linux and iproute2")
    if subprocess.run([*isolate, "true"], capture_output=True).returncode:
        pytest.skip("needs root, to make a network namespace")
    trace = tmp_path / "trace"
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-s0", "-e", calls, "-o", str(trace)]
    with serving(tmp_path, "--disagg", "always", under=[*isolate, *strace]) as serve:
        serve.wait_to_print("Ctrl-C stops it")
        enter = ["nsenter", "--net", "--target", str(serve.process.pid)]
        chat = [*enter, *KVRELAY, "chat", "Hello", "--max-tokens", "4"]
        assert "prefill-0 ->" in subprocess.run(chat, capture_output=True, text=True).stderr
        sockets = subprocess.check_output([*enter, "ss", "-Hltun"], text=True).splitlines()
        listening = {line.split()[4].rpartition(":")[0].strip("[]") for line in sockets}
        serve.process_tree()[1].terminate()
        serve.process.wait(60)
    lines = trace.read_text().splitlines()
    reached = {
        "".join(m.groups(""))
        for line in lines
        if "bind(" not in line
        for m in ADDRESS.finditer(line)
    }
    for addresses in (listening, reached):
        assert addresses
        assert all(map(is_loopback, addresses)), addresses


def is_loopback(address):
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
