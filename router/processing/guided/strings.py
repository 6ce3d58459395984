"""Turns a schema into a Lark terminal for the strings that it allows, written without quotes."""

from collections.abc import Iterator

from llguidance import regex_to_lark

from guided_decoding.schema import Schema, listed, target
from router.processing.guided.grammars import ANY_TEXT, NO_TEXT, literal
from router.processing.guided.patterns import FORMAT_PATTERNS, for_whole_text, has_look_around
from router.processing.guided.schemas import SchemaError

_MAX_SUBSCHEMAS = 256  # References are written out in full, and they may multiply or never end.
_UNSUPPORTED = {"oneOf", "not", "if"}
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOST = r"([a-zA-Z0-9]+(-[a-zA-Z0-9]+)*\.)+[a-zA-Z]{2,24}"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP = "[0-9a-fA-F]{1,4}"
_GROUPS = f"({_GROUP}(:{_GROUP}){{0,2}})?"
_URI_TEXT = r"([\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
# llguidance knows these formats only within JSON. Each pattern allows a format's usual forms.
_FORMATS = FORMAT_PATTERNS | {
    "time": f"^{_TIME}$",
    "date-time": rf"^\d{{4}}-\d\d-\d\dT{_TIME}$",
    "duration": r"^P(\d+[YMWD]|(\d+D)?T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))$",
    "email": rf"^[\w+-]+(\.[\w+-]+)*@{_HOST}$",
    "hostname": f"^(localhost|{_HOST})$",
    "ipv4": rf"^({_OCTET}\.){{3}}{_OCTET}$",
    "ipv6": f"^({_GROUP}(:{_GROUP}){{7}}|{_GROUPS}::{_GROUPS})$",
    "uri": rf"^[a-z]+://(localhost|{_HOST})(:\d{{1,4}})?([/?]{_URI_TEXT})?(#{_URI_TEXT})?$",
}


class StringTerminal:
    def __init__(self, root: Schema, strict: bool) -> None:
        """`root` has been `rewritten`. Unless `strict`, what cannot be enforced is left out."""
        self._root, self._strict = root, strict
        self._visited = 0

    def build(self) -> str:
        return self._terminal(self._root)

    def _terminal(self, node: object) -> str:
        self._visited += 1
        if self._visited > _MAX_SUBSCHEMAS:
            raise SchemaError(f"a string has more than {_MAX_SUBSCHEMAS} subschemas")
        if not isinstance(node, dict):
            return NO_TEXT if node is False else ANY_TEXT
        if "string" not in (listed(node, "type") or [node.get("type", "string")]):
            return NO_TEXT
        return f"({' & '.join(self._conditions(node)) or ANY_TEXT})"

    def _conditions(self, node: Schema) -> Iterator[str]:
        if self._strict and (keywords := _UNSUPPORTED & node.keys()):
            raise SchemaError(f"a string has the keyword {min(keywords)}")
        if "const" in node:
            yield _one_of([node["const"]])
        if "enum" in node:
            yield _one_of(listed(node, "enum"))
        if "minLength" in node or "maxLength" in node:
            shortest, longest = node.get("minLength", 0), node.get("maxLength", "")
            yield _regex(f"(?s:.){{{shortest},{longest}}}")
        for pattern in node.get("pattern"), _FORMATS.get(str(node.get("format"))):
            if isinstance(pattern, str) and (self._strict or not has_look_around(pattern)):
                yield _regex(for_whole_text(pattern))
        if "$ref" in node:
            if (found := target(self._root, node["$ref"])) is None:
                raise SchemaError(f"the reference {node['$ref']!s:.80} cannot be followed")
            yield self._terminal(found)
        yield from map(self._terminal, listed(node, "allOf"))
        if branches := listed(node, "anyOf"):
            yield f"({' | '.join(map(self._terminal, branches))})"


def _one_of(values: list[object]) -> str:
    texts = [literal(value) for value in values if isinstance(value, str)]
    return f"({' | '.join(texts) or NO_TEXT})"


def _regex(pattern: str) -> str:
    """The empty regex is written as a string, because two slashes begin a comment."""
    return f"/{regex_to_lark(pattern, use_ascii='dw')}/" if pattern else '""'
