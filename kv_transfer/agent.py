"""NIXL over one KV pool: an agent that is written to, and one that writes.

This calls NIXL's bindings directly, because its Python wrapper cannot be told to sleep between
polls, and spins a whole core when idle.
"""

from typing import Any

import msgspec
import numpy as np
import torch
from nixl import _bindings as nixl

from kv_transfer.writes import Landed, Write
from relay_protocol.messages import Endpoint

_IDLE_WAIT_US = 100_000  # the progress thread still wakes at once for traffic
_NIXL_ERRORS = tuple(
    error
    for error in vars(nixl).values()
    if isinstance(error, type) and issubclass(error, Exception)
)
_decode_notice = msgspec.msgpack.Decoder(Landed).decode


class WriteError(Exception):
    def __init__(self, cause: object, posted: bool) -> None:
        super().__init__(str(cause))
        self.posted = posted  # some of its bytes may have left


class Agent:
    """Calls can block for a whole copy, so only the data plane's thread makes them."""

    def __init__(self, name: str, pool: torch.Tensor) -> None:
        self._pool = pool  # registration keeps no reference
        self._block_bytes = pool[0].nbytes
        gpu = pool.device.index if pool.is_cuda else None
        region = (pool.data_ptr(), pool.nbytes, gpu or 0, "")
        memory = nixl.nixlRegDList(_memory_kind(gpu), [region])
        # Incoming writes need a progress thread. Outgoing ones are polled anyway, and beside such a
        # thread they run at half the speed.
        self._inbound = _open(name, memory, progress_thread=True)
        self._agent = _open(f"{name}/out", memory, progress_thread=False)
        self.endpoint = Endpoint(name, self._inbound.getLocalMD(), pool.data_ptr(), len(pool), gpu)
        self._local = self._prepare(nixl.NIXL_INIT_AGENT, self.endpoint)
        self._remote: dict[str, int] = {}

    def bind_thread(self) -> None:
        if self._pool.is_cuda:
            torch.cuda.set_device(self._pool.device)

    def connect(self, peer: Endpoint) -> None:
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
        by_sender = self._inbound.getNotifs({})
        return [_decode_notice(raw) for batch in by_sender.values() for raw in batch]

    def _prepare(self, name: str, pool: Endpoint) -> int:
        """Describe a pool to NIXL once, one descriptor a block, so that writes name indices."""
        size = self._block_bytes
        blocks = np.empty((pool.blocks, 3), np.uint64)
        blocks[:, 0] = pool.address + size * np.arange(pool.blocks, dtype=np.uint64)
        blocks[:, 1:] = size, pool.gpu or 0
        descriptors = nixl.nixlXferDList(_memory_kind(pool.gpu), blocks)
        handle: int = self._agent.prepXferDlist(name, descriptors)
        return handle


def _open(name: str, memory: object, progress_thread: bool) -> Any:
    config = nixl.nixlAgentConfig()
    config.useProgThread = progress_thread
    config.pthrDelay = _IDLE_WAIT_US
    config.syncMode = nixl.NIXL_THREAD_SYNC_RW
    agent = nixl.nixlAgent(name, config)
    agent.createBackend("UCX", {})
    agent.registerMem(memory)
    return agent


def _memory_kind(gpu: int | None) -> object:
    return nixl.DRAM_SEG if gpu is None else nixl.VRAM_SEG
