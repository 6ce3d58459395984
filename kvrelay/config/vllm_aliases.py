"""Translates vLLM's flags and config keys into settings, or says what to do instead."""

import difflib
import json
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

from kvrelay.config import vllm_tables as tables
from kvrelay.config.values import SETTINGS, as_switch, convert, flag
from kvrelay.tables import errors_in
from relay_protocol.errors import SettingsError

log = logging.getLogger(__name__)

Values = dict[str, object]

_IGNORED = {*tables.IGNORED_SWITCHES, *tables.IGNORED_OPTIONS}
_SWITCHES = {*tables.ALWAYS_ON, *tables.IGNORED_SWITCHES, "async_scheduling", "enable_log_requests"}
# In a config file, these keys may hold a mapping.
NESTING_KEYS = {"speculative_config", *tables.IGNORED_OPTIONS, *tables.ADVICE}
# vLLM runs these on exactly tp x dp GPUs, which leaves none for a prefill worker.
_LAYOUT_KEYS = ("tensor_parallel_size", "data_parallel_size")
_NEED_SEPARATE_WORKERS = (
    *("decode", "attach", "two_phase_prefill"),
    *("planner", "min_workers", "max_workers"),
)
_OPPOSITES = {"no_": "", "enable_": "disable_", "disable_": "enable_"}


def overlay(under: Mapping[str, object], given: Mapping[str, object]) -> Values:
    """Lay `given` over the settings in `under`, with each of vLLM's keys translated.

    The error has a line for every key that cannot be followed.
    """
    values = {key: value for key, value in given.items() if key in SETTINGS or key == "models"}
    set_by = {key: key for key in values}
    foreign = {key: value for key, value in given.items() if key not in values}
    problems = []
    for key, value in foreign.items():
        try:
            for setting, meant in _translate(key, value).items():
                if setting == "decode" and _shares_experts({**under, **values}):
                    setting = "decode_dp"  # Ranks that share experts must be one worker.
                if values.get(setting) is not None and convert(setting, values[setting]) != meant:
                    raise SettingsError(_describe_conflict(key, set_by[setting], setting))
                values[setting], set_by[setting] = meant, key
        except SettingsError as error:
            problems.append(str(error))
    if problems:
        raise SettingsError("\n".join(problems))
    if ignored := [flag(key) for key in foreign if key in _IGNORED]:
        log.warning("These flags of vLLM's have no effect here: %s", ", ".join(ignored))
    merged = {**under, **values}
    if merged.get("prefill") is None and any(given.get(key) is not None for key in _LAYOUT_KEYS):
        merged["prefill"] = 0
    return merged


def _shares_experts(values: Values) -> bool:
    """Whether -dp gives the ranks of one worker. Some settings need it to count workers."""

    def read(key: str) -> Any:
        return convert(key, values.get(key))

    is_excluded = read("engine") == "vllm" or "self" in read("speculative").split(",")
    is_excluded |= any(values.get(key) is not None for key in _NEED_SEPARATE_WORKERS)
    return bool(read("enable_expert_parallel")) and not is_excluded


def count_values(key: str) -> float | None:
    """The most words that may follow one of vLLM's flags. None means that it has no such flag."""
    if key in _SWITCHES or _negated_by(key):
        return 0
    if key in tables.ADVICE and key not in tables.USUAL_VALUES:
        return math.inf  # It is refused, whatever follows it.
    return 1 if key in VLLM_KEYS else None


def _translate(key: str, value: object) -> Values:
    """The converted settings that one of vLLM's keys stands for."""
    if positive := _negated_by(key):
        key, value = positive, None if value is None else not _is_on(key, value)
    if key not in VLLM_KEYS and key not in SETTINGS:
        raise SettingsError(_describe_unknown(key))
    if value is None:
        return {}
    if key in _TRANSLATORS:
        meant = _TRANSLATORS[key](value)
    elif key in tables.RENAMED or key in SETTINGS:
        meant = dict.fromkeys(tables.RENAMED.get(key, [key]), value)
    else:
        _check_is_harmless(key, value)
        return {}
    with errors_in(flag(key)):
        return {setting: convert(setting, each) for setting, each in meant.items()}


