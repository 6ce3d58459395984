"""What a model is made of. A family's file fills these in, and the layers are built from them.

This file imports no tensors, so the launcher and the router can read a model's spec.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from model_engine.quantization.schemes import Scheme
from relay_protocol.errors import SettingsError
from relay_protocol.settings import Count, ModelSettings, WorkerSettings
from relay_protocol.shard import Shard

Positive = Annotated[float, Meta(gt=0)]
Activation = Literal["silu", "gelu_tanh", "clamped_swiglu"]
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0  # the constants of `clamped_swiglu`


class RopeSpec(Struct, frozen=True, forbid_unknown_fields=True):
    """Rotary embedding parameters, under transformers' names."""

    rope_type: str
    rope_theta: Annotated[float, Meta(gt=1)]
    original_max_position_embeddings: Count
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0  # llama3
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0  # This field and the rest are for YaRN.
    beta_slow: Positive = 1.0
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    mrope_section: tuple[int, int, int] = (11, 11, 10)  # for images that are laid out on a grid

    def width(self, head_dim: int) -> int:
        """How many of a head's leading dimensions are rotated."""
        return int(head_dim * self.partial_rotary_factor)


NO_ROPE = RopeSpec("default", 10_000.0, 1, partial_rotary_factor=0.0)


class SoftmaxSpec(Struct, frozen=True):
    """How a query's products with the keys become weights."""

    scale: float
    window: int | None = None  # A query sees this many tokens, counting itself.
    soft_cap: float | None = None
    value_dim: int | None = None  # If set, no values are cached: they are this much of each key.


class LatentSpec(Struct, frozen=True):
    """The sizes of latent attention. The last three are those of one head."""

    q_rank: int | None  # None if the queries are not compressed
    kv_rank: int
    plain_dim: int  # the part of a query or a key that is not rotated
    rotary_dim: int
    value_dim: int
    interleaved: bool  # RoPE pairs each dimension with its neighbour.


class AttentionSpec(Struct, frozen=True, kw_only=True):
    rope: RopeSpec
    softmax: SoftmaxSpec
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    sinks: bool = False  # Each head has a learned score, which takes weight but has no value.
    output_gate: bool = False  # `q_proj` also gives each head a gate on its output.
    latent: LatentSpec | None = None


# Qwen3-Next stores a delta net's projections grouped by key head, and Qwen3.5 stores them apart.
RecurrenceKind = Literal["delta", "grouped_delta", "mamba2"]


class RecurrenceSpec(Struct, frozen=True, kw_only=True):
    """A causal convolution, and then a linear recurrence whose state is a matrix for each head."""

    kind: RecurrenceKind
    heads: int
    key_heads: int  # Several heads may share a query and a key.
    key_dim: int
    value_dim: int
    taps: int  # the convolution's width
    conv_bias: bool = False
    bias: bool = False

    def __post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise SettingsError(
                f"{self.key_heads} key heads do not divide {self.heads} state heads"
            )
        if not 2 <= self.taps <= 16:
            raise SettingsError(f"a convolution must be from 2 to 16 wide, not {self.taps}")

    @property
    def is_delta(self) -> bool:
        return self.kind != "mamba2"

    @property
    def channels(self) -> int:
        """The convolution's: all the queries, then the keys, then the values."""
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def head_state(self) -> int:
        """The numbers in a head's state: its matrix, and then its last inputs to the convolution.

        Heads that share a key each keep its inputs, so any head can move to any rank.
        """
        return self.key_dim * self.value_dim + (self.taps - 1) * (2 * self.key_dim + self.value_dim)

    def of(self, shard: Shard) -> "RecurrenceSpec":
        heads, key_heads = len(shard.part(self.heads)), len(shard.part(self.key_heads))
        return replace(self, heads=heads, key_heads=key_heads)


class MlpSpec(Struct, frozen=True):
    size: int
    activation: Activation = "silu"
    bias: bool = False
    name: str = "mlp"  # of its module
    fused: bool = (
        False  # Its matrices are `input_linear`, with the gates first, and `output_linear`.
    )

    def total_rows(self) -> int:
        """The rows of its matrices. Each is as long as the hidden state."""
        return 3 * self.size

    def active_rows(self, tokens: int) -> float:
        """How many of those rows a step of `tokens` reads."""
        return self.total_rows()

    def of(self, shard: Shard) -> "MlpSpec":
        return replace(self, size=len(shard.part(self.size)))


class SoftmaxRouting(Struct, frozen=True):
    """A token takes the experts with the highest softmax probabilities."""

    normalize: bool = True  # The chosen experts' weights then add up to 1.
    bias: bool = False


class GroupedSigmoidRouting(Struct, frozen=True):
    """A token first takes its best groups of experts, and then the best experts in those."""

    groups: int
    top_groups: int
    normalize: bool
    scale: float


