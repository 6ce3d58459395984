"""What a cluster's ranks on one machine share: their packed weights, and their idle cores.

Both live in memory files that have no path. Such a file ends with the last process that has it
open, so a crash leaves nothing behind, and the size of /dev/shm does not limit it.
"""

import contextlib
import fcntl
import mmap
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import psutil
import torch
import xxhash
from torch import Tensor

from model_engine.backends.cpu.memory import CACHE_LINE, WeightStore

_FILE_BYTES = 2**44  # The file is sparse.
_HUGE_PAGE = 2 * 2**20
_MAX_RANKS = 4096
# This is `Rank` in idle_cores.h, with the process that owns the row in its spare bytes.
_RANK = np.dtype(
    {"names": ["busy_until", "cores", "pid"], "formats": ["i8"] * 3, "itemsize": CACHE_LINE}
)


class SharedWeightStore(WeightStore):
    """Ranks that load the same weights keep them in the same order, and so at the same places.

    Each rank still packs every tensor, and compares its hash with the one that lies before its
    place. So no rank waits for another's load, or trusts a copy that is unfinished or different.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self._file, self._end = open_shared(name), 0
        self._private = WeightStore()

    def keep(self, tensor: Tensor) -> Tensor:
        tensor = tensor.contiguous()
        content = tensor.flatten().view(torch.uint8)
        digest = xxhash.xxh3_128_digest(content.numpy().data)
        place = self._take(CACHE_LINE + len(content))
        stored_digest, stored = place[: len(digest)].numpy().data, place[CACHE_LINE:]
        with _locked(self._file):
            if not any(stored_digest):
                stored.copy_(content)
                stored_digest[:] = digest
        if stored_digest != digest:
            return self._private.keep(tensor)
        return stored.view(tensor.dtype).view(tensor.shape)

    def close(self) -> None:
        """The tensors stay, and keep the file open."""
        os.close(self._file)

    def _new_slab(self, size: int) -> Tensor:
        size += -size % _HUGE_PAGE
        memory, self._end = mmap.mmap(self._file, size, offset=self._end), self._end + size
        return torch.frombuffer(memory, dtype=torch.uint8)


class RankRow(NamedTuple):
    table: npt.NDArray[np.void]
    own: int


@cache
def claim_rank_row(cluster: str, cores: int) -> RankRow:
    """This process's row in the table of the machine's ranks. It may be that of a dead one."""
    file = open_shared(f"{cluster}-cores")
    table = np.frombuffer(mmap.mmap(file, _MAX_RANKS * _RANK.itemsize), _RANK)
    with _locked(file):
        index = next(i for i, pid in enumerate(table["pid"].tolist()) if not _is_running(pid))
        table[index] = 0, cores, os.getpid()
    os.close(file)
    return RankRow(table, index)


def _is_running(pid: int) -> bool:
    try:
        return bool(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def open_shared(name: str) -> int:
    """The memory file of this name that one of this user's processes has open, or a new one."""
    name = f"kvrelay-{name}"
    processes = os.open("/proc", os.O_RDONLY)
    try:
        with _locked(processes):  # Two ranks that start together must not both make one.
            for link in _open_files():
                with contextlib.suppress(OSError):  # Its process may end at any moment.
                    if os.fspath(link.readlink()) == f"/memfd:{name} (deleted)":
                        return _reopen(link, name)
            file = os.memfd_create(name)
            os.ftruncate(file, _FILE_BYTES)
            return file
    finally:
        os.close(processes)


def _open_files() -> Iterator[Path]:
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if process.stat().st_uid == os.geteuid():
                yield from (process / "fd").iterdir()


def _reopen(link: Path, name: str) -> int:
    """The link's number may have gone to another file since it was read."""
    file = os.open(link, os.O_RDWR)
    if os.fspath(Path(f"/proc/self/fd/{file}").readlink()) != f"/memfd:{name} (deleted)":
        os.close(file)
        raise FileNotFoundError(link)
    return file


@contextlib.contextmanager
def _locked(file: int) -> Iterator[None]:
    fcntl.flock(file, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)
