"""Parses the formats in which tags mark off each tool call's name and arguments."""

import json
import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache

from router.processing.tools.formats import CallSyntax, ToolFormat
from router.processing.tools.parameters import ParameterTypes
from router.processing.tools.parsers.base import JsonScanner, ToolCallParser
from router.processing.tools.parsers.xml_values import XmlValue

_MAX_HEAD = 192  # pieces, which is room for the longest name of a tool


class _TagLexer:
    """Cuts text into pieces, each of which is a whole tag or else one character."""

    def __init__(self, tags: frozenset[str]) -> None:
        self._tags, self._prefixes = tags, _prefixes_of(tags)
        self._held = ""  # It may yet become a tag.

    def pieces(self, text: str, last: bool) -> Iterator[str]:
        for character in text:
            self._held += character
            while self._held not in self._prefixes:
                yield self._held[0]
                self._held = self._held[1:]
            if self._held in self._tags:
                yield self._held
                self._held = ""
        if last:
            yield from self._held
            self._held = ""


class _TaggedCallParser(ToolCallParser):
    """A state machine over tags and characters. `_state` is the method that reads the next one.

    This class reads the text, and each call's head, which ends where the arguments begin.
    """

    def __init__(
        self, fmt: ToolFormat, names: Collection[str], structured: bool, arguments_opener: str
    ) -> None:
        assert fmt.call is not None
        super().__init__(fmt.markup)
        self._format, self._names, self._structured = fmt, names, structured
        self._lexer, self._head = _TagLexer(self.tags), _head_pattern(fmt.call)
        self._openers = (fmt.tags.opener, fmt.call_opener)
        self._closers = (*map(str.strip, fmt.call.after_arguments), fmt.tags.closer)
        self._head_ends = (arguments_opener, fmt.call_closer)
        self._state: Callable[[str], None] = self._in_text
        self._held: list[str] = []  # space and markup, which are text unless they belong to a call
        self._head_start = 0  # in `_held`
        self._awaited: tuple[str, ...] = ()  # the closers that have yet to follow the last call

    @abstractmethod
    def _begin_call(self, name: str) -> None:
        """Emit the call, and go to the state that reads its arguments."""

    def _read(self, text: str, last: bool) -> None:
        for piece in self._lexer.pieces(text, last):
            self._state(piece)
        if last:
            self._end_reply()

    def _end_reply(self) -> None:
        self._return_to_text()

    def _in_text(self, piece: str) -> None:
        if piece in self._awaited and self._holds_only_space():
            self._awaited = self._awaited[self._awaited.index(piece) + 1 :]
            self._held.clear()
            return
        self._held.append(piece)
        if (self._structured and self._has_text) or not (piece.isspace() or piece in self._openers):
            self._return_to_text()
        elif piece == self._format.call_opener:
            self._state, self._head_start = self._in_head, len(self._held)

    def _in_head(self, piece: str) -> None:
        is_end = piece in self._head_ends
        head = self._head.fullmatch("".join(self._held[self._head_start :])) if is_end else None
        if head and head["name"] in self._names:
            self._held.clear()
            self._begin_call(head["name"])
            self._state(piece)
        elif is_end or piece in self._openers or len(self._held) - self._head_start > _MAX_HEAD:
            self._return_to_text()
            self._in_text(piece)
        else:
            self._held.append(piece)

    def _end_call(self) -> None:
        self._state, self._awaited, self._needs_break = self._in_text, self._closers, True

    def _holds_only_space(self) -> bool:
        return all(map(str.isspace, self._held))

    def _emit_held(self) -> None:
        text = "".join(self._held)
        self._emit_text(text.lstrip() if self._needs_break else text)
        self._held.clear()

    def _return_to_text(self) -> None:
        self._emit_held()
        self._state, self._awaited = self._in_text, ()


