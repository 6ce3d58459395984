"""What is known about a request's timing, while it runs and afterwards."""

from dataclasses import dataclass

from msgspec import Struct

from relay_protocol.requests import FinishReason, Receipt


@dataclass(slots=True)
class Stopwatch:
    """Started by a front door, before the prompt is tokenized. Times are the monotonic clock's."""

    arrived: float
    traceparent: str | None = None  # the caller's W3C trace context
    first_token: float | None = None
    last_token: float = 0.0
    tokens_counted: int = 0
    attempts_counted: int = 0


class Record(Struct, frozen=True, kw_only=True):
    """A request that has ended."""

    request: str
    finish_reason: FinishReason
    prompt_tokens: int
    generated_tokens: int
    first_token_ms: float | None
    token_gap_ms: float | None  # the mean
    total_ms: float
    ended_at: float  # in seconds since the epoch
    receipt: Receipt


class Refusal(Struct, frozen=True, kw_only=True):
    """A call that was answered with an error."""

    request: str | None
    door: str  # "http" or "grpc"
    path: str  # the HTTP route or the gRPC method
    status: str
    cause: str  # in kvrelay's own words, which never quote the request
    at: float  # in seconds since the epoch
