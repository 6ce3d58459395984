"""The process behind a `Cluster`: settings in on stdin, addresses out, and an end at EOF."""

import contextlib
import os
import signal
import sys
import threading

import msgspec

from kvrelay.cluster import Started
from kvrelay.deployment import deploy
from kvrelay.signals import ignore_ending, interrupt_once
from relay_protocol import logs
from relay_protocol.errors import KvRelayError
from relay_protocol.settings import Settings


def _end_with_parent() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    interrupt_once()
    settings = msgspec.json.decode(sys.stdin.buffer.readline(), type=Settings)
    logs.configure(settings, "serve")
    threading.Thread(target=_end_with_parent, daemon=True).start()
    parent = os.dup(1)
    os.dup2(2, 1)  # all else that is printed goes to stderr
    try:
        with deploy(settings) as deployment:
            started = Started(deployment.http_url, deployment.grpc_address)
            os.write(parent, msgspec.json.encode(started) + b"\n")
            deployment.wait()
            ignore_ending()
    except KvRelayError as error:
        os.write(parent, msgspec.json.encode(Started(error=str(error))) + b"\n")


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()
