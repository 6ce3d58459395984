"""Checks a recurrence kernel against plain torch, in the served model's shapes and type."""

import torch

from model_engine.backends.reference.recurrence import recurrence
from model_engine.batch import Segment
from model_engine.config import EngineConfig
from model_engine.layers.kernels import Recurrence, RecurrenceWeights
from model_engine.self_check.checker import TOLERANCES, RandomInputs, require_close

_SEGMENTS = [
    Segment(0, 32, source=-1, destination=0, next=1),  # a new prompt, which stores a checkpoint
    Segment(32, 5, source=0, destination=1, follows=1),
    Segment(37, 2, source=2, destination=3),  # a chunk that is shorter than the convolution
    Segment(39, 1, source=4, destination=4, next=5),  # a decode, whose draft comes later
    Segment(40, 1, source=2, destination=5),
    Segment(41, 1, source=4, destination=6, follows=1),
]
_TOKENS, _SLOTS = 42, 7


def check_recurrence(config: EngineConfig, kernel: Recurrence) -> None:
    inputs, spec = RandomInputs(config), config.model.recurrence
    assert spec is not None

    def normal(*shape: int) -> torch.Tensor:
        return inputs.normal(*shape, dtype=torch.float32)

    # The heads' memories last from about one token to hundreds.
    rates = -torch.logspace(0, -2.5, spec.heads, device=config.device)
    convolution = normal(spec.taps, spec.channels) / 2, normal(spec.channels) / 2
    weights = RecurrenceWeights(*convolution, rates, normal(spec.heads), normal(spec.heads))
    x = inputs.normal(_TOKENS, spec.channels + spec.heads * (1 + spec.is_delta))
    segments = torch.tensor(_SEGMENTS, dtype=torch.int32, device=config.device)
    # Kernels are compiled for their strides, so this is one layer of slots of the real shape.
    states = torch.empty(_SLOTS, *config.state_shape, device=config.device)[:, :, -1]
    expected_states = normal(*states.shape)
    # Heads that share a key have the same history of it, and a kernel may read any one copy.
    histories = expected_states[:, :, spec.key_dim * spec.value_dim :]
    by_key = histories.view(_SLOTS, spec.key_heads, spec.heads // spec.key_heads, spec.taps - 1, -1)
    by_key[:, :, 1:, :, : 2 * spec.key_dim] = by_key[:, :, :1, :, : 2 * spec.key_dim].clone()
    actual = kernel(x, states.copy_(expected_states), segments, spec, weights)
    expected = recurrence(x.float(), expected_states, segments, spec, weights)
    require_close("a head's output", actual, expected, TOLERANCES[config.dtype])
    require_close("a stored state", states, expected_states, TOLERANCES[config.dtype])
