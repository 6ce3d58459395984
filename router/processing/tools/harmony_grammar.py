"""The grammar of a reply in gpt-oss's format. It covers every message, and each one's header."""

import re
from collections.abc import Iterator, Mapping

from guided_decoding import harmony
from guided_decoding.harmony import CHANNEL, CONSTRAIN, END, MESSAGE, START
from relay_protocol.options import Chat
from router.processing.guided.grammars import Terminals
from router.processing.tools.formats import ToolChat
from router.processing.tools.grammar import json_arguments_rule

_REST_OF_HEADER = rf"(?:[ <][^{{]*?)?{re.escape(MESSAGE)}"
ANSWER_PREFIX = re.escape(CHANNEL + harmony.FINAL) + _REST_OF_HEADER


def harmony_grammar(chat: Chat, tokens: Mapping[str, int], answer: str | None, thinks: bool) -> str:
    """`answer` is the structured output rule, if any. A reply has one tool call at most."""
    terminals = Terminals(harmony.TAGS, tokens)
    has_calls = isinstance(chat, ToolChat) and bool(chat.allowed)
    if isinstance(chat, ToolChat) and chat.required:
        ending = "call"
    elif answer:
        ending = "(final | call)" if has_calls else "final"
    else:
        ending = "preamble? (final | call)"
    rules = [
        f"start: {'analysis?' if thinks else ''} {ending}",
        f"analysis: {terminals(CHANNEL, harmony.ANALYSIS)} aside",
        f"preamble: {terminals(CHANNEL, harmony.COMMENTARY)} aside",
        f"aside: {terminals(MESSAGE)} TEXT? {terminals(END, START, 'assistant')}",
        f"final: {terminals(CHANNEL, harmony.FINAL)} json_type? {terminals(MESSAGE)} answer",
        f'json_type: " "? {terminals(CONSTRAIN)} "json" | " json"',
        f"answer: {answer or 'TEXT'}",
        "TEXT: /(?s:.+)/",
    ]
    if isinstance(chat, ToolChat) and has_calls:
        rules += _call_rules(chat, terminals)
    return "\n".join(rules)


def _call_rules(chat: ToolChat, terminals: Terminals) -> Iterator[str]:
    yield "call: " + " | ".join(f"call_{index}" for index in range(len(chat.allowed)))
    channel = terminals(CHANNEL, harmony.COMMENTARY)
    for index, tool in enumerate(chat.allowed):
        recipient = f" to={harmony.NAMESPACE}{tool.name}"
        header = f"({channel} {terminals(recipient)} | {terminals(recipient)} {channel}) json_type?"
        yield f"call_{index}: {header} {terminals(MESSAGE)} arguments_{index}"
        prefix = re.escape(recipient) + _REST_OF_HEADER
        yield f"arguments_{index}: {json_arguments_rule(tool, chat.required, prefix)}"
