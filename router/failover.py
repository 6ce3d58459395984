"""Who is to blame when a worker fails, and where each request that waits for a worker goes."""

from collections.abc import Callable, Iterator
from operator import attrgetter

from relay_protocol.requests import Placement
from router.fleet import Fleet
from router.flight import Flight
from router.member import Member
from router.routing import Admitted, Routing, Setback

# A strike is a worker's death or a failed step that finds a request making no tokens.
MAX_STRIKES = 3  # so that a request which kills workers cannot kill them all
# These are failures that find it making tokens, with no other request to take the blame.
MAX_UNEXPLAINED = 31
_SUSPECT = 2  # strikes
_REPLACEMENT_S = 30.0  # that a suspect waits for one, rather than risk the last decode worker

_Queue = dict[Flight, Setback | None]  # the setback is None before a request's first attempt


class Failover:
    """The requests that have no attempt running, and the trials of suspects.

    A suspect is tried on a decode worker where every other request is making tokens, and nothing
    new joins that worker until the suspect makes tokens too. So its later strikes are its own.
    """

    def __init__(self, fleet: Fleet, routing: Routing, is_calm: Callable[[Member], bool]) -> None:
        """`is_calm` says whether every request on a worker is making tokens."""
        self._fleet = fleet
        self._routing = routing
        self._is_calm = is_calm
        # Requests are placed in the order of these three queues.
        self._streams: _Queue = {}  # they were making tokens when they were interrupted
        self._suspects: _Queue = {}
        self._others: _Queue = {}
        self._trials: dict[Member, Flight] = {}  # a suspect stays queued until its worker is calm

    def __len__(self) -> int:
        return len(self._streams) + len(self._suspects) + len(self._others)

    def __contains__(self, flight: Flight) -> bool:
        return flight in self._queue_of(flight)

    def add(self, flight: Flight, setback: Setback | None) -> None:
        self._trials = {member: each for member, each in self._trials.items() if each is not flight}
        self._queue_of(flight)[flight] = setback

    def discard(self, flight: Flight) -> None:
        self._queue_of(flight).pop(flight, None)

    def takes_new(self, member: Member) -> bool:
        suspect = self._trials.get(member)
        return suspect is None or suspect.ended or not suspect.strikes

    def book_new(self, flight: Flight, pins: Placement) -> Admitted | None:
        """None means that the request must wait. A pin that names no live worker is an error."""
        fleet = self._fleet
        if pins.prefill_worker is not None:
            fleet.named(pins.prefill_worker, "prefill")
        if pins.decode_worker is not None:
            decodes = [fleet.named(pins.decode_worker, "decode")]
        else:
            decodes = fleet.live["decode"]
        if not all(map(self.takes_new, self._trials)):
            decodes = list(filter(self.takes_new, decodes))
        return self._book(flight, pins, None, decodes) if decodes else None

    def placed(self) -> Iterator[tuple[Flight, Admitted]]:
        """Book each waiting request that can go somewhere now. The caller may stop at any point."""
        self._trials = {
            member: suspect
            for member, suspect in self._trials.items()
            if member.state == "ready" and not self.takes_new(member)
        }
        yield from self._empty(self._streams)
        if self._suspects:
            yield from self._begin_trials()
        yield from self._empty(self._others)

    def _queue_of(self, flight: Flight) -> _Queue:
        if flight.strikes >= _SUSPECT:
            return self._suspects
        return self._streams if flight.generated and not flight.strikes else self._others

    def _open_workers(self) -> list[Member]:
        return [m for m in self._fleet.live["decode"] if not m.doubted and m not in self._trials]

    def _empty(self, queue: _Queue) -> Iterator[tuple[Flight, Admitted]]:
        while queue and (decodes := self._open_workers()):
            flight = next(iter(queue))
            yield flight, self._book_again(flight, queue.pop(flight), decodes)

    def _begin_trials(self) -> Iterator[tuple[Flight, Admitted]]:
        for suspect in self._suspects:
            if suspect not in self._trials.values():
                if not (spare := self._spare_workers()):
                    break
                self._trials[min(spare, key=attrgetter("requests"))] = suspect
        for member, suspect in list(self._trials.items()):
            if suspect in self._suspects and self._is_calm(member):
                yield suspect, self._book_again(suspect, self._suspects.pop(suspect), [member])

    def _spare_workers(self) -> list[Member]:
        """One decode worker is kept out of trials, unless it is the only one that there will be."""
        fleet = self._fleet
        if len(fleet.live["decode"]) - len(self._trials) > 1:
            return self._open_workers()
        replacement_is_due = any(
            m.hello.role == "decode"
            and m.state == "lost"
            and fleet.now < m.lost_at + _REPLACEMENT_S
            for m in fleet.by_name.values()
        )
        return [] if self._trials or replacement_is_due else self._open_workers()

    def _book_again(
        self, flight: Flight, setback: Setback | None, decodes: list[Member]
    ) -> Admitted:
        """A pin holds only while its worker can take the request."""
        prefills = self._fleet.live["prefill"]
        if setback is not None:
            # Prefill workers take only prompts, and get one more try.
            local = flight.generated > 0 or len(flight.attempts) > 1
            barred = frozenset(self._fleet.live["decode"]).difference(decodes)
            setback = setback._replace(barred=barred, local=local, generated=flight.generated)
            prefills = []
        names = {member.hello.worker for member in (*prefills, *decodes)}
        wanted = flight.pins.prefill_worker, flight.pins.decode_worker
        pins = Placement(*(pin if pin in names else None for pin in wanted))
        return self._book(flight, pins, setback, decodes)

    def _book(
        self, flight: Flight, pins: Placement, setback: Setback | None, decodes: list[Member]
    ) -> Admitted:
        preview = self._routing.preview(flight.prompt, pins, setback)
        if preview.decode not in decodes:
            lightest = min(decodes, key=attrgetter("requests")).hello.worker
            pins = Placement(pins.prefill_worker, lightest)
            preview = self._routing.preview(flight.prompt, pins, setback)
        return self._routing.admit(preview)
