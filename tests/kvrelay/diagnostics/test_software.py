"""A GPU that torch cannot use, with stand-ins for NVML and for torch's build."""

from unittest.mock import Mock

import pytest
import torch
from ray._private.thirdparty import pynvml

from kvrelay.controller import deployment
from kvrelay.diagnostics import machine_checks, software
from kvrelay.ray_backend import actors
from model_engine.step import RankResources
from relay_protocol.errors import SettingsError
from relay_protocol.settings import Settings


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def describe(cuda, driver, device_file=True):
        failure = None if driver else pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
        monkeypatch.setattr(pynvml, "nvmlInit", Mock(side_effect=failure))
        monkeypatch.setattr(pynvml, "nvmlShutdown", Mock())
        monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 1)
        monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        if device_file:
            (tmp_path / "nvidia3").touch()

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(software, "_DEVICES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError("Error 802:\n not yet")))
    monkeypatch.setattr(actors, "own_address", lambda: "10.0.0.2")
    return describe


@pytest.mark.parametrize(
    ("cuda", "driver", "cause"),
    [
        ("13.0", "570.86.15", "needs NVIDIA driver 580 or later, .* driver 570.86.15. Upgrade"),
        ("12.8", "470.1", "needs NVIDIA driver 525 or later, .* driver 470.1. Upgrade"),
        ("13.0", "580.65.06", r"driver 580.65.06, but CUDA did not start \(Error 802: not yet\)"),
        ("14.0", "580.65.06", "CUDA 14.0, which needs a driver that supports that version"),
        ("13.0", None, "580 or later, and no NVIDIA driver answers.* LD_LIBRARY_PATH"),
        (None, "580.65.06", "built without CUDA"),
    ],
)
def test_a_worker_and_the_doctor_name_the_same_cause(machine, cuda, driver, cause):
    machine(cuda, driver)
    with pytest.raises(SettingsError, match=f"^on 10.0.0.2, .*{cause}.*--device cpu$") as refusal:
        actors._check_gpu(RankResources(gpu=0))
    finding = machine_checks._check_device("auto")
    assert finding.level == "error" and str(refusal.value).endswith(f", {finding.text}")


@pytest.mark.parametrize("rank", [0, 1])
def test_every_rank_refuses_before_it_looks_for_the_model(machine, monkeypatch, rank):
    machine("13.0", "570.86.15")
    for name in "logs", "mark", "signal":
        monkeypatch.setattr(actors, name, Mock())
    monkeypatch.setattr(actors, "_join_network", Mock(side_effect=AssertionError("it went on")))
    settings = Settings.from_flat(model="m", decode_tp=2)
    spec = actors.ReplicaSpec("decode-0", None, settings, RankResources(gpu=0))
    with pytest.raises(SettingsError, match="driver 580"):
        actors.RankActor().run_rank(spec, "it", None, rank)


def test_a_gpu_that_ray_cannot_see_is_refused_before_anything_starts(machine):
    machine("13.0", None)
    with (
        pytest.raises(SettingsError, match="no NVIDIA driver answers"),
        deployment.deploy(Settings.from_flat(model="./none")),
    ):
        pass
    for way_out in {"device": "cpu"}, {"engine": "simulated"}, {"address": "auto"}:
        software.require_gpu_driver(Settings.from_flat(model="m", **way_out))


def test_the_cpu_is_the_way_out(machine, monkeypatch):
    machine("13.0", "570.86.15")
    actors._check_gpu(RankResources())
    assert machine_checks._check_device("cpu").level != "error"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert machine_checks._check_device("auto").level != "error"


def test_no_gpu_is_an_error_only_if_one_is_asked_for(machine):
    machine("13.0", None, device_file=False)
    assert machine_checks._check_device("auto").level != "error"
    assert machine_checks._check_device("cuda").level == "error"
