"""One attempt at a request, and the phases that it moves through."""

from enum import Enum, auto

from msgspec import structs

from relay_protocol.messages import (
    KEEP_FOR_RETURN,
    Manifest,
    Pace,
    Prefill,
    Prefilled,
    Promoted,
    Receive,
    Serve,
)
from relay_protocol.requests import Request, SamplingParams, Token
from router.requests.state import RequestState
from router.scheduling.booker import BookedRoute
from router.workers.registry import WorkerInfo


class AttemptPhase(Enum):
    FETCH_RESERVING = auto()  # A worker is reserving blocks for a prefix that another has cached.
    FETCHING = auto()  # The other worker is writing that prefix.
    FETCHED = auto()  # The fetch is complete, and a new attempt will compute the prompt.
    RESERVING = auto()  # Decode is reserving blocks for a remote prompt.
    REMOTE_PREFILL = auto()  # Prefill is computing the prompt, and writing its blocks to decode.
    TRANSFERRING = auto()  # The first tokens are out, and the last blocks are on their way.
    LOCAL_PREFILL = auto()
    DECODING = auto()


_UNTOLD_IDS = 2**24
_ONE_TOKEN = SamplingParams(max_tokens=1)
_P = AttemptPhase
# Any phase can also end in a failure or an abort. A message that has no row for the current phase
# is a repeat of an earlier one, and changes nothing.
TRANSITIONS: dict[tuple[AttemptPhase, type], AttemptPhase] = {
    (_P.FETCH_RESERVING, Manifest): _P.FETCHING,
    (_P.FETCH_RESERVING, Promoted): _P.FETCHED,  # The worker already had the whole prefix.
    (_P.FETCHING, Promoted): _P.FETCHED,
    (_P.RESERVING, Manifest): _P.REMOTE_PREFILL,
    (_P.REMOTE_PREFILL, Prefilled): _P.TRANSFERRING,
    (_P.TRANSFERRING, Promoted): _P.DECODING,
    (_P.LOCAL_PREFILL, Prefilled): _P.DECODING,
    (_P.LOCAL_PREFILL, Token): _P.DECODING,  # A resumed request reports no `Prefilled`.
}
_FETCH_PHASES = _P.FETCH_RESERVING, _P.FETCHING, _P.FETCHED
_REMOTE_PHASES = _P.RESERVING, _P.REMOTE_PREFILL, _P.TRANSFERRING


class AttemptIds:
    """Workers serve lower ids first, so each router keeps up with the ids that the others use."""

    def __init__(self, first: int, router: int, routers: int) -> None:
        self._router, self._routers = router, routers
        self._heard: set[int] = set()
        self.last = (first - 1) * routers + router

    def take(self) -> int:
        self.last += self._routers
        return self.last

    def catch_up(self, router: int, seen: int) -> None:
        """This router's predecessor may have taken ids beyond those that it told the other of."""
        if router not in self._heard:
            self._heard.add(router)
            seen += _UNTOLD_IDS * self._routers
        self.last = max(self.last, seen - seen % self._routers + self._router)


class Attempt:
    """An attempt outlives its request while its blocks are still moving."""

    __slots__ = ("booked", "decode", "id", "phase", "req")

    def __init__(
        self, id: int, req: RequestState, booked: BookedRoute, phase: AttemptPhase
    ) -> None:
        self.id, self.req, self.booked, self.phase = id, req, booked, phase
        self.decode = booked.decode.worker

    @property
    def is_fetch(self) -> bool:
        return self.phase in _FETCH_PHASES

    @property
    def receiver(self) -> WorkerInfo:
        """The worker that holds the attempt's blocks."""
        return self.booked.plan.worker if self.is_fetch else self.decode

    @property
    def sender(self) -> WorkerInfo | None:
        """The worker that may still write to the receiver, if there is one."""
        if self.phase in _REMOTE_PHASES:
            return self.booked.plan.worker
        return self.booked.plan.source if self.is_fetch else None

    def decode_command(self, moved: bool, now: float) -> Serve | Receive:
        req, keep = self.req, self.booked.keep_on(self.decode)
        if sender := self.sender:
            keep = KEEP_FOR_RETURN if self.booked.plan.rest else keep
            return Receive(self.id, self._remote_request(), sender.incarnation, moved, keep)
        resume = {choice: output[:] for choice, output in req.outputs.items() if req.generated}
        runs = dict(req.confident_run)
        return Serve(self.id, req.request, resume, moved, runs, self._pace(now), keep)

    def prefill_command(self, manifest: Manifest, now: float) -> Prefill:
        keep = self.booked.keep_on(self.booked.plan.worker)
        return Prefill(self._remote_request(), manifest, self._pace(now), keep)

    def needs(self, worker: WorkerInfo) -> bool:
        return worker is self.decode or worker is self.sender or worker is self.receiver

    def computes_on(self, worker: WorkerInfo) -> bool:
        """Whether the worker runs the model for this attempt, and does not only move blocks."""
        return not self.is_fetch and worker is (self.sender or self.decode)

    def advance(self, message: object) -> bool:
        """Move to the phase that `message` leads to. False means that it leads nowhere."""
        phase = TRANSITIONS.get((self.phase, type(message)))
        self.phase = phase or self.phase
        return phase is not None

    def _pace(self, now: float) -> Pace | None:
        """The plan's deadline counts from when it was made."""
        pace, spent = self.booked.plan.pace, now - self.req.attempts[-1].routed
        return pace and Pace(pace.due - spent, pace.max_step)

    def _remote_request(self) -> Request:
        """For an early handover, the workers are asked for one token after the prompt's start.

        No one reads that token. The decode worker then finds the start in its cache.
        """
        request = self.req.request
        if (rest := self.booked.plan.rest) is None:
            return request
        start = request.prompt[: rest.reused * self.req.prompt.block_size]
        return structs.replace(request, prompt=start, sampling=_ONE_TOKEN, guidance=None)
