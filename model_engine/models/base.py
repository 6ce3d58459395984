"""The keys of config.json that every family has, and the plain decoder that they describe."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from model_engine.spec import (
    AttentionSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    MtpModules,
    RecurrenceSpec,
    RopeSpec,
    SoftmaxSpec,
)
from relay_protocol.errors import SettingsError
from relay_protocol.settings import Count

LayerCount = Annotated[int, Meta(ge=1, le=1024)]
# "attention" and "mamba" are the names in Granite's published files.
LayerType = Literal["full_attention", "sliding_attention", "linear_attention", "attention", "mamba"]
_RECURRENT = "linear_attention", "mamba"
Options = dict[str, Any]


class Family(Struct, kw_only=True):
    """A subclass adds its family's keys, and overrides the methods for what is different.

    A field's default is what transformers assumes when config.json lacks the key.
    """

    model_type: ClassVar[str]
    architecture: ClassVar[str]
    # Options that change the maths, each with the values that are implemented.
    implemented: ClassVar[dict[str, tuple[object, ...]]] = {
        "per_layer_config": (),
        "dual_chunk_attention_config": (),
        "hidden_act": ("silu", "swish"),
        "partial_rotary_factor": (1.0,),
        "rope_interleaved": (False,),
        "is_causal": (True,),
        "mrope_section": (),
        "rope_type": ("default", "linear", "dynamic", "llama3", "yarn"),
    }

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: LayerCount
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-6
    tie_word_embeddings: bool = False
    layer_types: list[LayerType] | None = None
    partial_rotary_factor: float | None = None
    rope_theta: float = 10_000.0
    rope_scaling: Options | None = None
    rope_parameters: Options | None = None
    dtype: str | None = None
    torch_dtype: str | None = None
    num_nextn_predict_layers: int | None = 0
    num_mtp_layers: int | None = None  # Transformers also takes that count under this name.
    draft_vocab_size: Count | None = None

    def __post_init__(self) -> None:
        heads = self.num_attention_heads
        if heads % self.kv_heads:
            raise SettingsError(
                f"num_key_value_heads ({self.kv_heads}) must divide the {heads} heads"
            )
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise SettingsError("layer_types must have one entry for each of num_hidden_layers")

    @classmethod
    def read(cls, config: Options) -> ModelSpec:
        """Of a model with a vision tower, this reads the text part."""
        config = msgspec.convert(config.get("text_config") or {}, Options) | config
        cls.refuse_unimplemented(config)
        return msgspec.convert(config, cls).spec()

    @classmethod
    def allowing(cls, *names: str) -> dict[str, tuple[object, ...]]:
        """`implemented`, for a family that takes any value of these options."""
        return {name: values for name, values in cls.implemented.items() if name not in names}

    @classmethod
    def refuse_unimplemented(cls, options: Options) -> None:
        for name, implemented in cls.implemented.items():
            value = options.get(name)
            if value not in (None, {}, *implemented):
                shown = name if isinstance(value, dict) else f"{name} = {value!r}"
                raise SettingsError(f"{shown} is not supported")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def spec(self) -> ModelSpec:
        layers = [LayerSpec(self.mixer(i), self.mlp(i)) for i in range(self.num_hidden_layers)]
        ropes = [layer.mixer.rope for layer in layers if isinstance(layer.mixer, AttentionSpec)]
        if not ropes:
            raise SettingsError("a model with no attention layer is not supported")
        return ModelSpec(
            vocab_size=self.vocab_size,
            max_context=min(map(self._context, ropes)),
            hidden_size=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_size,
            layers=tuple(layers),
            norm_eps=self.rms_norm_eps,
            tied_embeddings=self.tie_word_embeddings,
            dtype=self.dtype or self.torch_dtype or "float32",
            mtp=self.mtp(),
        )

    def mtp(self) -> MtpModules | None:
        """DeepSeek-V3 numbers its next-token layers after the others, and most families follow."""
        counts = self.num_mtp_layers, self.num_nextn_predict_layers
        if not next((count for count in counts if count is not None), 0):
            return None
        layer = f"model.layers.{self.num_hidden_layers}"
        return MtpModules(
            layer=layer,
            embedding_norm=f"{layer}.enorm",
            hidden_norm=f"{layer}.hnorm",
            projection=f"{layer}.eh_proj",
            norm=f"{layer}.shared_head.norm",
            draft_vocab_size=self.draft_vocab_size,
        )

    def mixer(self, layer: int) -> AttentionSpec | RecurrenceSpec:
        if self.recurs(layer, default=False):
            raise SettingsError("this family has no linear_attention layers, but layer_types does")
        return self.attention(layer)

    def attention(self, layer: int) -> AttentionSpec:
        return AttentionSpec(rope=self.rope(layer), softmax=self.softmax(layer))

    def softmax(self, layer: int) -> SoftmaxSpec:
        return SoftmaxSpec(self.head_size**-0.5, self.window(layer))

    def window(self, layer: int) -> int | None:
        return None

    def slides(self, layer: int, default: bool) -> bool:
        """Whether the layer has a window. `default` applies if there are no `layer_types`."""
        return self.layer_types[layer] == "sliding_attention" if self.layer_types else default

    def recurs(self, layer: int, default: bool) -> bool:
        return self.layer_types[layer] in _RECURRENT if self.layer_types else default

    def mlp(self, layer: int) -> MlpSpec | MoeSpec:
        return MlpSpec(self.intermediate_size)

    def rope_options(self, layer: int) -> Options:
        return self.rope_scaling or self.rope_parameters or {}

    def rope(self, layer: int) -> RopeSpec:
        given = self.rope_options(layer)
        options = {
            "rope_type": given.get("type", "default"),
            "rope_theta": self.rope_theta,
            "original_max_position_embeddings": self.max_position_embeddings,
            "partial_rotary_factor": self.partial_rotary_factor or 1.0,
        } | {name: value for name, value in given.items() if value is not None}
        self.refuse_unimplemented(options)
        for inert in ("type", "finetuned"):
            options.pop(inert, None)
        rope = msgspec.convert(options, RopeSpec)
        if rope.rope_type != "default" and "factor" not in options:
            raise SettingsError(f"{rope.rope_type} RoPE scaling needs a factor")
        sizes = {
            "head_dim": self.head_size,
            "the rotary part of a head": rope.width(self.head_size),
        }
        for name, size in sizes.items():
            if size % 2 or not size:
                raise SettingsError(f"{name} must be even and positive, not {size}")
        return rope

    def _context(self, rope: RopeSpec) -> int:
        """YaRN may reach further than `max_position_embeddings` says."""
        stretched = rope.original_max_position_embeddings * rope.factor
        return max(self.max_position_embeddings, int(stretched) if rope.rope_type == "yarn" else 0)
