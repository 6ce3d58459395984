"""Checks the value of one setting, and gives it the setting's type and standard spelling."""

import difflib
import os
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from engine_adapter.urls import checked_urls
from kvrelay.config.addresses import checked_media_domains, checked_ray_address
from kvrelay.config.chat_template import template_text
from kvrelay.config.lora_modules import checked_lora_modules
from kvrelay.config.vllm_tables import VALUE_SPELLINGS
from relay_protocol.errors import SettingsError
from relay_protocol.settings import FIELDS, checked_proposers

API_KEY_VARIABLE = "KVRELAY_API_KEY"
API_KEY = re.compile(r"[!-~]+")
SETTINGS = {key: field for key, field in FIELDS.items() if key != "counts_given"}

SECRET_KEYS = ("api_key", "otlp_endpoint")
_PATH_KEYS = ("swap_dir", "tls_cert", "tls_key", "engine_python", "api_keys")
# As flags, these are comma-separated.
_LIST_KEYS = (
    *("speculative", "allowed_origins", "allowed_media_domains"),
    *("net_devices", "attach", "aliases"),
)
_TOKEN_COUNT_KEYS = ("max_model_len", "max_batch_tokens", "max_prefill_tokens")
_WITH_SUFFIX = re.compile(r"(\d{1,12}(?:\.\d{1,12})?)([kmgKMG])", re.ASCII)
_SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_MAX_OPTIONS = 256
_SWITCH_WORDS = {"yes": "true", "on": "true", "no": "false", "off": "false"}


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def from_environment() -> dict[str, object]:
    return {"api_key": os.environ.get(API_KEY_VARIABLE) or None}


def describe(key: str) -> tuple[inspect.Type, str]:
    """A setting's type, leaving out None, and its help text."""
    described = inspect.type_info(SETTINGS[key].type)
    assert isinstance(described, inspect.Metadata) and described.extra_json_schema
    kind = described.type
    if isinstance(kind, inspect.UnionType):
        kind = next(part for part in kind.types if not isinstance(part, inspect.NoneType))
    return kind, described.extra_json_schema["description"]


def convert(key: str, value: object) -> Any:
    """Check one setting's value, and give it the setting's type. None means the default."""
    if key not in SETTINGS:
        close = difflib.get_close_matches(key, SETTINGS, 1)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise SettingsError(f"there is no setting named {key!r}{hint}")
    if key in VALUE_SPELLINGS and isinstance(value, str | int):
        value = VALUE_SPELLINGS[key].get(_word(value), value)
    if value is None and SETTINGS[key].default is not msgspec.NODEFAULT:
        return SETTINGS[key].default
    kind, _ = describe(key)
    if isinstance(kind, inspect.LiteralType):
        choices = {str(choice): choice for choice in kind.values}
        if (word := _word(value)) not in choices:
            raise SettingsError(f"{flag(key)} cannot be {value!r:.80}: use {', '.join(choices)}")
        return choices[word]
    if isinstance(kind, inspect.StrType):
        return _TEXT_READERS.get(key, _text)(key, value)
    if key in _TOKEN_COUNT_KEYS and isinstance(value, str):
        value = _without_suffix(key, value)
    if isinstance(value, str):
        value = value.strip().lower().replace("_", "")
        value = _SWITCH_WORDS.get(value, value) if isinstance(kind, inspect.BoolType) else value
    return _typed(key, value, strict=False)


def as_switch(value: object) -> bool | None:
    """Whether a value says on or off. None means that it says neither."""
    word = _word(value) if isinstance(value, str | bool) else ""
    return {"true": True, "false": False}.get(_SWITCH_WORDS.get(word, word))


def _word(value: object) -> str:
    return str(value).strip().lower().replace("_", "-")


def _text(key: str, value: object, check: Callable[[str], str | None] = lambda text: text) -> Any:
    if key in _LIST_KEYS and isinstance(value, list | tuple):
        if not value:
            return SETTINGS[key].default
        value = ",".join(map(str, value))
    if value == "":  # An empty host would mean every interface.
        raise SettingsError(f"{flag(key)} cannot be empty")
    return check(_typed(key, str(value) if isinstance(value, Path) else value, strict=True))


