"""Collectives across a worker's ranks, by torch.distributed: NCCL on GPUs, and gloo on the CPU."""

import os
from datetime import timedelta
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from relay_protocol.shard import WHOLE, Shard


class Collective:
    """The collective of a single rank: every operation returns its input.

    Where there are several ranks, all must make the same calls in the same order.
    """

    shard = WHOLE
    experts: "Collective | None" = None  # under expert parallelism, all the ranks that share them

    def all_reduce(self, part: Tensor) -> Tensor:
        """The sum of every rank's `part`. This may overwrite `part`."""
        return part

    def all_reduce_min(self, number: int) -> int:
        return number

    def all_gather(self, part: Tensor) -> Tensor:
        """Every rank's `part`, joined in order along the last dimension."""
        return part

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Deal out `rows`, and join those that arrive. The lists count the rows of each rank."""
        return rows


SINGLE_RANK = Collective()


class DistributedCollective(Collective):
    def __init__(
        self,
        shard: Shard,
        store: object,
        gpu: int | None,
        timeout: float,
        in_order: bool = False,
        interface: str = "lo",
    ) -> None:
        """The ranks meet at `store`, a file's path or a torch store, and listen on `interface`.

        With `in_order`, sums go by rank. A library's order depends on a number's position.
        """
        os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=f"={interface}")
        if gpu is not None:
            # Between GPUs with no peer-to-peer access, NCCL's cuMem host buffers fail with CUDA
            # error 217. A rank sees only its own GPU, so it cannot tell whether they would.
            os.environ.setdefault("NCCL_CUMEM_HOST_ENABLE", "0")
        self.shard, self._in_order = shard, in_order and shard.ranks > 2
        self._device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        c10d: Any = dist  # which backends it has depends on the build
        backend = c10d.ProcessGroupGloo if gpu is None else c10d.ProcessGroupNCCL
        store = c10d.FileStore(store, shard.ranks) if isinstance(store, str) else store
        self._group = backend(store, shard.rank, shard.ranks, timedelta(seconds=timeout))

    def all_reduce(self, part: Tensor) -> Tensor:
        if self._in_order:
            return reduce(torch.add, self._parts(part), torch.zeros_like(part).float()).to(
                part.dtype
            )
        self._reduce(part, dist.ReduceOp.SUM)
        return part

    def all_reduce_min(self, number: int) -> int:
        numbers = torch.tensor([number], device=self._device)
        self._reduce(numbers, dist.ReduceOp.MIN)
        return int(numbers)

    def all_gather(self, part: Tensor) -> Tensor:
        return torch.cat(self._parts(part), dim=-1)

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        self._group.alltoall_base(arrived, rows.contiguous(), received, sent).wait()
        return arrived

    def _parts(self, part: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(part) for _ in range(self.shard.ranks)]
        self._group.allgather([parts], [part]).wait()  # On a GPU, only the stream waits.
        return parts

    def _reduce(self, tensor: Tensor, operation: Any) -> None:
        options = dist.AllreduceOptions()
        options.reduceOp = operation
        # NCCL then runs on the current stream. By default it runs on a stream of its own, with an
        # event each way.
        options.asyncOp = False
        if (work := self._group.allreduce([tensor], options)) is not None:
            work.wait()  # gloo returns work to wait for, and NCCL returns none