def _check_is_harmless(key: str, value: object) -> None:
    if key in tables.ALWAYS_ON:
        if not _is_on(key, value) and (advice := tables.ALWAYS_ON[key]):
            raise SettingsError(f"{flag(key)} cannot be turned off: {advice}")
    elif key in tables.USUAL_VALUES:
        items = value if isinstance(value, list) else [value]
        words = [str(item).strip().lower() for item in items if isinstance(item, str | int | float)]
        if (word := ",".join(words)) not in tables.USUAL_VALUES[key]:
            raise SettingsError(f"{flag(key)} cannot be {word!r:.80}: {tables.ADVICE[key]}")
    elif key in tables.ADVICE and as_switch(value) is not False:
        raise SettingsError(f"{flag(key)} is not supported: {tables.ADVICE[key]}")


def _negated_by(key: str) -> str | None:
    """The switch that `key` turns off. vLLM spells that as --no-enable-x, or as --disable-x."""
    if key not in VLLM_KEYS:
        for prefix, opposite in _OPPOSITES.items():
            other = opposite + key.removeprefix(prefix)
            if key.startswith(prefix) and (other in VLLM_KEYS or other in SETTINGS):
                return other
    return None


def _is_on(key: str, value: object) -> bool:
    if (is_on := as_switch(value)) is None:
        raise SettingsError(f"{flag(key)} is a switch, so its value can only be true or false")
    return is_on


def _describe_conflict(key: str, other: str, setting: str) -> str:
    both = f"{flag(key)} and {flag(other)}"
    what = "disagree" if other == setting else f"give {flag(setting)} different values"
    return f"{both} {what}: give only one of them"


def _describe_unknown(key: str) -> str:
    close = difflib.get_close_matches(key, [*SETTINGS, *sorted(VLLM_KEYS)], 1)
    hint = f"; did you mean {close[0]}?" if close else ""
    return f"there is no setting named {key!r:.80}{hint}"


def _tool_call_parser(name: object) -> Values:
    if not (tool_format := tables.TOOL_FORMATS.get(str(name).strip().lower())):
        raise SettingsError(
            f"--tool-call-parser cannot be {name!r:.80}: use {', '.join(tables.TOOL_FORMATS)}."
            " If you leave it out, kvrelay detects the format, or teaches the model hermes"
        )
    return {} if tool_format == "auto" else {"tool_format": tool_format}


def _speculative_config(config: object) -> Values:
    """kvrelay chooses how much of an n-gram or a block to verify, so only a chain takes a count."""
    try:
        config = json.loads(config) if isinstance(config, str) else config
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, Mapping):
        raise SettingsError('--speculative-config must be JSON, such as {"method": "ngram"}')
    given = {key: value for key, value in config.items() if isinstance(value, str | int)}
    model = given.get("model")
    method = given.get("method") or ("ngram" if model in ("ngram", "[ngram]") else "draft_model")
    if method in ("ngram", "ngram_gpu"):
        return {"speculative": "ngram"}
    count = given.get("num_speculative_tokens")
    chain = {"num_drafts": count} if count else {}
    if method == "mtp" or str(method).endswith("_mtp"):
        if model:
            raise SettingsError(
                "--speculative-config cannot give mtp a model: it uses the checkpoint's own layers"
            )
        return {"speculative": "mtp", **chain}
    if method not in ("draft_model", "dflash"):
        raise SettingsError(
            f"--speculative-config cannot have the method {method!r:.80}: use ngram, mtp, dflash"
            " or draft_model, or see --speculative for kvrelay's other proposers"
        )
    if not model:
        raise SettingsError("--speculative-config needs the method ngram or mtp, or a draft model")
    if method == "dflash":
        return {"speculative": "dflash", "draft_model": model}
    return {"speculative": "draft", "draft_model": model, **chain}


def _kv_offloading_size(gib: object) -> Values:
    try:
        return {"swap_host_mib": math.ceil(1024 * float(str(gib)))}
    except (ValueError, OverflowError):
        raise SettingsError(f"--kv-offloading-size cannot be {gib!r:.80}: use GiB") from None


def _enable_log_requests(value: object) -> Values:
    return {"log_level": "info"} if _is_on("enable_log_requests", value) else {}


_TRANSLATORS: dict[str, Callable[[object], Values]] = {
    "enable_log_requests": _enable_log_requests,
    "kv_offloading_size": _kv_offloading_size,
    "speculative_config": _speculative_config,
    "tool_call_parser": _tool_call_parser,
}
VLLM_KEYS = {*_TRANSLATORS, *tables.RENAMED, *tables.ALWAYS_ON, *_IGNORED, *tables.ADVICE}
