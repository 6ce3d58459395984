"""GLM-4's mixture of experts, as in GLM-4.5 and later. It rotates only a part of each head."""

from typing import Annotated, ClassVar

from msgspec import Meta
from msgspec.structs import replace

from model_engine.models.base import Family
from model_engine.spec import AttentionSpec, GroupedSigmoidRouting, MlpSpec, MoeSpec
from relay_protocol.settings import Count


class SigmoidMoeFamily(Family):
    """The experts that GLM shares with DeepSeek. The defaults are GLM's."""

    first_k_dense_replace: int = 1
    moe_intermediate_size: Count = 1408
    n_routed_experts: Count = 128
    n_shared_experts: Annotated[int, Meta(ge=0)] = 1
    num_experts_per_tok: Count = 8
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    num_nextn_predict_layers: int | None = 1

    def mlp(self, layer: int) -> MlpSpec | MoeSpec:
        if layer < self.first_k_dense_replace:
            return super().mlp(layer)
        shared_size = self.n_shared_experts * self.moe_intermediate_size
        return MoeSpec(
            experts=self.n_routed_experts,
            top_k=self.num_experts_per_tok,
            expert=MlpSpec(self.moe_intermediate_size),
            routing=GroupedSigmoidRouting(
                self.n_group, self.topk_group, self.norm_topk_prob, self.routed_scaling_factor
            ),
            shared=MlpSpec(shared_size, name="mlp.shared_experts") if shared_size else None,
        )


class Glm4Moe(SigmoidMoeFamily):
    model_type, architecture = "glm4_moe", "Glm4MoeForCausalLM"
    implemented: ClassVar = Family.allowing("partial_rotary_factor")

    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131_072
    rms_norm_eps: float = 1e-5
    partial_rotary_factor: float | None = 0.5
    attention_bias: bool = False
    use_qk_norm: bool = False

    def attention(self, layer: int) -> AttentionSpec:
        plain = super().attention(layer)
        return replace(plain, qkv_bias=self.attention_bias, qk_norm=self.use_qk_norm)
