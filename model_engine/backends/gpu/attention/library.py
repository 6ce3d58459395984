"""What the adapters of attention libraries share. No library is imported until it is chosen."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from model_engine.backends.gpu.device import CudaDevice
from model_engine.batch import ForwardBatch
from model_engine.config import EngineConfig
from model_engine.spec import SoftmaxSpec

# A layer's attention, from its queries, keys and values. The last two are views of the pool, as
# [block, KV head, token, dim].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class AttentionUnavailableError(Exception):
    """A library cannot be used. The message gives the cause and any remedy, after its name."""


class LibraryAttention(ABC):
    """An `AttentionBackend` that plans a step once for each kind of layer.

    It takes no sinks and no 8-bit pool. A step is known by the identity of its batch's `lengths`.
    So the work that a graph captures must make that tensor object anew, or else the planning is
    left out of the graph.
    """

    name: str
    capturable: bool

    def __init__(self, config: EngineConfig, gpu: CudaDevice) -> None:
        self._library = self.load(config, gpu)
        self._config = config
        self._lengths: Tensor | None = None
        self._plans: dict[tuple[int, SoftmaxSpec], Attend] = {}  # by cache group and softmax

    def __call__(
        self,
        q: Tensor,
        kv: Tensor,
        batch: ForwardBatch,
        softmax: SoftmaxSpec,
        sinks: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> Tensor:
        if self._lengths is not batch.lengths:
            self._lengths, self._plans = batch.lengths, {}
        if (kind := (batch.group, softmax)) not in self._plans:
            self._plans[kind] = self._plan_step(batch, softmax)
        return self._plans[kind](q, *kv.unbind(2))

    @classmethod
    @abstractmethod
    def load(cls, config: EngineConfig, gpu: CudaDevice) -> ModuleType:
        """Import the library, or raise `AttentionUnavailableError` if it cannot run this config."""

    @abstractmethod
    def _plan_step(self, batch: ForwardBatch, softmax: SoftmaxSpec) -> Attend:
        """Do the work that such layers of a step share, reading nothing from the device."""


class RowGroup(NamedTuple):
    """A batch's extends, or its decodes. The fields are as in `ForwardBatch`."""

    are_decodes: bool
    offsets: Tensor  # They start at 0.
    lengths: Tensor
    tables: Tensor
    spans: list[tuple[int, int]]


def plan_by_group(batch: ForwardBatch, plan_group: Callable[[RowGroup], Attend]) -> Attend:
    """Call a library once for extends and once for decodes, as it picks one tile shape a call."""
    extends, decodes = batch.num_extends, len(batch.spans) - batch.num_extends

    def planned(are_decodes: bool, rows: slice, offsets: Tensor) -> Attend:
        fields = batch.lengths[rows], batch.tables[rows], batch.spans[rows]
        return plan_group(RowGroup(are_decodes, offsets, *fields))

    if not (extends and decodes):
        return planned(not extends, slice(None), batch.offsets)
    first = len(batch.tokens) - decodes
    extend = planned(False, slice(extends), batch.offsets[: extends + 1])
    decode = planned(True, slice(extends, None), batch.offsets[extends:] - first)
    return lambda q, k, v: torch.cat([extend(q[:first], k, v), decode(q[first:], k, v)])


def max_query_len(spans: list[tuple[int, int]]) -> int:
    """The longest row's token count. A graph's spans are empty, but its rows have one token."""
    return max(1, max(stop - start for start, stop in spans))


def window_left(softmax: SoftmaxSpec) -> int:
    """The libraries count the keys before a query's own, and take -1 for no window."""
    return softmax.window - 1 if softmax.window else -1


def require_ampere_and_16_bits(config: EngineConfig, gpu: CudaDevice) -> None:
    if gpu.capability < (8, 0):
        major, minor = gpu.capability
        raise AttentionUnavailableError(
            f"needs a GPU of compute capability 8.0 or later, not {major}.{minor}"
        )
    if config.dtype not in (torch.float16, torch.bfloat16):
        raise AttentionUnavailableError("does not take float32 (use --dtype bfloat16)")


def import_library(module: str, how_to_install: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except Exception as error:  # A build for another torch or CUDA fails in many ways.
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if f"{module}.".startswith(f"{missing}."):
            raise AttentionUnavailableError(f"is not installed ({how_to_install})") from error
        raise AttentionUnavailableError(
            f"failed to load with {error!r} (reinstall it for torch {torch.__version__})"
        ) from error
