"""Sums across a worker's ranks, by torch.distributed: NCCL on GPUs, and gloo on the CPU."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from relay_protocol.shard import WHOLE, Shard


class Collective:
    """As it stands, that of a rank which is alone. Every rank must make the same calls in order."""

    shard = WHOLE

    def total(self, part: Tensor) -> Tensor:
        """It may overwrite `part`."""
        return part

    def least(self, number: int) -> int:
        return number


ALONE = Collective()


class Distributed(Collective):
    """Ranks share a machine, so they meet through a file, and listen only on loopback."""

    def __init__(self, shard: Shard, meeting: str, gpu: int | None, timeout: float) -> None:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        self.shard = shard
        self._device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        c10d: Any = dist  # which backends it has depends on the build
        backend = c10d.ProcessGroupGloo if gpu is None else c10d.ProcessGroupNCCL
        store = c10d.FileStore(meeting, shard.ranks)
        self._group = backend(store, shard.rank, shard.ranks, timedelta(seconds=timeout))

    def total(self, part: Tensor) -> Tensor:
        self._group.allreduce(part, dist.ReduceOp.SUM).wait()  # on a GPU, only the stream waits
        return part

    def least(self, number: int) -> int:
        numbers = torch.tensor([number], device=self._device)
        self._group.allreduce(numbers, dist.ReduceOp.MIN).wait()
        return int(numbers)
