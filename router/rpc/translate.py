"""What the gRPC door reads from requests, and the KV events that it sends."""

from typing import Any

from google.protobuf import json_format

from relay_protocol import wire
from relay_protocol.errors import InvalidRequestError
from relay_protocol.messages import Cleared, KvBatch
from relay_protocol.options import Chat, Options, Prompt
from relay_protocol.v1 import router_pb2 as pb
from router.checks import check_message_count, check_template_size, checked_options

_MOST_REPEATED = 1024  # no option takes more


def prompt(message: pb.Prompt, context: int) -> Prompt:
    """Sizes are checked before anything is converted, which would hold the loop."""
    match message.WhichOneof("kind"):
        case "text":
            return message.text
        case "tokens":
            return message.tokens.ids[:context]  # if it is cut, it is still too long
        case "chat":
            chat = message.chat
            check_message_count(len(chat.messages))
            check_template_size(chat.template_kwargs.ByteSize())
            turns = [{"role": turn.role, "content": turn.content} for turn in chat.messages]
            try:
                variables = json_format.MessageToDict(chat.template_kwargs)
            except (ValueError, json_format.Error) as error:
                raise InvalidRequestError(f"template_kwargs is invalid: {error}") from None
            opens = chat.add_generation_prompt if chat.HasField("add_generation_prompt") else None
            return Chat(turns, variables, chat.continue_final_message, opens)
    raise InvalidRequestError("the prompt has no text, chat or tokens", "prompt")


def options(message: pb.Options, **defaults: Any) -> Options:
    given = defaults
    for field, value in message.ListFields():
        if field.is_repeated:
            if len(value) > _MOST_REPEATED:
                raise InvalidRequestError(f"{field.name} has too many entries", field.name)
            value = dict(value) if field.message_type else list(value)
        given[field.name] = value
    return checked_options(given)


def kv_batch(batch: KvBatch) -> pb.KvBatch:
    events = [
        pb.KvEvent(
            kind=wire.KV_EVENT_KINDS[type(event)],
            hashes=() if isinstance(event, Cleared) else event.hashes,
        )
        for event in batch.events
    ]
    return pb.KvBatch(
        worker=batch.worker, incarnation=batch.incarnation, sequence=batch.sequence, events=events
    )
