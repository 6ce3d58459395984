"""Ends a program's processes, orphans included, however the process that started it ends.

The reaper is a process of its own, which reads session ids from stdin, one per line. When stdin
closes, it kills every process in those sessions and removes the folder named by its argument. It
runs this file by path, and imports only the standard library, so that it stays small.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

_KILL_TIMEOUT_S = 10  # A process that holds a GPU can be stuck in the kernel.
# Once the others have ended, this helper of Python's removes their shared memory, and exits.
_TRACKER, _TRACKER_GRACE_S = b"multiprocessing.resource_tracker", 2


class Reaper:
    """Starts programs, each in a session of its own, which its children inherit.

    A signal to our process group then reaches only us, and the reaper can find all of theirs.
    """

    def __init__(self, folder: Path) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, folder],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._process.wait()  # It forks, and the reaper keeps the pipes.
        assert self._process.stdin is not None and self._process.stdout is not None
        self._sessions, self._output = self._process.stdin, self._process.stdout

    def start(self, command: list[str], **options: Any) -> subprocess.Popen[bytes]:
        program = subprocess.Popen(command, **options, start_new_session=True)
        self._sessions.write(b"%d\n" % program.pid)
        return program

    def close(self) -> None:
        """Return once every process has ended, and the folder is gone."""
        self._sessions.close()
        if not self._output.closed:
            with self._output:
                self._output.read()


def _running_in(sessions: set[int]) -> list[int]:
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            fields = (process / "stat").read_bytes().rpartition(b")")[2].split()
            state, session, threads = fields[0], int(fields[3]), int(fields[17])
            if session in sessions and (state != b"Z" or threads > 1):
                found.append(int(process.name))
    return found


def main() -> None:
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.SIG_IGN)
    if os.fork():  # Ray kills an actor's children when the actor exits, but not their children.
        return
    sessions = set(map(int, sys.stdin))
    began = time.monotonic()
    while (running := _running_in(sessions)) and time.monotonic() < began + _KILL_TIMEOUT_S:
        spares_trackers = time.monotonic() < began + _TRACKER_GRACE_S
        for pid in running:
            with contextlib.suppress(OSError):
                if not (spares_trackers and _TRACKER in Path(f"/proc/{pid}/cmdline").read_bytes()):
                    os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)
    shutil.rmtree(sys.argv[1], ignore_errors=True)


if __name__ == "__main__":
    main()
