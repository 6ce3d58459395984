"""Keeps the outputs of some of a decoder's layers, for a drafter to read after the step."""

import torch
from torch import Tensor


class LayerTaps:
    def __init__(self, layers: tuple[int, ...]) -> None:
        self._layers = layers
        self._outputs: dict[int, Tensor] = {}
        self._buffers: dict[int, Tensor] = {}
        self._buffered_tokens = 0

    def use_buffers(
        self, tokens: int, width: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        """A CUDA graph replays no Python, so steps of up to `tokens` write to fixed addresses."""
        buffers = torch.zeros(len(self._layers), tokens, width, dtype=dtype, device=device)
        self._buffers, self._buffered_tokens = dict(zip(self._layers, buffers, strict=True)), tokens

    def store(self, layer: int, output: Tensor) -> None:
        if layer not in self._layers:
            return
        if len(output) <= self._buffered_tokens:
            self._buffers[layer][: len(output)] = output
        else:
            self._outputs[layer] = output

    def read(self, tokens: int) -> Tensor:
        """The last step's outputs, side by side: [token, layer * hidden]."""
        outputs = self._buffers if tokens <= self._buffered_tokens else self._outputs
        self._outputs = {}
        return torch.cat([outputs[layer][:tokens] for layer in self._layers], dim=1)
