"""Reads a model's config through transformers, which knows every architecture's names for it."""

from pathlib import Path
from typing import Any

import msgspec

from model_engine.loader.summary import ModelSummary
from model_engine.models.base import LayerCount, Options
from model_engine.spec import NO_ROPE, AttentionSpec, LayerSpec, MlpSpec, ModelSpec, SoftmaxSpec
from relay_protocol.errors import SettingsError

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_UNSUPPORTED = {
    "kv_lora_rank": "latent attention",
    # This goes by a token's index in the step, and begins too late for the start-up check to see.
    "attn_temperature_tuning": "scaling queries by position",
}


def read_transformers_spec(path: Path, options: Options) -> ModelSpec:
    """Only the sizes here are exact. The layers are a plain decoder's until `probe` has run."""
    for name in ("num_hidden_layers", "n_layer"):  # Transformers makes lists of this length.
        msgspec.convert({name: options.get(name)}, dict[str, LayerCount | None])
    config = _causal_lm_config(path, options)
    for name, feature in _UNSUPPORTED.items():
        if getattr(config, name, None):
            raise SettingsError(f"{feature} ({name}) is not supported")

    try:
        sizes = {name: getattr(config, name, None) for name in ModelSummary.__struct_fields__}
    except RuntimeError as error:  # Transformers will not give one value for layers that differ.
        raise SettingsError("its layers have heads of different shapes") from error
    sizes["dtype"] = str(config.dtype or "float32").removeprefix("torch.")
    model = msgspec.convert({name: size for name, size in sizes.items() if size}, ModelSummary)
    head_dim = model.head_dim or model.hidden_size // model.num_attention_heads
    attention = AttentionSpec(rope=NO_ROPE, softmax=SoftmaxSpec(head_dim**-0.5))
    return ModelSpec(
        impl="transformers",
        vocab_size=model.vocab_size,
        max_context=_exact_context(config, model.max_position_embeddings),
        hidden_size=model.hidden_size,
        heads=model.num_attention_heads,
        kv_heads=_kv_heads(config, model),
        head_dim=head_dim,
        layers=(LayerSpec(attention, MlpSpec(4 * model.hidden_size)),) * model.num_hidden_layers,
        norm_eps=0.0,
        tied_embeddings=bool(getattr(config, "tie_word_embeddings", False)),
        dtype=model.dtype,
    )


def _causal_lm_config(path: Path, options: Options) -> Any:
    """The config of the text model, if transformers has a decoder whose attention we can supply."""
    import transformers  # This is slow to import, and native families do without it.

    model_type = options.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise SettingsError(
            f"transformers {transformers.__version__} does not know the model_type {model_type}"
        )
    try:
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # Each config class validates in its own way.
        raise SettingsError(" ".join(str(error).split())) from error
    model: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    named = config.architectures or []
    if model is None or config.is_encoder_decoder or named not in ([], [model.__name__]):
        kind = "a causal language model"
        if "text_config" in options:
            kind = "a text-only model, and no native family loads its text part"
        raise SettingsError(f"{', '.join(named) or model_type} is not {kind}")
    text_config = config.get_text_config()
    if others := set(getattr(text_config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise SettingsError(f"layer_types = {sorted(others)} is not supported")
    if not model.is_backend_compatible():
        raise SettingsError(f"{model.__name__} does not let another attention be plugged in")
    return text_config


def _kv_heads(config: Any, model: ModelSummary) -> int:
    if getattr(config, "multi_query", False):
        return 1
    return model.num_key_value_heads or model.num_attention_heads


def _exact_context(config: Any, context: int) -> int:
    """Past its original context, LongRoPE would rotate a whole batch by its longest row's rule."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return min(context, int(rope["original_max_position_embeddings"]))
    return context