class JsonArgumentsParser(_TaggedCallParser):
    """Parses DeepSeek's and Kimi's calls, whose arguments are a JSON object."""

    def __init__(
        self, fmt: ToolFormat, names: Collection[str], structured: bool, earlier_calls: int
    ) -> None:
        """`earlier_calls` counts the calls in the chat's history."""
        super().__init__(fmt, names, structured, "{")
        self._earlier_calls = earlier_calls
        self._scanner = JsonScanner()

    def _begin_call(self, name: str) -> None:
        self._emit_call(name, self._format.call_id(name, self._earlier_calls + self.started))
        self._state, self._scanner = self._in_arguments, JsonScanner()

    def _in_arguments(self, piece: str) -> None:
        if piece in self.tags and not self._scanner.quoted:
            if not self._scanner.depth:  # The call has no arguments.
                self._emit_arguments("{}")
                self.completed += 1
            self._end_call()
            self._in_text(piece)
            return
        self._emit_arguments(piece)
        self._scanner.add(piece)
        if not self._scanner.depth:
            self.completed += 1
            self._end_call()


class XmlArgumentsParser(_TaggedCallParser):
    """Parses Qwen3-Coder's and GLM's calls, and writes their parameters as a JSON object."""

    def __init__(
        self, fmt: ToolFormat, tools: Mapping[str, ParameterTypes], structured: bool
    ) -> None:
        assert fmt.parameter is not None
        self._syntax, self._tools = fmt.parameter, tools
        super().__init__(fmt, tools, structured, self._syntax.before_key)
        self._types = ParameterTypes({})
        self._value = XmlValue(self._types.of_others(), self._syntax.padding)
        self._comma = ""

    def _begin_call(self, name: str) -> None:
        self._emit_call(name)
        self._emit_arguments("{")
        self._state, self._types, self._comma = self._between_parameters, self._tools[name], ""
        self._needs_break = True

    def _between_parameters(self, piece: str) -> None:
        """What is held here is space, or else stray words, which go to the reply's text."""
        is_end = piece in self._closers or piece in self._openers
        if not is_end and piece != self._syntax.before_key:
            self._held.append(piece)
            return
        self._emit_held()
        self._needs_break = True
        if is_end:
            self._emit_arguments("}")
            self.completed += 1
            self._end_call()
            self._in_text(piece)
        else:
            self._state, self._held = self._in_key, [piece]

    def _in_key(self, piece: str) -> None:
        key_closer, value_opener = self._syntax.before_value[0], self._syntax.before_value[-1]
        if piece == value_opener:
            key, _, stray = map(str.strip, "".join(self._held[1:]).partition(key_closer))
            self._emit_text(stray)
            self._needs_break = True
            self._emit_arguments(f"{self._comma}{json.dumps(key, ensure_ascii=False)}: ")
            self._value = XmlValue(self._types.of(key), self._syntax.padding)
            self._state, self._held, self._comma = self._in_value, [], ", "
        elif piece in self.tags and piece != key_closer:
            self._state = self._between_parameters
            self._state(piece)
        else:
            self._held.append(piece)

    def _in_value(self, piece: str) -> None:
        """If the closing tag is missing, a value ends at a line that begins with the next tag."""
        is_closer = piece == self._syntax.after_value and not self._value.is_in_json_string
        if is_closer or (self._value.ends_line and piece in self._head_ends):
            self._emit_arguments(self._value.close())
            self._state = self._between_parameters
            if not is_closer:
                self._state(piece)
        else:
            self._emit_arguments(self._value.add(piece))

    def _end_reply(self) -> None:
        if self._state == self._in_value:
            self._emit_arguments(self._value.cut_short())
        super()._end_reply()


@cache
def _prefixes_of(tags: frozenset[str]) -> frozenset[str]:
    return frozenset(tag[:end] for tag in tags for end in range(len(tag) + 1))


@cache
def _head_pattern(call: CallSyntax) -> re.Pattern[str]:
    """Match what follows a call's opener. Models vary the space, and leave out fixed words."""

    def loosely(parts: Iterable[str]) -> str:
        return r"\s*+" + "".join(rf"(?:{re.escape(part.strip())})?\s*+" for part in parts)

    index = r"(?::\d+)?" if call.is_numbered else ""
    name = rf"(?P<name>[\w.:-]+?){index}"
    return re.compile(loosely(call.before_name[1:]) + name + loosely(call.after_name))
