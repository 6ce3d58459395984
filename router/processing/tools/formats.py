"""The ways in which models write tool calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from relay_protocol.guidance import ToolCallTags
from relay_protocol.options import Chat


class ToolSpec(Struct, frozen=True):
    name: str
    parameters: dict[str, Any]  # a JSON schema
    strict: bool
    given: dict[str, Any]  # as the caller wrote it, for the chat template


class ToolChat(Chat, frozen=True):
    """A chat that offers tools, or has tool calls in its history."""

    offered: Sequence[ToolSpec] = ()
    allowed: Sequence[ToolSpec] = ()  # the tools that this reply may call
    required: bool = False
    parallel: bool = True
    tool_bytes: int = 0  # the size of the definitions and of the history's tool calls

    @property
    def needs_grammar(self) -> bool:
        strict = any(tool.strict for tool in self.allowed)
        return bool(self.allowed) and (self.required or strict or not self.parallel)


class ToolFormat(NamedTuple):
    """`first`, `between` and `last` are the text before, between and after a reply's tool calls."""

    name: str
    tags: ToolCallTags
    arguments_key: str | None  # None if the tool's name is written outside the JSON object
    first: tuple[str, ...]  # It follows the opening tag.
    between: tuple[str, ...] | None  # None if a reply has one tool call at most
    last: tuple[str, ...]


_HERMES = ToolCallTags("<tool_call>", "</tool_call>")
HERMES = ToolFormat(
    "hermes",
    _HERMES,
    "arguments",
    first=("\n",),
    between=("\n", _HERMES.closer, "\n", _HERMES.opener, "\n"),
    last=("\n", _HERMES.closer),
)
LLAMA3 = ToolFormat("llama3", ToolCallTags("<|python_tag|>", bare=True), "parameters", (), None, ())
MISTRAL = ToolFormat("mistral", ToolCallTags("[TOOL_CALLS]"), "arguments", (" [",), (", ",), ("]",))
_ARGS = ToolCallTags(MISTRAL.tags.opener, after_name=("[CALL_ID]", "[ARGS]"))
MISTRAL_ARGS = ToolFormat("mistral-args", _ARGS, None, (), (_ARGS.opener,), ())
# Granite 3.1's template asks for the special token, but the model writes the other opener.
_GRANITE = ToolCallTags("<|tool_call|>", other_openers=("<tool_call>",))
GRANITE = ToolFormat("granite", _GRANITE, "arguments", ("[",), (", ",), ("]",))
FORMATS = {each.name: each for each in (HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS, GRANITE)}


def format_of(template: str) -> ToolFormat:
    """Detect a chat template's format. A model whose template has none is taught Hermes."""
    if HERMES.tags.opener not in template:
        if MISTRAL.tags.opener in template:
            return MISTRAL_ARGS if _ARGS.after_name[-1] in template else MISTRAL
        if GRANITE.tags.opener in template:
            return GRANITE
        if "ipython" in template:
            return LLAMA3
    return HERMES
