"""Parses the formats in which a tool call is JSON: Hermes's, Llama's, Mistral's, Granite's."""

import json
import re
from collections.abc import Callable, Collection
from typing import Any

import msgspec
from msgspec import Struct

from relay_protocol.guidance import ToolCallTags
from router.processing.tools.parsers.base import JsonScanner, ToolCallParser

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_FILLER = " \t\r\n[],;"
_MAX_HELD = 128  # characters
_MAX_HEAD = 512  # A tool call with a longer head is parsed only when it is complete.
_MAX_BARE_NAME = 192  # the longest name, an id and their tags


class _ToolCallJson(Struct, forbid_unknown_fields=True):
    name: str
    arguments: dict[str, Any] | str | None = None
    parameters: dict[str, Any] | str | None = None
    type: str = ""
    id: str = ""


class _ObjectScanner(JsonScanner):
    """Follows the braces of one JSON object."""

    def __init__(self, is_arguments: bool = False) -> None:
        super().__init__()
        self.characters: list[str] = []  # kept until it is known to be a tool call
        self.in_arguments = self._is_arguments = is_arguments
        self.is_tool_call = False

    @property
    def text(self) -> str:
        return "".join(self.characters)

    def name_in_head(self) -> str:
        """Return the tool's name if the last character was the arguments' opening brace."""
        head = _HEAD.fullmatch(self.text) if len(self.characters) <= _MAX_HEAD else None
        return head[1] if head else ""

    def add(self, text: str) -> None:
        if not self.is_tool_call:
            self.characters.append(text)
        super().add(text)
        self.in_arguments &= self._is_arguments or self.depth > 1


class JsonCallParser(ToolCallParser):
    """A state machine over characters. `_state` is the method that reads the next one.

    What looks like a tool call, but is not JSON or names no tool, is given back as text.
    """

    def __init__(
        self, tags: ToolCallTags, names: Collection[str], structured: bool = False
    ) -> None:
        """A `structured` reply is either an answer or tool calls, so an answer may quote a tag."""
        super().__init__((tags.opener, *tags.after_name))
        self._tags, self._names, self._structured = tags, names, structured
        self._openers = tags.openers
        self._opener_starts = {tag[:end] for tag in tags.openers for end in range(len(tag) + 1)}
        self._state: Callable[[str], None] = self._at_start if tags.bare else self._in_text
        self._held = ""  # space and markup, which are text unless they belong to a tool call
        self._object = _ObjectScanner()
        self._after_tool_call = False

    def _read(self, text: str, last: bool) -> None:
        for character in text:
            self._state(character)
        if last:
            self._return_to_text()

    def _at_start(self, character: str) -> None:
        if character == "{":
            self._in_markup(character)
            return
        self._in_text(character)
        if self._has_text or not character.isspace():
            self._state = self._in_text

    def _in_text(self, character: str) -> None:
        is_gap = len(self._held) > _MAX_HELD // 2 and self._held.isspace()
        if is_gap or (self._held + character).lstrip() not in self._opener_starts:
            self._emit_held()
        self._held += character
        if self._structured and self._has_text:
            self._emit_held()
        elif self._held.endswith(self._openers):
            self._state = self._in_markup
        elif self._held.lstrip() not in self._opener_starts:
            self._emit_held()

    def _in_markup(self, character: str) -> None:
        if character == "{":
            self._state = self._in_object
            self._in_object(character)
        elif len(self._held) <= _MAX_HELD and self._is_markup(self._held + character):
            self._held += character
        elif self._tags.after_name and self._held.rstrip().endswith(self._tags.opener):
            self._state = self._in_bare_name
            self._in_bare_name(character)
        else:
            self._return_to_text(more=True)
            self._in_text(character)

    def _in_bare_name(self, character: str) -> None:
        """No space may come before the arguments' tag, and nothing but space after it."""
        id_tag, arguments_tag = self._tags.after_name
        head, found, _ = self._object.text.partition(arguments_tag)
        name = head.partition(id_tag)[0]
        if character == "{" and found and name in self._names:
            self._state, self._object = self._in_object, _ObjectScanner(is_arguments=True)
            self._start_tool_call(name, "")
            self._in_object(character)
        elif (text := self._object.text + character).endswith(self._tags.opener):
            self._object.characters = list(text.removesuffix(self._tags.opener))
            self._return_to_text(more=True)
            self._state, self._held = self._in_markup, self._tags.opener
        elif len(text) <= _MAX_BARE_NAME and character.isspace() == bool(found):
            self._object.characters.append(character)
        else:
            self._return_to_text(more=True)
            self._in_text(character)

    def _in_object(self, character: str) -> None:
        scanner = self._object
        if character == "<" and not scanner.quoted:  # A tag came before the object's last brace.
            self._end_object()
            self._state(character)
            return
        was_in_arguments = scanner.in_arguments
        if was_in_arguments:
            self._emit_arguments(character)
        scanner.add(character)
        if was_in_arguments and not (scanner.in_arguments and scanner.depth):
            self.completed += 1
        if not scanner.depth:
            self._end_object()
        elif character == "{" and (name := scanner.name_in_head()) in self._names:
            self._start_tool_call(name, "{")
            scanner.in_arguments = True

    def _end_object(self) -> None:
        """A tool call whose name did not come first, or that has no arguments, is parsed here."""
        if not self._object.is_tool_call:
            name, arguments = _parse_tool_call(self._object.text)
            if name not in self._names:
                self._return_to_text()
                return
            self._start_tool_call(name, arguments)
            self.completed += 1
        self._state, self._object = self._in_markup, _ObjectScanner()

    def _start_tool_call(self, name: str, arguments: str) -> None:
        self._emit_call(name)
        self._emit_arguments(arguments)
        self._held, self._object.characters = "", []
        self._object.is_tool_call = self._after_tool_call = True

    def _is_markup(self, text: str) -> bool:
        tags, rest = (*self._openers, self._tags.closer), text
        for tag in tags:
            rest = rest.replace(tag, "")
        return any(tag.startswith(rest[at:]) for tag in tags for at in _filler_ends(rest))

    def _return_to_text(self, more: bool = False) -> None:
        self._held += self._object.text
        if self._after_tool_call:
            rest = self._held.lstrip(" \t\r\n];").removeprefix(self._tags.closer).lstrip()
            self._held = "\n" + rest if self._has_text and (rest or more) else rest
        self._emit_held()
        self._state, self._object, self._after_tool_call = self._in_text, _ObjectScanner(), False

    def _emit_held(self) -> None:
        self._emit_text(self._held)
        self._held = ""


def _filler_ends(text: str) -> tuple[int, int]:
    """Return the leading filler's end, without and with its last bracket, which may open a tag."""
    end = len(text) - len(text.lstrip(_FILLER))
    return max(0, end - 1), end


def _parse_tool_call(text: str) -> tuple[str, str]:
    """Return the name and the arguments. The name is empty if the text is not a tool call."""
    try:
        parsed = msgspec.json.decode(text, type=_ToolCallJson)
    except (msgspec.DecodeError, RecursionError):
        return "", ""
    arguments = parsed.arguments or parsed.parameters or {}
    return parsed.name, arguments if isinstance(arguments, str) else json.dumps(arguments)
