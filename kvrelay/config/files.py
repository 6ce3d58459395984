"""Reads and writes the file that `--config` names."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from kvrelay.config.rules import check_model_count, split_served_names
from kvrelay.config.values import SECRET_KEYS, convert
from kvrelay.config.vllm_aliases import NESTING_KEYS, overlay
from kvrelay.tables import Table, errors_in, parse_table, read_text
from load_test.report.files import write_atomically
from relay_protocol.errors import SettingsError

MAX_CONFIG_BYTES = 2**16
_VERSION = 1

# These stay as they were written, because a list of them can be converted only once.
_KEPT_KEYS = ("api_key", "served_model_name")


def read_config(path: Path) -> dict[str, object]:
    """Keys are the flags' names. `models` is a list, with such keys for each model."""
    with errors_in(path):
        text = read_text(path, MAX_CONFIG_BYTES)
        values = parse_table(
            text, path.suffix, "models", {"lora_modules", "mm_processor_kwargs", *NESTING_KEYS}
        ).values
        if str(version := values.pop("version", _VERSION)) != str(_VERSION):
            raise SettingsError(
                f"it has version {version!r:.20}, and this release reads {_VERSION}"
            )
        tables = cast(list[Table] | None, values.pop("models", None))
        config = _converted(values, {})
        if tables:
            check_model_count(len(tables))
            config["models"] = models = []
            for table in tables:
                with errors_in(f"line {table.line}"):
                    models.append(_converted(table.values, config))
        return config


def write_config(path: Path, values: Mapping[str, object]) -> None:
    """Only its owner may read a new file that holds a key. JSON values suit both formats."""
    separator = " = " if path.suffix.lower() == ".toml" else ": "
    lines = (
        f"{key}{separator}{json.dumps(value, ensure_ascii=False)}\n"
        for key, value in {"version": _VERSION, **values}.items()
    )
    if values.keys() & set(SECRET_KEYS):
        path.touch(mode=0o600)
    write_atomically(path, "".join(lines).encode())


def _converted(written: Mapping[str, object], common: Mapping[str, object]) -> dict[str, object]:
    """A key with no value must not undo one from the environment, such as the API key."""
    values = overlay({}, written)
    if "prefill" in common and written.get("prefill") is None:
        values.pop("prefill", None)  # The count that vLLM's keys imply gives way to a written one.
    checked = {key: convert(key, value) for key, value in split_served_names(values).items()}
    return {
        key: value if key in _KEPT_KEYS else checked[key]
        for key, value in values.items()
        if value is not None
    }
