"""What routers say to each other.

Each router *gossips* what it has booked, so that all of them see the whole load. A router that gets
a call about something that it does not have *asks* the others.
"""

from msgspec import Struct

from relay_protocol.control import PoolTargets
from relay_protocol.messages import Message
from relay_protocol.requests import Request
from relay_protocol.views import Route

# A router sends its first change at once. Those that follow within this time leave together.
GOSSIP_SECONDS = 0.025


class Booked(Message, frozen=True):
    """One request's claim on one worker. The fields are those of its booking and its prompt."""

    id: int
    worker: str  # its incarnation
    tokens: int
    seconds: float
    new_blocks: int
    demand: float | None  # what the planner counts it as, in seconds of prefill
    due: tuple[float, float] | None  # the seconds until its deadline, and its whole target
    is_incoming: bool
    hashes: list[int]
    length: int
    choices: int
    priority: int
    generated: int


class Advanced(Message, frozen=True):
    """A booking's prompt has been computed, and perhaps the booking has ended."""

    id: int
    is_released: bool


class TenantHistory(Struct, frozen=True, array_like=True):
    """A tenant's recent use through all routers, for one that may have missed some of it."""

    served: float
    asked: list[tuple[float, int]]  # (seconds ago, tokens), oldest first


class TenantLoad(Struct, frozen=True, array_like=True):
    running: int  # requests and reservations
    held: int  # requests that wait for their turn
    share: float  # how many decode workers the running ones fill
    asked: int = 0  # This and the next are tokens since the last message.
    served: int = 0
    history: TenantHistory | None = None  # only in a stream's first message


class PoolGossip(Struct, frozen=True, array_like=True):
    bookings: list[Booked | Advanced]  # what has changed
    requests: int
    reservations: int
    last_attempt: int
    trials: dict[str, int]  # each worker that a suspect has to itself, with the suspect's priority
    tenants: dict[str, TenantLoad]


class Gossip(Struct, frozen=True, array_like=True):
    """A message with no pools is a heartbeat. A stream's first other one has every open booking."""

    router: int
    pools: dict[str, PoolGossip]


# Questions. The answer is None if the router has nothing to give.


class AbortRequest(Message, frozen=True):
    tenant: str
    request_id: str


class TakeReservation(Message, frozen=True):
    """The router gives up the reservation, and answers with a `MovedReservation`."""

    tenant: str
    name: str


class MovedReservation(Struct, frozen=True):
    pool: str
    request: Request
    route: Route
    ttl: float


class MergeTargets(Message, frozen=True):
    pool: str
    targets: PoolTargets


class GetMetrics(Message, frozen=True):
    pass


class GetActivity(Message, frozen=True):
    """This asks for what the dashboard shows of the router's own requests."""

    pools: list[str]


class Drain(Message, frozen=True):
    """The router drains, and answers when its last call has ended."""

    now: bool


class Turn(Struct, frozen=True, array_like=True, gc=False):
    """What one stored response adds to its conversation. The items are JSON arrays."""

    id: str  # the response's
    input: bytes
    output: bytes


class GetResponse(Message, frozen=True):
    """The router that made a stored response answers with its JSON."""

    tenant: str
    id: str


class GetHistory(Message, frozen=True):
    """The router that made a stored response answers with every `Turn` up to it, oldest first."""

    tenant: str
    id: str


class GetOutputs(Message, frozen=True):
    """Each router answers with the output items of those of the responses that it made, by id."""

    tenant: str
    ids: list[str]


class DeleteResponse(Message, frozen=True):
    tenant: str
    id: str


StoreQuestion = GetResponse | GetHistory | GetOutputs | DeleteResponse
Question = (
    AbortRequest | TakeReservation | MergeTargets | GetMetrics | GetActivity | Drain | StoreQuestion
)
