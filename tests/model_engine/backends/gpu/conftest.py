"""These tests use the GPU if there is one, and Triton's interpreter if not."""

import pytest
import torch

pytest.importorskip("triton")

from model_engine.backends.gpu.device import CudaDevice
from model_engine.self_check.checker import SelfChecker
from tests.model_engine.backends.gpu.stand_ins import HostGpu, interpreting, summing_in_order


@pytest.fixture
def device():
    if torch.cuda.is_available():
        yield torch.device("cuda", 0)
    else:
        with interpreting():
            yield torch.device("cpu")


@pytest.fixture
def gpu(device):
    return CudaDevice(device) if device.type == "cuda" else HostGpu()


@pytest.fixture
def ordered_dots():
    with summing_in_order():
        yield


@pytest.fixture
def unchecked(monkeypatch):
    """Every fast path serves with no self-check, which is slow under the interpreter."""
    monkeypatch.setattr(SelfChecker, "passes", lambda *_: True)
