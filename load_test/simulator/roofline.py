"""Calculates a GPU worker's step times and pool sizes from a model's spec and a card's.

Each part of a step is bound by the bytes that it reads or by its arithmetic. The parts run one
after another, with the collectives between them.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from load_test.simulator.gpus import GpuSpec
from model_engine.cache_layout import CacheLayout
from model_engine.quantization.schemes import LOAD_TIME_FORMATS, WeightFormat
from model_engine.spec import AttentionSpec, ModelSpec, MoeSpec
from relay_protocol.settings import StepLimits, WorkerSettings
from relay_protocol.shard import Shard
from relay_protocol.step_time import StepTime, StepWork
from relay_protocol.views import Profile

# The shares of a card's specification that an engine reaches.
_BANDWIDTH_SHARE, _PRODUCT_SHARE, _ATTENTION_SHARE, _LINK_SHARE = 0.85, 0.65, 0.45, 0.8
_EXPERT_SHARE = 0.5  # Experts' products are small and uneven.
_MEMORY_SHARE = 0.9  # The rest holds activations, graphs and the CUDA context.
# The seconds that a layer's small kernels take whatever their work, and that a collective does.
_LAYER_SECONDS, _ROUTING_SECONDS = 30e-6, 25e-6
_ALL_REDUCE_SECONDS, _ALL_TO_ALL_SECONDS = 10e-6, 40e-6
_EAGER_LAYER_SECONDS = 250e-6  # The host launches a layer that no CUDA graph holds.
_ACTIVATION_PASSES = 32  # A layer's small kernels move this many hidden states for each token.
_ROW_SECONDS = 5e-6  # to sample a token
_WIDTH = 2  # the bytes of a number that is not quantized


class Parallelism(NamedTuple):
    """The shape of one worker."""

    tp: int = 1
    dp: int = 1
    shares_experts: bool = False

    @property
    def gpus(self) -> int:
        return self.tp * self.dp

    def __str__(self) -> str:
        return f"tp{self.tp}" + f" dp{self.dp}" * (self.dp > 1) + " ep" * self.shares_experts


class EngineTraits(NamedTuple):
    """What some other engines do, and kvrelay's does not. Checking their figures takes these."""

    all_products_in_fp8: bool = False  # and FP8 tokens on their way to the experts
    expands_latents: bool = False  # for a prompt's attention
    graphs_with_all_to_all: bool = False
    balances_experts: bool = False


_KVRELAY = EngineTraits()


class _Matrices(NamedTuple):
    """One GPU's part of some weights."""

    size: float  # bytes
    token_seconds: float  # of arithmetic, for each token of the step


class _Attention(NamedTuple):
    """One GPU's seconds in all the layers of one kind."""

    window: float
    per_key_read: float
    per_decode_pair: float
    per_prefill_pair: float


