"""The messages and tools of an OpenAI chat."""

import contextlib
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from relay_protocol.errors import InvalidRequestError
from relay_protocol.options import MAX_MESSAGES, Chat
from router.checks import check_nesting, check_template_size
from router.http.fields import only, take
from router.tools.formats import Tool, ToolChat

_MAX_TOOLS = 128
_MAX_TOOL_BYTES = 2**18  # of all their definitions
_MAX_CALL_BYTES = 2**20  # of all the calls in a history
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}

_Name = Annotated[str, Meta(pattern=r"\A[\w.:-]{1,128}\Z")]
_Objects = Annotated[list[dict[str, Any]], Meta(max_length=MAX_MESSAGES)]


class _Conversation(Struct, kw_only=True):
    messages: _Objects
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    tools: Annotated[list[dict[str, Any]], Meta(max_length=_MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True


class _Message(Struct):
    role: str
    content: str | _Objects = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: _Objects = []
    tool_call_id: str | None = None
    parsed: Any = None  # the `openai` package adds this to a reply, which may be sent back


class _Part(Struct):
    type: Literal["text"]
    text: str


class _Function(Struct):
    function: dict[str, Any]
    type: Literal["function"] = "function"


class _MadeCall(_Function):
    id: str = ""
    index: int = 0


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[dict[str, Any]], Meta(max_length=_MAX_TOOLS)]


class _Definition(Struct):
    name: _Name
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class _Call(Struct):
    name: str
    arguments: str | dict[str, Any] = ""
    parsed_arguments: Any = None  # as for `parsed`


def conversation(fields: dict[str, Any]) -> Chat:
    body = only(take(fields, frozenset(_Conversation.__struct_fields__)), _Conversation)
    check_template_size(len(msgspec.json.encode(body.chat_template_kwargs)))
    defined = _size(body.tools, _MAX_TOOL_BYTES, "tools")
    history = [calls for message in body.messages if (calls := message.get("tool_calls"))]
    called = _size(history, _MAX_CALL_BYTES, "tool_calls")
    chat = Chat(
        [_message(item, f"messages[{i}]") for i, item in enumerate(body.messages)],
        body.chat_template_kwargs,
        body.continue_final_message,
        body.add_generation_prompt,
    )
    tools = _tools(body.tools)
    choice = body.tool_choice
    mode, chosen = (choice, tools) if isinstance(choice, str) else _chosen(choice, tools)
    if mode in ("required", "named") and not chosen:
        raise InvalidRequestError("tool_choice asks for a tool that is not in tools", "tool_choice")
    if mode == "none":
        tools = chosen = []
    if not (chosen or history or any(message["role"] == "tool" for message in chat.messages)):
        return chat
    return ToolChat(
        **msgspec.structs.asdict(chat),
        offered=tools,
        callable=chosen,
        required=mode in ("required", "named"),
        parallel=body.parallel_tool_calls and mode != "named",
        tool_bytes=defined + called,
    )


def _size(value: object, most: int, param: str) -> int:
    if (size := len(msgspec.json.encode(value))) > most:
        raise InvalidRequestError(f"{param} is over the limit of {most} bytes in all", param)
    return size


def _tools(given: list[dict[str, Any]]) -> list[Tool]:
    tools: dict[str, Tool] = {}
    for index, fields in enumerate(given):
        param = f"tools[{index}]"
        tool = only(only(fields, _Function, param).function, _Definition, f"{param}.function")
        if tool.name in tools:
            raise InvalidRequestError(f"two tools are named {tool.name}", param)
        tools[tool.name] = Tool(tool.name, tool.parameters or _NO_PARAMETERS, tool.strict, fields)
    return list(tools.values())


def _chosen(choice: dict[str, Any], tools: list[Tool]) -> tuple[str, list[Tool]]:
    mode, named = "named", [choice]
    if choice.get("type") == "allowed_tools":
        allowed = only(choice.get("allowed_tools"), _Allowed, "tool_choice.allowed_tools")
        mode, named = allowed.mode, allowed.tools
    names = [only(each, _Function, "tool_choice").function.get("name") for each in named]
    return mode, [tool for tool in tools if tool.name in names]


def _message(fields: dict[str, Any], name: str) -> dict[str, Any]:
    message = only(fields, _Message, name)
    if fields.get("content") is None and message.role != "assistant":
        raise InvalidRequestError(f"{name}.content is missing", f"{name}.content")
    if isinstance(message.content, list):
        message.content = "\n".join(
            only(part, _Part, f"{name}.content[{i}]").text for i, part in enumerate(message.content)
        )
    if message.role == "developer":  # OpenAI's newer name, which open models do not know
        message.role = "system"
    calls = [_call(call, f"{name}.tool_calls[{i}]") for i, call in enumerate(message.tool_calls)]
    turn = msgspec.structs.asdict(message) | {"tool_calls": calls or None, "parsed": None}
    return {key: value for key, value in turn.items() if value is not None}


def _call(fields: dict[str, Any], name: str) -> dict[str, Any]:
    """As templates take it: with its arguments parsed."""
    outer = only(fields, _MadeCall, name)
    call = only(outer.function, _Call, f"{name}.function")
    arguments = call.arguments
    if isinstance(arguments, str):
        # A model may have written bad JSON, and must be able to see that it did.
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            arguments = msgspec.json.decode(arguments or "{}")
            check_nesting(arguments)
    function = {"name": call.name, "arguments": arguments}
    return {"id": outer.id, "type": "function", "function": function}
