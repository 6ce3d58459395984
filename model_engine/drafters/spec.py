"""What a trained drafter is made of, and whether it suits the served model.

This file imports no tensors, so a drafter is refused before any worker starts.
"""

from pathlib import Path
from typing import Annotated, ClassVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from model_engine.cache_layout import CacheLayout
from model_engine.loader.checkpoint import tensor_names
from model_engine.loader.config import read_json
from model_engine.models.base import Options
from model_engine.models.qwen import Qwen3
from model_engine.spec import LayerSpec, ModelSpec, MtpModules
from relay_protocol.errors import SettingsError
from relay_protocol.settings import Amount, Count, WorkerSettings

_Z_LAB, _MUSE = "DFlashDraftModel", "MuseGlimmerAssistantModel"  # the architectures of DFlash


class DrafterSpec(Struct, frozen=True):
    name: ClassVar[str]  # as in --speculative

    model: ModelSpec  # its own layers, with all ranks' parts together

    def kv_shape(self, served: ModelSpec, block_size: int) -> tuple[int, ...]:
        """What a block keeps with each served KV head: [layer, KV head, K or V, token, dim]."""
        own, parts = self.model, 1 if self.model.is_latent else 2
        heads = max(1, own.kv_heads // served.kv_heads)
        return len(own.layers), heads, parts, block_size, own.head_dim


class MtpSpec(DrafterSpec, frozen=True):
    name = "mtp"

    modules: MtpModules


class DFlashSpec(DrafterSpec, frozen=True):
    name = "dflash"

    block_size: int  # The last known token counts, so a block has one draft fewer.
    mask_token: int
    target_layers: tuple[int, ...]  # It reads the outputs of these layers of the served model.
    are_causal: tuple[bool, ...]  # by layer. In the others, a block's tokens all see each other.
    projection: str  # This and the next name the modules that join those outputs.
    projection_norm: str


class _DFlashConfig(Qwen3, kw_only=True):
    """Its layers are Qwen3's. The options that are refused are those of DFlash's successors."""

    implemented: ClassVar = Qwen3.allowing("is_causal") | {
        **dict.fromkeys(("conv_kernel_size", "selector_rank", "quantization_config"), ()),
        **dict.fromkeys(("attention_sink_bias", "sample_from_anchor", "use_swa"), (False,)),
        "projector_type": ("dflash",),
    }

    block_size: Annotated[int, Meta(ge=2, le=64)]
    mask_token_id: Amount
    target_layer_ids: Annotated[tuple[Amount, ...], Meta(min_length=1)]
    num_target_layers: Count | None = None
    is_causal: bool | None = None
    causal: bool | None = None

    def window(self, layer: int) -> int | None:
        """A window that looks both ways does not count the query itself."""
        if not (self.slides(layer, default=False) and self.sliding_window):
            return None
        if self.sliding_window < self.block_size:
            raise SettingsError("sliding_window must be at least block_size")
        return self.sliding_window + (not self.attends_causally(layer))

    def attends_causally(self, layer: int) -> bool:
        stated = (each for each in (self.is_causal, self.causal) if each is not None)
        return next(stated, self.slides(layer, default=False))


def load_drafter_spec(
    model: ModelSpec, settings: WorkerSettings, draft_folder: Path | None
) -> DrafterSpec | None:
    """The drafter that `--speculative` names, if any. Raises if it cannot draft for `model`."""
    if (name := settings.trained_drafter) is None:
        return None
    conflicts = {
        "a model on transformers' code": model.impl == "transformers",
        "a model whose attention layers all have sliding windows": CacheLayout.of(model).windows[0],
        "--two-phase-prefill": settings.two_phase_prefill,
        # The libraries plan a step for the served model's heads.
        f"--attention-backend {settings.attention_backend}": (
            name == "dflash" and settings.attention_backend in ("flash-attn", "flashinfer")
        ),
    }
    if conflict := next((each for each in conflicts if conflicts[each]), None):
        raise SettingsError(f"--speculative {name} cannot go with {conflict}")
    if name == "mtp":
        return _mtp_spec(model)
    assert draft_folder is not None
    return _dflash_spec(model, draft_folder / "config.json")


def is_dflash(folder: Path) -> bool:
    config = read_json(folder / "config.json")
    return "dflash_config" in config or config.get("architectures") in ([_Z_LAB], [_MUSE])


def require_mtp_weights(model: ModelSpec, folder: Path) -> None:
    """Quantized and fine-tuned copies of a model often keep its config, but drop these layers."""
    assert model.mtp is not None
    wanted = f"{model.prefix}{model.mtp.hidden_norm}.weight"
    if wanted not in tensor_names(folder):
        raise SettingsError(
            f"--speculative mtp needs next-token layers, but the weights in {folder} lack {wanted}"
        )


def _mtp_spec(model: ModelSpec) -> MtpSpec:
    if model.mtp is None:
        raise SettingsError(
            "--speculative mtp needs a checkpoint with next-token layers, as those of DeepSeek-V3,"
            " GLM-4.5 and Qwen3.5 have. This model's config.json declares none"
        )
    layer = LayerSpec(model.attentions[-1], model.layers[-1].mlp)
    return MtpSpec(replace(model, layers=(layer,)), model.mtp)


def _dflash_spec(served: ModelSpec, source: Path) -> DFlashSpec:
    given = read_json(source)
    if (named := given.get("architectures")) not in ([_Z_LAB], [_MUSE]):
        raise SettingsError(
            f"--speculative dflash needs a --draft-model whose architecture is {_Z_LAB} or {_MUSE},"
            f" but {source} has {named!r:.80}"
        )
    defaults: Options = {"vocab_size": served.vocab_size}
    modules = "fc", "hidden_norm"
    if named == [_MUSE]:
        defaults["is_causal"], modules = False, ("encoder.fc", "encoder.output_norm_enc")
    try:
        options = defaults | given | msgspec.convert(given.get("dflash_config") or {}, Options)
        _DFlashConfig.refuse_unimplemented(options)
        config = msgspec.convert(options, _DFlashConfig)
        model = config.spec()
    except (msgspec.ValidationError, SettingsError) as error:
        raise SettingsError(f"--draft-model cannot be used: {source}: {error}") from error
    _check_made_for(served, config)
    are_causal = tuple(map(config.attends_causally, range(len(model.layers))))
    block = config.block_size, config.mask_token_id
    return DFlashSpec(model, *block, config.target_layer_ids, are_causal, *modules)


def _check_made_for(served: ModelSpec, config: _DFlashConfig) -> None:
    layers, vocab = len(served.layers), served.vocab_size
    sizes = {
        "hidden_size": served.hidden_size,
        "vocab_size": vocab,
        "draft_vocab_size": vocab,
        "num_target_layers": layers,
    }
    problems = [
        f"its {key} is {value}, where this model needs {size}"
        for key, size in sizes.items()
        if (value := getattr(config, key)) not in (None, size)
    ]
    if (deepest := max(config.target_layer_ids)) >= layers:
        problems.append(f"it reads layer {deepest}, and this model has {layers} layers")
    if config.mask_token_id >= vocab:
        problems.append(f"its mask token is {config.mask_token_id}, of only {vocab} tokens")
    heads, own, theirs = config.num_attention_heads, config.kv_heads, served.kv_heads
    if heads % theirs or max(own, theirs) % min(own, theirs):
        problems.append(
            f"its {heads} heads and {own} KV heads do not split among this model's {theirs}"
        )
    if problems:
        raise SettingsError(f"--draft-model was made for another model: {'; '.join(problems)}")
