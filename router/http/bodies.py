"""OpenAI request bodies. Each field is used, harmless, or refused by name."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from relay_protocol.errors import InvalidRequestError
from relay_protocol.options import (
    MAX_NESTING,
    MAX_PROMPTS,
    Alternatives,
    Chat,
    MaxTokens,
    Options,
    Prompt,
)
from relay_protocol.requests import Placement
from router.checks import check_nesting, checked, checked_options, too_deep
from router.http.conversation import conversation
from router.http.fields import only, take
from router.http.forms import forms

_MAX_BRACKETS = 2**18  # a body of nothing but empty arrays would take seconds to decode
_MAX_CHOICES = 1024  # prompts times n
_COMPLETION_TOKENS = 16  # OpenAI's default
_THINKING_BUDGETS = {"none": 0, "minimal": 128, "low": 1024, "medium": 4096}  # by effort
_OPTIONS = Options.__optional_keys__ - {"prompt_logprobs"}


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


class _ChatCompletion(_Common, kw_only=True):
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] = "high"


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
    given = {"max_tokens": _COMPLETION_TOKENS} | take(fields, _OPTIONS)
    given |= forms(fields, given)
    body = only(fields, _Completion)
    prompt_only = body.echo and given["max_tokens"] == 0
    if prompt_only:
        given["max_tokens"] = 1
    if body.echo and "logprobs" in given:
        given["prompt_logprobs"] = given["logprobs"]
    call = _call(body, _prompts(body.prompt), given)
    return msgspec.structs.replace(call, echo=body.echo, prompt_only=prompt_only)


def chat_completion(fields: dict[str, Any]) -> Call:
    given = take(fields, _OPTIONS - {"logprobs"})
    given |= forms(fields, given)
    chat = conversation(fields)
    body = only(fields, _ChatCompletion)
    if body.reasoning_effort == "none":
        variables = {"enable_thinking": False} | chat.template_kwargs
        chat = msgspec.structs.replace(chat, template_kwargs=variables)
    if body.reasoning_effort in _THINKING_BUDGETS:
        given.setdefault("thinking_budget", _THINKING_BUDGETS[body.reasoning_effort])
    if body.max_completion_tokens is not None:
        given["max_tokens"] = body.max_completion_tokens
    if body.logprobs:
        given["logprobs"] = body.top_logprobs
    elif body.top_logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    return _call(body, [chat], given)


def tokenize(fields: dict[str, Any]) -> tuple[Tokenize, str | Chat]:
    chat = conversation(fields) if "messages" in fields else None
    body = only(fields, Tokenize)
    if chat is None and body.prompt is not None:
        return body, body.prompt
    if chat is not None and body.prompt is None:
        return body, chat
    raise InvalidRequestError("send either prompt or messages", "prompt")


def _call(body: _Common, prompts: list[Prompt], given: dict[str, Any]) -> Call:
    options = checked_options(given)
    if len(prompts) * (options.get("n") or 1) > _MAX_CHOICES:
        raise InvalidRequestError(f"prompts times n is more than {_MAX_CHOICES}", "n")
    stream = only(body.stream_options, StreamOptions, "stream_options")
    return Call(
        model=body.model,
        prompts=prompts,
        options=options,
        placement=only(body.kvrelay, Placement, "kvrelay"),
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
