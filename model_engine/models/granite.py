"""Granite's mixture of experts, which scales its activations by constants."""

from msgspec.structs import replace

from model_engine.models.base import Family
from model_engine.spec import (
    AttentionSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    Positive,
    Scales,
    SoftmaxSpec,
    StackedExperts,
)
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

    def mlp(self, layer: int) -> MoeSpec:
        return MoeSpec(
            experts=self.num_local_experts,
            top_k=self.num_experts_per_tok,
            expert=MlpSpec(self.intermediate_size),
            router_name=f"{_MOE}.router.layer",
            layout=StackedExperts(f"{_MOE}.input_linear.weight", f"{_MOE}.output_linear.weight"),
        )
