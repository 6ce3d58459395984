"""Fitting a conversation with tools to a chat template."""

import json
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from xxhash import xxh3_64_hexdigest

from router.tools.formats import HERMES, Tool

Message = dict[str, Any]

ID_LENGTH = 9  # letters and digits: Mistral's templates take no other kind of id
_LESSON = """You can use these functions:
<tools>
{tools}
</tools>

To use one, reply in this form:
<tool_call>
{{"name": FUNCTION_NAME, "arguments": JSON_OBJECT}}
</tool_call>"""


def with_short_ids(messages: list[Message]) -> list[Message]:
    def shortened(fields: Message, key: str) -> Message:
        given = fields.get(key)
        if given is None or (len(given) == ID_LENGTH and given.isalnum()):
            return fields
        return fields | {key: xxh3_64_hexdigest(given.encode())[:ID_LENGTH]}

    return [
        message | {"tool_calls": [shortened(call, "id") for call in message["tool_calls"]]}
        if "tool_calls" in message
        else shortened(message, "tool_call_id")
        for message in messages
    ]


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """As Llama's templates demand. Each call goes just ahead of its result."""
    turns: list[Message] = []
    later: list[Message] = []
    for message in messages:
        if turns and turns[-1]["role"] == "tool" and later:
            turns.append({"role": "assistant", "content": "", "tool_calls": [later.pop(0)]})
        if calls := message.get("tool_calls"):
            message, later = message | {"tool_calls": calls[:1]}, calls[1:]
        turns.append(message)
    return turns


def spelled_out(messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
    """For a template that knows nothing of tools: all of it as plain turns, in Hermes' format."""
    turns: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        alike = list(run)
        turns += [_results(alike)] if are_results else map(_plain, alike)
    if not tools:
        return turns
    lesson = _LESSON.format(tools="\n".join(_text(tool.given) for tool in tools))
    if turns[0]["role"] == "system":
        lesson = f"{turns.pop(0)['content']}\n\n{lesson}"
    return [{"role": "system", "content": lesson}, *turns]


def _results(messages: Iterable[Message]) -> Message:
    results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in messages)
    return {"role": "user", "content": "\n".join(results)}


def _plain(message: Message) -> Message:
    opener, closer = HERMES.tags.opener, HERMES.tags.closer
    calls = [f"{opener}\n{_text(c['function'])}\n{closer}" for c in message.get("tool_calls", ())]
    return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