class SeparateExperts(Struct, frozen=True):
    """The checkpoint has three matrices for each expert. Its number replaces the braces."""

    gate: str = "mlp.experts.{}.gate_proj"
    up: str = "mlp.experts.{}.up_proj"
    down: str = "mlp.experts.{}.down_proj"


class StackedExperts(Struct, frozen=True):
    """The checkpoint has two tensors of [expert, output, input]. The gates precede the ups.

    It may have `SeparateExperts` instead, which is how transformers saves some of these models.
    """

    gate_up: str
    down: str


class InterleavedExperts(Struct, frozen=True):
    """The checkpoint has two tensors of [expert, input, output]. Gates alternate with ups."""

    gate_up: str
    down: str


class MoeSpec(Struct, frozen=True, kw_only=True):
    """A mixture of experts."""

    experts: int
    top_k: int  # experts for each token
    expert: MlpSpec
    routing: SoftmaxRouting | GroupedSigmoidRouting = SoftmaxRouting()
    shared: MlpSpec | None = None  # Every token also passes through this MLP.
    shared_gate: bool = False  # A learned gate weighs that MLP's output.
    router_name: str = "mlp.gate"
    layout: SeparateExperts | StackedExperts | InterleavedExperts = SeparateExperts()

    def __post_init__(self) -> None:
        choices = self.experts
        if isinstance(routing := self.routing, GroupedSigmoidRouting):
            size, rest = divmod(self.experts, routing.groups)
            if rest or size < 2 or routing.top_groups > routing.groups:
                raise SettingsError(
                    f"{self.experts} experts do not suit n_group = {routing.groups}"
                    f" and topk_group = {routing.top_groups}"
                )
            choices = size * routing.top_groups
        if not 0 < self.top_k <= choices:
            raise SettingsError(f"num_experts_per_tok is {self.top_k}, of only {choices} experts")

    def total_rows(self) -> int:
        shared = self.shared.total_rows() if self.shared else 0
        return self.experts * (self.expert.total_rows() + 1) + shared

    def active_rows(self, tokens: int) -> float:
        """The expected number, if tokens choose their experts evenly and independently."""
        idle = self.experts * (1 - self.top_k / self.experts) ** tokens
        return self.total_rows() - idle * self.expert.total_rows()

    def of(self, shard: Shard, whole_experts: bool = False) -> "MoeSpec":
        expert = self.expert if whole_experts else self.expert.of(shard)
        return replace(self, expert=expert, shared=self.shared and self.shared.of(shard))


class LayerSpec(Struct, frozen=True):
    mixer: AttentionSpec | RecurrenceSpec
    mlp: MlpSpec | MoeSpec

    def of(self, shard: Shard, whole_experts: bool = False) -> "LayerSpec":
        mixer, mlp = self.mixer, self.mlp
        return LayerSpec(
            mixer.of(shard) if isinstance(mixer, RecurrenceSpec) else mixer,
            mlp.of(shard, whole_experts) if isinstance(mlp, MoeSpec) else mlp.of(shard),
        )


class Scales(Struct, frozen=True):
    """Constant factors on a model's activations."""

    embedding: float = 1.0
    residual: float = 1.0  # on what attention and the MLP add to the residual stream
    logits: float = 1.0


class VisionSpec(Struct, frozen=True):
    """How the features of a checkpoint's vision tower enter its text model."""

    is_bidirectional: bool = False  # as in `Image`
    has_grid: bool = False


class MtpModules(Struct, frozen=True, kw_only=True):
    """Where a checkpoint keeps the first of its next-token layers, and the modules around it."""

    layer: str
    embedding_norm: str
    hidden_norm: str
    projection: str  # It takes the outputs of those two norms, in that order.
    norm: str
    draft_vocab_size: int | None = None  # If set, the layer has an LM head of its own, this short.


