"""Reads a model's config.json, and refuses any model that the engine cannot run exactly."""

from pathlib import Path

import msgspec

from model_engine.loader.checkpoint import MODELOPT_CONFIG
from model_engine.models.base import Family, Options
from model_engine.models.deepseek import DeepseekV3, KimiK2, KimiK25
from model_engine.models.gemma import Gemma3, Gemma3Text
from model_engine.models.glm import Glm4Moe
from model_engine.models.gpt_oss import GptOss
from model_engine.models.granite import GraniteMoe, GraniteMoeHybrid
from model_engine.models.idefics import Idefics3
from model_engine.models.llama import Llama
from model_engine.models.mistral import Mistral, Mixtral
from model_engine.models.qwen import Qwen2, Qwen3, Qwen3Moe
from model_engine.models.qwen_next import Qwen3Next, Qwen35, Qwen35Moe, Qwen35MoeText, Qwen35Text
from model_engine.quantization.schemes import read_scheme
from model_engine.spec import ModelSpec
from model_engine.transformers_impl.config import read_transformers_spec
from relay_protocol.errors import SettingsError
from relay_protocol.settings import ModelImpl

FAMILIES: list[type[Family]] = [
    Llama,
    Mistral,
    Mixtral,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    GraniteMoe,
    Glm4Moe,
    Gemma3Text,
    Gemma3,
    GptOss,
    DeepseekV3,
    KimiK2,
    KimiK25,
    Qwen3Next,
    Qwen35Text,
    Qwen35,
    Qwen35MoeText,
    Qwen35Moe,
    GraniteMoeHybrid,
    Idefics3,
]


def load_spec(path: Path, impl: ModelImpl = "auto") -> ModelSpec:
    """Read the config.json in the folder `path`."""
    source = path / "config.json"
    config = read_json(source)
    if (path / MODELOPT_CONFIG).is_file() and not config.get("quantization_config"):
        config["quantization_config"] = read_json(path / MODELOPT_CONFIG) | {
            "quant_method": "modelopt"
        }
    try:
        return _read(path, config, impl)
    except (msgspec.ValidationError, SettingsError) as error:
        raise SettingsError(
            f"{source}: {error}. Another engine may run it: --engine vllm"
        ) from error


def read_json(source: Path) -> Options:
    try:
        return msgspec.json.decode(source.read_bytes(), type=Options)
    except (OSError, RecursionError, msgspec.DecodeError) as error:
        raise SettingsError(f"{source}: {error}") from error


def _read(path: Path, config: Options, impl: ModelImpl) -> ModelSpec:
    scheme = read_scheme(config)
    model_type, named = config.get("model_type"), config.get("architectures")
    if isinstance(named, list):  # Transformers and Kimi's makers differ by an underscore.
        named = [str(name).replace("Kimi_", "Kimi") for name in named]
    for family in () if impl == "transformers" else FAMILIES:
        if model_type == family.model_type and named in (None, [], [family.architecture]):
            return msgspec.structs.replace(family.read(config), quantization=scheme)
    if impl == "native":
        native = ", ".join(dict.fromkeys(family.architecture for family in FAMILIES))
        raise SettingsError(f"{named or model_type} is not one of the native families ({native})")
    if scheme:
        raise SettingsError("quantization_config is not supported on transformers' code")
    return read_transformers_spec(path, config)
