"""DeepSeek-V3, which has latent attention, and Kimi K2, which has the same architecture."""

import math
from typing import ClassVar

from msgspec.structs import replace

from model_engine.models.base import Family, Options
from model_engine.models.glm import SigmoidMoeFamily
from model_engine.spec import AttentionSpec, LatentSpec, ModelSpec, SoftmaxSpec
from relay_protocol.settings import Count


class DeepseekV3(SigmoidMoeFamily):
    model_type, architecture = "deepseek_v3", "DeepseekV3ForCausalLM"
    implemented: ClassVar = Family.implemented | {
        "attention_bias": (False,),
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "moe_layer_freq": (1,),
    }

    max_position_embeddings: Count = 4096
    q_lora_rank: Count | None = 1536
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    rope_interleave: bool = True
    first_k_dense_replace: int = 3
    moe_intermediate_size: Count = 2048
    n_routed_experts: Count = 256
    n_group: Count = 8
    topk_group: Count = 4
    routed_scaling_factor: float = 2.5

    @property
    def head_size(self) -> int:
        """Only this part of a head is rotated."""
        return self.qk_rope_head_dim

    def spec(self) -> ModelSpec:
        """To the cache and the kernels, all heads share one KV head, which is the latent."""
        width = self.kv_lora_rank + self.qk_rope_head_dim
        return replace(super().spec(), kv_heads=1, head_dim=width)

    def attention(self, layer: int) -> AttentionSpec:
        dims = self.qk_nope_head_dim, self.qk_rope_head_dim, self.v_head_dim
        latent = LatentSpec(self.q_lora_rank, self.kv_lora_rank, *dims, self.rope_interleave)
        return replace(super().attention(layer), latent=latent)

    def softmax(self, layer: int) -> SoftmaxSpec:
        scale, rope = (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5, self.rope(layer)
        if rope.rope_type != "default" and rope.mscale_all_dim:
            scale *= (1 + 0.1 * rope.mscale_all_dim * math.log(max(rope.factor, 1))) ** 2
        return SoftmaxSpec(scale, value_dim=self.kv_lora_rank)


class KimiK2(DeepseekV3):
    model_type = "kimi_k2"


class KimiK25(DeepseekV3):
    """The text part of Kimi K2.5 and later, which have a vision tower too."""

    model_type, architecture = "kimi_k25", "KimiK25ForConditionalGeneration"

    tie_word_embeddings: bool = True

    @classmethod
    def read(cls, config: Options) -> ModelSpec:
        return replace(super().read(config), prefix="language_model.")
