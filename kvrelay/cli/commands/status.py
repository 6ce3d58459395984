"""Show a running cluster's workers."""

import argparse
import itertools
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec
from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kvrelay.cli import connect
from kvrelay.client.clients import Client
from load_test.simulator.profiles import save_profiles
from relay_protocol.shard import worker_of
from relay_protocol.views import ATTACHED, Capabilities, ClusterView, StartingWorker, views_by_model

_COUNTS = ("requests", "waiting", "in use", "cached", "quarantined", "blocks", "restarts")


def configure(parser: argparse.ArgumentParser) -> None:
    connect.add_flags(parser)
    parser.add_argument("--json", action="store_true", help="print what /cluster gives")
    parser.add_argument("--watch", action="store_true", help="update every second until Ctrl-C")
    parser.add_argument(
        "--save-profile",
        type=Path,
        metavar="FILE",
        help="save the speeds that the workers have measured, for simulate and plan",
    )


def run(args: argparse.Namespace) -> None:
    with connect.client(args) as client:
        if args.save_profile:
            workers = views_by_model(client.cluster())[0].workers
            # Until it has served, a worker has timed only a few trial steps.
            served = {w.id: w.profile for w in workers if w.profile and w.steps}
            save_profiles(args.save_profile, served)
        views = itertools.islice(_each_second(client), None if args.watch else 1)
        if args.json:
            for view in views:
                print(msgspec.json.encode(view).decode(), flush=True)
        elif args.watch:
            with Live(auto_refresh=False) as live:
                for view in views:
                    live.update(_render(view), refresh=True)
        else:
            Console().print(_render(next(views)))


def _each_second(client: Client) -> Iterator[ClusterView]:
    while True:
        yield client.cluster()
        time.sleep(1)


def _render(view: ClusterView) -> Group:
    """Each model gets a table of its own, and so does each revision in a rollout."""
    parts = [_render_model(each) for each in views_by_model(view)]
    lines = [Text(warning, "red") for warning in view.warnings]
    if view.routers[1:]:
        routers = ", ".join(f"{each.id} at {each.address}" for each in view.routers)
        lines.insert(0, Text(f"Routers: {routers}"))
    return Group(*parts, *lines)


def _render_model(view: ClusterView) -> Group:
    addresses = {worker.machine.address for worker in view.workers}
    # With no padding, the table fits 80 columns. Only a worker's name and address may wrap.
    table = Table(box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    table.add_column("worker", overflow="fold")
    for title in ("state", *_COUNTS):
        table.add_column(title, justify="right" if title in _COUNTS else "left", no_wrap=True)
    for worker in view.workers:
        blocks = worker.blocks
        counts = worker.requests, worker.waiting, blocks.in_use, blocks.cached, blocks.quarantined
        state = Text(worker.state, "green" if worker.state == "ready" else "red")
        where = f" at {worker.machine.address}" if len(addresses) > 1 else ""
        cells = map(str, (*counts, blocks.total, worker.restarts))
        table.add_row(Text(worker.id + where), state, *cells)
    listed = {worker_of(worker.id) for worker in view.workers}
    for starting in view.starting:
        if starting.id not in listed:
            table.add_row(Text(starting.id), Text("starting", "yellow"))
    notes = [_starting_note(w) for w in view.starting if w.failure or w.id in listed]
    state_line = f"{'ready' if view.ready else 'not ready'}, {view.in_flight} in flight"
    roles = Counter(w.role for w in view.workers if w.device != ATTACHED and not w.dp_rank)
    prefill, decode = view.wanted_prefill, view.wanted_decode
    if (roles["prefill"], roles["decode"]) != (prefill, decode):
        state_line += f", waiting to have {prefill} prefill and {decode} decode"
    title_line = Text(f"{view.model}: {state_line}", "bold")
    return Group(
        title_line, table, *_engine_lines(view), *_expert_lines(view), *_failed_links(view), *notes
    )


def _engine_lines(view: ClusterView) -> Iterator[Text]:
    """Which kernels or other engine each worker runs. Workers that are alike share a line."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for worker in view.workers:
        if worker.capabilities != Capabilities():
            groups.setdefault((worker.capabilities.engine,), []).append(worker.id)
        elif (check := worker.self_check).paths:
            groups.setdefault((check.summary(), *check.fallbacks), []).append(worker.id)
    for (summary, *fallbacks), names in groups.items():
        who = "Every worker" if len(names) == len(view.workers) else ", ".join(names)
        yield Text(f"{who}: {summary}")
        yield from (Text(f"  {reason}", "yellow") for reason in fallbacks)


def _expert_lines(view: ClusterView) -> Iterator[Text]:
    """Each layer waits for the rank whose experts got the most tokens."""
    loads: dict[str, list[list[int]]] = {}  # by worker, rank and layer
    for rank in view.workers:
        if rank.experts:
            by_layer = [sum(layer.tokens) for layer in rank.experts.layers]
            loads.setdefault(worker_of(rank.id), []).append(by_layer)
    for worker, ranks in loads.items():
        if ranks[1:] and (mean := sum(map(sum, ranks)) / len(ranks)):
            busiest = sum(map(max, zip(*ranks, strict=True)))
            yield Text(f"{worker}: a layer's busiest rank gets {busiest / mean:.2f}x the mean load")


def _failed_links(view: ClusterView) -> Iterator[Text]:
    for worker in view.workers:
        for link in worker.links:
            if link.fault:
                name = f"The link from {worker.id} to {link.peer}"
                yield Text(f"{name} failed its self-check, and is not used: {link.fault}", "red")


def _starting_note(worker: StartingWorker) -> Text:
    if worker.failure is None:
        return Text(f"{worker.id} is starting again", "yellow")
    return Text(f"{worker.id} did not start, and is being tried again: {worker.failure}", "red")
