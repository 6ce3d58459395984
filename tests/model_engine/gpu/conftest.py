"""These tests use the GPU if there is one, and Triton's interpreter if not."""

import pytest
import torch

pytest.importorskip("triton")

from model_engine.gpu.card import Card
from tests.model_engine.gpu.stand_ins import HostCard, interpreting


@pytest.fixture
def device():
    if torch.cuda.is_available():
        yield torch.device("cuda", 0)
    else:
        with interpreting():
            yield torch.device("cpu")


@pytest.fixture
def card(device):
    return Card(device) if device.type == "cuda" else HostCard()
