"""The KV links between workers: who may write to whom, over what, and which links have failed."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable

from relay_protocol import messages as m
from relay_protocol.logs import fields
from relay_protocol.shard import worker_of
from relay_protocol.views import Link
from router.workers.breakers import CircuitBreakers
from router.workers.registry import WorkerInfo, WorkerRegistry
from router.workers.speeds import SpeedTracker

log = logging.getLogger(__name__)

SendCommand = Callable[[WorkerInfo, m.Command], None]
_ByPair = defaultdict[WorkerInfo, dict[WorkerInfo, str]]  # by sender, and then by receiver


class PeerLinks:
    """Introduces workers to each other, and passes on their messages about transfers.

    No transfer's safety depends on this state, so a new router can take over at any point.
    """

    def __init__(
        self,
        registry: WorkerRegistry,
        breakers: CircuitBreakers,
        speeds: SpeedTracker,
        send: SendCommand,
        require_rdma: bool,
    ) -> None:
        self._registry, self._breakers, self._speeds = registry, breakers, speeds
        self._send, self._require_rdma = send, require_rdma
        self._senders = defaultdict[WorkerInfo, dict[WorkerInfo, None]](dict)  # by receiver
        self._transports = _ByPair(dict)
        self._faults = _ByPair(dict)
        self._dead: set[str] = set()

    def is_dead(self, incarnation: str) -> bool:
        """Whether its process is known to have ended."""
        return worker_of(incarnation) in self._dead

    def transport(self, sender: WorkerInfo, receiver: WorkerInfo) -> str | None:
        return self._transports.get(sender, {}).get(receiver)

    def fault(self, sender: WorkerInfo, receiver: WorkerInfo) -> str | None:
        """Why the link failed its self-check, or None if it has not."""
        return self._faults.get(sender, {}).get(receiver)

    def view(self, sender: WorkerInfo) -> list[Link]:
        return [
            Link(peer.name, self.transport(sender, peer) or "unknown", self.fault(sender, peer))
            for peer in self._transports.get(sender, {}) | self._faults.get(sender, {})
        ]

    def add(self, worker: WorkerInfo) -> None:
        """Link prefill workers to decode workers. Other pairs are linked when a prefix moves."""
        ready = self._registry.ready | {worker.role: [worker]}
        for prefill, decode in itertools.product(ready["prefill"], ready["decode"]):
            if decode.capabilities.handoff == "push":
                self.introduce(prefill, decode)

    def introduce(self, sender: WorkerInfo, receiver: WorkerInfo) -> None:
        if sender not in self._senders[receiver]:
            self._senders[receiver][sender] = None
            self._send(sender, receiver.hello)
            if self._require_rdma:  # The link may be tcp until its self-check shows otherwise.
                self._breakers.disable((sender, receiver))

    def remove(self, worker: WorkerInfo) -> None:
        self._tell_senders(worker, m.PeerLost(worker.incarnation))
        for table in (self._senders, self._transports, self._faults):
            table.pop(worker, None)
            for peers in table.values():
                peers.pop(worker, None)

    def mark_dead(self, incarnations: list[str]) -> None:
        self._dead = set(incarnations)

    def handle_event(self, worker: WorkerInfo, event: m.PeerEvent, now: float) -> None:
        connected = self._registry.connected
        match event:
            case m.Hello() if event.endpoint != worker.hello.endpoint:
                self._registry.record_endpoint(worker, event.endpoint)
                self._tell_senders(worker, worker.hello)
            case m.LinkPassed(peer, transport) if peer in connected:
                self._record_pass(worker, connected[peer], transport)
            case m.LinkFailed(peer, cause) if peer in connected:
                self._faults[worker][connected[peer]] = cause
                details = fields(sender=worker.name, receiver=connected[peer].name, cause=cause)
                log.error("a link failed its self-check, and is not used", extra=details)
                self._breakers.disable((worker, connected[peer]))
            case m.LinkSpeed(peer, bytes_per_second) if peer in connected:
                self._speeds.record_bandwidth(worker, connected[peer], bytes_per_second)
            case m.Pulled(peer, None) if peer in connected:
                self._breakers.record_failure((connected[peer], worker), now)
            case m.Pulled(peer, float(bytes_per_second)) if peer in connected:
                self._breakers.record_success((connected[peer], worker))
                self._speeds.record_bandwidth(connected[peer], worker, bytes_per_second)
            case m.AgentClosed():
                self._tell_senders(worker, event)
            case m.SendingStopped() if event.receiver in connected:
                self._send(connected[event.receiver], event)
            case m.Quarantined(attempt, sender) if sender in connected:
                self._send(connected[sender], m.StopSending(attempt, worker.incarnation))
            case m.Quarantined(attempt, sender) if self.is_dead(sender):
                self._send(
                    worker, m.SendingStopped(attempt, sender, worker.incarnation, clean=False)
                )

    def _record_pass(self, sender: WorkerInfo, receiver: WorkerInfo, transport: str) -> None:
        self._transports[sender][receiver] = transport
        self._faults[sender].pop(receiver, None)
        if self._require_rdma and transport == "tcp":
            ends = fields(sender=sender.name, receiver=receiver.name)
            log.error("a link has fallen back to tcp, and is not used", extra=ends)
            self._breakers.disable((sender, receiver))
        else:
            self._breakers.enable((sender, receiver))

    def _tell_senders(self, receiver: WorkerInfo, command: m.Command) -> None:
        for sender in self._senders[receiver]:
            self._send(sender, command)
