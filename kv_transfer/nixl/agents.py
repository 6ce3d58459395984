"""The agents of all a worker's ranks, as one transport. Blocks go from rank to rank."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from msgspec import structs

from kv_transfer.events import LinkCheckResult, Write, WriteComplete, WriteError
from kv_transfer.nixl.agent import NixlAgent
from relay_protocol.messages import Endpoint


@dataclass(slots=True)
class _PostedWrite:
    parts: dict[int, int]  # handles of the ranks that have not finished
    unannounced: Write | None


class AgentGroup:
    """A write in several parts is announced when every part has landed, and fails if one does."""

    def __init__(self, own: NixlAgent, followers: Sequence[Connection] = ()) -> None:
        """Each follower runs `serve_follower` at the other end of its connection."""
        self.own, self._followers = own, followers
        self.bind_thread = own.bind_thread
        self._everyone = range(1 + len(followers))
        self._ranks_of: dict[str, int] = {}
        self._handles = itertools.count()
        self._posted: dict[int, _PostedWrite] = {}
        self._checked_link, self._checking_rank = "", 0
        self.endpoint = _joined([own.endpoint, *(follower.recv() for follower in followers)])

    def open_inbound(self) -> Endpoint:
        return _joined(self._all("open_inbound"))

    def close_inbound(self, name: str) -> None:
        self._all("close_inbound", name)

    def fence(self) -> None:
        self._ranks_of.clear()
        self._posted.clear()
        self._all("fence")

    def connect(self, peer: Endpoint) -> None:
        if peer.agent not in self._ranks_of:
            self._all("connect", peer)
            self._ranks_of[peer.agent] = len(peer.ranks)

    def disconnect(self, name: str) -> None:
        self._ranks_of.pop(name, None)
        self._all("disconnect", name)

    def post(self, write: Write) -> int:
        whole = not self._followers and self._ranks_of.get(write.agent) == 1
        answers = self._ask("post", dict.fromkeys(self._everyone, (write, whole)))
        parts = {rank: part for rank, part in answers.items() if isinstance(part, int)}
        self._check(answers, parts)
        handle = next(self._handles)
        self._posted[handle] = _PostedWrite(parts, None if whole else write)
        return handle

    def poll(self, handle: int) -> bool:
        posted = self._posted.pop(handle)
        answers = self._ask("poll", {rank: (part,) for rank, part in posted.parts.items()})
        posted.parts = {rank: part for rank, part in posted.parts.items() if not answers[rank]}
        self._check(answers, posted.parts)
        if not posted.parts and posted.unannounced:
            posted = _PostedWrite({0: self.own.announce(posted.unannounced)}, None)
        if posted.parts:
            self._posted[handle] = posted
        return not posted.parts

    def start_check(self, name: str) -> None:
        """The ranks take turns, as several may write to the same rank of the peer."""
        self._checked_link, self._checking_rank = name, 0
        self._ask_checking_rank("start_check", name)

    def poll_check(self) -> LinkCheckResult | None:
        result: LinkCheckResult | None = self._ask_checking_rank("poll_check")
        if result and result.outcome == "passed" and self._checking_rank < len(self._followers):
            self._checking_rank += 1
            self._ask_checking_rank("start_check", self._checked_link)
            return None
        return result

    def cancel_check(self) -> None:
        self._ask_checking_rank("cancel_check")

    def crosses_tcp(self, name: str) -> bool:
        return any(self._all("crosses_tcp", name))

    def notices(self) -> list[WriteComplete]:
        return self.own.notices()

    def checksum(self, blocks: list[int], sent_to: str | None = None) -> frozenset[int]:
        return frozenset[int]().union(*self._all("checksum", blocks, sent_to))

    def _all(self, method: str, *arguments: object) -> list[Any]:
        answers = self._ask(method, dict.fromkeys(self._everyone, arguments))
        self._check(answers, {})
        return list(answers.values())

    def _ask_checking_rank(self, method: str, *arguments: object) -> Any:
        answers = self._ask(method, {self._checking_rank: arguments})
        self._check(answers, {})
        return answers[self._checking_rank]

    def _ask(self, method: str, asked: dict[int, tuple[object, ...]]) -> dict[int, Any]:
        """Call a method on several ranks in parallel."""
        others = {rank: self._followers[rank - 1] for rank in asked if rank}
        for rank, follower in others.items():
            follower.send((method, asked[rank]))
        answers = {0: _call(self.own, method, asked[0])} if 0 in asked else {}
        return answers | {rank: follower.recv() for rank, follower in others.items()}

    def _check(self, answers: dict[int, Any], under_way: dict[int, int]) -> None:
        if errors := [each for each in answers.values() if isinstance(each, WriteError)]:
            self._ask("release", {rank: (part,) for rank, part in under_way.items()})
            raise WriteError(errors[0], bool(under_way) or any(e.posted for e in errors))


def serve_follower(agent: NixlAgent, leader: Connection) -> None:
    """Run the leader's calls on a follower's agent, until the leader has gone."""
    agent.bind_thread()
    leader.send(agent.endpoint)
    while True:
        leader.send(_call(agent, *leader.recv()))


def _call(agent: NixlAgent, method: str, arguments: tuple[object, ...]) -> object:
    try:
        return getattr(agent, method)(*arguments)
    except WriteError as error:
        return error


def _joined(parts: list[Endpoint]) -> Endpoint:
    return structs.replace(parts[0], ranks=tuple(part.ranks[0] for part in parts))
