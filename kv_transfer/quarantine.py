"""Keeps the blocks of an abandoned transfer out of use while a write could still reach them."""

from collections.abc import Iterator
from dataclasses import dataclass

from kv_cache.manager import CacheManager
from kv_transfer.events import CloseAgent, OpenAgent
from relay_protocol.messages import Quarantined, SendingStopped


@dataclass(slots=True)
class _QuarantinedBlocks:
    sender: str
    agent: str  # our inbound agent that the writes come through
    blocks: list[int]
    sender_stopped: bool = False  # Bytes that it wrote earlier may still be on their way.


class Quarantine:
    """Blocks are freed when the sender reports a clean stop.

    After an unclean stop or a death, our inbound agent must be destroyed too, because bytes from
    another host can wait in buffers. Destroying the agent is not enough by itself, because a
    sender on this host writes straight into our memory.
    """

    def __init__(self, cache: CacheManager, agent: str) -> None:
        self._cache = cache
        self._held: dict[int, _QuarantinedBlocks] = {}  # by attempt
        self.agent = agent  # New manifests name this inbound agent.
        self._renewing = False
        self._superseded: list[str] = []  # older agents that transfers are still using
        self._open = {agent}

    def __len__(self) -> int:
        return len(self._held)

    @property
    def blocks(self) -> int:
        return sum(len(self._cache.blocks.own(held.blocks)) for held in self._held.values())

    @property
    def states(self) -> int:
        return sum(len(self._cache.states.own(held.blocks)) for held in self._held.values())

    def add(self, attempt: int, sender: str, agent: str, blocks: list[int]) -> None:
        self._cache.hold(blocks)
        self._held[attempt] = _QuarantinedBlocks(sender, agent, blocks)

    def record_stop(self, stop: SendingStopped) -> None:
        """A stop counts only if it comes from the incarnation that was given the manifest."""
        held = self._held.get(stop.attempt)
        if held is not None and held.sender == stop.sender:
            held.sender_stopped = True
            if stop.clean or held.agent not in self._open:
                self._cache.release(self._held.pop(stop.attempt).blocks)

    def record_new_agent(self, agent: str) -> None:
        self._superseded.append(self.agent)
        self.agent, self._renewing = agent, False
        self._open.add(agent)

    def record_closed_agent(self, agent: str) -> None:
        self._open.remove(agent)
        for attempt, held in list(self._held.items()):
            if held.sender_stopped and held.agent == agent:
                self._cache.release(self._held.pop(attempt).blocks)

    def questions(self) -> list[Quarantined]:
        return [
            Quarantined(attempt, h.sender)
            for attempt, h in self._held.items()
            if not h.sender_stopped
        ]

    def agent_commands(self, in_use: set[str]) -> Iterator[OpenAgent | CloseAgent]:
        """The new agent opens before the old one goes, so no other transfer is disturbed."""
        tainted = any(h.sender_stopped and h.agent == self.agent for h in self._held.values())
        if tainted and not self._renewing:
            self._renewing = True
            yield OpenAgent()
        yield from (CloseAgent(agent) for agent in self._superseded if agent not in in_use)
        self._superseded = [agent for agent in self._superseded if agent in in_use]
