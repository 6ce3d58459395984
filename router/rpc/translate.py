"""What the gRPC door reads from requests, and writes into replies."""

from typing import Any

from google.protobuf import json_format

from relay_protocol import wire
from relay_protocol.errors import InvalidRequestError
from relay_protocol.messages import Cleared, KvBatch
from relay_protocol.options import Chat, Options, Prompt
from relay_protocol.requests import Logprobs
from relay_protocol.v1 import router_pb2 as pb
from router.checks import check_message_count, check_template_size, checked_options
from router.generation import Generation, by_choice
from router.pieces import Piece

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


def output(generation: Generation, pieces: list[Piece], *, first: bool, last: bool) -> pb.Output:
    message = pb.Output(request_id=generation.order.request.id)
    for index, own in by_choice(pieces).items():
        finish = own[-1].finish
        message.choices.add(
            index=index,
            text="".join([piece.text for piece in own]),
            reasoning="".join([piece.reasoning for piece in own]),
            token_ids=[piece.token for piece in own if piece.token is not None],
            logprobs=[_logprobs(piece.logprobs) for piece in own if piece.logprobs is not None],
            finish_reason=None if finish is None else wire.FINISH_REASONS[finish],
        )
    if first:
        message.prompt_logprobs.extend(map(_logprobs, generation.reply.prompt_logprobs))
    if last:
        message.usage.prompt_tokens = len(generation.order.request.prompt)
        message.usage.generated_tokens = generation.generated_tokens
        message.usage.reasoning_tokens = generation.reasoning_tokens
        message.usage.elapsed_seconds = generation.elapsed
        message.receipt.CopyFrom(wire.to_message(generation.reply.receipt, pb.Receipt))
    return message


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


def _logprobs(logprobs: Logprobs) -> pb.Logprobs:
    top = [pb.TokenLogprob(token_id=token, logprob=logprob) for token, logprob in logprobs.top]
    return pb.Logprobs(logprob=logprobs.logprob, top=top)
