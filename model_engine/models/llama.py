"""Llama, and the many models that are saved as one, such as SmolLM2."""

from msgspec.structs import replace

from model_engine.models.base import Family
from model_engine.spec import AttentionSpec, MlpSpec


class Llama(Family):
    model_type, architecture = "llama", "LlamaForCausalLM"

    attention_bias: bool = False
    mlp_bias: bool = False

    def attention(self, layer: int) -> AttentionSpec:
        bias = self.attention_bias
        return replace(super().attention(layer), qkv_bias=bias, out_bias=bias)

    def mlp(self, layer: int) -> MlpSpec:
        return MlpSpec(self.intermediate_size, bias=self.mlp_bias)
