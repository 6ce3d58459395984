"""`LayerKernels` in plain torch. The tuned backends are checked against these."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from model_engine.backends.reference.low_rank import TorchLowRank
from model_engine.backends.reference.recurrence import recurrence
from model_engine.batch import ForwardBatch
from model_engine.layers.kernels import Gains, KeyTile, LayerKernels
from model_engine.layers.row_attention import attend_to_row, gather_kv
from model_engine.loader.weights import LinearWeights
from model_engine.quantization.kv import encode
from model_engine.quantization.matrix import dense
from model_engine.spec import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation, SoftmaxSpec

ActAndMul = Callable[[Tensor, Activation], Tensor]


def act_and_mul(gate_up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    match activation:
        case "silu":
            return F.silu(gate) * up
        case "gelu_tanh":
            return F.gelu(gate, approximate="tanh") * up
        case "clamped_swiglu":
            gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
            return gate * torch.sigmoid(SWIGLU_ALPHA * gate) * (up + 1)


class TorchLinear:
    """Quantized weights stay packed, and are dequantized for each product."""

    def __init__(self, weights: LinearWeights) -> None:
        self.weight, self.bias, _ = weights

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, dense(self.weight), self.bias)

    def rows(self, indices: Tensor) -> Tensor:
        if isinstance(self.weight, Tensor):
            return F.embedding(indices, self.weight)
        return dense(self.weight[indices])


def gated_linear(
    gate_up: LinearWeights, activation: Activation, activate: ActAndMul = act_and_mul
) -> Callable[[Tensor], Tensor]:
    linear = TorchLinear(gate_up)
    return lambda x: activate(linear(x), activation)


class TorchExperts:
    """It reads the chosen experts on the host, so a CUDA graph cannot hold it."""

    def __init__(self, gate_up: LinearWeights, down: LinearWeights, activation: Activation) -> None:
        self._gate_up, self._down, self._activation = gate_up, down, activation

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        outputs = x.new_empty(*chosen.shape, x.shape[1])
        for expert in chosen.flatten().bincount().nonzero().flatten().tolist():
            tokens, places = torch.where(chosen == expert)
            gated = act_and_mul(_apply(self._gate_up, expert, x[tokens]), self._activation)
            outputs[tokens, places] = _apply(self._down, expert, gated)
        return (outputs * weights[:, :, None]).sum(1).to(x.dtype)


def _apply(experts: LinearWeights, expert: int, x: Tensor) -> Tensor:
    weight, bias, _ = experts
    return F.linear(x, dense(weight[expert]), None if bias is None else bias[expert])


def head_linear(weight: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda x: (x.transpose(0, 1) @ weight.mT).transpose(0, 1)


def add_norm(x: Tensor, residual: Tensor | None, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    summed = x if residual is None else residual + x
    wide = summed.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (gain * normed.to(x.dtype)).to(x.dtype), summed


def rope_store(
    qkv: Tensor,
    gains: Gains,
    eps: float,
    rope: Tensor,
    kv: Tensor,
    positions: Tensor,
    slots: Tensor,
    scales: Tensor | None = None,
) -> Tensor:
    _, kv_heads, _, _, dim = kv.shape
    q, k, v = qkv.view(len(qkv), -1, dim).tensor_split([-2 * kv_heads, -kv_heads], dim=1)
    cos, sin = rope[positions].unsqueeze(1).chunk(2, dim=-1)

    def rotate(x: Tensor, gain: Tensor | None) -> Tensor:
        normed = x if gain is None else add_norm(x, None, gain, eps)[0]
        a, b, rest = normed.float().tensor_split([cos.shape[-1], rope.shape[-1]], dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)

    store_kv(rotate(k, gains[1]), v, kv, slots, scales)
    return rotate(q, gains[0])


def store_kv(k: Tensor, v: Tensor, kv: Tensor, slots: Tensor, scales: Tensor | None = None) -> None:
    _store(torch.stack([k, v], dim=1), kv, slots, scales)


def store_latent(vectors: Tensor, kv: Tensor, slots: Tensor, scales: Tensor | None = None) -> None:
    _store(vectors[:, None, None], kv, slots, scales)


def _store(vectors: Tensor, kv: Tensor, slots: Tensor, scales: Tensor | None) -> None:
    """`vectors` is [token, K or V, KV head, dim]."""
    encoded = encode(vectors, scales, kv.dtype).transpose(1, 2)
    kv[slots // kv.shape[3], :, :, slots % kv.shape[3]] = encoded


class TorchAttention:
    capturable = False

    def __call__(
        self,
        q: Tensor,
        kv: Tensor,
        batch: ForwardBatch,
        softmax: SoftmaxSpec,
        sinks: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> Tensor:
        queries = torch.split(q, [stop - start for start, stop in batch.spans])
        rows = zip(queries, batch.tables, batch.spans, strict=True)
        rule = softmax, sinks, scales
        return torch.cat([attend_to_row(x, kv, table, at, *rule) for x, table, (at, _) in rows])


def attend_to_tile(
    q: Tensor,
    kv: Tensor,
    batch: ForwardBatch,
    softmax: SoftmaxSpec,
    sinks: Tensor | None,
    scales: Tensor | None,
    tile: KeyTile,
) -> Tensor:
    """`tile.running` has the result so far, and the logarithm of its weights' total."""
    (start, stop), width = batch.spans[0], softmax.value_dim or q.shape[2]
    mixed, log_total = tile.running[:, :, :width], tile.running[:, :, -1]
    if not tile.first:
        mixed.zero_()
        log_total[:] = -torch.inf if sinks is None else sinks
    positions = torch.arange(tile.first, min(tile.stop, stop), device=q.device)
    seen = gather_kv(kv, tile.table[0], 0, len(positions), scales).float()
    seen = seen.repeat_interleave(q.shape[1] // kv.shape[1], dim=1)
    scores = torch.einsum("thd,hkd->thk", q.float(), seen[0]) * softmax.scale
    if cap := softmax.soft_cap:
        scores = cap * torch.tanh(scores / cap)
    is_later = positions > torch.arange(start, stop, device=q.device)[:, None, None]
    scores = scores.masked_fill(is_later, -torch.inf)
    both = log_total.logaddexp(scores.logsumexp(2))
    added = torch.einsum("thk,hkd->thd", (scores - both[:, :, None]).exp(), seen[-1, :, :, :width])
    mixed.mul_((log_total - both).exp()[:, :, None]).add_(added)
    log_total.copy_(both)
    return mixed.to(q.dtype).contiguous()


TORCH_KERNELS = LayerKernels(
    linear=TorchLinear,
    gated_linear=gated_linear,
    experts=TorchExperts,
    head_linear=head_linear,
    add_norm=add_norm,
    rope_store=rope_store,
    store_latent=store_latent,
    attention=TorchAttention(),
    attend_to_tile=attend_to_tile,
    recurrence=recurrence,
    sigmoid=torch.sigmoid,
    low_rank=TorchLowRank(act_and_mul),
)
