"""Attention by FlashAttention 3 or 2. Both read the pool in place, by the batch's block tables."""

from functools import partial
from types import ModuleType

import torch
import torch.nn.functional as F

from model_engine.backends.gpu.attention import library
from model_engine.backends.gpu.attention.library import Attend, LibraryAttention, RowGroup
from model_engine.backends.gpu.device import CudaDevice
from model_engine.batch import ForwardBatch
from model_engine.config import EngineConfig
from model_engine.spec import SoftmaxSpec

# If a block is a whole number of FlashAttention 3's tiles, which have 80 keys or more, it loads
# tiles whole. It then multiplies the unused slots of a row's last block by zero, and NaN survives.
_FA3_MAX_BLOCK_SIZE = 64
_FA2_BLOCK_MULTIPLE = 256
# FlashAttention 3 keeps a float32 output for each split of the keys. By default it splits only long
# contexts, and could then take gigabytes that the profile run at start-up never saw.
_MAX_SPLITS, _SPLIT_BYTES = 32, 128 * 2**20


class FlashAttention3(LibraryAttention):
    name = "flash-attn-3"
    capturable = True  # Its schedule is computed on the device, from the rows' lengths.

    @classmethod
    def load(cls, config: EngineConfig, gpu: CudaDevice) -> ModuleType:
        if gpu.capability != (9, 0):
            raise library.AttentionUnavailableError("needs a Hopper GPU")
        _require_supported_model(config, gpu)
        if config.block_size > _FA3_MAX_BLOCK_SIZE:
            raise library.AttentionUnavailableError(
                f"may read unused slots in blocks of over {_FA3_MAX_BLOCK_SIZE} tokens"
                " (use --block-size 16)"
            )
        return library.import_library(
            "flash_attn_interface", "build the hopper folder of Dao-AILab/flash-attention"
        )

    def _plan_step(self, batch: ForwardBatch, softmax: SoftmaxSpec) -> Attend:
        config, c = self._config, self._config.model
        output_bytes = len(batch.tokens) * c.heads * c.head_dim * torch.float32.itemsize
        # The schedule is right only for calls that give these same arguments.
        shared = {
            "cache_seqlens": batch.lengths,
            "cu_seqlens_q": batch.offsets,
            "max_seqlen_q": library.max_query_len(batch.spans),
            "causal": True,
            "window_size": _window_size(softmax),
            "num_splits": min(max(_SPLIT_BYTES // output_bytes, 1), _MAX_SPLITS),
        }
        schedule = self._library.get_scheduler_metadata(
            batch_size=len(batch.spans),
            max_seqlen_k=batch.tables.shape[1] * config.block_size,
            num_heads_q=c.heads,
            num_heads_kv=c.kv_heads,
            headdim=c.head_dim,
            qkv_dtype=config.dtype,
            page_size=config.block_size,
            has_softcap=bool(softmax.soft_cap),
            **shared,
        )
        run = partial(
            self._library.flash_attn_with_kvcache,
            page_table=batch.tables,
            scheduler_metadata=schedule,
            softmax_scale=softmax.scale,
            softcap=softmax.soft_cap or 0.0,
            **shared,
        )
        return _with_tokens_before_heads(run)


class FlashAttention2(LibraryAttention):
    name = "flash-attn-2"
    capturable = True  # Its grid depends only on the number of rows and the width of the tables.

    @classmethod
    def load(cls, config: EngineConfig, gpu: CudaDevice) -> ModuleType:
        _require_supported_model(config, gpu)
        if config.block_size % _FA2_BLOCK_MULTIPLE:
            raise library.AttentionUnavailableError(
                f"needs blocks of a multiple of {_FA2_BLOCK_MULTIPLE} tokens,"
                f" not {config.block_size} (use --block-size {_FA2_BLOCK_MULTIPLE})"
            )
        return library.import_library(
            "flash_attn.flash_attn_interface", "pip install flash-attn --no-build-isolation"
        )

    def _plan_step(self, batch: ForwardBatch, softmax: SoftmaxSpec) -> Attend:
        return library.plan_by_group(batch, partial(self._plan_group, softmax))

    def _plan_group(self, softmax: SoftmaxSpec, rows: RowGroup) -> Attend:
        # Decodes avoid `flash_attn_with_kvcache`, which after 2.8.3 reads the lengths on the host.
        run = partial(
            self._library.flash_attn_varlen_func,
            cu_seqlens_q=rows.offsets,
            cu_seqlens_k=F.pad(rows.lengths.cumsum(0, dtype=torch.int32), (1, 0)),
            max_seqlen_q=library.max_query_len(rows.spans),
            max_seqlen_k=rows.tables.shape[1] * self._config.block_size,
            causal=True,
            softmax_scale=softmax.scale,
            softcap=softmax.soft_cap or 0.0,
            window_size=_window_size(softmax),
            block_table=rows.tables,
        )
        return _with_tokens_before_heads(run)


def _window_size(softmax: SoftmaxSpec) -> tuple[int, int]:
    return library.window_left(softmax), 0 if softmax.window else -1


def _with_tokens_before_heads(run: Attend) -> Attend:
    """FlashAttention takes pages as [block, token, KV head, dim], with any outer strides."""
    return lambda q, k, v: run(q, k.transpose(1, 2), v.transpose(1, 2))


def _require_supported_model(config: EngineConfig, gpu: CudaDevice) -> None:
    library.require_ampere_and_16_bits(config, gpu)
    dim = config.model.head_dim
    if dim % 8 or dim > 256:
        raise library.AttentionUnavailableError(
            f"needs a head_dim that is a multiple of 8 up to 256, not {dim}"
        )
