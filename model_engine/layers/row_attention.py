"""One sequence's attention over its blocks, in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kv_cache.hashes import blocks_for
from model_engine.quantization.kv import is_quantized
from model_engine.spec import SoftmaxSpec


def attend_to_row(
    q: Tensor,
    kv: Tensor,
    table: Tensor,
    start: int,
    softmax: SoftmaxSpec,
    sinks: Tensor | None,
    scales: Tensor | None,
    is_causal: bool = True,
) -> Tensor:
    """The queries are one sequence's, from position `start` on. A window hides only the past."""
    stop = start + len(q)
    window = softmax.window or stop
    first = max(0, start + 1 - window)
    seen = gather_kv(kv, table, first, stop, scales).to(q.dtype)
    visible = torch.ones(len(q), stop - first, dtype=torch.bool, device=q.device)
    visible = visible.triu(start - first + 1 - window)
    visible = visible.tril(start - first) if is_causal else visible
    values = seen[-1, :, :, : softmax.value_dim]
    return _attend(q.transpose(0, 1), seen[0], values, visible, softmax, sinks).transpose(0, 1)


def gather_kv(kv: Tensor, table: Tensor, first: int, stop: int, scales: Tensor | None) -> Tensor:
    """The KV of these positions: [K or V, KV head, token, dim]."""
    size = kv.shape[3]
    blocks = kv[table[first // size : blocks_for(stop, size)]]
    # The unseen slots are cut off, because a mask would leave zero times NaN.
    seen = blocks.permute(2, 1, 0, 3, 4).flatten(2, 3).narrow(2, first % size, stop - first)
    if not is_quantized(kv):
        return seen
    assert scales is not None
    return seen.float() * scales[:, :, None]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, softmax: SoftmaxSpec, sinks: Tensor | None
) -> Tensor:
    """The first three are [head, token, dim]. Torch's fused attention has no cap and no sinks."""
    if sinks is None and not softmax.soft_cap:
        return F.scaled_dot_product_attention(
            q[None], k[None], v[None], visible, scale=softmax.scale, enable_gqa=True
        )[0]
    k, v = (x.float().repeat_interleave(len(q) // len(x), dim=0) for x in (k, v))
    scores = q.float() @ k.mT * softmax.scale
    if cap := softmax.soft_cap:
        scores = cap * torch.tanh(scores / cap)
    scores = scores.masked_fill(~visible, -torch.inf)
    log_total = scores.logsumexp(2, keepdim=True)
    if sinks is not None:
        log_total = log_total.logaddexp(sinks[:, None, None])
    return ((scores - log_total).exp() @ v).to(q.dtype)
