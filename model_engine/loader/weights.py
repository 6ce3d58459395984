"""Reads one rank's part of a checkpoint's tensors."""

from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from model_engine.loader.checkpoint import weight_files
from model_engine.spec import ModelSpec
from relay_protocol.errors import SettingsError
from relay_protocol.shard import WHOLE, Shard

Index = tuple[slice, ...]
TensorSource = Callable[[str, tuple[int, ...], Index], Tensor]  # (name, full shape, slices)


class LinearWeights(NamedTuple):
    """A matrix and its bias. The matrices of experts have one more dimension in front."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None


class Dim(NamedTuple):
    size: int  # in the checkpoint
    kept: slice = slice(None)  # this rank's part


class WeightLoader(NamedTuple):
    """Reads the tensors of one module. It keeps none, so a backend that repacks holds one copy."""

    model: ModelSpec  # all ranks' parts together
    source: TensorSource
    dtype: torch.dtype
    device: torch.device
    shard: Shard = WHOLE
    names: Container[str] = ()  # of the tensors, if they come from a checkpoint
    prefix: str = ""

    def module(self, name: str) -> "WeightLoader":
        return self._replace(prefix=f"{self.prefix}{name}.")

    def in_float32(self) -> "WeightLoader":
        return self._replace(dtype=torch.float32)

    @property
    def hidden(self) -> Dim:
        return Dim(self.model.hidden_size)

    def split(self, count: int, width: int = 1) -> Dim:
        """A dimension that ranks divide: `count` items, such as heads, that are `width` wide."""
        part = self.shard.part(count)
        return Dim(count * width, slice(part.start * width, part.stop * width))

    def has(self, name: str) -> bool:
        return self.model.prefix + self.prefix + name in self.names

    def read(self, name: str, *dims: Dim) -> Tensor:
        shape, index = zip(*dims, strict=True)
        tensor = self.source(self.model.prefix + self.prefix + name, shape, index)
        # This makes a copy, because a view would keep the whole file mapped.
        return tensor.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def parts(self, name: str, parts: list[Dim], *others: Dim) -> list[Tensor]:
        """Read a tensor whose first dimension is several parts, which the ranks each divide."""
        total, tensors, first = sum(part.size for part in parts), [], 0
        for size, kept in parts:
            start, stop, _ = kept.indices(size)
            tensors.append(self.read(name, Dim(total, slice(first + start, first + stop)), *others))
            first += size
        return tensors

    def gain(self, norm: str, size: int) -> Tensor:
        """A norm's gain, which is always float32."""
        return self.in_float32().read(f"{norm}.weight", Dim(size)) + self.model.norm_offset

    def linear(self, inputs: Dim, outputs: Mapping[str, Dim], bias: bool = False) -> LinearWeights:
        """The named projections of one input, fused in order."""
        weights = [self.read(f"{name}.weight", dim, inputs) for name, dim in outputs.items()]
        biases = [self.read(f"{name}.bias", dim) for name, dim in outputs.items() if bias]
        return LinearWeights(torch.cat(weights), torch.cat(biases) if bias else None)

    def reduced_linear(self, inputs: Dim, name: str, bias: bool = False) -> LinearWeights:
        """A projection to the hidden size, whose output the ranks add up. One adds the bias."""
        return self.linear(inputs, {name: self.hidden}, bias and self.shard.leads)

    def vocabulary(self, name: str) -> LinearWeights:
        """This rank's rows of an embedding. The last rank's are padded with zeros to equal size."""
        vocab_size, (rank, ranks) = self.model.vocab_size, self.shard
        size = -(-vocab_size // ranks)
        tokens = Dim(vocab_size, slice(rank * size, (rank + 1) * size))
        rows = self.read(f"{name}.weight", tokens, self.hidden)
        return LinearWeights(F.pad(rows, (0, 0, 0, size - len(rows))) if len(rows) < size else rows)


def tensor_files(path: Path) -> dict[str, Path]:
    """The file of each of a checkpoint's tensors."""
    files: dict[str, Path] = {}
    for file in weight_files(path):
        try:
            with safe_open(file, "pt") as tensors:
                files |= dict.fromkeys(tensors.keys(), file)
        except SafetensorError as error:
            raise SettingsError(f"{file} is damaged: {error}") from error
    return files


def checkpoint_source(path: Path, files: Mapping[str, Path]) -> TensorSource:
    def read(name: str, shape: tuple[int, ...], index: Index) -> Tensor:
        if name not in files:
            raise SettingsError(f"the weights in {path} lack {name}")
        with safe_open(files[name], "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(name)  # mapped: only what is used gets read
        if tensor.shape != shape:
            raise SettingsError(f"{name} has shape {tuple(tensor.shape)}; the config says {shape}")
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise SettingsError(f"{name} is {tensor.dtype}: quantized weights are not supported")
        return tensor[index]

    return read


def random_source(device: torch.device) -> TensorSource:
    """Random weights, seeded by their names so that workers with the same device type agree."""

    def draw(name: str, shape: tuple[int, ...], index: Index) -> Tensor:
        if name.endswith("norm.weight"):
            return torch.ones(shape)
        generator = torch.Generator(device).manual_seed(xxhash.xxh32_intdigest(name.encode()))
        bound = (3 / shape[-1]) ** 0.5  # keeps activations at unit variance
        return torch.empty(shape, device=device).uniform_(-bound, bound, generator=generator)[index]

    return draw
