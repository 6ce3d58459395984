"""The recurrence in plain torch, a chunk of tokens at a time. `Recurrence` gives the maths."""

import torch
import torch.nn.functional as F
from torch import Tensor

from model_engine.batch import Segment
from model_engine.layers.kernels import RecurrenceWeights
from model_engine.spec import RecurrenceSpec

_CHUNK = 64


def recurrence(
    x: Tensor, states: Tensor, segments: Tensor, spec: RecurrenceSpec, weights: RecurrenceWeights
) -> Tensor:
    """It reads the segments on the host, so a CUDA graph cannot hold it."""
    channels, size = _channels_by_head(spec).to(x.device), spec.key_dim * spec.value_dim
    outputs = x.new_zeros(len(x), spec.heads, spec.value_dim)
    for segment in map(Segment._make, segments.tolist()):
        tokens = slice(segment.first, segment.first + segment.tokens)
        old = states[segment.source] if segment.source >= 0 else torch.zeros_like(states[0])
        state = old[:, :size].view(spec.heads, spec.key_dim, spec.value_dim)
        history = old[:, size:].view(spec.heads, spec.taps - 1, -1)
        inputs = torch.cat([history, x[tokens][:, channels].float().transpose(0, 1)], dim=1)
        windows = inputs.unfold(1, spec.taps, 1)  # [head, token, channel, tap]
        convolved = (windows * weights.taps.T[channels][:, None]).sum(3)
        activated = F.silu(convolved + weights.bias[channels][:, None])
        mixed, state = _scan(activated, x[tokens, spec.channels :].float().T, state, spec, weights)
        outputs[tokens] = mixed.transpose(0, 1)
        history = inputs[:, segment.tokens :]
        states[segment.destination] = torch.cat([state.flatten(1), history.flatten(1)], dim=1)
    return outputs


def _channels_by_head(spec: RecurrenceSpec) -> Tensor:
    """[head, channel]: the inputs that give each head's query, key and value."""
    keys, group = spec.key_heads * spec.key_dim, spec.heads // spec.key_heads
    q = torch.arange(keys).view(spec.key_heads, -1).repeat_interleave(group, dim=0)
    v = torch.arange(2 * keys, spec.channels).view(spec.heads, -1)
    return torch.cat([q, q + keys, v], dim=1)


def _scan(
    qkv: Tensor, gates: Tensor, state: Tensor, spec: RecurrenceSpec, weights: RecurrenceWeights
) -> tuple[Tensor, Tensor]:
    """`qkv` is [head, token, channel], and `gates` [gate, token]. Returns the outputs and state."""
    q, k, v = qkv.tensor_split([spec.key_dim, 2 * spec.key_dim], dim=2)
    strengths = steps = F.softplus(gates[: spec.heads] + weights.step_bias[:, None])
    if spec.is_delta:
        q, k = (x * torch.rsqrt(x.square().sum(2, keepdim=True) + 1e-6) for x in (q, k))
        q, strengths = q * spec.key_dim**-0.5, gates[spec.heads :].sigmoid()
    outputs = []
    series = q, k, v, strengths[:, :, None], (steps * weights.rates[:, None])[:, :, None]
    for q, k, values, strength, log_decay in zip(
        *(torch.split(each, _CHUNK, dim=1) for each in series), strict=True
    ):
        since_start = log_decay.cumsum(1)
        between = (since_start - since_start.mT).clamp(max=0).exp().tril()
        updates = strength * values
        if spec.is_delta:  # Each update depends on those before it, which is a triangular system.
            updates = updates - strength * since_start.exp() * (k @ state)
            system = strength * between * (k @ k.mT)
            updates = torch.linalg.solve_triangular(
                system, updates, upper=False, unitriangular=True
            )
        outputs.append(since_start.exp() * (q @ state) + (between * (q @ k.mT)) @ updates)
        state = since_start[:, -1:].exp() * state + (k * between[:, -1:].mT).mT @ updates
    return torch.cat(outputs, dim=1) + weights.skips[:, None, None] * v, state
