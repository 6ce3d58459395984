"""The grammar of a reply that may, or must, call tools."""

from collections.abc import Iterator, Mapping

from router.grammars import json_rule, literal
from router.tools.formats import ToolChat, ToolFormat
from router.tools.prompts import ID_LENGTH

_ANY = "(?s:.*)"


class CallGrammar:
    def __init__(self, chat: ToolChat, form: ToolFormat, tokens: Mapping[str, int]) -> None:
        """`tokens` has the tags that are tokens of their own."""
        self._chat, self._form, self._tokens = chat, form, tokens
        self._opener = self._spelled(form.tags.opener)

    def beside(self, answer: str | None) -> str:
        """`answer` is the rule for a reply that calls nothing, if that has a form."""
        opening = "" if self._form.tags.bare else self._opener
        if self._chat.required:
            start = [f"start: {opening} calls"]
        elif answer:
            start = [f"start: answer | {opening} calls", f"answer: {answer}"]
        else:
            start = self._text_or_calls()
        return "\n".join([*start, *self._calls()])

    def _text_or_calls(self) -> list[str]:
        """The text can hold nothing that would be read as a call."""
        tags, opener = self._form.tags, self._opener
        escaped = "".join(f"\\x{ord(character):02x}" for character in tags.opener)
        tagless = f"~/{_ANY}{escaped}{_ANY}/"
        if tags.bare:
            return [f"start: TEXT | ({opener})? calls", rf"TEXT: /\s*[^{{\s]{_ANY}/ & {tagless}"]
        if tags.opener in self._tokens:
            return [f"start: TEXT | TEXT? {opener} calls", f"TEXT: /(?s:.+)/ & {tagless}"]
        return ["start: TEXT | lead calls", f"lead[lazy]: TEXT {opener}", f"TEXT: /{_ANY}/"]

    def _calls(self) -> Iterator[str]:
        chat, form = self._chat, self._form
        more = f"({self._spelled(*form.between)} call)*" if form.between and chat.parallel else ""
        yield f"calls: {self._spelled(*form.first)} call {more} {self._spelled(*form.last)}"
        yield "call: " + " | ".join(f"call_{index}" for index in range(len(chat.callable)))
        for index, tool in enumerate(chat.callable):
            schema = tool.parameters if chat.required or tool.strict else {}
            yield f"call_{index}: {self._call(tool.name, f'arguments_{index}')}"
            yield f"arguments_{index}: {json_rule(schema | {'type': 'object'}, 'tools')}"

    def _call(self, name: str, arguments: str) -> str:
        if (key := self._form.arguments_key) is None:
            id_tag, arguments_tag = map(self._spelled, self._form.tags.after_name)
            call_id = f"{id_tag} /[A-Za-z0-9]{{{ID_LENGTH}}}/"
            return f"{literal(name)} ({call_id})? {arguments_tag} {arguments}"
        # In JSON's own lexemes: a longer one would win over an answer that begins alike.
        head = "{", '"name"', ": ", f'"{name}"', ", ", f'"{key}"', ": "
        return f'{" ".join(map(literal, head))} {arguments} "}}"'

    def _spelled(self, *parts: str) -> str:
        own = self._form.tags
        tags = {own.opener, own.closer, *own.after_name} & self._tokens.keys()
        return " ".join(f"<[{self._tokens[p]}]>" if p in tags else literal(p) for p in parts)
