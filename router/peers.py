"""What workers need to know of each other: how to reach one, and when one can write no more."""

from collections.abc import Callable

from relay_protocol import messages as m
from router.fleet import Fleet
from router.member import Member


class Peers:
    """It keeps nothing that matters for safety, so a new router can take over at any point."""

    def __init__(self, fleet: Fleet, send: Callable[[Member, m.Command], None]) -> None:
        self._fleet = fleet
        self._send = send
        self.dead: set[str] = set()  # incarnations whose processes are known to have ended

    def welcome(self, member: Member) -> None:
        """Prefill workers meet decode workers now. Other pairs meet if a prefix is to move."""
        if member.hello.role == "decode":
            for prefill in self._fleet.live["prefill"]:
                self.introduce(prefill, member)
        else:
            for decode in self._fleet.live["decode"]:
                self.introduce(member, decode)

    def introduce(self, sender: Member, receiver: Member) -> None:
        if sender not in receiver.known_to:
            receiver.known_to[sender] = None
            self._send(sender, receiver.hello)

    def lose(self, member: Member) -> None:
        self._tell_senders(member, m.PeerLost(member.hello.incarnation))
        member.known_to.clear()
        for other in self._fleet.by_incarnation.values():
            other.known_to.pop(member, None)

    def hear(self, member: Member, event: m.PeerEvent) -> None:
        attached, receiver = self._fleet.by_incarnation, member.hello.incarnation
        match event:
            case m.Hello() if event != member.hello:
                member.hello = event
                self._tell_senders(member, event)
            case m.Retired():
                self._tell_senders(member, event)
            case m.Stopped() if event.receiver in attached:
                self._send(attached[event.receiver], event)
            case m.Quarantined(job, sender) if sender in attached:
                self._send(attached[sender], m.Stop(job, receiver))
            case m.Quarantined(job, sender) if sender in self.dead:
                self._send(member, m.Stopped(job, sender, receiver, clean=False))

    def _tell_senders(self, receiver: Member, command: m.Command) -> None:
        for sender in receiver.known_to:
            self._send(sender, command)
