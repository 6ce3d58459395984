"""The ways in which models write tool calls."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from guided_decoding import harmony
from guided_decoding.schema import BRANCHES, Schema, listed, mapped
from relay_protocol.guidance import ToolCallTags
from relay_protocol.options import Chat

ID_LENGTH = 9  # letters and digits: Mistral's templates take no other kind of id
_FENCE = "```"
_MORE_ARGUMENTS = {"additionalProperties", "patternProperties", "propertyNames", "minProperties"}
_MORE_ARGUMENTS |= {"$ref", *BRANCHES}


class ToolSpec(Struct, frozen=True):
    name: str
    parameters: dict[str, Any]  # a JSON schema
    strict: bool
    given: dict[str, Any]  # as the caller wrote it, for the chat template

    @property
    def closed_parameters(self) -> Schema:
        """A tool that lists its arguments gets no others, unless its schema mentions others."""
        parameters = self.parameters
        if "properties" not in parameters or not _MORE_ARGUMENTS.isdisjoint(parameters):
            return parameters
        names = mapped(parameters, "properties")
        if any(str(name) not in names for name in listed(parameters, "required")):
            return parameters
        return parameters | {"additionalProperties": False}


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


class ParameterSyntax(NamedTuple):
    """How an XML format writes one argument. A string is bare, and any other value is JSON."""

    before_key: str
    before_value: tuple[str, ...]
    after_value: str
    padding: str  # on each side of the value
    separator: str  # after each argument


class CallSyntax(NamedTuple):
    """How a format writes one call, if tags mark off the name and the arguments."""

    before_name: tuple[str, ...]
    after_name: tuple[str, ...]
    after_arguments: tuple[str, ...]
    parameter: ParameterSyntax | None = None  # None if the arguments are a JSON object
    is_numbered: bool = False  # The name is followed by a colon and the call's index in the chat.


class ToolFormat(NamedTuple):
    """`first`, `between` and `last` are the text before, between and after a reply's tool calls."""

    name: str
    tags: ToolCallTags
    arguments_key: str | None  # None if the tool's name is written outside the JSON object
    first: tuple[str, ...]  # It follows the opening tag.
    between: tuple[str, ...] | None  # None if a reply has one tool call at most
    last: tuple[str, ...]
    call: CallSyntax | None = None
    interrupts_thinking: bool = False  # A model may open a call without closing its thinking.

    @property
    def parameter(self) -> ParameterSyntax | None:
        """Only the XML formats have this."""
        return self.call.parameter if self.call else None

    @property
    def before_name(self) -> tuple[str, ...]:
        return self.call.before_name if self.call else ()

    @property
    def call_opener(self) -> str:
        """The tag that begins each call. In some formats, `tags` enclose all the calls together."""
        return self.before_name[0] if self.before_name else self.tags.opener

    @property
    def call_closer(self) -> str:
        ends = self.call.after_arguments if self.call else ()
        return ends[-1] if ends else self.tags.closer

    @property
    def markup(self) -> frozenset[str]:
        """The format's tags and fences. A tokenizer may have a token for any of them."""
        parts = [self.tags.opener, self.tags.closer, *self.tags.after_name]
        if call := self.call:
            parts += [*call.before_name, *call.after_name, *call.after_arguments]
        if each := self.parameter:
            parts += [each.before_key, *each.before_value, each.after_value]
        stripped = map(str.strip, parts)
        return frozenset(part for part in stripped if part.startswith(("<", "[")) or part == _FENCE)

    def call_id(self, name: str, index: int) -> str | None:
        """Return the id of a chat's call, if the model needs ids of a certain form."""
        if self.call and self.call.is_numbered:
            return f"{self.call.before_name[-1]}{name}:{index}"
        return None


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

# Qwen3-Coder may leave out the opener, and begin with the function's own tag.
QWEN3_CODER = HERMES._replace(
    name="qwen3-coder",
    tags=ToolCallTags(_HERMES.opener, _HERMES.closer, other_openers=("<function=",)),
    arguments_key=None,
    call=CallSyntax(
        ("<function=",),
        (">", "\n"),
        ("</function>",),
        ParameterSyntax("<parameter=", (">",), "</parameter>", padding="\n", separator="\n"),
    ),
    interrupts_thinking=True,
)


