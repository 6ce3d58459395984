"""The shapes of the models that the simulated benchmarks use, from each one's config.json."""

from typing import Any

from msgspec.structs import replace

from load_test.simulator.hardware import LLAMA_8B
from model_engine.models.deepseek import DeepseekV3
from model_engine.models.gpt_oss import GptOss
from model_engine.models.llama import Llama
from model_engine.models.qwen import Qwen3
from model_engine.quantization.schemes import read_scheme
from model_engine.spec import ModelSpec

LLAMA_70B_CONFIG: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "max_position_embeddings": 131_072,
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
DEEPSEEK_V3_CONFIG: dict[str, Any] = {
    "model_type": "deepseek_v3",
    "vocab_size": 129_280,
    "max_position_embeddings": 163_840,
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
    "num_nextn_predict_layers": 1,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
_QWEN3_32B_CONFIG = LLAMA_70B_CONFIG | {
    "vocab_size": 151_936,
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "intermediate_size": 25_600,
    "head_dim": 128,
}
_GPT_OSS_120B_CONFIG: dict[str, Any] = {
    "vocab_size": 201_088,
    "max_position_embeddings": 131_072,
    "num_hidden_layers": 36,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"] * 18,
    "quantization_config": {"quant_method": "mxfp4"},
}

MODELS: dict[str, ModelSpec] = {
    "Llama 8B": LLAMA_8B,
    "Llama 70B": Llama.read(LLAMA_70B_CONFIG),
    "Qwen3 32B": Qwen3.read(_QWEN3_32B_CONFIG),
    "gpt-oss-120b": replace(
        GptOss.read(_GPT_OSS_120B_CONFIG), quantization=read_scheme(_GPT_OSS_120B_CONFIG)
    ),
    "DeepSeek-V3": replace(
        DeepseekV3.read(DEEPSEEK_V3_CONFIG), quantization=read_scheme(DEEPSEEK_V3_CONFIG)
    ),
}
