"""Attention by FlashInfer, which reads the pool in place, and plans each step on the host."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from types import ModuleType
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from msgspec import Struct
from torch import Tensor

from model_engine.backends.gpu.attention import library
from model_engine.backends.gpu.attention.library import Attend, LibraryAttention, RowGroup
from model_engine.backends.gpu.device import CudaDevice
from model_engine.batch import ForwardBatch
from model_engine.config import EngineConfig
from model_engine.spec import SoftmaxSpec

_HEAD_DIMS = 64, 128, 256
_STEPS_IN_FLIGHT = 2


class _PrefillWrapper(Struct):
    """One of FlashInfer's wrappers, each of which holds one plan.

    A plan reaches the device by an asynchronous copy from the wrapper's own pinned buffer. So the
    next plan must not be written until that copy has run.
    """

    inner: Any
    wait_for_copy: Callable[[], None] = lambda: None


class FlashInfer(LibraryAttention):
    name = "flashinfer"
    capturable = False  # The host divides the work by the rows' lengths, so a replay is stale.

    @classmethod
    def load(cls, config: EngineConfig, gpu: CudaDevice) -> ModuleType:
        library.require_ampere_and_16_bits(config, gpu)
        if (dim := config.model.head_dim) not in _HEAD_DIMS:
            raise library.AttentionUnavailableError(
                f"needs a head_dim of 64, 128 or 256, not {dim}"
            )
        return library.import_library("flashinfer", "pip install flashinfer-python")

    def __init__(self, config: EngineConfig, gpu: CudaDevice) -> None:
        super().__init__(config, gpu)
        self._gpu = gpu
        size = _workspace_bytes(config, gpu)
        workspace = torch.zeros(size, dtype=torch.uint8, device=config.device)
        # Its "fa2" kernels never load a value from an unused slot. They serve decodes too, as they
        # do in FlashInfer's own decode wrapper when that uses tensor cores.
        build = self._library.BatchPrefillWithPagedKVCacheWrapper
        # Each kind of layer takes up to two wrappers a step. One is reused after its step is read.
        kinds = len(config.model.attentions) + config.groups - 1
        count = 2 * kinds * _STEPS_IN_FLIGHT
        wrappers = [build(workspace, "HND", backend="fa2") for _ in range(count)]
        self._wrappers = cycle(map(_PrefillWrapper, wrappers))

    def _plan_step(self, batch: ForwardBatch, softmax: SoftmaxSpec) -> Attend:
        return library.plan_by_group(batch, partial(self._plan_group, softmax))

    def _plan_group(self, softmax: SoftmaxSpec, rows: RowGroup) -> Attend:
        config, c, wrapper = self._config, self._config.model, next(self._wrappers)
        starts, lengths = np.array(rows.spans).T
        blocks = -(-lengths // config.block_size)
        wrapper.wait_for_copy()
        # FlashInfer reads all of these on the host, except the block ids.
        wrapper.inner.plan(
            self._on_host(np.append(0, (lengths - starts).cumsum())),
            self._on_host(np.append(0, blocks.cumsum())),
            _own_blocks(rows, config.block_size, int(blocks.sum())),
            self._on_host((lengths - 1) % config.block_size + 1),
            c.heads,
            c.kv_heads,
            c.head_dim,
            config.block_size,
            causal=not rows.are_decodes,
            sm_scale=softmax.scale,
            window_left=library.window_left(softmax),
            logits_soft_cap=softmax.soft_cap,
            q_data_type=config.dtype,
            seq_lens=self._on_host(lengths),
            max_token_per_sequence=library.max_query_len(rows.spans),
        )
        wrapper.wait_for_copy = self._gpu.mark()
        return lambda q, k, v: wrapper.inner.run(q, (k, v))

    def _on_host(self, values: npt.NDArray[np.integer[Any]]) -> Tensor:
        """FlashInfer copies this to the device too, which waits for nothing if it is pinned."""
        tensor = torch.from_numpy(values.astype(np.int32))
        return tensor.pin_memory() if self._config.device.type == "cuda" else tensor


def _own_blocks(rows: RowGroup, block_size: int, total: int) -> Tensor:
    """The rows' block ids, concatenated, without the stale entries of their tables."""
    counts = (rows.lengths + (block_size - 1)) // block_size
    owners = torch.repeat_interleave(counts, output_size=total)
    firsts = counts.cumsum(0) - counts
    return rows.tables[owners, torch.arange(total, device=counts.device) - firsts[owners]]


def _workspace_bytes(config: EngineConfig, gpu: CudaDevice) -> int:
    """The largest workspace that a plan can need for the partial results of split rows.

    FlashInfer splits rows only while there are at most two tiles, of up to 128 queries, for each
    multiprocessor. Each head of a query takes a float32 output and a total. The rest is alignment.
    """
    c = config.model
    tiles = 2 * gpu.processors // c.kv_heads
    return tiles * 128 * c.heads * (c.head_dim + 1) * torch.float32.itemsize + 256
