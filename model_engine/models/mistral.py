"""Mistral, whose layers may have a sliding window, and Mixtral, which adds experts."""

from model_engine.models.base import Family
from model_engine.spec import MlpSpec, MoeSpec, SeparateExperts
from relay_protocol.settings import Count

_EXPERT = "block_sparse_moe.experts.{}"


class Mistral(Family):
    model_type, architecture = "mistral", "MistralForCausalLM"

    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131_072
    sliding_window: Count | None = 4096

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.slides(layer, default=True) else None


class Mixtral(Mistral):
    model_type, architecture = "mixtral", "MixtralForCausalLM"

    rms_norm_eps: float = 1e-5
    rope_theta: float = 1e6
    sliding_window: Count | None = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def mlp(self, layer: int) -> MoeSpec:
        return MoeSpec(
            experts=self.num_local_experts,
            top_k=self.num_experts_per_tok,
            expert=MlpSpec(self.intermediate_size),
            router_name="block_sparse_moe.gate",
            layout=SeparateExperts(gate=f"{_EXPERT}.w1", up=f"{_EXPERT}.w3", down=f"{_EXPERT}.w2"),
        )
