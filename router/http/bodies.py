"""OpenAI request bodies. Each field is used, harmless, or refused by name."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from relay_protocol.errors import InvalidRequestError
from relay_protocol.options import (
    MAX_MESSAGES,
    MAX_NESTING,
    MAX_PROMPTS,
    Alternatives,
    Chat,
    MaxTokens,
    Options,
    Prompt,
)
from relay_protocol.requests import Placement
from router.checks import check_nesting, check_template_size, checked, checked_options, too_deep

S = TypeVar("S", bound=Struct)

_MAX_BRACKETS = 2**18  # a body of nothing but empty arrays would take seconds to decode
_MAX_CHOICES = 1024  # prompts times n
_COMPLETION_TOKENS = 16  # OpenAI's default
_OPTIONS = Options.__optional_keys__ - {"prompt_logprobs"}

# Labels and hints, which change nothing in a reply.
_HARMLESS = {
    "user",
    "metadata",
    "safety_identifier",
    "service_tier",
    "parallel_tool_calls",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "prompt_cache_breakpoint",
    "include_obfuscation",
}
# Features that are not built, with the values that ask for none of them.
_NO_OPS: dict[str, list[object]] = {
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "tool_calls": [[]],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "annotations": [[]],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "store": [False],
    "best_of": [1],
    "suffix": [""],
    "echo": [False],
    "use_beam_search": [False],
    "include_stop_str_in_output": [False],
}


class StreamOptions(Struct, frozen=True):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Call(Struct, frozen=True, kw_only=True):
    """A checked request to either endpoint."""

    model: str | None
    prompts: list[Prompt]
    options: Options
    placement: Placement
    stream: StreamOptions | None
    return_token_ids: bool
    echo: bool = False
    prompt_only: bool = False


class _Common(Struct, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: dict[str, Any] = {}
    return_token_ids: bool = False
    kvrelay: dict[str, Any] = {}


class _Completion(_Common, kw_only=True):
    prompt: str | list[Any]
    echo: bool = False


class _Conversation(Struct, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(max_length=MAX_MESSAGES)]
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None


class _ChatCompletion(_Common, kw_only=True):
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0


class _Message(Struct):
    role: str
    content: str | Annotated[list[dict[str, Any]], Meta(max_length=MAX_MESSAGES)] = ""
    name: str | None = None
    reasoning_content: str | None = None


class _Part(Struct):
    type: Literal["text"]
    text: str


class Tokenize(Struct):
    prompt: str | None = None
    model: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


def decode(body: bytes) -> dict[str, Any]:
    brackets = body.count(b"[") + body.count(b"{")
    if brackets > _MAX_BRACKETS:
        raise InvalidRequestError(f"the body has more than {_MAX_BRACKETS} opening brackets")
    try:
        fields = msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidRequestError(
            f"the body is not a JSON object in valid Unicode: {error!s:.200}"
        ) from None
    except RecursionError:
        raise too_deep() from None
    if brackets > MAX_NESTING:
        check_nesting(fields)
    return {key: value for key, value in fields.items() if value is not None}


def completion(fields: dict[str, Any]) -> Call:
    given = {"max_tokens": _COMPLETION_TOKENS} | _take(fields, _OPTIONS)
    body = _only(fields, _Completion)
    prompt_only = body.echo and given["max_tokens"] == 0
    if prompt_only:
        given["max_tokens"] = 1
    if body.echo and "logprobs" in given:
        given["prompt_logprobs"] = given["logprobs"]
    call = _call(body, _prompts(body.prompt), given)
    return msgspec.structs.replace(call, echo=body.echo, prompt_only=prompt_only)


def chat_completion(fields: dict[str, Any]) -> Call:
    given = _take(fields, _OPTIONS - {"logprobs"})
    chat = _chat(fields)
    body = _only(fields, _ChatCompletion)
    if body.max_completion_tokens is not None:
        given["max_tokens"] = body.max_completion_tokens
    if body.logprobs:
        given["logprobs"] = body.top_logprobs
    elif body.top_logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    return _call(body, [chat], given)


def tokenize(fields: dict[str, Any]) -> tuple[Tokenize, str | Chat]:
    chat = _chat(fields) if "messages" in fields else None
    body = _only(fields, Tokenize)
    if chat is None and body.prompt is not None:
        return body, body.prompt
    if chat is not None and body.prompt is None:
        return body, chat
    raise InvalidRequestError("send either prompt or messages", "prompt")


def _call(body: _Common, prompts: list[Prompt], given: dict[str, Any]) -> Call:
    options = checked_options(given)
    if len(prompts) * (options.get("n") or 1) > _MAX_CHOICES:
        raise InvalidRequestError(f"prompts times n is more than {_MAX_CHOICES}", "n")
    stream = _only(body.stream_options, StreamOptions, "stream_options")
    return Call(
        model=body.model,
        prompts=prompts,
        options=options,
        placement=_only(body.kvrelay, Placement, "kvrelay"),
        stream=stream if body.stream else None,
        return_token_ids=body.return_token_ids,
    )


def _prompts(prompt: str | list[Any]) -> list[Prompt]:
    if isinstance(prompt, str):
        return [prompt]
    if not prompt or isinstance(prompt[0], int):
        return [checked(prompt, list[int], "prompt")]
    if len(prompt) > MAX_PROMPTS:
        raise InvalidRequestError(f"a call may have at most {MAX_PROMPTS} prompts", "prompt")
    return [*checked(prompt, list[str | list[int]], "prompt")]


def _chat(fields: dict[str, Any]) -> Chat:
    body = _only(_take(fields, frozenset(_Conversation.__struct_fields__)), _Conversation)
    check_template_size(len(msgspec.json.encode(body.chat_template_kwargs)))
    messages = [_message(item, f"messages[{i}]") for i, item in enumerate(body.messages)]
    return Chat(
        messages, body.chat_template_kwargs, body.continue_final_message, body.add_generation_prompt
    )


def _message(fields: dict[str, Any], name: str) -> dict[str, str]:
    message = _only(fields, _Message, name)
    if fields.get("content") is None and message.role != "assistant":
        raise InvalidRequestError(f"{name}.content is missing", f"{name}.content")
    if isinstance(message.content, list):
        message.content = "\n".join(
            _only(part, _Part, f"{name}.content[{i}]").text
            for i, part in enumerate(message.content)
        )
    if message.role == "developer":  # OpenAI's newer name, which open models do not know
        message.role = "system"
    return {key: text for key, text in msgspec.structs.asdict(message).items() if text is not None}


def _take(fields: dict[str, Any], names: frozenset[str]) -> dict[str, Any]:
    return {name: fields.pop(name) for name in names.intersection(fields)}


def _only(fields: dict[str, Any], kind: type[S], name: str = "") -> S:
    """`fields` as a `kind`, refusing any other field that asks for something."""
    known = {}
    for key, value in fields.items():
        if value is None:
            continue
        if key in kind.__struct_fields__:
            known[key] = value
        elif key not in _HARMLESS and value not in _NO_OPS.get(key, ()):
            param = f"{name}.{key:.64}".removeprefix(".")
            raise InvalidRequestError(f"{param} is not supported", param)
    return checked(known, kind, name)