def _glm(name: str, gap: str) -> ToolFormat:
    """GLM-4.5 and 4.6 put a newline between tags, and later versions put nothing."""
    before_value = "</arg_key>", gap, "<arg_value>"
    parameter = ParameterSyntax("<arg_key>", before_value, "</arg_value>", "", gap)
    between, last = (_HERMES.closer, gap, _HERMES.opener), (_HERMES.closer,)
    call = CallSyntax((), (gap,), (), parameter)
    return ToolFormat(name, _HERMES, None, (), between, last, call, interrupts_thinking=True)


GLM45, GLM47 = _glm("glm45", "\n"), _glm("glm47", "")


def deepseek_tag(words: str) -> str:
    bar, space = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
    return f"<{bar}{words.replace(' ', space)}{bar}>"


_DEEPSEEK = ToolCallTags(deepseek_tag("tool calls begin"), deepseek_tag("tool calls end"))
_BEGIN, _SEP, _END = map(deepseek_tag, ("tool call begin", "tool sep", "tool call end"))
DEEPSEEK_V3 = ToolFormat(
    "deepseek-v3",
    _DEEPSEEK,
    None,
    first=(),
    between=("\n",),
    last=(_DEEPSEEK.closer,),
    call=CallSyntax((_BEGIN, "function", _SEP), (f"\n{_FENCE}json\n",), (f"\n{_FENCE}", _END)),
)
DEEPSEEK_V31 = DEEPSEEK_V3._replace(
    name="deepseek-v31", between=(), call=CallSyntax((_BEGIN,), (_SEP,), (_END,))
)
DEEPSEEK_FORMATS = (DEEPSEEK_V3, DEEPSEEK_V31)
_KIMI = ToolCallTags("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")
KIMI_K2 = ToolFormat(
    "kimi-k2",
    _KIMI,
    None,
    first=(),
    between=(),
    last=(_KIMI.closer,),
    call=CallSyntax(
        ("<|tool_call_begin|>", "functions."),
        ("<|tool_call_argument_begin|>",),
        ("<|tool_call_end|>",),
        is_numbered=True,
    ),
    interrupts_thinking=True,
)
# A call is a whole message here, so this format has a parser and a grammar of its own.
HARMONY = ToolFormat("harmony", ToolCallTags(f"to={harmony.NAMESPACE}"), None, (), None, ())

FORMATS = {
    each.name: each
    for each in (
        *(HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS, GRANITE),
        *(QWEN3_CODER, GLM45, GLM47, DEEPSEEK_V3, DEEPSEEK_V31, KIMI_K2, HARMONY),
    )
}


def format_of(template: str, tokens: Container[str] = ()) -> ToolFormat:
    """Detect a chat template's format. A model whose template has none is taught Hermes.

    `tokens` are the tokenizer's added tokens. The models distilled from DeepSeek-R1 have its
    template without its tokens, and Kimi K2's first template has no tool calls in it.
    """
    if harmony.CHANNEL in template and all(tag in tokens for tag in harmony.TAGS):
        return HARMONY
    if _DEEPSEEK.opener in template and _DEEPSEEK.opener in tokens:
        return DEEPSEEK_V3 if f"{_FENCE}json" in template else DEEPSEEK_V31
    if _KIMI.opener in template or ("tool_declare" in template and _KIMI.opener in tokens):
        return KIMI_K2
    if _HERMES.opener in template:
        if "<arg_key>" in template:
            return GLM47 if "</arg_key><arg_value>" in template else GLM45
        return QWEN3_CODER if "<parameter=" in template else HERMES
    if MISTRAL.tags.opener in template:
        return MISTRAL_ARGS if _ARGS.after_name[-1] in template else MISTRAL
    if GRANITE.tags.opener in template:
        return GRANITE
    return LLAMA3 if "ipython" in template else HERMES
