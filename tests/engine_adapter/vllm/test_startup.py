"""A vLLM that is missing, too old or broken gets an error that says so, and leaves no process."""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import kvrelay
from engine_adapter.vllm.installation import VllmInstallation
from engine_adapter.vllm.startup import _turn_to_start
from model_engine.step import RankResources
from relay_protocol.errors import KvRelayError, SettingsError
from tests.support.models import MODEL, model_path


def fake_python(folder, version, serve="", has_nixl=True):
    (folder / "bin").mkdir()
    python = folder / "bin" / "python"
    python.write_text(f'#!/bin/sh\n[ "$1" = -c ] && echo {version} {has_nixl} && exit\n{serve}')
    python.chmod(0o755)
    return python


def test_the_default_is_the_python_of_the_vllm_on_the_path(tmp_path, monkeypatch):
    python = fake_python(tmp_path, "0.36.1.dev4+g12.cpu")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SettingsError, match=r"no `vllm` on the PATH.*--engine-python"):
        VllmInstallation.find(None)
    (tmp_path / "vllm").write_text(f"#!{python}\n")
    (tmp_path / "vllm").chmod(0o755)
    assert VllmInstallation.find(None) == (str(python), "0.36.1.dev4+g12.cpu", True)


def test_an_environments_folder_stands_for_its_python(tmp_path):
    python = fake_python(tmp_path, "0.33.0", has_nixl=False)
    assert VllmInstallation.find(str(tmp_path)) == (str(python), "0.33.0", False)


def test_a_python_that_cannot_serve_is_refused_with_the_cause(tmp_path):
    for python, cause in [
        (tmp_path / "absent", "absent is not a program on this machine"),
        (sys.executable, "has no vLLM.*No package metadata was found for vllm"),
        (fake_python(tmp_path, "0.9.2"), r"has vLLM 0\.9\.2, and .* needs 0\.33 or later"),
    ]:
        with pytest.raises(SettingsError, match=cause):
            VllmInstallation.find(str(python))


@pytest.mark.slow
def test_a_vllm_that_fails_to_start_shows_the_end_of_its_log_and_leaves_nothing(tmp_path):
    model_path()
    serve = f"""
        sleep 600 & echo $! $VLLM_RPC_BASE_PATH > {tmp_path}/left
        seq -f 'line %g' 100
        echo 'ValueError: the weights do not fit' >&2
        echo 'RuntimeError: Engine core initialization failed. See root cause above.'
        exit 1"""
    python = fake_python(tmp_path, "0.36.0", serve)
    with (
        pytest.raises(KvRelayError, match=r"(?s)line 100\n.*did not start.*do not fit") as caught,
        kvrelay.Cluster(MODEL, engine="vllm", engine_python=python, prefill=0, device="cpu"),
    ):
        pass
    assert "line 50" not in str(caught.value)
    child, folder = (tmp_path / "left").read_text().split()
    assert not psutil.pid_exists(int(child)) or psutil.Process(int(child)).status() == "zombie"
    assert folder.startswith(tempfile.gettempdir()) and not Path(folder).exists()


@pytest.mark.slow
def test_a_vllm_that_hangs_in_its_start_shows_its_log_too(tmp_path):
    model_path()
    python = fake_python(tmp_path, "0.36.0", "echo 'waiting for rank 1'; exec sleep 600")
    settings = {"engine": "vllm", "engine_python": python, "prefill": 0, "device": "cpu"}
    with (
        pytest.raises(KvRelayError, match=r"(?s)waiting for rank 1.*took too long"),
        kvrelay.Cluster(MODEL, step_timeout=3, **settings),
    ):
        pass


async def test_engines_that_share_a_gpu_start_one_at_a_time(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"GPU-{os.getpid()}")
    shared = RankResources(gpu=0, gpu_share=0.5)
    with await _turn_to_start(shared):
        second = asyncio.create_task(_turn_to_start(shared))
        (await _turn_to_start(RankResources())).close()
        await asyncio.sleep(0.05)
        assert not second.done()
    (await second).close()


@pytest.mark.slow
def test_a_split_cluster_needs_nixl_beside_vllm(tmp_path):
    model_path()
    python = fake_python(tmp_path, "0.36.0", "exec sleep 600", has_nixl=False)
    with (
        pytest.raises(SettingsError, match=r"has no nixl.*--prefill 0"),
        kvrelay.Cluster(MODEL, engine="vllm", engine_python=python, device="cpu"),
    ):
        pass
