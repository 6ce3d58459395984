"""A running `vllm serve`, with the end of its log."""

import logging
import re
import subprocess
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from relay_protocol.logs import fields
from worker_runtime.reaper import Reaper

log = logging.getLogger(__name__)

_KEPT_LINES, _LINE_BYTES = 30, 2000
_LOG_WAIT_S = 5
_ERROR = re.compile(r"\b\w*(Error|Exception|error): .*")
_ONLY_AN_EFFECT = re.compile("See root cause|See stack trace|For further information")


class VllmProcess:
    """However this process ends, the reaper then ends all of vLLM's, and removes `folder`."""

    def __init__(self, command: list[str], environment: Mapping[str, str], folder: Path) -> None:
        self._reaper = Reaper(folder)
        self._process = self._reaper.start(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._family: list[psutil.Process] = []
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._last_error: str | None = None
        self._reader = threading.Thread(target=self._read_log, name="vllm-log", daemon=True)
        self._reader.start()

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def record_started(self) -> None:
        """vLLM is serving, so it has started all of its processes, and no error was fatal."""
        server = psutil.Process(self._process.pid)
        self._family, self._last_error = [server, *server.children(recursive=True)], None

    def is_stopped(self) -> bool:
        """Whether a signal has stopped any of the processes. The API server would still answer."""
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                if process.status() == psutil.STATUS_STOPPED:
                    return True
        return False

    def explain(self, what: str) -> str:
        """The end of the log, and then a line that sums it up. Call this after `close`."""
        summary = f"{what}: {self._last_error}" if self._last_error else what
        return "\n".join([f"{what}. Its log ends:", *self._lines, summary])

    def close(self) -> None:
        self._reaper.close()
        self._process.wait()
        self._reader.join(_LOG_WAIT_S)

    def _read_log(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            while data := output.readline(_LINE_BYTES):
                line = data.decode(errors="replace").rstrip()
                log.info("vLLM", extra=fields(line=line))
                self._lines.append(f"  {line}")
                if (error := _ERROR.search(line)) and not _ONLY_AN_EFFECT.search(line):
                    self._last_error = error[0]
