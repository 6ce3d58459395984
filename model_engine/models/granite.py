"""Granite's mixture of experts, which scales its activations by constants, and its hybrid."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta
from msgspec.structs import replace

from model_engine.models.base import Family, Options
from model_engine.spec import (
    NO_ROPE,
    AttentionSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    Positive,
    RecurrenceSpec,
    RopeSpec,
    Scales,
    SoftmaxSpec,
    StackedExperts,
)
from relay_protocol.errors import SettingsError
from relay_protocol.settings import Count

_MOE = "block_sparse_moe"


class GraniteMoe(Family):
    model_type, architecture = "granitemoe", "GraniteMoeForCausalLM"

    attention_bias: bool = False
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    embedding_multiplier: float = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0

    def spec(self) -> ModelSpec:
        logits = 1 / self.logits_scaling
        scales = Scales(self.embedding_multiplier, self.residual_multiplier, logits)
        return replace(super().spec(), scales=scales)

    def attention(self, layer: int) -> AttentionSpec:
        bias = self.attention_bias
        return replace(super().attention(layer), qkv_bias=bias, out_bias=bias)

    def softmax(self, layer: int) -> SoftmaxSpec:
        return SoftmaxSpec(self.attention_multiplier)

    def mlp(self, layer: int) -> MlpSpec | MoeSpec:
        return self.moe()

    def moe(self) -> MoeSpec:
        return MoeSpec(
            experts=self.num_local_experts,
            top_k=self.num_experts_per_tok,
            expert=MlpSpec(self.intermediate_size),
            router_name=f"{_MOE}.router.layer",
            layout=StackedExperts(f"{_MOE}.input_linear.weight", f"{_MOE}.output_linear.weight"),
        )


class GraniteMoeHybrid(GraniteMoe):
    """Granite 4. Most of its layers are Mamba 2, and its smaller sizes have no experts."""

    model_type, architecture = "granitemoehybrid", "GraniteMoeHybridForCausalLM"
    implemented: ClassVar = Family.implemented | {
        "time_step_limit": ([0.0, {"__float__": "Infinity"}],),
        "normalization_function": ("rmsnorm",),
    }

    num_local_experts: Annotated[int, Meta(ge=0)] = 8
    num_experts_per_tok: Annotated[int, Meta(ge=0)] = 2
    shared_intermediate_size: Count = 1024
    position_embedding_type: Literal["rope", "nope"] | None = None
    mamba_n_heads: Count = 128
    mamba_n_groups: Count = 1
    mamba_d_state: Count = 256
    mamba_d_head: Count | Literal["auto"] = "auto"
    mamba_d_conv: Count = 4
    mamba_expand: Count = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False

    @classmethod
    def read(cls, config: Options) -> ModelSpec:
        layer_types = config.get("layer_types") or config.get("layers_block_type")
        return super().read(config | {"layer_types": layer_types})

    def mixer(self, layer: int) -> AttentionSpec | RecurrenceSpec:
        if not self.recurs(layer, default=True):
            return self.attention(layer)
        head_size, rest = divmod(self.mamba_expand * self.hidden_size, self.mamba_n_heads)
        if rest or self.mamba_d_head not in ("auto", head_size):
            raise SettingsError("mamba_n_heads * mamba_d_head must be mamba_expand * hidden_size")
        return RecurrenceSpec(
            kind="mamba2",
            heads=self.mamba_n_heads,
            key_heads=self.mamba_n_groups,
            key_dim=self.mamba_d_state,
            value_dim=head_size,
            taps=self.mamba_d_conv,
            conv_bias=self.mamba_conv_bias,
            bias=self.mamba_proj_bias,
        )

    def rope(self, layer: int) -> RopeSpec:
        return super().rope(layer) if self.position_embedding_type == "rope" else NO_ROPE

    def mlp(self, layer: int) -> MlpSpec | MoeSpec:
        shared = MlpSpec(self.shared_intermediate_size, name="shared_mlp", fused=True)
        return replace(self.moe(), shared=shared) if self.num_local_experts else shared
