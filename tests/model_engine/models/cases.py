"""Small models that between them have every family, and every option that changes the maths."""

import copy

from tests.model_engine.tiny import write_model


def rope(kind, **options):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, "factor": 4.0, **options}}


ORIGINAL = {"original_max_position_embeddings": 128}
WINDOW = {"sliding_window": 13}
MIXED = WINDOW | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
QWEN_MOE = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 41}
GLM = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 41}
GEMMA_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": rope("linear")["rope_parameters"],
}
LATENT = {"head_dim": None, "num_key_value_heads": 6, "first_k_dense_replace": 1}
LATENT |= {"kv_lora_rank": 48, "qk_rope_head_dim": 16, "qk_nope_head_dim": 24, "v_head_dim": 20}
DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
DELTA_MOE = DELTA | QWEN_MOE | {"shared_expert_intermediate_size": 52}
MAMBA = {"layer_types": DELTA["layer_types"], "num_hidden_layers": 3, "head_dim": None}
MAMBA |= {"mamba_n_heads": 12, "mamba_d_state": 32, "shared_intermediate_size": 52}
MAMBA |= {"attention_multiplier": 0.2, "residual_multiplier": 0.7, "mamba_chunk_size": 16}

NATIVE = {
    "llama": ("llama", {}),
    "tied, sharded": ("llama", {"tie_word_embeddings": True, "shard": "100KB"}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}),
    "no grouping": ("llama", {"num_key_value_heads": 6, "head_dim": 64}),
    "one KV head": ("llama", {"num_key_value_heads": 1, "head_dim": 128}),
    "odd sizes": ("llama", {"hidden_size": 78, "intermediate_size": 51, "head_dim": 20}),
    "linear": ("llama", rope("linear")),
    "dynamic": ("llama", rope("dynamic")),
    "llama3": ("llama", rope("llama3", low_freq_factor=2.0, high_freq_factor=6.0, **ORIGINAL)),
    "mistral": ("mistral", WINDOW | {"shard": "100KB"}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2 yarn": ("qwen2", rope("yarn", **ORIGINAL)),
    "qwen3": ("qwen3", {"attention_bias": True}),
    "qwen3 yarn": (
        "qwen3",
        rope("yarn", beta_fast=8.0, mscale=2.0, mscale_all_dim=0.5, truncate=False, **ORIGINAL),
    ),
    "yarn magnitude": ("llama", rope("yarn", attention_factor=1.3, **ORIGINAL)),
    "qwen2 windows": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3 moe": ("qwen3_moe", QWEN_MOE | {"norm_topk_prob": True}),
    "qwen3 moe, partly dense": (
        "qwen3_moe",
        QWEN_MOE | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "mixtral": ("mixtral", WINDOW | {"num_local_experts": 5, "shard": "200KB"}),
    "granite": (
        "granitemoe",
        {"num_local_experts": 9, "num_experts_per_tok": 4, "attention_bias": True}
        | {"embedding_multiplier": 3.0, "attention_multiplier": 0.11}
        | {"residual_multiplier": 0.6, "logits_scaling": 0.8, "tie_word_embeddings": True},
    ),
    "glm": (
        "glm4_moe",
        GLM
        | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "n_shared_experts": 2}
        | {"use_qk_norm": True, "attention_bias": True},
    ),
    "glm, one group": ("glm4_moe", GLM | {"norm_topk_prob": False, "partial_rotary_factor": 0.25}),
    "gemma": (
        "gemma3_text",
        MIXED
        | {"query_pre_attn_scalar": 900, "final_logit_softcapping": 6.0}
        | {"rope_parameters": GEMMA_ROPE},
    ),
    "gpt-oss": ("gpt_oss", MIXED | {"num_local_experts": 6, "num_experts_per_tok": 3}),
    "deepseek": (
        "deepseek_v3",
        LATENT
        | GLM
        | {"q_lora_rank": 40, "n_group": 4, "topk_group": 2}
        | rope("yarn", mscale=1.0, mscale_all_dim=1.0, **ORIGINAL),
    ),
    "deepseek, plain queries": (
        "deepseek_v3",
        LATENT
        | GLM
        | {"q_lora_rank": None, "n_group": 1, "topk_group": 1}
        | {"rope_interleave": False, "kv_lora_rank": 22},
    ),
    "qwen3-next": ("qwen3_next", DELTA_MOE | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "qwen3.5": ("qwen3_5_text", DELTA | {"linear_conv_kernel_dim": 3}),
    "qwen3.5 moe": ("qwen3_5_moe_text", DELTA_MOE | {"linear_num_key_heads": 6}),
    "granite 4": ("granitemoehybrid", MAMBA | {"num_local_experts": 5}),
    "granite 4, dense": (
        "granitemoehybrid",
        MAMBA
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"}
        | {"mamba_n_groups": 2, "mamba_proj_bias": True, "mamba_conv_bias": False},
    ),
}

# These have no native family, and run on transformers' code.
OTHERS = {
    "gpt2": ("gpt2", {"num_key_value_heads": None, "head_dim": None}),
    "gpt-neox": ("gpt_neox", {"num_key_value_heads": None, "head_dim": None}),
    "opt": ("opt", {"num_key_value_heads": None, "head_dim": None, "ffn_dim": 136}),
    "phi3": ("phi3", WINDOW | {"pad_token_id": 0}),
    "starcoder2": ("starcoder2", WINDOW),
    "olmo2": ("olmo2", {}),
    "cohere2": ("cohere2", MIXED | {"head_dim": None, "logit_scale": 0.9}),
    "gemma2": ("gemma2", MIXED | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 6.0}),
    "nemotron": ("nemotron", {}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "pad_token_id": 0}),
    "olmoe": ("olmoe", {"head_dim": None, "num_experts": 5, "num_experts_per_tok": 2}),
}


def write_case(folder, case, **more):
    family, options = (NATIVE | OTHERS)[case]
    return write_model(folder, family, **copy.deepcopy(options) | more)
