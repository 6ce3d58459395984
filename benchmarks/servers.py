"""Servers to measure. Each runs on a free loopback port, for the length of a `with` block."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import psutil

HOST = "127.0.0.1"
_START_SECONDS, _STOP_SECONDS = 400, 15
_PORTS = iter(range(21000, 32768))
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server(NamedTuple):
    url: str
    process: psutil.Process

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def pause(self) -> None:
        """An idle server still wakes, which would slow whichever one is being measured."""
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()

    def resume(self) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def kvrelay(model: str, *flags: str) -> AbstractContextManager[Server]:
    port = free_port()
    address = ["--host", HOST, "--http-port", str(port), "--grpc-port", "0"]
    return serving([sys.executable, "-m", "kvrelay", "serve", model, *address, *flags], port)


def llama_server(binary: Path, gguf: Path, *flags: str) -> AbstractContextManager[Server]:
    port = free_port()
    address = ["--host", HOST, "--port", str(port)]
    return serving([str(binary), "--model", str(gguf), *address, *flags], port)


def vllm(command: Path, model: Path, *flags: str) -> AbstractContextManager[Server]:
    port = free_port()
    address = ["--host", HOST, "--port", str(port)]
    return serving([str(command), "serve", str(model), *address, *flags], port)


@contextlib.contextmanager
def serving(
    command: Sequence[str], port: int, env: Mapping[str, str] | None = None
) -> Iterator[Server]:
    """Run `command`, and enter once its /health answers. If it never does, show its output."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        child = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=env)
        server = Server(f"http://{HOST}:{port}", child)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_healthy(server.url):
                if child.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{' '.join(command)} did not start:\n{log.read()[-4000:]}")
                time.sleep(0.2)
            yield server
        finally:
            _stop(server)


def free_port() -> int:
    """One below the range that the kernel hands out, where Ray's own listeners could take it."""
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server((HOST, port)):
            return port
    raise RuntimeError("no port is free")


def _is_healthy(url: str) -> bool:
    try:
        with _DIRECT.open(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False


def _stop(server: Server) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        processes = server.processes()
        server.resume()
        server.process.terminate()
        for straggler in psutil.wait_procs(processes, _STOP_SECONDS)[1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                straggler.kill()
