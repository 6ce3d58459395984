"""Stores one rank's swapped blocks, in host memory and in an unnamed file with checksums."""

import logging
import os
import tempfile
from array import array
from contextlib import nullcontext

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from kv_cache.swap import Location, Move, SwapJob, SwapSizes, swap_sizes
from model_engine.step import Engine
from relay_protocol.errors import SettingsError
from relay_protocol.settings import WorkerSettings

log = logging.getLogger(__name__)


class RankSwap:
    """One rank's swap, which has a store for each pool."""

    def __init__(self, engine: Engine, settings: WorkerSettings) -> None:
        pools = zip((engine.pool, engine.states), swap_sizes(settings, engine.format), strict=False)
        self.stores = [OffloadStore(pool, sizes, settings.swap_dir) for pool, sizes in pools]
        if engine.paging:
            engine.paging.read_from(self.stores[0])

    def copy(self, job: SwapJob) -> set[int]:
        return self.stores[job.pool].copy(job.moves)


class OffloadStore:
    """On disk a block is laid out layer by layer, so that live paging can read one layer of it."""

    def __init__(self, pool: Tensor, sizes: SwapSizes, folder: str | None) -> None:
        self._pool = pool.flatten(1).view(torch.uint8)
        self._size = self._pool.shape[1]
        heads, layers = pool.shape[1:3] if pool.dim() > 3 else (1, 1)
        self._by_head = heads, layers, self._size // (heads * layers)
        self._by_layer = torch.empty(layers, heads, self._by_head[2], dtype=torch.uint8)
        self._sums: dict[int, array[int]] = {}  # Each disk slot's checksums stay in memory.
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
        self.host = self._host[:-1].view(pool.dtype).view(rows - 1, *pool.shape[1:])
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
                self._warn(error)
        return failed

    def read_layer(self, pages: list[int], layer: int, out: Tensor) -> bool:
        """Fill [page, head, byte], on any thread. The disk's pages are numbered after the host's.

        False means that a page was damaged.
        """
        in_memory, size = self._host.view(-1, *self._by_head)[:-1, :, layer], out[:1].nbytes
        if max(pages, default=0) < (first_on_disk := len(in_memory)):
            torch.index_select(in_memory, 0, torch.tensor(pages, dtype=torch.int64), out=out)
            return True
        rows, host_rows, data = out.numpy(), in_memory.numpy(), out.flatten().numpy().data
        try:
            for index, page in enumerate(pages):
                if page < first_on_disk:
                    rows[index] = host_rows[page]
                else:
                    self._read(page - first_on_disk, layer, data[index * size : (index + 1) * size])
        except OSError as error:
            self._warn(error)
            return False
        return True

    def _warn(self, error: OSError) -> None:
        if self._healthy:
            log.warning("the swap's disk is failing, so blocks are recomputed: %s", error)
        self._healthy = False

    def _read(self, slot: int, layer: int, data: memoryview) -> None:
        count = os.preadv(self._file.fileno(), [data], slot * self._size + layer * len(data))
        sums = self._sums.get(slot)
        if count != len(data) or not sums or xxh3_64_intdigest(data) != sums[layer]:
            raise OSError("a block is not as it was written")

    def _get(self, location: Location) -> Tensor:
        tier, slot = location
        if tier != "disk":
            return (self._pool if tier == "pool" else self._host)[slot]
        for layer, data in enumerate(self._by_layer.flatten(1).numpy()):
            self._read(slot, layer, data.data)
        self._host[-1].view(self._by_head).copy_(self._by_layer.transpose(0, 1))
        return self._host[-1]

    def _put(self, block: Tensor, location: Location) -> None:
        tier, slot = location
        if tier != "disk":
            (self._pool if tier == "pool" else self._host)[slot].copy_(block)
            return
        block = self._host[-1].copy_(block) if block.is_cuda else block
        layers = self._by_layer.copy_(block.view(self._by_head).transpose(0, 1)).numpy()
        self._sums[slot] = array("Q", [xxh3_64_intdigest(layer.data) for layer in layers])
        if os.pwrite(self._file.fileno(), layers.data, slot * self._size) != self._size:
            raise OSError("a block was written only in part")
