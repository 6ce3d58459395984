"""Log records as one line each: a message and named fields, in text or JSON."""

import json
import logging
import re
from datetime import UTC, datetime

import msgspec

from relay_protocol.settings import Settings

_PACKAGES = ("kvrelay", "router", "worker_runtime", "kv_transfer", "model_engine", "engine_adapter")
# Ray forwards actors' log lines, and treats a line with one of these markers as a command.
_RAY_MARKERS = re.compile(r":(?=info_message:)|_(?=_ray_tqdm_magic_token__)")


def fields(**values: object) -> dict[str, object]:
    """Build a log call's `extra`. Whatever a client sent goes here, never into the message."""
    return {"fields": values}


def configure(settings: Settings, source: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_LineFormatter(source, as_json=settings.server.log_format == "json"))
    logging.basicConfig(handlers=[handler], force=True)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(settings.server.log_level.upper())


class _LineFormatter(logging.Formatter):
    def __init__(self, source: str, as_json: bool) -> None:
        super().__init__()
        self._source = source
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        head = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "source": self._source,
            "message": record.getMessage(),
        }
        values = msgspec.to_builtins(getattr(record, "fields", {}))
        if record.exc_info:
            values["exception"] = self.formatException(record.exc_info)
        if self._as_json:
            return _literal(head | values)
        pairs = (f"{name}={_literal(value)}" for name, value in values.items())
        return " ".join([*head.values(), *pairs])


def _literal(value: object) -> str:
    text = json.dumps(value, separators=(",", ":"))
    return _RAY_MARKERS.sub(lambda marker: f"\\u{ord(marker[0]):04x}", text)
