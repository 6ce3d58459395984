"""Restart workers, or end the cluster, without failing a request."""

import argparse
import sys
import time

from kvrelay.commands import connect
from relay_protocol.client import Client
from relay_protocol.errors import NotFoundError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "workers",
        nargs="*",
        metavar="WORKER",
        help="drain and replace these, one at a time; with none, drain the cluster, which exits",
    )
    connect.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    with connect.client(args) as client:
        known = [worker.id for worker in client.cluster().workers]
        for name in args.workers:
            if name not in known:
                raise NotFoundError(f"no worker is named {name!r} (there are: {', '.join(known)})")
        for name in args.workers:
            _say(f"Draining {name}")
            client.drain(name)
            _say(f"{name} has left; waiting for its replacement")
            _wait_until_ready(client, name)
        if not args.workers:
            _say("Draining the cluster")
            client.drain()
        _say("Done")


def _wait_until_ready(client: Client, name: str) -> None:
    while not any(w.id == name and w.state == "ready" for w in client.cluster().workers):
        time.sleep(0.25)


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
