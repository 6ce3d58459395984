"""Streams one row's keys and values through attention, a tile at a time."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future

import torch
from torch import Tensor

from kv_cache.hashes import blocks_for
from model_engine.batch import ForwardBatch
from model_engine.layers.kernels import KeyTile, LayerKernels
from model_engine.offload import OffloadStore
from model_engine.paging.tiles import TILE_BYTES, Tile, plan_tiles
from model_engine.spec import SoftmaxSpec
from model_engine.step import PagedStep
from model_engine.upload import upload_ints

READ_AHEAD = 2  # tiles

Layer = tuple[int, int]  # a cache group, and a place among the layers of that group's blocks


class StreamedAttention:
    """The `AttentionBackend` of one forward pass of one paged row.

    The order of all the pass's tiles is known, so a thread reads them ahead, also across layers.
    """

    capturable = False

    def __init__(
        self,
        kernels: LayerKernels,
        layers: list[Layer],
        step: PagedStep,
        length: int,
        pool: Tensor,
        store: OffloadStore,
        reader: Executor,
    ) -> None:
        """`layers` are those of full attention, in order."""
        self._kernels, self._layers, self._store, self._pool = kernels, layers, store, pool
        self._block_size = size = pool.shape[4]
        groups = 1 + max(group for group, _ in layers)
        # A GPU cannot read the host's memory at any useful speed, but a CPU needs no copy.
        limits = len(store.host) if pool.is_cpu else 0, TILE_BYTES // pool[0, :, 0].nbytes
        self._tiles = [
            plan_tiles(
                step.pages[g::groups], step.resident, blocks_for(length, size), size, *limits
            )
            for g in range(groups)
        ]
        self._host_tables = {
            (group, tile.blocks.start): upload_ints(pool.device, tile.pages)[0][None]
            for group, tiles in enumerate(self._tiles)
            for tile in tiles
            if tile.source == "host"
        }
        self._reads = self._start_reads(reader)
        self._reading = deque(read for _, read in zip(range(READ_AHEAD), self._reads, strict=False))
        self.layers_done, self.is_damaged = 0, False

    def __call__(
        self,
        q: Tensor,
        kv: Tensor,
        batch: ForwardBatch,
        softmax: SoftmaxSpec,
        sinks: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> Tensor:
        if batch.group >= len(self._tiles):  # A window's blocks are all in the pool.
            return self._kernels.attention(q, kv, batch, softmax, sinks, scales)
        (group, place), size = self._layers[self.layers_done], self._block_size
        self.layers_done += 1
        running = q.new_empty(*q.shape[:2], q.shape[2] + 2, dtype=torch.float32)
        for tile in self._tiles[group]:
            first, stop = tile.blocks.start, tile.blocks.stop
            source, table = kv, batch.tables[:, first:stop]
            if tile.source == "host":
                source, table = self._store.host[:, :, place], self._host_tables[group, first]
            elif tile.source == "copy":
                source = self._next_copy(kv, table[0, len(tile.pages) :])
                table = torch.arange(len(source), dtype=torch.int32, device=kv.device)[None]
            keys = KeyTile(table, first * size, stop * size, running)
            mixed = self._kernels.attend_to_tile(q, source, batch, softmax, sinks, scales, keys)
        return mixed

    def _next_copy(self, kv: Tensor, resident: Tensor) -> Tensor:
        """The next tile that was read. It ends with these blocks of the pool, if any."""
        if (ahead := next(self._reads, None)) is not None:
            self._reading.append(ahead)
        data, is_sound = self._reading.popleft().result()
        self.is_damaged |= not is_sound
        data = data.to(kv.device, non_blocking=True)
        if len(resident):
            data[-len(resident) :] = kv.view(torch.uint8)[resident].flatten(2)
        return data.view(kv.dtype).view(len(data), *kv.shape[1:])

    def _start_reads(self, reader: Executor) -> Iterator[Future[tuple[Tensor, bool]]]:
        """The generator holds no reference to this object, so a dropped pass is freed at once."""
        store, pool, by_group = self._store, self._pool, self._tiles
        return (
            reader.submit(_read, store, pool, tile, place)
            for group, place in self._layers
            for tile in by_group[group]
            if tile.source == "copy"
        )


@torch.inference_mode()
def _read(store: OffloadStore, pool: Tensor, tile: Tile, place: int) -> tuple[Tensor, bool]:
    shape = len(tile.blocks), pool.shape[1], pool[0, 0, 0].nbytes
    if pool.is_cuda:
        torch.cuda.set_device(pool.device)
    data = torch.empty(shape, dtype=torch.uint8, pin_memory=pool.is_cuda)
    is_sound = store.read_layer(tile.pages, place, data[: len(tile.pages)])
    return data if is_sound else data.zero_(), is_sound
