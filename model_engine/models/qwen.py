"""Qwen2 and Qwen2.5, Qwen3, and Qwen3's mixture of experts."""

from msgspec.structs import replace

from model_engine.models.base import Family
from model_engine.spec import AttentionSpec, MlpSpec, MoeSpec, SoftmaxRouting
from relay_protocol.settings import Count


class Qwen2(Family):
    model_type, architecture = "qwen2", "Qwen2ForCausalLM"

    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32_768
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    max_window_layers: int = 28  # Despite the name, the layers before this one have no window.

    def attention(self, layer: int) -> AttentionSpec:
        return replace(super().attention(layer), qkv_bias=True)

    def window(self, layer: int) -> int | None:
        slides = self.slides(layer, default=layer >= self.max_window_layers)
        return self.sliding_window if self.use_sliding_window and slides else None


class Qwen3(Qwen2):
    model_type, architecture = "qwen3", "Qwen3ForCausalLM"

    head_dim: Count | None = 128
    attention_bias: bool = False

    def attention(self, layer: int) -> AttentionSpec:
        bias = self.attention_bias
        return replace(super().attention(layer), qkv_bias=bias, out_bias=bias, qk_norm=True)


class Qwen3Moe(Qwen3):
    model_type, architecture = "qwen3_moe", "Qwen3MoeForCausalLM"

    num_key_value_heads: Count | None = 4
    head_dim: Count | None = None
    num_experts: Count = 128
    num_local_experts: Count | None = None  # Transformers 5 saves `num_experts` under this name.
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: set[int] | None = None

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def mlp(self, layer: int) -> MlpSpec | MoeSpec:
        if layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step:
            return super().mlp(layer)
        return MoeSpec(
            experts=self.num_local_experts or self.num_experts,
            top_k=self.num_experts_per_tok,
            expert=MlpSpec(self.moe_intermediate_size),
            routing=SoftmaxRouting(self.norm_topk_prob),
        )