class Roofline:
    """The speed and the capacity of one data-parallel rank, which is `shape.tp` GPUs."""

    def __init__(
        self,
        model: ModelSpec,
        gpu: GpuSpec,
        shape: Parallelism,
        settings: WorkerSettings,
        traits: EngineTraits = _KVRELAY,
        drafter: ModelSpec | None = None,
    ) -> None:
        """The memory of a `drafter` is counted here. Its time is not."""
        self._drafter = drafter and Roofline(drafter, gpu, shape, settings)
        self.shape, self._model, self._gpu, self._settings = shape, model, gpu, settings
        self._traits, self._rank = traits, model.of(Shard(0, shape.tp), shape.shares_experts)
        self._bandwidth = 1e9 * gpu.bandwidth * _BANDWIDTH_SHARE
        self._kv_width = _WIDTH if settings.kv_cache_dtype == "auto" else 1
        self.ranks_in_step = shape.dp if shape.shares_experts else 1
        self._moes = Counter(x.mlp for x in self._rank.layers if isinstance(x.mlp, MoeSpec))
        self._expert_ranks = shape.gpus if shape.shares_experts else 1
        self._dense, self._head, self._experts = self._matrices()
        self._attentions = self._attention_kinds()
        self._layout = CacheLayout.of(model)
        values = 1 if model.is_latent else 2
        self._head_bytes = self._layout.block_layers * model.head_dim * values * self._kv_width
        self._state_bytes = 4 * math.prod(self._layout.state_shape(model))
        self._fixed, self._per_token = self._overheads()
        self._all_to_all = self._all_to_all_seconds()

    @property
    def weight_bytes(self) -> float:
        """What each GPU holds."""
        embedding = 0 if self._model.tied_embeddings else self._head.size
        layers = self._dense.size + sum(each.size for each in self._experts.values())
        drafter = self._drafter.weight_bytes if self._drafter else 0
        return layers + drafter + self._head.size + embedding

    @property
    def free_bytes(self) -> float:
        """What each GPU has left for its cache."""
        share = min(_MEMORY_SHARE, self._settings.gpu_memory_utilization)
        return 1e9 * self._gpu.memory * share - self.weight_bytes

    @cached_property
    def profile(self) -> Profile:
        """Its pool is empty if the weights do not fit."""
        model, layout, tp = self._model, self._layout, self.shape.tp
        token_bytes = self._head_bytes * self._rank.kv_heads  # on each GPU
        if drafter := self._drafter:
            token_bytes += drafter._head_bytes * drafter._rank.kv_heads
        limits, room = StepLimits.of(self._settings, gpu=True), max(0.0, self.free_bytes)
        states = limits.state_slots(int(room * tp) // 2, self._state_bytes)
        room = max(0.0, room - states * self._state_bytes / tp)
        return Profile(
            device="cuda",
            step=self._linear_step(),
            link_bytes_per_second=self.link_speed(tp, is_near=False),
            kv_bytes_per_token=self._head_bytes * model.kv_heads,
            kv_tokens=int(room / token_bytes),
            max_context=model.context(self._settings),
            limits=limits,
            windows=layout.windows,
            state_bytes=self._state_bytes,
            states=states,
        )

    def link_speed(self, receiver_tp: int, is_near: bool) -> float:
        """Pairs of GPUs write at once. A head that several receiving GPUs hold is sent to each."""
        pairs, copies = min(self.shape.tp, receiver_tp), max(1, receiver_tp / self._model.kv_heads)
        link = self._gpu.link if is_near else self._gpu.network
        return 1e9 * _LINK_SHARE * link * pairs / copies

    def step_seconds(self, works: Sequence[StepWork]) -> float:
        """`works` are those of the ranks that share experts, or of a fair sample of them."""
        seconds = self._fixed + max(map(self._own_seconds, set(works)))
        if not self._moes:
            return seconds
        tokens = [work.rows + work.tokens for work in works]
        if not self.shape.shares_experts:
            return seconds + self._expert_seconds(tokens[0])
        mean = sum(tokens) / len(tokens)
        exchanged = max(max(tokens), mean * self._imbalance())  # by the busiest sender or receiver
        return seconds + self._expert_seconds(mean * self.shape.dp) + exchanged * self._all_to_all

    def _own_seconds(self, work: StepWork) -> float:
        """All that a rank computes for its own tokens."""
        rows, context, prompt_tokens, pairs = work
        tokens, sequences = rows + prompt_tokens, rows + (prompt_tokens > 0)
        seconds = self._product(self._dense, tokens) + self._product(self._head, sequences)
        seconds += tokens * self._per_token + rows * _ROW_SECONDS
        seconds += 2 * sequences * self._state_bytes / self.shape.tp / self._bandwidth
        for window, per_key_read, per_decode_pair, per_prefill_pair in self._attentions:
            keys = min(context, sequences * window) if sequences else 0
            decoding = keys * rows / sequences * per_decode_pair if rows else 0.0
            seconds += _overlapped(keys * per_key_read, decoding)
            seconds += min(pairs, prompt_tokens * window) * per_prefill_pair if pairs else 0.0
        return seconds

    def _product(self, matrices: _Matrices, tokens: float) -> float:
        return _overlapped(matrices.size / self._bandwidth, tokens * matrices.token_seconds)

    def _expert_seconds(self, tokens: float) -> float:
        """A step reads only the experts that its tokens choose."""
        seconds = 0.0
        for moe, (size, token_seconds) in self._experts.items():
            chosen = 1 - (1 - moe.top_k / moe.experts) ** tokens
            arithmetic = tokens * token_seconds * self._imbalance()
            seconds += _overlapped(size * chosen / self._bandwidth, arithmetic)
        return seconds

    def _imbalance(self) -> float:
        """The busiest GPU's tokens over the mean, if experts' loads vary by their own mean."""
        if self._traits.balances_experts:
            return 1.0
        ranks, experts = self._expert_ranks, next(iter(self._moes)).experts
        return 1 + math.sqrt(2 * math.log(ranks) * ranks / experts)

    def _matrices(self) -> tuple[_Matrices, _Matrices, dict[MoeSpec, _Matrices]]:
        """The layers' weights apart from the routed experts', the LM head, and those experts."""
        model, rank = self._model, self._rank
        scheme, named = model.quantization, self._settings.quantization
        stored = scheme.formats[0] if scheme else LOAD_TIME_FORMATS[named] if named else None
        dense_format = None if scheme and scheme.method == "mxfp4" else stored  # as in gpt-oss
        routed, experts = 0.0, {}
        for moe, layers in self._moes.items():
            weights = layers * moe.experts * moe.expert.total_rows() * model.hidden_size
            routed, held = routed + weights, weights / self._expert_ranks
            flops = self._flops(stored, is_expert=True) * _EXPERT_SHARE
            active = held * moe.top_k / moe.experts
            experts[moe] = _Matrices(held * _width_of(stored), 2 * active / flops)
        dense = rank.layer_weights() - routed
        head = model.vocab_size * model.hidden_size / self.shape.tp
        return (
            _Matrices(
                dense * _width_of(dense_format),
                2 * dense / (self._flops(dense_format) * _PRODUCT_SHARE),
            ),
            _Matrices(head * _WIDTH, 2 * head / (self._flops(None) * _PRODUCT_SHARE)),
            experts,
        )

    def _flops(self, weights: WeightFormat | None, is_expert: bool = False) -> float:
        """The engine dequantizes all but dense FP8 weights that have one scale for each row."""
        is_fp8 = weights is not None and weights.kind == "fp8" and self._gpu.has_fp8
        is_native = weights is not None and not (weights.group or is_expert)
        doubles = is_fp8 and (is_native or self._traits.all_products_in_fp8)
        return 1e12 * self._gpu.peak * (2 if doubles else 1)

    def _attention_kinds(self) -> list[_Attention]:
        rank, flops = self._rank, 1e12 * self._gpu.peak * _ATTENTION_SHARE
        mixers = Counter(x.mixer for x in rank.layers if isinstance(x.mixer, AttentionSpec))
        kinds = []
        for mixer, layers in mixers.items():
            cached = rank.kv_heads * rank.head_dim * (1 if mixer.latent else 2)
            width = prefill_width = rank.head_dim + (mixer.softmax.value_dim or rank.head_dim)
            if (latent := mixer.latent) and self._traits.expands_latents:
                prefill_width = latent.plain_dim + latent.rotary_dim + latent.value_dim
            per_width = 2 * layers * rank.heads / flops
            read = layers * cached * self._kv_width / self._bandwidth
            window = mixer.softmax.window or math.inf
            kinds.append(_Attention(window, read, width * per_width, prefill_width * per_width))
        return kinds

    def _overheads(self) -> tuple[float, float]:
        """The seconds of small kernels and all-reduces: in every step, and for each token."""
        layers, moe_layers, tp = len(self._model.layers), self._moes.total(), self.shape.tp
        state = self._model.hidden_size * _WIDTH
        fixed = layers * _LAYER_SECONDS + moe_layers * _ROUTING_SECONDS
        per_token = layers * _ACTIVATION_PASSES * state / tp / self._bandwidth
        if tp > 1:
            fixed += 2 * layers * _ALL_REDUCE_SECONDS
            ring = 2 * (tp - 1) / tp * state
            per_token += 2 * layers * ring / (1e9 * self._gpu.link * _LINK_SHARE)
        if self.shape.shares_experts:
            fixed += 2 * moe_layers * _ALL_TO_ALL_SECONDS
            fixed += 0 if self._traits.graphs_with_all_to_all else layers * _EAGER_LAYER_SECONDS
        return fixed, per_token

    def _all_to_all_seconds(self) -> float:
        """Each of a rank's tokens goes to each of its experts, and comes back."""
        gpu, ranks = self._gpu, self._expert_ranks
        copies = sum(layers * moe.top_k for moe, layers in self._moes.items())
        there = 1 if self._traits.all_products_in_fp8 else _WIDTH
        size = copies * self._model.hidden_size * (there + _WIDTH) / self.shape.tp
        near = min(ranks, gpu.per_machine)
        slowest = max((near - 1) / gpu.link, (ranks - near) / gpu.network)
        return size / ranks * slowest / (1e9 * _LINK_SHARE)

    def _linear_step(self) -> StepTime:
        """The straight lines from an empty step to a large batch, and to a large chunk."""
        rows, context, tokens = 64, 64 * 1024, 2048
        works = StepWork(1), StepWork(rows), StepWork(rows, context), StepWork(tokens=tokens)
        base, batch, long_batch, chunk = (self.step_seconds([work]) for work in works)
        attention = self.step_seconds([StepWork(tokens=tokens, pairs=tokens**2)]) - chunk
        slopes = (batch - base) / rows, (long_batch - batch) / context, (chunk - base) / tokens
        return StepTime(base, *slopes, attention / tokens**2)


def _overlapped(reading: float, computing: float) -> float:
    """A kernel hides the shorter of the two behind the longer, but never entirely."""
    return math.hypot(reading, computing)


def _width_of(weights: WeightFormat | None) -> float:
    """The bytes of a weight, with its share of a scale."""
    if weights is None:
        return _WIDTH
    code = 1 if weights.kind in ("int8", "fp8") else 0.5
    return code + (_WIDTH / weights.group if weights.group and weights.kind != "fp8" else 0)
