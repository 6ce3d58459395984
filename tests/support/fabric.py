"""A stand-in for NIXL, with the habits that make late writes dangerous.

On cma the sender copies straight into the receiver's memory, whether or not its agent still exists.
On tcp blocks wait in a buffer, and land after the sender has died, but only through the agent.
"""

import itertools
from dataclasses import dataclass, field

from msgspec import structs

from kv_transfer.events import LinkCheckResult, WriteError


@dataclass(eq=False)
class Flow:
    """A posted write."""

    sender: "ToyAgent"
    receiver: "ToyAgent"
    write: object
    unsent: list  # (source, destination)
    buffered: list = field(default_factory=list)  # (contents, destination)
    broken: bool = False  # the sender is told so, and yet its bytes go on moving
    held: bool = False


class Fabric:
    def __init__(self, random, tcp):
        self.random, self.tcp = random, tcp
        self.agents = {}  # by name, destroyed or not
        self.flows = []
        self.notices = []  # (receiver, agent, notice), on their way
        self.refusal_rate = 0.0
        self.hold_all = False
        self.blocks_written = 0
        self.bad_links = set()  # (sender, receiver), as agents: every check of one fails

    def moves(self):
        flows = [] if self.hold_all else [flow for flow in self.flows if not flow.held]
        return [
            *((self._send, flow) for flow in flows if flow.unsent and flow.sender.running),
            *(
                (self._deliver, flow)
                for flow in flows
                if flow.buffered and not flow.receiver.frozen
            ),
            *((self._notify, notice) for notice in self.notices),
        ]

    def silence(self, sender):
        for flow in [flow for flow in self.flows if flow.sender is sender]:
            flow.broken |= bool(flow.unsent)
            flow.unsent = []
            self._settle(flow)

    def _send(self, flow):
        count = self.random.choice([1, 99])
        part, flow.unsent = flow.unsent[:count], flow.unsent[count:]
        flow.buffered += [(list(flow.sender.memory[read]), written) for read, written in part]
        if not self.tcp:
            self._deliver(flow)

    def _deliver(self, flow):
        receiver, blocks, flow.buffered = flow.receiver, flow.buffered, []
        flow.broken |= receiver.dead or flow.write.agent not in receiver.inbound
        if not self.tcp or flow.write.agent in receiver.inbound:
            for contents, block in blocks:
                receiver.memory[block] = contents
            self.blocks_written += len(blocks)
        self._settle(flow)

    def _settle(self, flow):
        flow.sender.has_news = True
        if not (flow.unsent or flow.buffered):
            self.flows.remove(flow)

    def _notify(self, entry):
        self.notices.remove(entry)
        receiver, agent, notice = entry
        if agent in receiver.inbound:
            receiver.inbound[agent].append(notice)
            receiver.has_news = True


class ToyAgent:
    def __init__(self, hello, memory, fabric):
        self.memory, self._fabric, self._endpoint = memory, fabric, hello.endpoint
        self._names = (f"{hello.incarnation}/{epoch}" for epoch in itertools.count())
        self._handles = itertools.count()
        self.pending, self.inbound, self.connected = {}, {}, set()
        self.checking, self.passed = None, set()
        self.dead = self.frozen = self.has_news = False
        self.open_inbound()

    @property
    def running(self):
        return not (self.dead or self.frozen)

    def open_inbound(self):
        name = next(self._names)
        self.inbound[name], self._fabric.agents[name] = [], self
        return structs.replace(self._endpoint, agent=name)

    def close_inbound(self, name):
        del self.inbound[name]

    def fence(self):
        assert not self.checking
        self.pending.clear()  # As in NIXL, a write that never ends goes with its agent.
        self.connected.clear()
        self.passed.clear()
        self._fabric.silence(self)

    def connect(self, peer):
        self.connected.add(peer.agent)

    def disconnect(self, name):
        assert all(flow.write.agent != name for flow in self.pending.values())
        assert name != self.checking
        self.connected.discard(name)
        self.passed.discard(name)

    def post(self, write):
        fabric = self._fabric
        assert write.agent in self.passed, "blocks took a link that had not passed its check"
        if fabric.random.random() < fabric.refusal_rate:
            raise WriteError("refused", posted=False)
        pairs = list(zip(write.sources, write.destinations, strict=True))
        handle = next(self._handles)
        self.pending[handle] = Flow(self, fabric.agents[write.agent], write, pairs)
        fabric.flows.append(self.pending[handle])
        return handle

    def poll(self, handle):
        flow = self.pending[handle]
        if not flow.broken and (flow.unsent or flow.buffered):
            return False
        del self.pending[handle]
        if flow.broken:
            raise WriteError("broken", posted=True)
        self._fabric.notices.append((flow.receiver, flow.write.agent, flow.write.notice))
        return True

    def start_check(self, name):
        assert self.checking is None and name in self.connected
        self.checking, self._polls = name, 0

    def poll_check(self):
        """It takes two polls, so that other things happen meanwhile."""
        self._polls, self.has_news = self._polls + 1, True
        if self._polls < 2:
            return None
        name, self.checking = self.checking, None
        receiver = self._fabric.agents[name]
        if receiver.dead or name not in receiver.inbound:
            raise WriteError("gone", posted=True)
        if receiver.frozen:
            return LinkCheckResult("unanswered")
        if (self, receiver) in self._fabric.bad_links:
            return LinkCheckResult("failed", "planted")
        self.passed.add(name)
        return LinkCheckResult("passed")

    def cancel_check(self):
        self.checking = None

    def crosses_tcp(self, name):
        return self._fabric.tcp

    def notices(self):
        arrived = [notice for queue in self.inbound.values() for notice in queue]
        self.inbound = {name: [] for name in self.inbound}
        return arrived

    def checksum(self, blocks, sent_to=None):
        return hash(tuple(entry or 0 for block in blocks for entry in self.memory[block]))
