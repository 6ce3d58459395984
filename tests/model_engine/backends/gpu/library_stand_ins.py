"""FlashAttention and FlashInfer on the CPU: their signatures, their checks and their hazards.

They follow FlashAttention 2.8.3 and FlashInfer 0.6.18, and share no code with kvrelay's attention.
On the meta device they check their arguments and compute nothing.
"""

from itertools import pairwise

import torch


def attend(q, k_pages, v_pages, offsets, tables, lengths, causal, scale, window_left, cap):
    """Pages are [page, token, KV head, dim]. A causal mask is aligned to a row's last key."""
    assert offsets[0] == 0 and offsets[-1] == len(q)
    out, size = torch.zeros_like(q), k_pages.shape[1]
    kv_head = torch.arange(q.shape[1]) // (q.shape[1] // k_pages.shape[2])
    for (first, end), table, length in zip(pairwise(offsets), tables, lengths, strict=True):
        keys = torch.arange(length)
        at = table[keys // size], keys % size
        k, v = k_pages[at][:, kv_head].double(), v_pages[at][:, kv_head].double()
        scores = torch.einsum("qhd,khd->hqk", q[first:end].double(), k) * scale
        scores = cap * (scores / cap).tanh() if cap else scores
        own = torch.arange(length - (end - first), length)[:, None]
        if causal:
            scores.masked_fill_(keys > own, -torch.inf)
        if window_left >= 0:
            scores.masked_fill_(keys < own - window_left, -torch.inf)
        out[first:end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)
    return out


def check_indices(device, *tensors):
    for tensor in tensors:
        assert tensor.dtype == torch.int32 and tensor.device == device and tensor.stride(-1) == 1


class Library:
    """Counts plans, and records which memory each call was given as its keys and values."""

    def __init__(self):
        self.plans, self.storages = 0, []

    def check_pages(self, q, k, v):
        assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
        assert q.dim() == 3 and k.dim() == 4 and k.shape == v.shape
        assert q.shape[2] == k.shape[3] <= 256 and q.shape[1] % k.shape[2] == 0
        for tensor in (q, k, v):  # The kernels load 16 bytes at a time.
            *outer, inner = tensor.stride()
            assert inner == 1 and not any(n % 8 for n in [*outer, tensor.storage_offset()])
        self.storages.append({k.untyped_storage().data_ptr(), v.untyped_storage().data_ptr()})


class FlashAttn2(Library):
    module = "flash_attn.flash_attn_interface"

    def flash_attn_varlen_func(
        self, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        *, softmax_scale, causal=False, window_size=(-1, -1), softcap=0.0, block_table=None,
    ):  # fmt: skip
        self.check_pages(q, k, v)
        check_indices(q.device, cu_seqlens_q, cu_seqlens_k, block_table)
        assert k.shape[1] % 256 == 0
        assert len(cu_seqlens_q) == len(cu_seqlens_k) == len(block_table) + 1 > 1
        if q.is_meta:
            return torch.empty_like(q)
        lengths = cu_seqlens_k.diff().tolist()
        assert cu_seqlens_q.diff().max() <= max_seqlen_q and max(lengths) <= max_seqlen_k
        softmax = causal, softmax_scale, window_size[0], softcap
        return attend(q, k, v, cu_seqlens_q.tolist(), block_table, lengths, *softmax)


class FlashAttn3(Library):
    module = "flash_attn_interface"

    def get_scheduler_metadata(
        self, batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim,
        cache_seqlens, qkv_dtype=torch.bfloat16,
        *, cu_seqlens_q=None, page_size=None, causal=False, num_splits=0,
        window_size=(-1, -1), has_softcap=False,
    ):  # fmt: skip
        self.plans += 1
        sizes = batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim
        options = qkv_dtype, page_size, causal, num_splits, window_size, has_softcap
        return sizes, options, torch.cat([cache_seqlens, cu_seqlens_q])

    def flash_attn_with_kvcache(
        self, q, k_cache, v_cache,
        *, cache_seqlens=None, page_table=None, cu_seqlens_q=None, max_seqlen_q=None,
        causal=False, scheduler_metadata=None, num_splits=0,
        softmax_scale, window_size=(-1, -1), softcap=0.0,
    ):  # fmt: skip
        self.check_pages(q, k_cache, v_cache)
        check_indices(q.device, cache_seqlens, page_table, cu_seqlens_q)
        (rows, width), (_, page_size, kv_heads, dim) = page_table.shape, k_cache.shape
        assert len(cache_seqlens) == rows == len(cu_seqlens_q) - 1
        sizes, options, scheduled = scheduler_metadata
        assert sizes == (rows, max_seqlen_q, width * page_size, q.shape[1], kv_heads, dim)
        assert options == (q.dtype, page_size, causal, num_splits, window_size, softcap > 0)
        self.num_splits = num_splits
        if q.is_meta:
            return torch.empty_like(q)
        assert torch.equal(scheduled, torch.cat([cache_seqlens, cu_seqlens_q]))
        assert cu_seqlens_q.diff().max() <= max_seqlen_q
        offsets, lengths = cu_seqlens_q.tolist(), cache_seqlens.tolist()
        softmax = causal, softmax_scale, window_size[0], softcap
        return attend(q, k_cache, v_cache, offsets, page_table, lengths, *softmax)


class FlashInfer(Library):
    module = "flashinfer"

    def __init__(self):
        super().__init__()
        self.copies_done = 0  # The device has received the plans up to this one.

    def mark(self):
        """`CudaDevice.mark`, for a device that copies no plan until the host waits for it."""
        launched = self.plans
        return lambda: setattr(self, "copies_done", max(self.copies_done, launched))

    def BatchPrefillWithPagedKVCacheWrapper(
        self, float_workspace_buffer, kv_layout="NHD", *, backend="auto"
    ):
        assert float_workspace_buffer.dtype == torch.uint8 and kv_layout in ("NHD", "HND")
        self.workspace_bytes = len(float_workspace_buffer)
        return PagedWrapper(self, float_workspace_buffer.device, kv_layout)


class PagedWrapper:
    def __init__(self, library, device, layout):
        self.library, self.device, self.layout, self.copy = library, device, layout, 0

    def plan(
        self, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len,
        num_qo_heads, num_kv_heads, head_dim_qk, page_size,
        *, causal=False, q_data_type=torch.float16, seq_lens=None, max_token_per_sequence=None,
        sm_scale, window_left=-1, logits_soft_cap=None,
    ):  # fmt: skip
        assert self.copy <= self.library.copies_done, "a plan in flight was overwritten"
        self.copy = self.library.plans = self.library.plans + 1
        # The library would fetch these from the device, and wait for them.
        on_host = qo_indptr, paged_kv_indptr, paged_kv_last_page_len, seq_lens
        check_indices(torch.device("cpu"), *on_host)
        check_indices(self.device, paged_kv_indices)
        assert head_dim_qk in (64, 128, 256) and paged_kv_indptr[-1] == len(paged_kv_indices)
        assert ((paged_kv_last_page_len >= 1) & (paged_kv_last_page_len <= page_size)).all()
        lengths = (paged_kv_indptr.diff() - 1) * page_size + paged_kv_last_page_len
        assert torch.equal(seq_lens, lengths) and max_token_per_sequence == qo_indptr.diff().max()
        tables = [paged_kv_indices[a:b] for a, b in pairwise(paged_kv_indptr.tolist())]
        softmax = causal, sm_scale, window_left, logits_soft_cap
        self.rows = qo_indptr.tolist(), tables, lengths.tolist(), *softmax
        self.expected = q_data_type, num_qo_heads, page_size, num_kv_heads, head_dim_qk

    def run(self, q, paged_kv_cache):
        assert isinstance(paged_kv_cache, tuple)
        k, v = (x.transpose(1, 2) if self.layout == "HND" else x for x in paged_kv_cache)
        self.library.check_pages(q, k, v)
        assert (q.dtype, q.shape[1], *k.shape[1:]) == self.expected
        return torch.empty_like(q) if q.is_meta else attend(q, k, v, *self.rows)
