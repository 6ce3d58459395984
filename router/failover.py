"""Where and when a request is tried again, and when it is tried no more."""

from collections.abc import Iterator

from relay_protocol.requests import Placement
from router.fleet import Fleet
from router.flight import Flight
from router.member import Member
from router.routing import Admitted, Routing, Setback

# A strike is a worker's death or a failed step, with the request on it and getting nowhere.
MAX_STRIKES = 3  # so that a request which kills workers cannot kill them all
MAX_ATTEMPTS = 32  # for one that gets some way each time
_SUSPECT = 2  # strikes
_REPLACEMENT_S = 30.0  # that a suspect waits for one, rather than risk the last decode worker


class Failover:
    """Nothing with a strike joins a suspect, so a culprit's neighbours are not struck out."""

    def __init__(self, fleet: Fleet, routing: Routing) -> None:
        self._fleet = fleet
        self._routing = routing
        self.waiting: dict[Flight, Setback | None] = {}  # None if it has had no attempt yet
        self._on_trial: dict[Flight, Member] = {}

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self._on_trial)

    def placed(self) -> Iterator[tuple[Flight, Admitted]]:
        """Book each waiting request that can go somewhere now."""
        self._on_trial = {
            flight: member
            for flight, member in self._on_trial.items()
            if flight.strikes and not flight.ended and flight not in self.waiting
        }
        decodes = self._fleet.live["decode"]
        doubted = frozenset(member for member in decodes if member.doubted)
        for flight in list(self.waiting) if decodes else ():
            suspect = flight.strikes >= _SUSPECT
            barred = doubted.union(self._on_trial.values() if flight.strikes else ())
            if suspect and self._is_down_to_one():
                continue
            if not barred.issuperset(decodes):
                booked = self._book(flight, self.waiting.pop(flight), barred)
                if suspect:
                    self._on_trial[flight] = booked.decode.member
                yield flight, booked

    def _is_down_to_one(self) -> bool:
        fleet = self._fleet
        return len(fleet.live["decode"]) == 1 and any(
            m.hello.role == "decode"
            and m.state == "lost"
            and fleet.now < m.lost_at + _REPLACEMENT_S
            for m in fleet.by_name.values()
        )

    def _book(self, flight: Flight, setback: Setback | None, barred: frozenset[Member]) -> Admitted:
        decode, prefill = flight.pins.decode_worker, flight.pins.prefill_worker
        if setback is not None:
            # Prefill workers take only prompts, and get one more try.
            local = flight.generated > 0 or len(flight.attempts) > 1
            setback, prefill = setback._replace(barred=barred, local=local), None
        open_to = {
            m.hello.worker for role in self._fleet.live.values() for m in role if m not in barred
        }
        pins = Placement(*(pin if pin in open_to else None for pin in (prefill, decode)))
        return self._routing.admit(self._routing.preview(flight.prompt, pins, setback))
