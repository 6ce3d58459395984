"""A worker's data-parallel ranks. Each serves by itself, but they end together.

Every two of them have a TCP connection, which needs the cluster's secret. If they share experts,
they also agree there on each step: any rank with rows offers its step, and the others then join it.
An idle worker therefore sends nothing but heartbeats.
"""

import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener, wait
from typing import Literal, Protocol, cast

from msgspec import msgpack

from model_engine.step import EngineLostError
from relay_protocol.link import BEAT_SECONDS
from relay_protocol.shard import Shard
from relay_protocol.step_time import StepWork

_Message = StepWork | Literal["heartbeat", "drained"]
_decode = msgpack.Decoder(_Message).decode


class Rendezvous(Protocol):
    """Where a worker's ranks learn each other's addresses."""

    host: str  # this rank's address

    def announcing(self, name: str, port: int) -> AbstractContextManager[None]: ...

    def find(self, name: str) -> tuple[str, int]:
        """Wait until a rank announces this name."""


class _Peer:
    def __init__(self, rank: int, connection: Connection) -> None:
        self.rank, self.connection = rank, connection
        self.socket = socket.socket(fileno=os.dup(connection.fileno()))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.offers = queue.Queue[StepWork | None]()  # None means that the worker has ended.
        self.missed_beats: int | None = None  # It sends none while it is starting.


class PeerRanks:
    """One rank's connections to the others. `ended` has an error unless the worker was drained."""

    def __init__(
        self, dp: Shard, in_lockstep: bool, rendezvous: Rendezvous, secret: str, timeout: float
    ) -> None:
        """This returns once every rank has started. `timeout` is for a rank's silence."""
        self.dp, self.in_lockstep = dp, in_lockstep
        self.ended = Future[None]()
        self._peers = _connect(dp, rendezvous, secret.encode())
        self._timeout, self._sending = timeout, threading.Lock()
        self._wake: Callable[[], object] | None = None
        self._is_closed = False
        threading.Thread(target=self._run, name="peer ranks", daemon=True).start()

    @property
    def are_stepping(self) -> bool:
        """Whether another rank is waiting for this one to join a step."""
        return any(not peer.offers.empty() for peer in self._peers)

    def start_serving(self, wake: Callable[[], object]) -> None:
        """Start the heartbeats, and call `wake` whenever another rank offers a step."""
        self._wake = wake

    def join_step(self, work: StepWork) -> list[StepWork] | None:
        """Wait for the other ranks, and return their work, or None if the worker has ended."""
        self._send(work)
        others = [None if self.ended.done() else peer.offers.get() for peer in self._peers]
        return None if None in others else cast(list[StepWork], others)

    def close(self, is_drained: bool) -> None:
        """End the other ranks too."""
        self._is_closed = True
        if is_drained:
            self._send("drained")
        for peer in self._peers:
            with suppress(OSError):
                peer.socket.shutdown(socket.SHUT_RDWR)

    def _send(self, message: _Message) -> None:
        data = msgpack.encode(message)
        with self._sending:
            for peer in self._peers:
                with suppress(OSError):  # The thread that reads decides what the failure means.
                    peer.connection.send_bytes(data)

    def _run(self) -> None:
        try:
            self._listen()
        except EngineLostError as error:
            self.ended.set_exception(error)
        else:
            self.ended.set_result(None)
        for peer in self._peers:
            peer.offers.put(None)

    def _listen(self) -> None:
        peers: dict[object, _Peer] = {peer.connection: peer for peer in self._peers}
        connections, next_beat = [peer.connection for peer in self._peers], 0.0
        while True:
            for ready in wait(connections, BEAT_SECONDS):
                if not self._read(peers[ready]):
                    return
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + BEAT_SECONDS
                self._beat()

    def _read(self, peer: _Peer) -> bool:
        """False means that the worker has ended, and that no other rank is to blame."""
        try:
            message = _decode(peer.connection.recv_bytes())
        except (EOFError, OSError):
            if self._is_closed:
                return False
            raise EngineLostError(f"data-parallel rank {peer.rank} has ended") from None
        if message == "heartbeat":
            peer.missed_beats = 0
        elif isinstance(message, StepWork):
            peer.offers.put(message)
            if self._wake:
                self._wake()
        return message != "drained"

    def _beat(self) -> None:
        """This counts beats and not seconds, so a pause of this process accuses no other."""
        if self._wake:
            self._send("heartbeat")
        for peer in self._peers:
            if peer.missed_beats is not None:
                peer.missed_beats += 1
                if peer.missed_beats * BEAT_SECONDS > self._timeout:
                    raise EngineLostError(f"data-parallel rank {peer.rank} is silent")


def _connect(dp: Shard, rendezvous: Rendezvous, key: bytes) -> list[_Peer]:
    """Each rank calls those before it, and then answers those after it."""
    peers = []
    with (
        Listener((rendezvous.host, 0), backlog=dp.ranks, authkey=key) as listener,
        rendezvous.announcing(str(dp.rank), int(listener.address[1])),
    ):
        for rank in range(dp.rank):
            peers.append(_Peer(rank, Client(rendezvous.find(str(rank)), authkey=key)))
            peers[-1].connection.send(dp.rank)
        while len(peers) < dp.ranks - 1:
            with suppress(AuthenticationError, EOFError, ConnectionError):  # a stranger
                connection = listener.accept()
                peers.append(_Peer(connection.recv(), connection))
    return peers
