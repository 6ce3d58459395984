"""Telling a worker's process from any other with the same pid, as on another machine."""

import contextlib
import os
from pathlib import Path


def mark(incarnation: str) -> None:
    """Hold a nameless file open for good, which shows in /proc."""
    os.memfd_create(incarnation)


def is_marked(pid: int, incarnation: str) -> bool:
    """False too if the process is another user's."""
    for link in Path(f"/proc/{pid}/fd").glob("*"):
        with contextlib.suppress(OSError):
            if str(link.readlink()) == f"/memfd:{incarnation} (deleted)":
                return True
    return False
