"""Reading the fields of a JSON object, so that each is used, harmless, or refused by name."""

from typing import Any, TypeVar

from msgspec import Struct

from relay_protocol.errors import InvalidRequestError
from router.checks import checked

S = TypeVar("S", bound=Struct)

# Labels and hints, which change nothing in a reply.
_HARMLESS = {
    "user",
    "metadata",
    "safety_identifier",
    "service_tier",
    "parallel_tool_calls",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "prompt_cache_breakpoint",
    "include_obfuscation",
}
# Features that are not built, with the values that ask for none of them.
_NO_OPS: dict[str, list[object]] = {
    "tools": [[]],  # these two, in a completion
    "tool_choice": ["none", "auto"],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "annotations": [[]],
    "modalities": [["text"]],
    "store": [False],
    "best_of": [1],
    "suffix": [""],
    "echo": [False],
    "use_beam_search": [False],
    "include_stop_str_in_output": [False],
}


def take(fields: dict[str, Any], names: frozenset[str]) -> dict[str, Any]:
    return {name: fields.pop(name) for name in names.intersection(fields)}


def only(fields: object, kind: type[S], name: str = "") -> S:
    """`fields` as a `kind`, refusing any other field that asks for something."""
    known = {}
    for key, value in checked(fields, dict[str, Any], name).items():
        if value is None:
            continue
        if key in kind.__struct_fields__:
            known[key] = value
        elif key not in _HARMLESS and value not in _NO_OPS.get(key, ()):
            param = f"{name}.{key:.64}".removeprefix(".")
            raise InvalidRequestError(f"{param} is not supported", param)
    return checked(known, kind, name)
