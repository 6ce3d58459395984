"""Reads a model's config.json, and refuses any model that the engine cannot run exactly."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from relay_protocol.errors import SettingsError
from relay_protocol.settings import Count, WorkerSettings
from relay_protocol.shard import Shard

_Positive = Annotated[float, Meta(gt=0)]

# By model_type: the architecture, and what transformers assumes where config.json is silent.
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
_FAMILIES: dict[str, tuple[str, dict[str, int]]] = {
    "llama": ("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": (
        "MistralForCausalLM",
        {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    ),
    "qwen2": ("Qwen2ForCausalLM", _QWEN),
    "qwen3": ("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}),
}

# Options that change the maths, each with the values that are implemented.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "quantization_config": (),
    "per_layer_config": (),
    "dual_chunk_attention_config": (),
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1.0,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "mrope_section": (),
    "rope_type": ("default", "linear", "dynamic", "llama3", "yarn"),
}


class RopeConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """Rotary embedding parameters, under transformers' names."""

    rope_type: str
    rope_theta: Annotated[float, Meta(gt=1)]
    original_max_position_embeddings: Count
    factor: _Positive = 1.0
    low_freq_factor: _Positive = 1.0  # llama3
    high_freq_factor: _Positive = 4.0
    beta_fast: _Positive = 32.0  # This field and the rest are for YaRN.
    beta_slow: _Positive = 1.0
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True


class _HfConfig(Struct):
    """The keys of config.json that matter."""

    model_type: str
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Count | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    rope_theta: float = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None


class ModelConfig(Struct, frozen=True, kw_only=True):
    vocab_size: int
    max_context: int
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope: RopeConfig
    tied_embeddings: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    dtype: str  # the checkpoint's type

    @classmethod
    def load(cls, path: Path) -> "ModelConfig":
        """Read the config.json in the folder `path`."""
        source = path / "config.json"
        try:
            return _interpret(msgspec.json.decode(source.read_bytes(), type=dict[str, Any]))
        except (OSError, RecursionError, msgspec.DecodeError, SettingsError) as error:
            raise SettingsError(f"{source}: {error}") from error

    def context(self, settings: WorkerSettings) -> int:
        """The longest sequence that is served."""
        wanted = settings.max_model_len or self.max_context
        if wanted > self.max_context:
            raise SettingsError(
                f"max_model_len is {wanted}, but this model serves at most {self.max_context}"
            )
        return wanted

    def check_ranks(self, ranks: int, flag: str) -> None:
        sizes = [
            size
            for size in range(1, min(self.heads, self.mlp_size) + 1)
            if self.heads % size == 0 and 0 in (self.kv_heads % size, size % self.kv_heads)
        ]
        if ranks not in sizes:
            raise SettingsError(
                f"{flag} cannot be {ranks}: this model's {self.heads} heads and {self.kv_heads}"
                f" KV heads split among {', '.join(map(str, sizes))} ranks"
            )

    def of(self, shard: Shard) -> "ModelConfig":
        """The config of one rank's shard, which is the same model with fewer heads and less MLP."""
        return msgspec.structs.replace(
            self,
            heads=len(shard.part(self.heads)),
            kv_heads=len(shard.part(self.kv_heads)),
            mlp_size=len(shard.part(self.mlp_size)),
        )


def _interpret(raw: dict[str, Any]) -> ModelConfig:
    family = str(raw.get("model_type"))
    architecture, defaults = _FAMILIES.get(family, (None, {}))
    named = raw.get("architectures")
    if architecture is None or named not in (None, [], [architecture]):
        supported = ", ".join(name for name, _ in _FAMILIES.values())
        raise SettingsError(
            f"the architecture {named or family} (model_type {family}) is not supported; "
            f"these are: {supported}. For others, use --engine vllm"
        )
    _refuse_unimplemented(raw)
    file = msgspec.convert(defaults | raw, _HfConfig)

    heads = file.num_attention_heads
    kv_heads = file.num_key_value_heads or heads
    head_dim = file.head_dim or file.hidden_size // heads
    if heads % kv_heads:
        raise SettingsError(f"num_key_value_heads ({kv_heads}) must divide the {heads} heads")
    if head_dim % 2 or not head_dim:
        raise SettingsError(f"head_dim must be even and positive, not {head_dim}")

    rope = _rope(file)
    context = file.max_position_embeddings
    if rope.rope_type == "yarn":
        context = max(context, int(rope.original_max_position_embeddings * rope.factor))
    attention_bias = file.attention_bias and family in ("llama", "qwen3")
    return ModelConfig(
        vocab_size=file.vocab_size,
        # Within its window, sliding attention is full attention.
        max_context=min(context, _window(file) or context),
        layers=file.num_hidden_layers,
        hidden_size=file.hidden_size,
        mlp_size=file.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=file.rms_norm_eps,
        rope=rope,
        tied_embeddings=file.tie_word_embeddings,
        qkv_bias=attention_bias or family == "qwen2",
        out_bias=attention_bias,
        mlp_bias=file.mlp_bias and family == "llama",
        qk_norm=family == "qwen3",
        dtype=file.dtype or file.torch_dtype or "float32",
    )


def _refuse_unimplemented(options: dict[str, Any]) -> None:
    for name, implemented in _IMPLEMENTED.items():
        value = options.get(name)
        if value not in (None, {}, *implemented):
            shown = name if isinstance(value, dict) else f"{name} = {value!r}"
            raise SettingsError(f"{shown} is not supported")


def _rope(file: _HfConfig) -> RopeConfig:
    given = file.rope_scaling or file.rope_parameters or {}
    options = {
        "rope_type": given.get("type", "default"),
        "rope_theta": file.rope_theta,
        "original_max_position_embeddings": file.max_position_embeddings,
    } | {name: value for name, value in given.items() if value is not None}
    _refuse_unimplemented(options)
    for inert in ("type", "partial_rotary_factor", "finetuned"):
        options.pop(inert, None)
    rope = msgspec.convert(options, RopeConfig)
    if rope.rope_type != "default" and "factor" not in options:
        raise SettingsError(f"{rope.rope_type} RoPE scaling needs a factor")
    return rope


def _window(file: _HfConfig) -> int | None:
    """The sliding window, if any layer has one."""
    if unknown := set(file.layer_types or ()) - {"full_attention", "sliding_attention"}:
        raise SettingsError(f"layer_types = {sorted(unknown)} is not supported")
    if file.model_type == "mistral":
        return file.sliding_window
    if file.model_type == "llama" or not file.use_sliding_window:
        return None
    if file.layer_types is None:
        return file.sliding_window if file.max_window_layers < file.num_hidden_layers else None
    return file.sliding_window if "sliding_attention" in file.layer_types else None
