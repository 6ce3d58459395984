"""What the worker core and the two schedulers know about each other."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from kv_cache.manager import CacheManager
from kv_transfer.events import TransferCommand
from kv_transfer.receiver import Receiver
from model_engine.step import StepResult
from relay_protocol.messages import Event, Paging
from relay_protocol.requests import Token
from relay_protocol.settings import StepLimits, WorkerSettings
from relay_protocol.views import Role
from worker_runtime.scheduling.encoder_cache import EncoderCache
from worker_runtime.scheduling.output import SchedulerOutput, StepsInFlight
from worker_runtime.scheduling.sequence import GuidedStates
from worker_runtime.scheduling.timing import StepTimeFit
from worker_runtime.spec_decode.proposer import DraftRequest, Proposer


@dataclass(slots=True)
class Outbox:
    """What the worker has decided to send. Anyone may append, and only the core takes."""

    events: list[Event] = field(default_factory=list)  # for the router
    tokens: list[Token] = field(default_factory=list)  # for the router
    transfers: list[TransferCommand] = field(default_factory=list)  # for the data plane


class SchedulerArgs(NamedTuple):
    """A scheduler's constructor takes the parts that it needs. They outlive a change of role."""

    settings: WorkerSettings
    limits: StepLimits
    cache: CacheManager
    in_flight: StepsInFlight
    receiver: Receiver
    step_time: StepTimeFit
    drafters: Mapping[str, Proposer]
    outbox: Outbox
    encoder: EncoderCache
    paging: Paging | None


class SchedulerStats(NamedTuple):
    waiting: int
    prefilling: int
    decoding: int = 0
    sending: int = 0
    preemptions: int = 0
    swapped: int = 0


class Scheduler(Protocol):
    def handle(self, message: object, now: float, guided: GuidedStates | None = None) -> None:
        """Take a command or a transfer event. A guided request comes with its compiled states."""

    def schedule(self, now: float) -> Iterator[DraftRequest | SchedulerOutput[Any]]:
        """Yield any draft requests, and then the next step, which may have no rows.

        The caller fills in each request's result before it asks for the next item.
        """

    def update_from_output(
        self, output: SchedulerOutput[Any], result: StepResult, now: float
    ) -> None: ...
    def abort(self, attempt: int) -> None: ...
    def attempts(self) -> list[int]: ...
    def stats(self) -> SchedulerStats: ...


Roles = Mapping[Role, Callable[[SchedulerArgs], Scheduler]]
