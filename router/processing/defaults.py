"""Builds `SamplingParams` from the caller's options and the model's generation config."""

import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from relay_protocol.errors import InvalidRequestError, SettingsError
from relay_protocol.options import Options
from relay_protocol.requests import SamplingParams
from router.processing.checks import check_token_ids, checked, invalid

_SAMPLING_FIELDS = frozenset(SamplingParams.__struct_fields__)
_FROM_CONFIG = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_MIN_TEMPERATURE = 1e-5  # Dividing logits by less may overflow, and the result is greedy anyway.


def _read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        config = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise SettingsError(f"cannot read {path}: {error}") from error
    return {key: value for key, value in config.items() if value is not None}


class SamplingDefaults:
    def __init__(self, folder: Path, vocab_size: int, end_tokens: Iterable[int]) -> None:
        """`end_tokens` end a reply, along with those that the config names."""
        path = folder / "generation_config.json"
        config = _read_config(path)
        values = {"temperature": 1.0} | {key: config[key] for key in _FROM_CONFIG if key in config}
        if config.get("do_sample") is False:
            values["temperature"] = 0.0
        if "max_new_tokens" in config:
            values["max_tokens"] = config["max_new_tokens"]
        eos = (_read_config(folder / "config.json") | config).get("eos_token_id", [])
        try:
            self._options = checked(values, Options)
            eos_ids = checked(eos if isinstance(eos, list) else [eos], list[int], "eos_token_id")
        except InvalidRequestError as error:
            raise SettingsError(f"{path}: {error}") from error
        self._eos = frozenset(token for token in [*eos_ids, *end_tokens] if token < vocab_size)
        self._vocab_size = vocab_size

    def sampling(self, options: Options, max_context: int) -> SamplingParams:
        given = self._options | options
        values: dict[str, Any] = {"max_tokens": max_context}
        values.update(item for item in given.items() if item[0] in _SAMPLING_FIELDS)

        min_tokens = values.get("min_tokens", 0)
        if min_tokens > (limit := options.get("max_tokens") or max_context):
            raise invalid("min_tokens", f"is more than max_tokens, {limit}")
        values["max_tokens"] = max(min_tokens, min(values["max_tokens"], max_context))
        for name in ("logit_bias", "stop_token_ids"):
            check_token_ids(values.get(name, ()), self._vocab_size, name)
        values["stop_token_ids"] = frozenset(values.get("stop_token_ids", ()))
        if not options.get("ignore_eos"):
            values["eos_token_ids"] = self._eos

        values["seed"] = values.get("seed", random.getrandbits(64)) % 2**64
        if values["temperature"] < _MIN_TEMPERATURE or values.get("top_p") == 0:
            values.update(temperature=0.0, top_p=1.0)
        if not 0 < values.get("top_k", 0) < self._vocab_size:
            values["top_k"] = 0
        return SamplingParams(**values)