class ModelSpec(Struct, frozen=True, kw_only=True):
    impl: Literal["native", "transformers"] = "native"  # whose model code runs
    vocab_size: int
    max_context: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    tied_embeddings: bool
    dtype: str  # the checkpoint's type
    quantization: Scheme | None = None  # the checkpoint's
    prefix: str = ""  # of the text model's tensors, in a checkpoint that has other parts too
    body: str = "model"  # the module that has the layers, unless the checkpoint calls it "model"
    scales: Scales = Scales()
    logit_soft_cap: float | None = None
    norm_offset: float = 0.0  # A norm's gain is its weight plus this.
    sandwich_norms: bool = False  # The outputs of attention and the MLP are normed too.
    overflows_float16: bool = False  # With trained weights, its activations are too large.
    vision: VisionSpec | None = None
    mtp: MtpModules | None = None

    @property
    def attentions(self) -> list[AttentionSpec]:
        """Each kind of attention layer, once."""
        mixers = dict.fromkeys(layer.mixer for layer in self.layers)
        return [mixer for mixer in mixers if isinstance(mixer, AttentionSpec)]

    @property
    def recurrence(self) -> RecurrenceSpec | None:
        """A model's recurrent layers are all alike."""
        return next((x.mixer for x in self.layers if isinstance(x.mixer, RecurrenceSpec)), None)

    @property
    def is_latent(self) -> bool:
        return any(attention.latent for attention in self.attentions)

    @property
    def mlps(self) -> list[MlpSpec]:
        """Each kind of dense MLP, once. Shared experts count as dense."""
        dense = (layer.mlp for layer in self.layers if isinstance(layer.mlp, MlpSpec))
        return list(dict.fromkeys([*dense, *(moe.shared for moe in self.moes if moe.shared)]))

    @property
    def moes(self) -> list[MoeSpec]:
        """Each kind of mixture of experts, once."""
        return list(dict.fromkeys(x.mlp for x in self.layers if isinstance(x.mlp, MoeSpec)))

    def layer_weights(self, tokens: int | None = None) -> float:
        """How many weights the layers' matrices have, or how many a step of `tokens` reads."""
        mlps = (x.mlp.active_rows(tokens) if tokens else x.mlp.total_rows() for x in self.layers)
        return self.hidden_size * sum(mlps) + sum(self._mixer_weights(x.mixer) for x in self.layers)

    def context(self, settings: WorkerSettings) -> int:
        """The longest sequence that is served."""
        wanted = settings.max_model_len or self.max_context
        if wanted > self.max_context:
            raise SettingsError(
                f"max_model_len is {wanted}, but this model serves at most {self.max_context}"
            )
        return wanted

    def check_options(self, settings: WorkerSettings) -> None:
        """Refuse the settings that this model cannot follow."""
        stored = self.quantization
        # vLLM's users often give `--quantization fp8` for a checkpoint that is in FP8.
        is_redundant = stored and settings.quantization == stored.formats[0].kind == "fp8"
        if stored and settings.quantization and not is_redundant:
            raise SettingsError(
                f"this checkpoint is already quantized ({stored.method}): leave out --quantization"
            )
        native_only = {
            "--quantization": settings.quantization,
            "--kv-cache-dtype": settings.kv_cache_dtype != "auto",
            "--deterministic": settings.deterministic,
        }
        for flag, is_given in native_only.items():
            if is_given and self.impl == "transformers":
                raise SettingsError(f"{flag} cannot go with a model on transformers' code")

    def check_ranks(self, ranks: int, flag: str) -> None:
        if ranks > 1 and self.impl == "transformers":
            raise SettingsError(f"{flag} must be 1 for a model that runs on transformers' code")
        narrowest = min(mlp.size for mlp in [*self.mlps, *(moe.expert for moe in self.moes)])
        counts = [(self.heads, self.kv_heads)]
        counts += [(state.heads, state.key_heads)] if (state := self.recurrence) else []
        sizes = [
            size
            for size in range(1, min(self.heads, narrowest) + 1)
            if all(heads % size == 0 and 0 in (kv % size, size % kv) for heads, kv in counts)
        ]
        if ranks not in sizes:
            raise SettingsError(
                f"{flag} cannot be {ranks}: this model's {self.heads} heads and {self.kv_heads}"
                f" KV heads split among {', '.join(map(str, sizes))} ranks"
            )

    def shares_experts(self, settings: ModelSettings) -> bool:
        """Whether `--enable-expert-parallel` is given, and each rank would get an expert."""
        experts = min((moe.experts for moe in self.moes if self.impl == "native"), default=0)
        return settings.enable_expert_parallel and 1 < settings.most_ranks <= experts

    def of(self, shard: Shard, whole_experts: bool = False) -> "ModelSpec":
        """The spec of one rank's shard, which is the same model with fewer heads and less MLP."""
        return replace(
            self,
            heads=len(shard.part(self.heads)),
            kv_heads=len(shard.part(self.kv_heads)),
            layers=tuple(layer.of(shard, whole_experts) for layer in self.layers),
        )

    def _mixer_weights(self, mixer: AttentionSpec | RecurrenceSpec) -> int:
        hidden, heads = self.hidden_size, self.heads
        if isinstance(mixer, RecurrenceSpec):
            return hidden * (mixer.channels + 2 * mixer.heads * mixer.value_dim)
        if (x := mixer.latent) is None:
            return hidden * self.head_dim * ((2 + mixer.output_gate) * heads + 2 * self.kv_heads)
        queries = heads * (x.plain_dim + x.rotary_dim)
        weights = x.q_rank * (hidden + queries) if x.q_rank else hidden * queries
        weights += x.kv_rank * heads * (x.plain_dim + x.value_dim)
        return weights + hidden * (self.head_dim + heads * x.value_dim)
