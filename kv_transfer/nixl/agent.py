"""NIXL over one rank's KV pool: an agent that is written to, and one that writes.

This calls NIXL's bindings directly, because its Python wrapper cannot be told to sleep between
polls, and spins a whole core when idle.
"""

import contextlib
import itertools
import time
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from nixl import _bindings as nixl
from xxhash import xxh3_64

from kv_transfer.events import LinkCheckResult, Write, WriteComplete, WriteError
from kv_transfer.nixl.backends import missing_libraries, progress_delay_us, set_environment
from kv_transfer.nixl.network import tcp_bytes_sent
from kv_transfer.nixl.pattern import PATTERN_BYTES, Words, compare_pattern, new_pattern
from relay_protocol.errors import SettingsError
from relay_protocol.messages import Endpoint, RankPool
from relay_protocol.shard import WHOLE, Shard

_PROBE_TIMEOUT_S = 2.0
# The scratch memory has four areas of a pattern's size. They are numbered as the blocks before a
# pool's first, so they index the scratch tensor too. Peers write to _TRIAL, which nothing reads,
# and to _INCOMING. This rank's own checks write from _OUTGOING, and read into _RETURNED.
_AREAS = _TRIAL, _INCOMING, _OUTGOING, _RETURNED = range(-4, 0)
_ONE_BYTE = -5  # the first byte of _TRIAL
_NIXL_ERRORS = tuple(
    error
    for error in vars(nixl).values()
    if isinstance(error, type) and issubclass(error, Exception)
)
_decode_notice = msgspec.msgpack.Decoder(WriteComplete).decode


class Region(NamedTuple):
    """A rank's KV blocks, or its state slots. Each is laid out head by head."""

    memory: torch.Tensor
    heads: int  # on all ranks together


class _RankLink(NamedTuple):
    """A link to one region of a peer's rank. `here` and `there` are NIXL's descriptor lists."""

    region: int
    first: int  # the id of that region's first block
    agent: str
    rank: int
    here: int
    there: int


