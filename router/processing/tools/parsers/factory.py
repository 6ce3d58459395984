"""Chooses the parser of a request's replies."""

from collections.abc import Callable
from functools import partial

import msgspec

from relay_protocol.options import Chat, Prompt
from router.processing.tools.formats import HARMONY, ToolChat, ToolFormat
from router.processing.tools.parameters import ParameterTypes
from router.processing.tools.parsers.base import ToolCallParser
from router.processing.tools.parsers.harmony import HarmonyParser
from router.processing.tools.parsers.json_calls import JsonCallParser
from router.processing.tools.parsers.tagged import JsonArgumentsParser, XmlArgumentsParser

ParserFactory = Callable[[], ToolCallParser]  # Each choice needs a parser of its own.
_DECODED_BYTES = 8  # for each byte of a schema's JSON


def parser_factory(fmt: ToolFormat, prompt: Prompt, structured: bool) -> ParserFactory | None:
    """None means that a reply is only text. A `structured` one is an answer or calls, not both."""
    tools = prompt.allowed if isinstance(prompt, ToolChat) else ()
    names = frozenset(tool.name for tool in tools)
    if fmt is HARMONY and isinstance(prompt, Chat):
        return partial(HarmonyParser, names, prompt.continue_final_message)
    if not (tools and isinstance(prompt, ToolChat)):
        return None
    if fmt.call is None:
        return partial(JsonCallParser, fmt.tags, names, structured)
    if fmt.parameter is None:
        earlier_calls = sum(len(message.get("tool_calls", ())) for message in prompt.messages)
        return partial(JsonArgumentsParser, fmt, names, structured, earlier_calls)
    types = {tool.name: ParameterTypes(tool.parameters) for tool in tools}
    return partial(XmlArgumentsParser, fmt, types, structured)


def parser_bytes(fmt: ToolFormat, prompt: Prompt) -> int:
    """The memory that a request's factory keeps. Only the XML formats need the tools' schemas."""
    if not (fmt.parameter and isinstance(prompt, ToolChat)):
        return 0
    return _DECODED_BYTES * sum(len(msgspec.json.encode(t.parameters)) for t in prompt.allowed)
