"""Restart workers, or end the cluster, without failing a request."""

import argparse
import sys
import time

from kvrelay.cli import connect
from kvrelay.client.clients import Client
from relay_protocol.errors import NotFoundError, UnavailableError
from relay_protocol.shard import worker_of
from relay_protocol.views import ClusterView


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
        known = _names(client.cluster())
        for name in args.workers:
            if worker_of(name) not in known:
                raise NotFoundError(f"no worker is named {name!r} (there are: {', '.join(known)})")
        for name in args.workers:
            _replace(client, worker_of(name))  # A worker's ranks end together.
        if not args.workers:
            print("Draining the cluster", file=sys.stderr)
            client.drain()
        print("Done", file=sys.stderr)


def _replace(client: Client, name: str) -> None:
    """Drain until the incarnation changes, as a worker that only lost its link comes back."""
    old = current = _wait_until_serving(client, name)
    while current == old:
        print(f"Draining {name}", file=sys.stderr)
        client.drain(name)
        print(f"{name} has left; waiting for its replacement", file=sys.stderr)
        current = _wait_until_serving(client, name)


def _wait_until_serving(client: Client, name: str) -> str:
    """Return the worker's incarnation."""
    while True:
        view = client.cluster()
        if name not in _names(view):
            raise NotFoundError(f"{name} is no longer part of the cluster")
        ranks = [w for w in view.workers if worker_of(w.id) == name]
        if ranks and sum(w.state in ("ready", "resting") for w in ranks) == ranks[0].dp_ranks:
            return ranks[0].incarnation
        for starting in view.starting:
            if starting.id == name and starting.failure:
                raise UnavailableError(
                    f"{name} did not start, and is being tried again: {starting.failure}"
                )
        time.sleep(0.25)


def _names(view: ClusterView) -> list[str]:
    joined = [worker_of(w.id) for w in view.workers]
    return list(dict.fromkeys(joined + [w.id for w in view.starting]))
