"""Workers that are being emptied, to exit or to change role."""

from typing import NamedTuple

from relay_protocol.messages import Become, Exit
from router.fleet import Fleet
from router.jobs import Jobs
from router.member import Member


class _Departure(NamedTuple):
    deadline: float  # when what it still has moves to others
    farewell: Exit | Become


class Departures:
    def __init__(self, fleet: Fleet, jobs: Jobs) -> None:
        self._fleet = fleet
        self._jobs = jobs
        self.pending: dict[Member, _Departure] = {}

    def begin(self, member: Member, seconds: float, farewell: Exit | Become) -> None:
        """It gets nothing new."""
        if member.state == "ready":
            self._fleet.withdraw(member)
            self.pending[member] = _Departure(self._fleet.now + seconds, farewell)

    def hurry(self) -> None:
        for member, departure in self.pending.items():
            if departure.deadline <= self._fleet.now:
                self._jobs.take_off(member)

    def see_off(self) -> None:
        """Those that no job needs."""
        needed = {member for job in self._jobs.running.values() for member in job.members}
        for member in [member for member in self.pending if member not in needed]:
            self._jobs.send(member, self.pending.pop(member).farewell)
