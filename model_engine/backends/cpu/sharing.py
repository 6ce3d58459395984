"""What a cluster's ranks on one machine share: their packed weights, and their idle cores.

Both live in memory files that have no path. Such a file ends with the last process that has it
open, so a crash leaves nothing behind, and the size of /dev/shm does not limit it.
"""

import contextlib
import fcntl
import logging
import mmap
import os
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import psutil
import torch
from torch import Tensor

from model_engine.backends.cpu.memory import CACHE_LINE, WeightStore, huge_pages

log = logging.getLogger(__name__)

_FILE_BYTES = 2**44  # The file is sparse.
_HUGE_PAGE = 2 * 2**20
_MAX_RANKS = 4096
_LOCK_SECONDS = 10.0  # A lock that is held for longer probably belongs to a frozen process.
# This is `Rank` in idle_cores.h, with the process that owns the row in its spare bytes.
_RANK = np.dtype(
    {"names": ["busy_until", "cores", "pid"], "formats": ["i8"] * 3, "itemsize": CACHE_LINE}
)


class SharedWeightStore(WeightStore):
    """Ranks that load the same weights keep them in the same order, and so at the same places.

    Each rank still packs every tensor, and compares it with the shared copy. So no rank waits for
    another's whole load, or trusts a copy that is unfinished, damaged or of other weights. A rank
    that cannot share keeps a private copy.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self._private, self._end = WeightStore(), 0
        self._file: int | None = None
        with unless_unshared("weights"):
            self._file = open_shared(name)

    def keep(self, tensor: Tensor) -> Tensor:
        if self._file is not None:
            with unless_unshared("weights"):
                return self._share(self._file, tensor.contiguous())
            self.close()
        return self._private.keep(tensor)

    def close(self) -> None:
        """The tensors stay, and keep the file open."""
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _share(self, file: int, tensor: Tensor) -> Tensor:
        content = tensor.flatten().view(torch.uint8)
        place = self._take(CACHE_LINE + len(content))
        is_written, stored = place[0], place[CACHE_LINE:]
        with _locked(file):
            if not is_written:
                stored.copy_(content)
                is_written.fill_(1)
        if not torch.equal(stored, content):
            return self._private.keep(tensor)
        return stored.view(tensor.dtype).view(tensor.shape)

    def _new_slab(self, size: int) -> Tensor:
        assert self._file is not None
        size += -size % _HUGE_PAGE
        start, self._end = self._end, self._end + size
        return huge_pages(size, self._file, start)


@contextlib.contextmanager
def unless_unshared(what: str) -> Iterator[None]:
    """A sandbox may forbid memory files or hide /proc, and the worker must serve all the same."""
    try:
        yield
    except (OSError, AttributeError) as error:  # Some builds of Python have no `memfd_create`.
        log.warning("this worker cannot share %s with others on its machine: %r", what, error)


class RankRow(NamedTuple):
    table: npt.NDArray[np.void]
    own: int


@cache
def claim_rank_row(cluster: str, cores: int) -> RankRow:
    """This process's row in the table of the machine's ranks. It may be that of a dead one."""
    file = open_shared(f"{cluster}-cores")
    with os.fdopen(file), _locked(file):
        table = np.frombuffer(mmap.mmap(file, _MAX_RANKS * _RANK.itemsize), _RANK)
        index = next(i for i, pid in enumerate(table["pid"].tolist()) if not _is_running(pid))
        table[index] = 0, cores, os.getpid()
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
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        if time.monotonic() > deadline:
            raise TimeoutError("another process has held the lock for too long")
        time.sleep(0.005)
    try:
        yield
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)
