"""Fits a conversation's tools, tool calls and results to a chat template."""

import json
from collections import deque
from collections.abc import Sequence
from itertools import count, groupby
from typing import Any

from xxhash import xxh3_64_hexdigest

from guided_decoding import harmony
from router.processing.text.rewrites import Message
from router.processing.tools.formats import (
    DEEPSEEK_V31,
    HARMONY,
    ID_LENGTH,
    KIMI_K2,
    LLAMA3,
    MISTRAL,
    MISTRAL_ARGS,
    ParameterSyntax,
    ToolFormat,
    ToolSpec,
)

_INSTRUCTIONS = """You can use these functions:
<tools>
{tools}
</tools>

To use one, reply in this form:
{example}"""
_HARMONY_EXAMPLE = f"{harmony.COMMENTARY} {HARMONY.tags.opener}FUNCTION_NAME, then JSON_OBJECT"
# A model that was not trained on tags around results copies them, so results are in plain words.
_RESULT = "The function returned:\n{content}"
_NUMBERED_RESULT = "Function call {number} returned:\n{content}"
_AFTER_RESULTS = "Use this to answer me in your own words."


def fitted_variables(variables: dict[str, Any], fmt: ToolFormat) -> dict[str, Any]:
    """DeepSeek's and Kimi's templates have another name for `enable_thinking`."""
    if fmt in (DEEPSEEK_V31, KIMI_K2) and "enable_thinking" in variables:
        return {"thinking": variables["enable_thinking"]} | variables
    return variables


def fitted_tool(tool: ToolSpec, fmt: ToolFormat) -> dict[str, Any]:
    """gpt-oss's template fails on a tool that has no description."""
    if fmt is HARMONY and "description" not in (function := tool.given["function"]):
        return tool.given | {"function": function | {"description": ""}}
    return tool.given


def fitted_to_format(messages: list[Message], fmt: ToolFormat) -> list[Message]:
    """Prepare the messages for a template that writes tool calls and results itself."""
    if fmt in (MISTRAL, MISTRAL_ARGS):
        return list(map(_with_short_ids, messages))
    if fmt is KIMI_K2:
        return _with_numbered_ids(messages, fmt)
    if fmt is HARMONY:
        return one_tool_call_per_message(_with_analysis(messages))
    return one_tool_call_per_message(messages) if fmt is LLAMA3 else messages


def one_tool_call_per_message(messages: list[Message]) -> list[Message]:
    """Llama and gpt-oss take one tool call in a message, so put each just ahead of its result."""
    turns: list[Message] = []
    pending: deque[Message] = deque()
    for message in messages:
        if message["role"] != "tool":  # The tool calls that are left were never answered.
            turns += pending
            pending.clear()
        elif pending and turns[-1]["role"] == "tool":
            turns.append(pending.popleft())
        if message.get("tool_calls"):
            first, *others = message["tool_calls"]
            message = message | {"tool_calls": [first]}
            pending += ({"role": "assistant", "content": "", "tool_calls": [c]} for c in others)
        turns.append(message)
    return [*turns, *pending]


def as_plain_text(messages: list[Message], fmt: ToolFormat) -> list[Message]:
    """Write tool calls and results as text."""
    turns: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            turns.append(_results_message(list(run)))
        else:
            turns += (_without_tool_calls(each, fmt) for each in run)
    return turns


def taught(messages: list[Message], tools: Sequence[ToolSpec], fmt: ToolFormat) -> list[Message]:
    """Describe the tools in the system message, and show how to call one."""
    if not tools:
        return messages
    definitions = "\n".join(_json(tool.given) for tool in tools)
    instructions = _INSTRUCTIONS.format(tools=definitions, example=_example(fmt))
    if messages[0]["role"] == "system":
        instructions, messages = f"{messages[0]['content']}\n\n{instructions}", messages[1:]
    return [{"role": "system", "content": instructions}, *messages]


def with_arguments_as_text(message: Message) -> Message:
    """DeepSeek's templates join a call's arguments to other strings."""

    def fitted(call: Message) -> Message:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else _json(arguments)
        return call | {"function": call["function"] | {"arguments": text}}

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(fitted, calls))} if calls else message


