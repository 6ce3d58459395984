"""The grammar of a reply that may, or must, call tools."""

import re
from collections.abc import Iterator, Mapping

from router.processing.guided.grammars import (
    ANY_TEXT,
    Terminals,
    json_rule,
    lenient_json_rule,
    literal,
    text_without,
)
from router.processing.tools.formats import ID_LENGTH, ToolChat, ToolFormat, ToolSpec
from router.processing.tools.xml_grammar import XmlArgumentsGrammar

_INDEX = ":[0-9]{1,6}"  # of a numbered call


class ToolCallGrammar:
    def __init__(self, chat: ToolChat, fmt: ToolFormat, tokens: Mapping[str, int]) -> None:
        """`tokens` maps each tag that is a single token to its id."""
        self._chat, self._format = chat, fmt
        self._terminals = Terminals(fmt.markup, tokens)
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
        fmt, opener, is_token = self._format, self._opener, self._terminals.is_token
        tagless = text_without(dict.fromkeys([*fmt.tags.openers, fmt.call_opener]))
        if fmt.tags.bare:
            return [f"start: TEXT | ({opener})? calls", rf"TEXT: /\s*[^{{\s](?s:.*)/ & {tagless}"]
        starts, rules = ["TEXT"], [f"TEXT: /(?s:.+)/ & {tagless}"]
        for index, tag in enumerate(fmt.tags.openers):
            # A call's own tag may stand in for the opener, and then that call has already begun.
            is_begun = tag == fmt.call_opener and tag != fmt.tags.opener
            rest = self._calls_from_name() if is_begun else "calls"
            if is_token(tag):
                starts.append(f"TEXT? {self._terminals(tag)} {rest}")
            else:
                starts.append(f"lead_{index} {rest}")
                rules.append(f"lead_{index}[lazy]: {ANY_TEXT} {literal(tag)}")
        return [f"start: {' | '.join(starts)}", *rules]

    def _calls_from_name(self) -> str:
        """Return the rule for all of a reply's calls, from the first one's name onwards."""
        fmt, more = self._format, ""
        if fmt.between is not None and self._chat.parallel:
            more = f"({self._terminals(*fmt.between, *fmt.before_name)} call)*"
        return f"call {more} {self._terminals(*fmt.last)}"

    def _tool_call_rules(self) -> Iterator[str]:
        chat, fmt = self._chat, self._format
        yield f"calls: {self._terminals(*fmt.first, *fmt.before_name)} {self._calls_from_name()}"
        yield "call: " + " | ".join(f"call_{index}" for index in range(len(chat.allowed)))
        for index, tool in enumerate(chat.allowed):
            yield f"call_{index}: {self._tool_call_rule(tool.name, f'arguments_{index}')}"
        yield from self._arguments_rules()

    def _arguments_rules(self) -> Iterator[str]:
        chat, fmt = self._chat, self._format
        xml = XmlArgumentsGrammar(fmt, self._terminals) if fmt.parameter else None
        for index, tool in enumerate(chat.allowed):
            if xml is None:
                rule = json_arguments_rule(tool, chat.required, self._prefix(tool.name))
            else:
                rule = xml.arguments(tool) if tool.strict or chat.required else xml.any_arguments()
            yield f"arguments_{index}: {rule}"
        yield from xml.definitions if xml else ()

    def _prefix(self, name: str) -> str:
        """Return a regex for the text of a tool call up to its arguments."""
        if call := self._format.call:
            before, after = ("".join(parts) for parts in (call.before_name, call.after_name))
            index = _INDEX if call.is_numbered else ""
            return re.escape(before + name) + index + re.escape(after)
        if (key := self._format.arguments_key) is not None:
            return re.escape(f'{{"name": "{name}", "{key}": ')
        id_tag, arguments_tag = map(re.escape, self._format.tags.after_name)
        return rf"{re.escape(self._format.tags.opener + name)}({id_tag}\w+)?{arguments_tag}"

    def _tool_call_rule(self, name: str, arguments: str) -> str:
        terminals = self._terminals
        if call := self._format.call:
            # A name may have a colon in it, so the greedy lexer needs the index in the same lexeme.
            label = f"/{re.escape(name)}{_INDEX}/" if call.is_numbered else literal(name)
            after_name, end = terminals(*call.after_name), terminals(*call.after_arguments)
            return f"{label} {after_name} {arguments} {end}"
        if (key := self._format.arguments_key) is None:
            id_tag, arguments_tag = map(terminals, self._format.tags.after_name)
            call_id = f"{id_tag} /[A-Za-z0-9]{{{ID_LENGTH}}}/"
            return f"{literal(name)} ({call_id})? {arguments_tag} {arguments}"
        # These are JSON's own lexemes, since a longer one would beat an answer that begins alike.
        head = "{", '"name"', ": ", f'"{name}"', ", ", f'"{key}"', ": "
        return f'{" ".join(map(literal, head))} {arguments} "}}"'


def json_arguments_rule(tool: ToolSpec, required: bool, prefix: str) -> str:
    """`prefix` is a regex for the text of the call up to its arguments."""
    if not (tool.strict or required):
        return json_rule({"type": "object"}, "tools")
    schema = tool.closed_parameters | {"type": "object"}
    return json_rule(schema, "tools", prefix) if tool.strict else lenient_json_rule(schema, prefix)
