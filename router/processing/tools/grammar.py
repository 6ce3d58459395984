"""The grammar of a reply that may, or must, call tools."""

import re
from collections.abc import Iterator, Mapping

from guided_decoding.schema import BRANCHES, Schema, listed, mapped
from router.processing.guided.grammars import json_rule, lenient_json_rule, literal
from router.processing.tools.formats import ToolChat, ToolFormat, ToolSpec
from router.processing.tools.prompts import ID_LENGTH

_ANY = "(?s:.*)"
_MORE_ARGUMENTS = {"additionalProperties", "patternProperties", "propertyNames", "minProperties"}
_MORE_ARGUMENTS |= {"$ref", *BRANCHES}


class ToolCallGrammar:
    def __init__(self, chat: ToolChat, fmt: ToolFormat, tokens: Mapping[str, int]) -> None:
        """`tokens` maps each tag that is a single token to its id."""
        self._chat, self._format, self._tokens = chat, fmt, tokens
        self._opener = self._terminals(fmt.tags.opener)

    def build(self, answer: str | None) -> str:
        """`answer` is the structured output rule, if any, for a reply that calls no tool."""
        opening = "" if self._format.tags.bare else self._opener
        if self._chat.required:
            start = [f"start: {opening} calls"]
        elif answer:
            start = [f"start: answer | {opening} calls", f"answer: {answer}"]
        else:
            start = self._text_or_tool_calls()
        return "\n".join([*start, *self._tool_call_rules()])

    def _text_or_tool_calls(self) -> list[str]:
        """The rules keep out of the text anything that would be parsed as a tool call."""
        tags, opener = self._format.tags, self._opener
        escaped = ("".join(f"\\x{ord(each):02x}" for each in tag) for tag in tags.openers)
        tagless = f"~/{_ANY}({'|'.join(escaped)}){_ANY}/"
        if tags.bare:
            return [f"start: TEXT | ({opener})? calls", rf"TEXT: /\s*[^{{\s]{_ANY}/ & {tagless}"]
        spelled = " | ".join(literal(tag) for tag in tags.openers if tag not in self._tokens)
        starts, rules = ["TEXT"], [f"TEXT: /(?s:.+)/ & {tagless}"]
        if tags.opener in self._tokens:
            starts.append(f"TEXT? {opener} calls")
        if spelled:
            starts.append("lead calls")
            rules.append(f"lead[lazy]: /{_ANY}/ ({spelled})")
        return [f"start: {' | '.join(starts)}", *rules]

    def _tool_call_rules(self) -> Iterator[str]:
        chat, fmt = self._chat, self._format
        more = f"({self._terminals(*fmt.between)} call)*" if fmt.between and chat.parallel else ""
        yield f"calls: {self._terminals(*fmt.first)} call {more} {self._terminals(*fmt.last)}"
        yield "call: " + " | ".join(f"call_{index}" for index in range(len(chat.allowed)))
        for index, tool in enumerate(chat.allowed):
            yield f"call_{index}: {self._tool_call_rule(tool.name, f'arguments_{index}')}"
            yield f"arguments_{index}: {self._arguments_rule(tool)}"

    def _arguments_rule(self, tool: ToolSpec) -> str:
        if not (tool.strict or self._chat.required):
            return json_rule({"type": "object"}, "tools")
        schema, prefix = _closed(tool.parameters) | {"type": "object"}, self._prefix(tool.name)
        if tool.strict:
            return json_rule(schema, "tools", prefix)
        return lenient_json_rule(schema, prefix)

    def _prefix(self, name: str) -> str:
        """Return a regex for the text of a tool call up to its arguments."""
        if (key := self._format.arguments_key) is not None:
            return re.escape(f'{{"name": "{name}", "{key}": ')
        id_tag, arguments_tag = map(re.escape, self._format.tags.after_name)
        return rf"{re.escape(self._format.tags.opener + name)}({id_tag}\w+)?{arguments_tag}"

    def _tool_call_rule(self, name: str, arguments: str) -> str:
        if (key := self._format.arguments_key) is None:
            id_tag, arguments_tag = map(self._terminals, self._format.tags.after_name)
            call_id = f"{id_tag} /[A-Za-z0-9]{{{ID_LENGTH}}}/"
            return f"{literal(name)} ({call_id})? {arguments_tag} {arguments}"
        # These are JSON's own lexemes, since a longer one would beat an answer that begins alike.
        head = "{", '"name"', ": ", f'"{name}"', ", ", f'"{key}"', ": "
        return f'{" ".join(map(literal, head))} {arguments} "}}"'

    def _terminals(self, *parts: str) -> str:
        known = self._format.tags
        tags = {known.opener, known.closer, *known.after_name} & self._tokens.keys()
        return " ".join(f"<[{self._tokens[p]}]>" if p in tags else literal(p) for p in parts)


def _closed(parameters: Schema) -> Schema:
    """A tool that lists its arguments gets no others, unless its schema mentions others."""
    if "properties" not in parameters or not _MORE_ARGUMENTS.isdisjoint(parameters):
        return parameters
    names = mapped(parameters, "properties")
    if any(str(name) not in names for name in listed(parameters, "required")):
        return parameters
    return parameters | {"additionalProperties": False}
