"""Parses gpt-oss's messages into text and tool calls."""

import re
from collections.abc import Callable, Collection

from guided_decoding import harmony
from guided_decoding.harmony import HarmonyHeader
from router.processing.tools.parsers.base import JsonScanner, ToolCallParser

_TAG = re.compile(f"({'|'.join(map(re.escape, harmony.TAGS))})")
_HEADER_OPENERS = (harmony.START, harmony.CHANNEL)
_MESSAGE_ENDS = (harmony.END, harmony.RETURN, harmony.CALL)
_WORDS = rf"\s|assistant|{harmony.ANALYSIS}|{harmony.COMMENTARY}|{harmony.FINAL}|json|code"
# This matches the parts of a header that are not the model's own words.
_MARKUP = re.compile(rf"{re.escape(harmony.CONSTRAIN)}\w+|{_TAG.pattern}|{_WORDS}|to=[^\s<]+")


class HarmonyParser(ToolCallParser):
    """A state machine over tags and characters. `_state` is the method that reads the next one.

    A tag counts only if it is fed whole, as its token is, so a message may spell one out. Final
    messages and preambles are text. Any other message that is no tool call is text too, and keeps
    its tags. That includes the thinking, unless the caller has taken it out.
    """

    def __init__(self, names: Collection[str], in_message: bool = False) -> None:
        """`in_message` means that the prompt ends inside a final message."""
        super().__init__(harmony.TAGS)
        self._names = names
        self._state: Callable[[str], None] = self._in_text if in_message else self._in_header
        self._header = ""
        self._scanner = JsonScanner()

    def _read(self, text: str, last: bool) -> None:
        for part in _TAG.split(text):
            for piece in [part] if part in self.tags else part:
                if piece in _MESSAGE_ENDS or self._opens_message(piece):
                    self._end_message(piece)
                else:
                    self._state(piece)
        if last and self._state == self._in_header:
            self._abandon_header()

    def _opens_message(self, piece: str) -> bool:
        """A model may begin its next message without ending the last."""
        return piece in _HEADER_OPENERS and self._state != self._in_header

    def _in_header(self, piece: str) -> None:
        if piece == harmony.MESSAGE:
            self._begin_message()
            return
        self._header += piece
        if len(self._header) > harmony.MAX_HEADER:
            self._abandon_header()
            self._state = self._in_text

    def _begin_message(self) -> None:
        text, self._header = self._header, ""
        header = HarmonyHeader.parse(text)
        name = header.recipient.removeprefix(harmony.NAMESPACE)
        is_markup = not _MARKUP.sub("", text)
        if name in self._names:
            self._emit_text("" if is_markup else text)
            self._emit_call(name)
            self._state, self._scanner = self._in_arguments, JsonScanner()
        elif header.recipient or not is_markup:
            self._emit_text(text + harmony.MESSAGE)
            self._state = self._in_tagged_text
        elif header.is_thinking:
            self._state, self._header = self._in_tagged_text, text + harmony.MESSAGE
        else:
            self._state = self._in_text

    def _in_text(self, piece: str) -> None:
        self._emit_text(piece)

    def _in_tagged_text(self, piece: str) -> None:
        """The header of thinking waits for its first piece, so an empty message leaves no text."""
        self._emit_text(self._header + piece)
        self._header = ""

    def _in_arguments(self, piece: str) -> None:
        self._emit_arguments(piece)
        self._scanner.add(piece)
        if piece == "}" and not (self._scanner.depth or self._scanner.quoted):
            self.completed += 1
            self._state, self._needs_break = self._after_arguments, True

    def _after_arguments(self, piece: str) -> None:
        if not piece.isspace():
            self._state = self._in_text
            self._in_text(piece)

    def _end_message(self, tag: str) -> None:
        is_closed = tag in _MESSAGE_ENDS
        if self._state == self._in_header:
            self._abandon_header()
        elif self._state == self._in_tagged_text and is_closed and not self._header:
            self._emit_text(tag)
        self._state, self._header = self._in_header, "" if is_closed else tag
        self._needs_break = True

    def _abandon_header(self) -> None:
        """Give back a header that got no message, unless it is only tags and their usual words."""
        text, self._header = self._header, ""
        if _MARKUP.sub("", text) or "to=" in text or not _TAG.search(text):
            self._emit_text(text)
