"""A request in the router, from its arrival to its last token."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec import msgpack, structs

from relay_protocol.errors import InvalidRequestError, KvRelayError
from relay_protocol.requests import (
    FinishReason,
    Logprobs,
    Placement,
    Receipt,
    Request,
    Resumption,
    Token,
)
from relay_protocol.views import Route
from router.scheduling.prefix_index import HashedPrompt

_pack, _unpack = msgpack.Encoder().encode, msgpack.Decoder(Logprobs).decode


def request_name(tenant: str, request_id: str) -> str:
    """Each tenant has ids of its own. Neither part can contain a space."""
    return f"{tenant} {request_id}" if tenant else request_id


@dataclass(slots=True)
class AttemptTimes:
    """One route that a request was given, and when the router heard of each stage."""

    route: Route
    routed: float
    fetched: float | None = None  # the prefix fetch ended, whether or not it succeeded
    reserved: float | None = None  # decode reserved blocks for a remote prompt
    prefilled: float | None = None
    promoted: float | None = None  # decode had every block of a remote prompt


class PackedLogprobs:
    """A prompt's logprobs from its second token on, encoded to a ninth of their size as objects."""

    __slots__ = ("_packed",)

    def __init__(self) -> None:
        self._packed: list[bytes] = []

    def __iter__(self) -> Iterator[Logprobs]:
        return map(_unpack, self._packed)

    def put(self, position: int, logprobs: list[Logprobs]) -> None:
        """A retry reports the same positions again, and overwrites them."""
        self._packed[position - 1 : position - 1 + len(logprobs)] = map(_pack, logprobs)

    def clear(self) -> None:
        self._packed.clear()


class RequestState:
    """It keeps every delivered token, which is all that another worker needs to continue."""

    def __init__(
        self, request: Request, prompt: HashedPrompt, pins: Placement, receipt: Receipt, now: float
    ) -> None:
        self.request, self.prompt, self.pins, self.receipt = request, prompt, pins, receipt
        self.name = request_name(request.tenant, request.id)
        self.submitted = now
        self.attempt_id = 0  # of the latest attempt
        self.attempts: list[AttemptTimes] = []
        self.generated = 0
        self.inherited = 0  # those of the `generated` tokens that another router delivered
        self.outputs = {choice: array("I") for choice in range(request.sampling.n)}  # if unfinished
        self.confident_run: dict[int, int] = {}  # `Token.confident_run` of each choice's last token
        self.unread: list[Token] = []
        self.prompt_logprobs = PackedLogprobs()
        self.last_finish = FinishReason.STOP  # of the choice that ended last
        self.abort_reason: FinishReason | None = None
        self.error: KvRelayError | None = None
        self.is_truncated = False  # A worker with a smaller pool has lowered its `max_tokens`.
        self._first_round = 0  # the value of `generated` once this attempt has answered each choice
        self.unprepared_on: tuple[str, ...] = ()  # workers where its adapter or an image failed
        # `failover.blame` explains these three.
        self.strikes = 0
        self.blamed_instead: list[list[RequestState]] = []
        self.batch_mates: frozenset[RequestState] = frozenset()

    @property
    def ended(self) -> bool:
        return not self.outputs

    @property
    def is_making_tokens(self) -> bool:
        """Whether the latest attempt has finished its prefill and at least one decode step."""
        return self.generated > self._first_round

    def resume_from(self, earlier: Resumption) -> None:
        limit = self.request.sampling.max_tokens
        for choice, tokens in earlier.outputs.items():
            if len(tokens) >= limit and choice not in earlier.finished:
                message = (
                    f"choice {choice} cannot go on, as it has the most tokens allowed, {limit}"
                )
                raise InvalidRequestError(message, "resume")
            self.outputs[choice].extend(tokens)
            self.generated += len(tokens)
        for choice in earlier.finished:
            del self.outputs[choice]
        self.inherited = self._first_round = self.generated
        self.confident_run |= earlier.confident_run

    def set_priority(self, priority: int) -> None:
        self.request = structs.replace(self.request, priority=priority)
        self.prompt = self.prompt._replace(priority=priority)

    def fit_to(self, context: int) -> None:
        """Lower `max_tokens` to the room that the prompt leaves."""
        room = context - self.prompt.length
        if self.request.sampling.max_tokens > room:
            sampling = structs.replace(self.request.sampling, max_tokens=room)
            self.request = structs.replace(self.request, sampling=sampling)

    def refit_to(self, context: int) -> bool:
        """Fit to a context that may have shrunk. False means that no room is left."""
        promised = self.request.sampling.max_tokens
        self.fit_to(context)
        allowed = self.request.sampling.max_tokens
        self.is_truncated |= allowed < promised
        return all(len(output) < allowed for output in self.outputs.values())

    def record_route(self, route: Route, now: float) -> None:
        self.receipt = structs.replace(
            self.receipt,
            path=route.path,
            reason=route.reason,
            prefill_worker=route.prefill_worker,
            decode_worker=route.decode_worker,
            prefill_dp_rank=route.prefill_dp_rank,
            decode_dp_rank=route.decode_dp_rank,
            blocks_transferred=0,
            migrations=len(self.attempts) + bool(self.inherited),
            prefix_source=route.prefix_source,
            blocks_fetched=0,
            transport=None,
            local_cost_ms=route.local_cost_ms,
            remote_cost_ms=route.remote_cost_ms,
            predicted_ttft_ms=route.predicted_ttft_ms,
            explanation=route.explanation,
        )
        self.attempts.append(AttemptTimes(route, now))

    def record_attempt(self, attempt_id: int) -> None:
        self.attempt_id, self._first_round = attempt_id, self.generated + len(self.outputs)

    def record_prefill(self, cached_tokens: int, compute_seconds: float, now: float) -> None:
        """After an early handover this comes twice. Decode's count includes what it was sent."""
        if self.attempts[-1].prefilled is None:
            self.attempts[-1].prefilled, self.receipt.cached_tokens = now, cached_tokens
        self._stop_queue_timer(now - compute_seconds)

    def append_token(self, token: Token, now: float) -> None:
        output = self.outputs.get(token.choice)
        if output is None:
            return  # The router ended this choice while the token was on its way.
        if self.generated == self.inherited:
            self.receipt.ttft_ms = round(1000 * (now - self.attempts[0].routed), 3)
        output.append(token.id)
        self.confident_run[token.choice] = token.confident_run
        self.unread.append(token)
        self.generated += 1
        if self.strikes and self.is_making_tokens:
            self.strikes, self.batch_mates = 0, frozenset()
        if token.finish is not None:
            self.finish_choice(token.choice, token.finish)

    def append_ids(self, choice: int, ids: Sequence[int]) -> None:
        """The simulator delivers tokens in runs. No caller reads these, and none ends a choice."""
        self.outputs[choice].extend(ids)
        self.generated += len(ids)

    def finish_choice(self, choice: int, reason: FinishReason) -> None:
        self.last_finish = reason
        del self.outputs[choice]

    def abort(self, reason: FinishReason, error: KvRelayError | None, now: float) -> None:
        self.outputs.clear()
        self.abort_reason, self.error = reason, error
        self._stop_queue_timer(now)

    def _stop_queue_timer(self, now: float) -> None:
        if self.receipt.queue_ms is None:
            self.receipt.queue_ms = round(1000 * max(0.0, now - self.submitted), 3)
