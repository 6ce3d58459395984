"""Stores one rank's swapped blocks, in host memory and in an unnamed file with checksums."""

import logging
import os
import tempfile
from contextlib import nullcontext

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from kv_cache.swap import Location, Move, SwapJob, SwapSizes
from model_engine.step import Engine
from relay_protocol.errors import SettingsError
from relay_protocol.messages import KvFormat, Tier
from relay_protocol.settings import WorkerSettings

log = logging.getLogger(__name__)


def swap_sizes(settings: WorkerSettings, kv: KvFormat) -> list[SwapSizes]:
    """The size of each pool's swap. If the model has states, they get half of each tier."""
    asked: dict[Tier, int] = {"host": settings.swap_host_mib, "disk": settings.swap_disk_mib}
    units = [size for size in (kv.block_bytes, kv.state_bytes) if size]
    shares = {tier: mib * 2**20 // len(units) for tier, mib in asked.items()}
    return [
        {tier: share // unit for tier, share in shares.items() if share >= unit} for unit in units
    ]


class RankSwap:
    """One rank's swap, which has a store for each pool."""

    def __init__(self, engine: Engine, settings: WorkerSettings) -> None:
        pools = zip((engine.pool, engine.states), swap_sizes(settings, engine.format), strict=False)
        self.stores = [OffloadStore(pool, sizes, settings.swap_dir) for pool, sizes in pools]

    def copy(self, job: SwapJob) -> set[int]:
        return self.stores[job.pool].copy(job.moves)


class OffloadStore:
    def __init__(self, pool: Tensor, sizes: SwapSizes, folder: str | None) -> None:
        self._pool = pool.flatten(1).view(torch.uint8)
        self._size = self._pool.shape[1]
        self._sums: dict[int, int] = {}  # The checksum of each disk slot stays in memory.
        self._healthy = True
        # No step in flight touches a block that is moved, so no copy need wait for one.
        self._stream = torch.cuda.Stream(pool.device) if pool.is_cuda else None  # type: ignore[no-untyped-call]
        try:  # An extra row of host memory stages the copies between the pool and the disk.
            rows = sizes.get("host", 0) + 1
            self._host = torch.empty(rows, self._size, dtype=torch.uint8)
            if pool.is_cuda:  # torch's pinning would round the size up to a power of two
                cuda = torch.cuda.cudart()  # type: ignore[no-untyped-call]
                torch.cuda.check_error(
                    cuda.cudaHostRegister(self._host.data_ptr(), rows * self._size, 0)
                )
        except RuntimeError as error:
            raise SettingsError("--swap-host-mib is more than this machine has") from error
        if "disk" in sizes:
            try:
                self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
            except OSError as error:
                raise SettingsError(f"--swap-dir {folder}: {error.strerror}") from error

    @torch.inference_mode()
    def copy(self, moves: list[Move]) -> set[int]:
        """Make the moves in order, and return the indices of those that failed."""
        failed = set()
        for index, (source, destination) in enumerate(moves):
            try:
                with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                    self._put(self._get(source), destination)
            except OSError as error:
                failed.add(index)
                if self._healthy:
                    log.warning("the swap's disk is failing, so blocks are recomputed: %s", error)
                self._healthy = False
        return failed

    def _get(self, location: Location) -> Tensor:
        tier, slot = location
        if tier != "disk":
            return (self._pool if tier == "pool" else self._host)[slot]
        data = self._host[-1].numpy().data
        count = os.preadv(self._file.fileno(), [data], slot * self._size)
        if count != self._size or xxh3_64_intdigest(data) != self._sums.get(slot):
            raise OSError("a block is not as it was written")
        return self._host[-1]

    def _put(self, block: Tensor, location: Location) -> None:
        tier, slot = location
        if tier != "disk":
            (self._pool if tier == "pool" else self._host)[slot].copy_(block)
            return
        data = (self._host[-1].copy_(block) if block.is_cuda else block).numpy().data
        self._sums[slot] = xxh3_64_intdigest(data)
        if os.pwrite(self._file.fileno(), data, slot * self._size) != self._size:
            raise OSError("a block was written only in part")
