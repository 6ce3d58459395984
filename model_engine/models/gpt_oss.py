"""gpt-oss: experts with biases, attention sinks, and a sliding window in every other layer."""

from typing import ClassVar

from msgspec.structs import replace

from model_engine.models.base import Family, Options
from model_engine.spec import (
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    AttentionSpec,
    InterleavedExperts,
    MlpSpec,
    MoeSpec,
    SoftmaxRouting,
)
from relay_protocol.settings import Count

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOss(Family):
    model_type, architecture = "gpt_oss", "GptOssForCausalLM"
    implemented: ClassVar = Family.implemented | {
        "swiglu_alpha": (SWIGLU_ALPHA,),
        "swiglu_limit": (SWIGLU_LIMIT,),
    }

    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    max_position_embeddings: Count = 131_072
    rms_norm_eps: float = 1e-5
    rope_theta: float = 150_000.0
    attention_bias: bool = True
    sliding_window: Count | None = 128
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 4

    def attention(self, layer: int) -> AttentionSpec:
        bias = self.attention_bias
        return replace(super().attention(layer), qkv_bias=bias, out_bias=bias, sinks=True)

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.slides(layer, default=layer % 2 == 0) else None

    def rope_options(self, layer: int) -> Options:
        return super().rope_options(layer) or _DEFAULT_ROPE

    def mlp(self, layer: int) -> MoeSpec:
        return MoeSpec(
            experts=self.num_local_experts,
            top_k=self.num_experts_per_tok,
            expert=MlpSpec(self.intermediate_size, "clamped_swiglu", bias=True),
            routing=SoftmaxRouting(bias=True),
            router_name="mlp.router",
            layout=InterleavedExperts("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
        )
