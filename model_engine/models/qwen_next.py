"""Qwen3-Next and Qwen3.5. Three layers in four are gated delta nets, and the rest attend."""

from typing import ClassVar

from msgspec.structs import replace

from model_engine.models.base import Family, Options
from model_engine.spec import (
    AttentionSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    MtpModules,
    RecurrenceKind,
    RecurrenceSpec,
    SoftmaxRouting,
    StackedExperts,
    VisionSpec,
)
from relay_protocol.errors import SettingsError
from relay_protocol.settings import Count


class Qwen35Text(Family):
    model_type, architecture = "qwen3_5_text", "Qwen3_5ForCausalLM"
    implemented: ClassVar = Family.allowing("partial_rotary_factor", "mrope_section") | {
        "attention_bias": (False,),
        "attn_output_gate": (True,),
    }
    kind: ClassVar[RecurrenceKind] = "delta"
    vision: ClassVar[VisionSpec | None] = None

    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 32_768
    partial_rotary_factor: float | None = 0.25
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Count = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    mtp_num_hidden_layers: int | None = 1  # Qwen3-Next has the layer, but not this key.

    def spec(self) -> ModelSpec:
        return replace(
            super().spec(), norm_offset=1.0, body="model.language_model", vision=self.vision
        )

    def mtp(self) -> MtpModules | None:
        if not self.mtp_num_hidden_layers:
            return None
        return MtpModules(
            layer="mtp.layers.0",
            embedding_norm="mtp.pre_fc_norm_embedding",
            hidden_norm="mtp.pre_fc_norm_hidden",
            projection="mtp.fc",
            norm="mtp.norm",
        )

    def mixer(self, layer: int) -> AttentionSpec | RecurrenceSpec:
        if self.slides(layer, default=False):
            raise SettingsError("this family has no sliding_attention layers, but layer_types does")
        if not self.recurs(layer, default=(layer + 1) % self.full_attention_interval != 0):
            return replace(self.attention(layer), qk_norm=True, output_gate=True)
        return RecurrenceSpec(
            kind=self.kind,
            heads=self.linear_num_value_heads,
            key_heads=self.linear_num_key_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
        )

    def rope_options(self, layer: int) -> Options:
        return {k: v for k, v in super().rope_options(layer).items() if k != "mrope_interleaved"}


class Qwen35MoeText(Qwen35Text):
    model_type, architecture = "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"

    intermediate_size: Count = 5632
    num_key_value_heads: Count | None = 2
    num_experts: Count = 256
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512

    def mlp(self, layer: int) -> MlpSpec | MoeSpec:
        return self.moe(SoftmaxRouting())

    def moe(self, routing: SoftmaxRouting) -> MoeSpec:
        return MoeSpec(
            experts=self.num_experts,
            top_k=self.num_experts_per_tok,
            expert=MlpSpec(self.moe_intermediate_size),
            routing=routing,
            shared=MlpSpec(self.shared_expert_intermediate_size, name="mlp.shared_expert"),
            shared_gate=True,
            layout=StackedExperts("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
        )


class Qwen3Next(Qwen35MoeText):
    model_type, architecture = "qwen3_next", "Qwen3NextForCausalLM"
    kind: ClassVar[RecurrenceKind] = "grouped_delta"

    num_experts: Count = 512
    num_experts_per_tok: Count = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Count = 1
    mlp_only_layers: set[int] | None = None

    def mlp(self, layer: int) -> MlpSpec | MoeSpec:
        if layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step:
            return MlpSpec(self.intermediate_size)
        return self.moe(SoftmaxRouting(self.norm_topk_prob))


class Qwen35(Qwen35Text):
    model_type, architecture = "qwen3_5", "Qwen3_5ForConditionalGeneration"
    vision = VisionSpec(has_grid=True)


class Qwen35Moe(Qwen35MoeText):
    model_type, architecture = "qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"
    vision = Qwen35.vision
