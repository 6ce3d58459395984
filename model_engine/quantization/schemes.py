"""Reads a checkpoint's `quantization_config`, and refuses any scheme that has no reader.

This file imports no tensors, so a refusal comes before any worker starts.
"""

from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from relay_protocol.errors import SettingsError
from relay_protocol.settings import Count

# What a code stands for. The levels of `normal4` lie closer together near zero, as weights do.
Kind = Literal["int8", "int4", "normal4", "fp8", "fp4"]
Method = Literal["fp8", "compressed-tensors", "awq", "gptq", "gptq_v2", "mxfp4", "modelopt"]
_Options = dict[str, Any]


class WeightFormat(NamedTuple):
    kind: Kind
    group: int = 0  # inputs that share a scale. 0 is a whole row.
    asymmetric: bool = False


MXFP4, NVFP4 = WeightFormat("fp4", 32), WeightFormat("fp4", 16)
LOAD_TIME_FORMATS = {
    "int8": WeightFormat("int8", 64),
    "int4": WeightFormat("normal4", 64),
    "fp8": WeightFormat("fp8"),
}


class Scheme(Struct, frozen=True):
    """How a checkpoint is quantized. Its tensors show which matrices are, and in which format."""

    method: Method
    formats: tuple[WeightFormat, ...]
    block_rows: int = 1  # outputs that share a scale
    reorders_inputs: bool = False


def read_scheme(config: _Options) -> Scheme | None:
    """`config` is the whole of config.json."""
    text = msgspec.convert(config.get("text_config") or {}, _Options)
    given = config.get("quantization_config") or text.get("quantization_config")
    if not given:
        return None
    try:
        options = msgspec.convert(given, _Options)
        method = str(options.get("quant_method")).lower()
        if method not in _READERS:
            raise SettingsError(f"quant_method = {method!r:.80} is not supported")
        return _READERS[method](options)
    except (msgspec.ValidationError, SettingsError) as error:
        raise SettingsError(f"in quantization_config, {error}") from error


def _one_of(options: _Options, name: str, *allowed: object) -> Any:
    """An option's value. The first of the `allowed` values is its default."""
    value = allowed[0] if options.get(name) in (None, {}) else options[name]
    value = value.lower() if isinstance(value, str) else value
    if value not in allowed:
        shown = name if isinstance(value, dict) else f"{name} = {value!r:.80}"
        raise SettingsError(f"{shown} is not supported")
    return value


def _group(size: object) -> int:
    if size in (None, -1):
        return 0
    if type(size) is not int or size <= 0 or size % 16:
        raise SettingsError(f"a group of {size!r:.80} inputs is not a multiple of 16")
    return size


def _block(shape: object) -> tuple[int, int]:
    rows, columns = msgspec.convert(shape, tuple[Count, Count] | None) or (1, None)
    return rows, _group(columns)


def _fp8(options: _Options) -> Scheme:
    _one_of(options, "fmt", "e4m3")
    _one_of(options, "expert_dtype", "fp8")
    rows, columns = _block(options.get("weight_block_size"))
    return Scheme("fp8", (WeightFormat("fp8", columns),), rows)


def _awq(options: _Options) -> Scheme:
    _one_of(options, "bits", 4)
    _one_of(options, "zero_point", True)
    for name in ("version", "format", "checkpoint_format"):
        _one_of(options, name, "gemm")
    return Scheme("awq", (WeightFormat("int4", _group(options.get("group_size", 128)), True),))


def _gptq(options: _Options) -> Scheme:
    _one_of(options, "pack_dtype", "int32")
    _one_of(options, "is_marlin_format", False)
    _one_of(options, "rotation", None)
    if any(msgspec.convert(options.get("dynamic") or {}, _Options).values()):
        raise SettingsError("dynamic settings for some modules are not supported")
    key = "checkpoint_format" if options.get("checkpoint_format") else "format"
    method = _one_of(options, key, "gptq", "gptq_v2")
    kind: Kind = "int4" if _one_of(options, "bits", 4, 8) == 4 else "int8"
    group = _group(options.get("group_size", 128))
    formats = (WeightFormat(kind, group, not options.get("sym", True)),)
    return Scheme(method, formats, reorders_inputs=bool(options.get("desc_act")))


def _modelopt(options: _Options) -> Scheme:
    options = options | msgspec.convert(options.get("quantization") or {}, _Options)
    names = "fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4"
    is_fp4 = "nvfp4" in _one_of(options, "quant_algo", *names)
    return Scheme("modelopt", (NVFP4 if is_fp4 else WeightFormat("fp8"),))


class _ConfigGroup(Struct):
    weights: _Options | None = None
    format: str | None = None


_COMPRESSED_KINDS: dict[tuple[str, int], Kind] = {
    ("int", 8): "int8",
    ("int", 4): "int4",
    ("float", 8): "fp8",
    ("float", 4): "fp4",
}
_COMPRESSED_FORMATS = ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack")


def _compressed_tensors(options: _Options) -> Scheme:
    _one_of(options, "transform_config", None)
    _one_of(msgspec.convert(options.get("sparsity_config") or {}, _Options), "format", "dense")
    groups = msgspec.convert(options.get("config_groups") or {}, dict[str, _ConfigGroup])
    formats, block_rows, reorders = [], set(), False
    for group in groups.values():
        if not (weights := group.weights):
            continue
        stored = {"format": group.format or options.get("format")}
        _one_of(stored, "format", *(f"{name}-quantized" for name in _COMPRESSED_FORMATS))
        _one_of(weights, "strategy", "channel", "tensor", "group", "tensor_group", "block")
        kind = _one_of(weights, "type", "int", "float"), _one_of(weights, "num_bits", 8, 4)
        rows, columns = _block(weights.get("block_structure"))
        size, asymmetric = _group(weights.get("group_size")), not weights.get("symmetric", True)
        formats.append(WeightFormat(_COMPRESSED_KINDS[kind], columns or size, asymmetric))
        block_rows |= {rows} - {1}
        reorders |= weights.get("actorder") in ("group", "dynamic", True)
    if not formats or len(block_rows) > 1:
        raise SettingsError("config_groups must quantize weights, with at most one block_structure")
    unique = tuple(dict.fromkeys(formats))
    return Scheme("compressed-tensors", unique, max(block_rows, default=1), reorders)


_READERS = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": lambda _: Scheme("mxfp4", (MXFP4,)),
    "modelopt": _modelopt,
}