class NixlAgent:
    """Calls can block for a whole copy, so only one thread makes them."""

    def __init__(
        self,
        incarnation: str,
        pool: torch.Tensor,
        shard: Shard = WHOLE,
        kv_heads: int = 1,
        backend: str = "UCX",
        states: Region | None = None,
    ) -> None:
        self._incarnation, self._shard, self._backend = incarnation, shard, backend
        self._pool = pool
        # NIXL's registration keeps no reference to these.
        self._regions = [Region(pool, kv_heads), *([states] if states else [])]
        self._scratch = pool.new_zeros((len(_AREAS), PATTERN_BYTES // 8), dtype=torch.int64)
        self._scratch[_INCOMING].copy_(torch.from_numpy(new_pattern().view(np.int64)))
        self._check: Generator[None, None, LinkCheckResult] | None = None
        self._gpu = pool.device.index if pool.is_cuda else None
        set_environment(backend, on_gpu=pool.is_cuda)
        self._other_sockets = set(tcp_bytes_sent())
        self._epochs, self._handles = itertools.count(), itertools.count()
        self._inbound: dict[str, Any] = {}
        self._remote: dict[str, list[_RankLink]] = {}
        self._local: dict[tuple[int, range], int] = {}  # by region and heads
        self._posted: dict[int, list[int]] = {}  # NIXL's handles, by ours
        self.endpoint = self.open_inbound()
        self._agent = self._open(self._next_name(), progress_thread=False)

    def open_inbound(self) -> Endpoint:
        """Open another agent to be written to. Earlier ones work until they are closed."""
        name, pool = self._next_name(), self._pool
        # Incoming writes need a progress thread. Outgoing ones are polled anyway, and beside such a
        # thread they run at half the speed.
        agent = self._inbound[name] = self._open(name, progress_thread=True)
        own = RankPool(agent.getLocalMD(), pool.data_ptr(), self._scratch.data_ptr(), self._gpu)
        if len(self._regions) == 1:
            return Endpoint(name, len(pool), (own,))
        states = self._regions[1].memory
        own = msgspec.structs.replace(own, states=states.data_ptr())
        return Endpoint(name, len(pool), (own,), len(states))

    def close_inbound(self, name: str) -> None:
        del self._inbound[name]  # This is the only reference, so its sockets close.

    def fence(self) -> None:
        """Replace the agent that writes, so that nothing is left of a broken or pending write."""
        for handle in list(self._posted):
            self.release(handle)
        for name in list(self._remote):
            self.disconnect(name)
        while self._local:
            self._agent.releasedDlistH(self._local.popitem()[1])
        self._agent = self._open(self._next_name(), progress_thread=False)

    def bind_thread(self) -> None:
        if self._pool.is_cuda:
            torch.cuda.set_device(self._pool.device)

    def connect(self, peer: Endpoint) -> None:
        if peer.agent in self._remote:
            return
        routes = self._remote[peer.agent] = []
        try:
            for region, (_, heads) in enumerate(self._regions):
                for shard, shared in self._shard.sends(heads, len(peer.ranks)):
                    routes.append(self._link(peer, shard, region, shared))
        except _NIXL_ERRORS as error:
            self.disconnect(peer.agent)
            raise WriteError(error, posted=False) from error

    def disconnect(self, name: str) -> None:
        """Forget a peer. No write to it may be pending."""
        routes = self._remote.pop(name, ())
        for route in routes:
            self._agent.releasedDlistH(route.there)
        for agent in {route.agent for route in routes}:
            # NIXL drops a peer by itself when a write finds it gone.
            with contextlib.suppress(nixl.nixlNotFoundError):
                self._agent.invalidateRemoteMD(agent)

    def post(self, write: Write, announced: bool = True) -> int:
        """Start this rank's part of a write, and return a handle to poll."""
        notice = msgspec.msgpack.encode(write.notice) if announced else b""
        region, sources = self._locate(write.sources)
        routes = self._routes(write.agent, region)
        first = routes[0].first if routes else 0
        return self._post(routes, sources, [each - first for each in write.destinations], notice)

    def announce(self, write: Write) -> int:
        """Send only the notice, to the peer's rank 0. A one-byte write carries it, to be polled."""
        notice = msgspec.msgpack.encode(write.notice)
        return self._post(self._routes(write.agent, 0)[:1], [_ONE_BYTE], [_ONE_BYTE], notice)

    def poll(self, handle: int) -> bool:
        """Whether a write has finished. Polling is also what sends its notification.

        After True or an error, the handle is gone.
        """
        with self._as_write_error(handle):
            states = [self._agent.getXferStatus(each) for each in self._posted[handle]]
        if finished := nixl.NIXL_IN_PROG not in states:
            self.release(handle)
        return finished

    def release(self, handle: int) -> None:
        """This does not stop a write."""
        for each in self._posted.pop(handle, ()):
            self._agent.releaseXferReq(each)

    def start_check(self, name: str) -> None:
        """Begin the self-check of this rank's routes to a peer. One check runs at a time."""
        self._check = self._check_routes(name)

    def poll_check(self) -> LinkCheckResult | None:
        """Take the check as far as it goes without waiting. A result or an error ends it."""
        assert self._check is not None
        try:
            next(self._check)
        except StopIteration as end:
            result: LinkCheckResult = end.value
            return result
        return None

    def cancel_check(self) -> None:
        if self._check is not None:
            self._check.close()

    def crosses_tcp(self, name: str) -> bool:
        """UCX does not report what carries a write, so make one, and see if a socket sent it."""
        before, deadline = tcp_bytes_sent(), time.monotonic() + _PROBE_TIMEOUT_S
        handle = self._post(self._routes(name, None), [_TRIAL], [_TRIAL], b"")
        while not self.poll(handle):
            if time.monotonic() > deadline:
                self.release(handle)
                raise WriteError("a trial write did not finish", posted=False)
            time.sleep(0.0005)
        sent = (
            n - before.get(s, 0)
            for s, n in tcp_bytes_sent().items()
            if s not in self._other_sockets
        )
        return sum(sent) >= PATTERN_BYTES // 2

    def notices(self) -> list[WriteComplete]:
        batches = (b for agent in self._inbound.values() for b in agent.getNotifs({}).values())
        return [_decode_notice(raw) for batch in batches for raw in batch]

    def checksum(self, blocks: list[int], sent_to: str | None = None) -> frozenset[int]:
        """One digest for each head, so the union over ranks is the same at any parallel size."""
        region, blocks = self._locate(blocks)
        if sent_to is not None and not self._routes(sent_to, region):
            return frozenset()  # Another rank sends this head, and its unused slots may differ.
        memory, all_heads = self._regions[region]
        digests = [xxh3_64(seed=head) for head in self._shard.part(all_heads)]
        for block in blocks:
            heads = memory[block].view(torch.uint8).view(len(digests), -1).cpu().numpy()
            for digest, head in zip(digests, heads, strict=True):
                digest.update(head.data)
        return frozenset(digest.intdigest() for digest in digests)

    def _check_routes(self, name: str) -> Generator[None, None, LinkCheckResult]:
        for route in {each.rank: each for each in self._routes(name, None)}.values():
            pattern = new_pattern()
            self._fill(_OUTGOING, pattern)
            try:
                before = yield from self._read_back(route)
                yield from self._wait(self._post([route], [_OUTGOING], [_INCOMING], b""))
                result = compare_pattern(before, pattern, (yield from self._read_back(route)))
                if result.outcome == "failed":
                    # An abandoned check's read may have landed late. Real damage is still there.
                    result = compare_pattern(before, pattern, (yield from self._read_back(route)))
            except TimeoutError:
                result = LinkCheckResult("unanswered", f"no answer came in {_PROBE_TIMEOUT_S:g} s")
            if result.outcome != "passed":
                ends = f"rank {self._shard.rank} to rank {route.rank}"
                return LinkCheckResult(result.outcome, f"{result.cause} ({ends})")
        return LinkCheckResult("passed")

    def _read_back(self, route: _RankLink) -> Generator[None, None, Words]:
        self._fill(_RETURNED, np.zeros(PATTERN_BYTES // 8, np.uint64))
        yield from self._wait(self._post([route], [_RETURNED], [_INCOMING], b"", nixl.NIXL_READ))
        with self._side_stream():
            return self._scratch[_RETURNED].to("cpu", copy=True).numpy().view(np.uint64)

    def _wait(self, handle: int) -> Iterator[None]:
        deadline = time.monotonic() + _PROBE_TIMEOUT_S
        try:
            while not self.poll(handle):
                if time.monotonic() > deadline:
                    raise TimeoutError
                yield
        finally:
            self.release(handle)

    def _fill(self, area: int, words: Words) -> None:
        with self._side_stream():
            self._scratch[area].copy_(torch.from_numpy(words.view(np.int64)))

    def _side_stream(self) -> contextlib.AbstractContextManager[object]:
        """A blocking copy waits for its whole CUDA stream, so it must not use the steps' stream."""
        if self._gpu is None:
            return contextlib.nullcontext()
        return torch.cuda.stream(torch.cuda.Stream(self._gpu))  # type: ignore[no-untyped-call]

    def _routes(self, name: str, region: int | None) -> list[_RankLink]:
        if name not in self._remote:
            raise WriteError(f"{name} is not connected", posted=False)
        return [route for route in self._remote[name] if region in (None, route.region)]

    def _locate(self, ids: list[int]) -> tuple[int, list[int]]:
        """The region that has these ids, and their places in it."""
        blocks = len(self._pool)
        return (1, [each - blocks for each in ids]) if ids and ids[0] >= blocks else (0, ids)

    def _link(self, peer: Endpoint, shard: Shard, region: int, heads: range) -> _RankLink:
        if (region, heads) not in self._local:
            own = self.endpoint, self.endpoint.ranks[0], self._shard
            self._local[region, heads] = self._prepare(nixl.NIXL_INIT_AGENT, *own, region, heads)
        name, pool = f"{peer.agent}/{shard.rank}", peer.ranks[shard.rank]
        self._agent.loadRemoteMD(pool.metadata)
        there = self._prepare(name, peer, pool, shard, region, heads)
        first = peer.blocks if region else 0
        return _RankLink(region, first, name, shard.rank, self._local[region, heads], there)

    def _post(
        self,
        routes: list[_RankLink],
        local: list[int],
        remote: list[int],
        notice: bytes,
        operation: object = nixl.NIXL_WRITE,
    ) -> int:
        here, there = (np.array(blocks, np.int32) - _ONE_BYTE for blocks in (local, remote))
        handle = next(self._handles)
        made = self._posted[handle] = []
        with self._as_write_error(handle, posted=False):
            for route in routes:
                made.append(
                    self._agent.makeXferReq(operation, route.here, here, route.there, there, notice)
                )
        with self._as_write_error(handle):
            for each in made:
                self._agent.postXferReq(each)
        return handle

    @contextlib.contextmanager
    def _as_write_error(self, handle: int, posted: bool = True) -> Iterator[None]:
        try:
            yield
        except _NIXL_ERRORS as error:
            self.release(handle)
            raise WriteError(error, posted) from error

    def _next_name(self) -> str:
        return f"{self._incarnation}/{next(self._epochs)}"

    def _open(self, name: str, progress_thread: bool) -> Any:
        config = nixl.nixlAgentConfig()
        config.useProgThread = progress_thread
        config.pthrDelay = progress_delay_us(self._backend)
        config.syncMode = nixl.NIXL_THREAD_SYNC_RW
        agent = nixl.nixlAgent(f"{name}/{self._shard.rank}", config)
        tensors = *(region.memory for region in self._regions), self._scratch
        regions = [(each.data_ptr(), each.nbytes, self._gpu or 0, "") for each in tensors]
        try:
            agent.createBackend(self._backend, {})
            agent.registerMem(nixl.nixlRegDList(_memory_kind(self._gpu), regions))
        except _NIXL_ERRORS as error:
            if missing := missing_libraries(self._backend):
                advice = f"This machine lacks {'; '.join(missing)}"
            else:
                plugins = ", ".join(agent.getAvailPlugins())
                advice = f"Check --net-devices and --nixl-backend; its plug-ins here are {plugins}"
            raise SettingsError(
                f"NIXL's {self._backend} backend did not start ({error}). {advice}"
            ) from error
        return agent

    def _prepare(
        self, name: str, worker: Endpoint, pool: RankPool, shard: Shard, region: int, heads: range
    ) -> int:
        """Give NIXL one descriptor for these heads of each block. Writes then pass only indices."""
        memory, all_heads = self._regions[region]
        held, size = shard.part(all_heads), memory[0].nbytes // len(self._shard.part(all_heads))
        address, blocks = (pool.states, worker.states) if region else (pool.address, worker.blocks)
        first = address + size * (heads.start - held.start)
        areas = [(pool.scratch + at * PATTERN_BYTES, PATTERN_BYTES) for at in range(len(_AREAS))]
        table = np.empty((1 + len(areas) + blocks, 3), np.uint64)
        table[:-blocks, :2] = (pool.scratch, 1), *areas
        table[-blocks:, 0] = first + size * len(held) * np.arange(blocks, dtype=np.uint64)
        table[-blocks:, 1], table[:, 2] = size * len(heads), pool.gpu or 0
        descriptors = nixl.nixlXferDList(_memory_kind(pool.gpu), table)
        handle: int = self._agent.prepXferDlist(name, descriptors)
        return handle


def _memory_kind(gpu: int | None) -> object:
    return nixl.DRAM_SEG if gpu is None else nixl.VRAM_SEG
