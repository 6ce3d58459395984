"""From a caller's schema, regex or choices to a rule, in llguidance's Lark."""

import json
from typing import Any

import msgspec
from llguidance import regex_to_lark

from relay_protocol.errors import InvalidRequestError
from relay_protocol.options import MAX_SCHEMA_BYTES, Options
from router.checks import check_nesting, too_deep

FORMS = ("json_schema", "regex", "choice")
# With free whitespace, a model can spend all its tokens on it.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "uuid", "uri"}
_FORMATS |= {"ipv4", "ipv6"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def answer_rule(options: Options) -> str | None:
    if len(asked := [name for name in FORMS if name in options]) > 1:
        raise InvalidRequestError(f"{asked[0]} cannot go with {asked[1]}", asked[1])
    if (schema := options.get("json_schema")) is not None:
        return json_rule(_parsed(schema) if isinstance(schema, str) else schema, "json_schema")
    if regex := options.get("regex"):
        return f"/{regex_to_lark(regex, use_ascii='d')}/"
    if choices := options.get("choice"):
        return _bounded(" | ".join(map(literal, choices)), "choice")
    return None


def json_rule(schema: dict[str, Any], param: str) -> str:
    _bounded(msgspec.json.encode(schema).decode(), param)
    check_nesting(schema)
    text = msgspec.json.encode(_without_notes(schema) | {"x-guidance": _LAYOUT}).decode()
    return f"%json {text}"


def _without_notes(schema: Any) -> Any:
    """A `format` that llguidance does not know is only a note, as JSON Schema has it."""
    if isinstance(schema, list):
        return list(map(_without_notes, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: value if key in ("const", "enum") else _without_notes(value)
        for key, value in schema.items()
        if key != "format" or not isinstance(value, str) or value in _FORMATS
    }


def _parsed(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError as error:
        message = f"json_schema is not a JSON object: {error}"
        raise InvalidRequestError(message, "json_schema") from None
    except RecursionError:
        raise too_deep() from None


def _bounded(text: str, param: str) -> str:
    if len(text.encode()) > MAX_SCHEMA_BYTES:
        raise InvalidRequestError(f"{param} is over the limit of {MAX_SCHEMA_BYTES} bytes", param)
    return text