def _joined_keys(key: str, value: object) -> str:
    keys = value if isinstance(value, list | tuple) else [value]
    if not (keys and all(isinstance(each, str) and API_KEY.fullmatch(each) for each in keys)):
        raise SettingsError(f"{flag(key)} must be printable ASCII, with no spaces")
    return " ".join(map(str, keys))


def _unique_names(text: str) -> str | None:
    return ",".join(dict.fromkeys(filter(None, map(str.strip, text.split(","))))) or None


def _aliases(key: str, value: object) -> Any:
    return _text(key, str(value) if isinstance(value, int | float) else value, _unique_names)


def _origins(key: str, value: object) -> Any:
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = msgspec.json.decode(value)
        except (ValueError, msgspec.DecodeError, RecursionError):
            advice = "use commas, or a JSON list such as '[\"*\"]'"
            raise SettingsError(f"{flag(key)} cannot be {value!r:.80}: {advice}") from None
    return _text(key, value)


def _without_suffix(key: str, text: str) -> int | str:
    """As in vLLM, 8k is 8,000 and 8K is 8,192."""
    if not (found := _WITH_SUFFIX.fullmatch(text.strip())):
        return text
    number, suffix = found.groups()
    if "." in number and suffix.isupper():
        raise SettingsError(
            f"{flag(key)} cannot be {text!r}: {suffix} is {_SUFFIXES[suffix]:,} and needs a whole"
            f" number. Did you mean {number}{suffix.lower()}?"
        )
    return int(Fraction(number) * _SUFFIXES[suffix])


def _typed(key: str, value: object, strict: bool) -> Any:
    try:
        return msgspec.convert(value, SETTINGS[key].type, strict=strict)
    except msgspec.ValidationError as error:
        shown = "what was given" if key in SECRET_KEYS else f"{value!r:.80}"
        raise SettingsError(f"{flag(key)} cannot be {shown}: {error}") from None


def _json_object(key: str, value: object) -> str:
    """A mapping, or its JSON, as JSON."""
    try:
        if isinstance(value, str):
            options = msgspec.json.decode(value, type=dict[str, Any])
        else:
            options = msgspec.convert(_with_types(value, iter(range(_MAX_OPTIONS))), dict[str, Any])
        return msgspec.json.encode(options).decode()
    except (ValueError, msgspec.DecodeError, TypeError, RecursionError) as error:
        raise SettingsError(f"{flag(key)} must be a JSON object: {error}") from None


def _with_types(tree: object, allowance: Iterator[int]) -> object:
    """A YAML file's scalars come as text, and its aliases can make a short file a huge tree."""
    if next(allowance, None) is None:
        raise ValueError(f"it may hold at most {_MAX_OPTIONS} values")
    if isinstance(tree, dict):
        return {name: _with_types(each, allowance) for name, each in tree.items()}
    if isinstance(tree, list | tuple):
        return [_with_types(each, allowance) for each in tree]
    try:
        return (
            msgspec.json.decode(tree.lower(), type=bool | int | float)
            if isinstance(tree, str)
            else tree
        )
    except msgspec.DecodeError:
        return tree


# A reader takes the key and its value. Any other text setting is read by `_text`.
_TEXT_READERS: dict[str, Callable[[str, object], Any]] = {
    "address": partial(_text, check=checked_ray_address),
    "aliases": _aliases,
    "allowed_media_domains": partial(_text, check=checked_media_domains),
    "allowed_origins": _origins,
    "api_key": _joined_keys,
    "attach": partial(_text, check=lambda text: ",".join(checked_urls(text))),
    "chat_template": partial(_text, check=template_text),
    "lora_modules": lambda _, value: checked_lora_modules(value),
    "mm_processor_kwargs": _json_object,
    "speculative": partial(_text, check=partial(checked_proposers, has_draft_model=True)),
    # Path's `expanduser` would raise for an unknown user.
    **dict.fromkeys(_PATH_KEYS, partial(_text, check=os.path.expanduser)),
}
