"""Routes that are booked for requests which have yet to come."""

from relay_protocol.errors import InvalidRequestError, NotFoundError
from relay_protocol.requests import Placement, Request
from relay_protocol.shard import worker_of
from relay_protocol.views import Route
from router.requests.failover import PlacementQueue
from router.requests.fairness import FairQueue
from router.scheduling.booker import BookedRoute, RoutePreview
from router.scheduling.routing import Routing


class Reservations:
    """A reservation counts as one of its tenant's requests, and no other tenant can see it."""

    def __init__(self, routing: Routing, waiting: PlacementQueue, fair: FairQueue) -> None:
        self._routing, self._waiting, self._fair = routing, waiting, fair
        self._reserved: dict[str, tuple[Request, BookedRoute]] = {}

    def __len__(self) -> int:
        return len(self._reserved)

    def find(self, name: str, tenant: str) -> tuple[Request, BookedRoute] | None:
        found = self._reserved.get(name)
        return found if found and found[0].tenant == tenant else None

    def add(self, name: str, request: Request, preview: RoutePreview, now: float) -> Route:
        self._reserved[name] = request, self._routing.book(preview, now)
        if request.tenant:
            self._fair.take_place(name, request.tenant, preview.costs.prompt)
        return preview.route

    def release(self, name: str, now: float) -> bool:
        if is_held := name in self._reserved:
            self._routing.release(self._pop(name), now)
        return is_held

    def use(self, request: Request, pins: Placement, now: float) -> BookedRoute | None:
        """None means that there is no reservation, or that its workers cannot take the request."""
        if (name := pins.reservation) is None:
            return None
        if (found := self.find(name, request.tenant)) is None:
            raise NotFoundError(f"reservation {name[:80]!r} is unknown, used or expired")
        reserved_for, booked = found
        if _identity(reserved_for) != _identity(request):
            raise InvalidRequestError("the reservation is for another prompt", "reservation")
        for pin in ("prefill_worker", "decode_worker"):
            rank = getattr(booked.route, pin)
            if getattr(pins, pin) not in (None, rank, rank and worker_of(rank)):
                raise InvalidRequestError(f"the reservation is for another {pin}", pin)
        decode = booked.decode.worker
        are_ready = decode.state == booked.plan.worker.state == "ready"
        if are_ready and self._waiting.is_open(decode, request.priority):
            return self._pop(name)
        self.release(name, now)
        return None

    def _pop(self, name: str) -> BookedRoute:
        self._fair.discard(name)
        return self._reserved.pop(name)[1]


def _identity(request: Request) -> tuple[object, ...]:
    """All that the hashes of a prompt's blocks depend on."""
    return request.prompt, request.cache_salt, request.adapter_key, list(request.images)