def _with_numbered_ids(messages: list[Message], fmt: ToolFormat) -> list[Message]:
    """Kimi reads a call's name from its id, and copies the form of the ids that it has seen."""
    turns, indexes = [], count()
    unanswered: dict[str, deque[str | None]] = {}  # new ids, by the old, which may repeat
    for message in messages:
        if calls := message.get("tool_calls"):
            renamed = [c | {"id": fmt.call_id(c["function"]["name"], next(indexes))} for c in calls]
            message, unanswered = message | {"tool_calls": renamed}, {}
            for old, new in zip(calls, renamed, strict=True):
                unanswered.setdefault(old["id"], deque()).append(new["id"])
        elif message["role"] == "tool" and (ids := unanswered.get(message.get("tool_call_id", ""))):
            message = message | {"tool_call_id": ids.popleft()}
        turns.append(message)
    return turns


def _with_analysis(messages: list[Message]) -> list[Message]:
    """gpt-oss is shown the thinking that led to each call since its last answer.

    Its template has one place for that and for the call's own text, and refuses to get both.
    """
    turns = list(messages)
    for index in reversed(range(len(turns))):
        if "tool_calls" in (message := turns[index]):
            texts = filter(None, (message.get("reasoning_content"), message["content"]))
            turns[index] = message | {"content": "", "thinking": "\n\n".join(texts)}
        elif message["role"] == "assistant":
            break
    return turns


def _with_short_ids(message: Message) -> Message:
    if tool_calls := message.get("tool_calls"):
        return message | {"tool_calls": [each | {"id": _short(each["id"])} for each in tool_calls]}
    if message["role"] == "tool":
        return message | {"tool_call_id": _short(message.get("tool_call_id", ""))}
    return message


def _short(tool_call_id: str) -> str:
    if len(tool_call_id) == ID_LENGTH and tool_call_id.isalnum():
        return tool_call_id
    return xxh3_64_hexdigest(tool_call_id.encode())[:ID_LENGTH]


def _results_message(messages: list[Message]) -> Message:
    wording = _RESULT if len(messages) == 1 else _NUMBERED_RESULT
    results = [
        wording.format(number=number, content=message["content"])
        for number, message in enumerate(messages, 1)
    ]
    return {"role": "user", "content": "\n\n".join([*results, _AFTER_RESULTS])}


def _without_tool_calls(message: Message, fmt: ToolFormat) -> Message:
    if "tool_calls" not in message:
        return message
    functions = [each["function"] for each in message["tool_calls"]]
    text = _tool_call_text(
        [(f["name"], _arguments_text(f["arguments"], fmt)) for f in functions], fmt
    )
    plain = {key: value for key, value in message.items() if key != "tool_calls"}
    return plain | {"content": "\n".join(filter(None, [message["content"], text]))}


def _example(fmt: ToolFormat) -> str:
    if fmt is HARMONY:
        return _HARMONY_EXAMPLE
    arguments = (
        _arguments_text({"PARAMETER_NAME": "VALUE"}, fmt) if fmt.parameter else "JSON_OBJECT"
    )
    return _tool_call_text([("FUNCTION_NAME", arguments)], fmt, quote=False)


def _arguments_text(arguments: object, fmt: ToolFormat) -> str:
    if (syntax := fmt.parameter) and isinstance(arguments, dict):
        return "".join(_parameter_text(key, value, syntax) for key, value in arguments.items())
    return _json(arguments)


def _parameter_text(key: str, value: object, syntax: ParameterSyntax) -> str:
    padded = syntax.padding + (value if isinstance(value, str) else _json(value)) + syntax.padding
    parts = syntax.before_key, key, *syntax.before_value, padded, syntax.after_value
    return "".join(parts) + syntax.separator


def _tool_call_text(tool_calls: list[tuple[str, str]], fmt: ToolFormat, quote: bool = True) -> str:
    """Write tool calls, each a name and its arguments, as a model that uses this format would."""
    if call := fmt.call:
        written = []
        for index, (name, arguments) in enumerate(tool_calls):
            label = f"{name}:{index}" if call.is_numbered else name
            parts = *call.before_name, label, *call.after_name, arguments, *call.after_arguments
            written.append("".join(parts))
    elif (key := fmt.arguments_key) is None:
        written = [name + fmt.tags.after_name[-1] + arguments for name, arguments in tool_calls]
    else:
        written = [
            f'{{"name": {_json(name) if quote else name}, "{key}": {arguments}}}'
            for name, arguments in tool_calls
        ]
    opener = "" if fmt.tags.bare else fmt.tags.opener
    between = "; " if fmt.between is None else "".join(fmt.between)
    return "".join([opener, *fmt.first, between.join(written), *fmt.last])


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
