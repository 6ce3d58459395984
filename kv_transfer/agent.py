"""NIXL over one KV pool: an agent that is written to, and one that writes.

This calls NIXL's bindings directly, because its Python wrapper cannot be told to sleep between
polls, and spins a whole core when idle.
"""

import itertools
from typing import Any

import msgspec
import numpy as np
import torch
from nixl import _bindings as nixl
from xxhash import xxh3_64

from kv_transfer.writes import Landed, Write, WriteError
from relay_protocol.messages import Endpoint

_IDLE_WAIT_US = 100_000  # the progress thread still wakes at once for traffic
_NIXL_ERRORS = tuple(
    error
    for error in vars(nixl).values()
    if isinstance(error, type) and issubclass(error, Exception)
)
_decode_notice = msgspec.msgpack.Decoder(Landed).decode


class Agent:
    """Calls can block for a whole copy, so only the data plane's thread makes them."""

    def __init__(self, incarnation: str, pool: torch.Tensor) -> None:
        self._incarnation = incarnation
        self._pool = pool  # registration keeps no reference
        self._block_bytes = pool[0].nbytes
        self._gpu = pool.device.index if pool.is_cuda else None
        self._epochs = itertools.count()
        self._inbound: dict[str, Any] = {}
        self._remote: dict[str, int] = {}
        self.endpoint = self.renew()
        self._open_outbound()

    def renew(self) -> Endpoint:
        """Open another agent to be written to. Earlier ones work on until they are retired."""
        name, pool = self._next_name(), self._pool
        # Incoming writes need a progress thread. Outgoing ones are polled anyway, and beside such a
        # thread they run at half the speed.
        agent = self._inbound[name] = self._open(name, progress_thread=True)
        return Endpoint(name, agent.getLocalMD(), pool.data_ptr(), len(pool), self._gpu)

    def retire(self, name: str) -> None:
        del self._inbound[name]  # the only reference, so this closes its sockets

    def fence(self) -> None:
        """Replace the agent that writes, so that nothing is left of a broken write."""
        for name in list(self._remote):
            self.disconnect(name)
        self._agent.releasedDlistH(self._local)
        self._open_outbound()

    def bind_thread(self) -> None:
        if self._pool.is_cuda:
            torch.cuda.set_device(self._pool.device)

    def connect(self, peer: Endpoint) -> None:
        if peer.agent in self._remote:
            return
        try:
            self._agent.loadRemoteMD(peer.metadata)
            self._remote[peer.agent] = self._prepare(peer.agent, peer)
        except _NIXL_ERRORS as error:
            raise WriteError(error, posted=False) from error

    def disconnect(self, name: str) -> None:
        """Forget a peer. No write to it may be pending."""
        if name in self._remote:
            self._agent.releasedDlistH(self._remote.pop(name))
            try:
                self._agent.invalidateRemoteMD(name)
            except nixl.nixlNotFoundError:
                return  # NIXL drops a peer by itself when a write finds it gone

    def post(self, write: Write) -> int:
        """Start a write, and return a handle to poll."""
        if write.agent not in self._remote:
            raise WriteError(f"{write.agent} is not connected", posted=False)
        try:
            handle: int = self._agent.makeXferReq(
                nixl.NIXL_WRITE,
                self._local,
                np.array(write.sources, np.int32),
                self._remote[write.agent],
                np.array(write.destinations, np.int32),
                msgspec.msgpack.encode(write.notice),
            )
        except _NIXL_ERRORS as error:
            raise WriteError(error, posted=False) from error
        try:
            self._agent.postXferReq(handle)
        except _NIXL_ERRORS as error:
            self._agent.releaseXferReq(handle)
            raise WriteError(error, posted=True) from error
        return handle

    def poll(self, handle: int) -> bool:
        """Whether a write has finished. Polling is also what sends its notification.

        After True or an error, the handle is gone.
        """
        try:
            if self._agent.getXferStatus(handle) == nixl.NIXL_IN_PROG:
                return False
        except _NIXL_ERRORS as error:
            self._agent.releaseXferReq(handle)
            raise WriteError(error, posted=True) from error
        self._agent.releaseXferReq(handle)
        return True

    def notices(self) -> list[Landed]:
        batches = (b for agent in self._inbound.values() for b in agent.getNotifs({}).values())
        return [_decode_notice(raw) for batch in batches for raw in batch]

    def checksum(self, blocks: list[int]) -> int:
        digest = xxh3_64()
        for block in blocks:
            digest.update(self._pool[block].view(torch.uint8).cpu().numpy().data)
        return digest.intdigest()

    def _next_name(self) -> str:
        return f"{self._incarnation}/{next(self._epochs)}"

    def _open_outbound(self) -> None:
        self._agent = self._open(self._next_name(), progress_thread=False)
        self._local = self._prepare(nixl.NIXL_INIT_AGENT, self.endpoint)

    def _open(self, name: str, progress_thread: bool) -> Any:
        config = nixl.nixlAgentConfig()
        config.useProgThread = progress_thread
        config.pthrDelay = _IDLE_WAIT_US
        config.syncMode = nixl.NIXL_THREAD_SYNC_RW
        agent = nixl.nixlAgent(name, config)
        agent.createBackend("UCX", {})
        region = (self._pool.data_ptr(), self._pool.nbytes, self._gpu or 0, "")
        agent.registerMem(nixl.nixlRegDList(_memory_kind(self._gpu), [region]))
        return agent

    def _prepare(self, name: str, pool: Endpoint) -> int:
        """Describe a pool to NIXL once, one descriptor a block, so that writes name indices."""
        size = self._block_bytes
        blocks = np.empty((pool.blocks, 3), np.uint64)
        blocks[:, 0] = pool.address + size * np.arange(pool.blocks, dtype=np.uint64)
        blocks[:, 1:] = size, pool.gpu or 0
        descriptors = nixl.nixlXferDList(_memory_kind(pool.gpu), blocks)
        handle: int = self._agent.prepXferDlist(name, descriptors)
        return handle


def _memory_kind(gpu: int | None) -> object:
    return nixl.DRAM_SEG if gpu is None else nixl.VRAM_SEG
