"""Turns the value of an XML parameter into JSON, as it arrives."""

import json

import msgspec

from router.processing.tools.parameters import JSON_SPACE, PYTHON_CONSTANTS, STRING
from router.processing.tools.parsers.base import JsonScanner

_INITIALS = {
    **dict.fromkeys("nN", "null"),
    **dict.fromkeys("tfTF", "boolean"),
    **dict.fromkeys("-0123456789", "number"),
    "[": "array",
    "{": "object",
}


class XmlValue:
    """A model writes a string bare and any other value as JSON, so only the schema tells which.

    A value is streamed once it can only be a string. Any other is held until it ends, and it
    becomes a string too if it is not JSON.
    """

    def __init__(self, types: frozenset[str], padding: str) -> None:
        """`types` are those that the schema allows. `padding` is dropped once from each end."""
        self._types, self._padding = types, padding
        self._held: list[str] = []
        self._scanner = JsonScanner()
        self._last = self._initial = ""  # the last piece, and the first that is not space
        self._is_streaming = self._holds_padding = False

    @property
    def ends_line(self) -> bool:
        return self._last == "\n"

    @property
    def is_in_json_string(self) -> bool:
        """Whether a tag here is only quoted in an array or object. No such quote spans lines."""
        return self._initial in ("[", "{") and self._scanner.quoted and not self.ends_line

    def add(self, piece: str) -> str:
        """Add a character or a tag, and return the JSON that can be sent now."""
        is_first, self._last = not self._last, piece
        text = self._padding if self._holds_padding else ""
        self._holds_padding = piece == self._padding and not is_first
        if piece != self._padding:
            text += piece
        if self._is_streaming:
            return _escaped(text)
        self._held.append(text)
        if not self._initial and piece not in JSON_SPACE:
            self._initial = piece
            if STRING in self._types and _INITIALS.get(piece) not in self._types:
                return self._begin_string()
        self._scanner.add(piece)
        return ""

    def close(self) -> str:
        text = "".join(self._held).strip(JSON_SPACE)
        text = PYTHON_CONSTANTS.get(text, text)
        return text if _is_json(text) else self._begin_string() + '"'

    def cut_short(self) -> str:
        """Return the rest of a value that never ended, as a string that does not end either."""
        return self._begin_string() + _escaped(self._padding if self._holds_padding else "")

    def _begin_string(self) -> str:
        if self._is_streaming:
            return ""
        text, self._held, self._is_streaming = "".join(self._held), [], True
        return '"' + _escaped(text)


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
