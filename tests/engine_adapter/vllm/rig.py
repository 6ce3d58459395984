"""A real cluster of 1 prefill and 2 decode workers, whose vLLMs are real or recorded."""

import contextlib
import json
import os
import shlex
import sys
import time
from pathlib import Path

import psutil
import pytest

import kvrelay
from engine_adapter.vllm.installation import VllmInstallation
from kvrelay.client.outputs import joined
from tests.support.models import MODEL, model_path
from tests.support.waiting import wait_for, wait_until_clean

REAL_PYTHON = os.environ.get("KVRELAY_TEST_VLLM_PYTHON")
RECORDINGS = Path(__file__).with_name("recordings")
REMOTE = {"prefill_worker": "prefill-0"}
WORKER_TIMEOUT = 3
START_SECONDS = 400

needs_real_vllm = pytest.mark.skipif(not REAL_PYTHON, reason="KVRELAY_TEST_VLLM_PYTHON is not set")


def versions():
    if REAL_PYTHON:
        return [VllmInstallation.find(REAL_PYTHON).version]
    return sorted(file.stem for file in RECORDINGS.glob("*.jsonl"))


def write_program(path, *command):
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o755)
    return path


@contextlib.contextmanager
def through_stand_in(folder, version):
    """With KVRELAY_TEST_VLLM_RECORD set, what the real vLLM answers becomes the recording."""
    recording = RECORDINGS / f"{version}.jsonl"
    if records := bool(REAL_PYTHON and os.environ.get("KVRELAY_TEST_VLLM_RECORD")):
        recording.write_text("")
    setup = {"python": REAL_PYTHON, "version": version, "recording": str(recording)}
    (folder / "setup.json").write_text(json.dumps(setup | {"records": records}))
    stand_in = Path(__file__).with_name("stand_in.py")
    with vllm_rig(write_program(folder / "python", sys.executable, "-P", stand_in, folder)) as rig:
        rig.folder, rig.version = folder, version
        yield rig


@contextlib.contextmanager
def vllm_rig(python, model=MODEL, **changes):
    """Every prompt is local unless it is pinned, and `auto` chooses its decode worker."""
    model_path()
    settings = {"engine": "vllm", "engine_python": python, "decode": 2, "dtype": "float32"}
    settings |= {"device": "cpu", "enforce_eager": True, "kv_blocks": 128, "max_model_len": 1024}
    settings |= {"disagg": "isl-bounding", "bypass_ratio": 2, "worker_timeout": WORKER_TIMEOUT}
    with kvrelay.Cluster(model, **settings | changes) as cluster, cluster.client() as client:
        yield VllmRig(cluster, client)


class VllmRig:
    def __init__(self, cluster, client):
        self.cluster, self.client = cluster, client

    def stream(self, prompt, count, **options):
        return self.client.stream(prompt, max_tokens=count, **{"temperature": 0} | options)

    def generate(self, prompt, count, **options):
        return joined(list(self.stream(prompt, count, **options)))

    def worker(self, name):
        return next(worker for worker in self.client.cluster().workers if worker.id == name)

    def engine_processes(self, name):
        children = psutil.Process(self.worker(name).pid).children(recursive=True)
        assert children
        return children

    def kill_engine(self, name):
        for process in self.engine_processes(name):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def hold(self, what, text=""):
        for name in ("held", "late-reply.json"):
            (self.folder / name).unlink(missing_ok=True)
        (self.folder / f"hold-{what}").write_text(str(text))

    def wait_until_holding(self):
        wait_for((self.folder / "held").exists, "the stand-in to hold a request")

    def release_pull(self):
        """Let the held pull reach vLLM, and return the tokens that vLLM made of it."""
        (self.folder / "hold-pull").unlink()
        wait_for((reply := self.folder / "late-reply.json").exists, "the late reply")
        return json.loads(reply.read_text())

    def settle(self):
        def is_whole():
            time.sleep(0.1)  # A starting engine needs the CPU.
            view = self.client.cluster()
            return not view.starting and all(w.state == "ready" for w in view.workers)

        wait_for(is_whole, "every worker", START_SECONDS)
        wait_until_clean(self.client.cluster)
