"""Play traffic through the real router and schedulers, on a virtual clock."""

import argparse

import msgspec
from rich.console import Console
from rich.progress import Progress

from kvrelay.cli import hardware, traffic
from load_test.outcomes import summarize
from load_test.report.table import print_summaries
from relay_protocol.errors import KvRelayError


def configure(parser: argparse.ArgumentParser) -> None:
    hardware.add_flags(parser, "prefill", "decode", "planner", "min_workers", "max_workers")
    traffic.add_flags(parser, requests=1000)
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(args: argparse.Namespace) -> None:
    from load_test.simulator.simulation import Simulation  # It is slow to import.

    cluster = hardware.load(args)
    trace, stderr = traffic.load(args), Console(stderr=True)
    traffic.print_notes(args, trace)
    requests = trace.requests
    simulation = Simulation(cluster.settings, cluster.hardware(), args.seed)
    with Progress(console=stderr, transient=True, disable=not stderr.is_terminal) as progress:
        outcomes = simulation.run(
            requests, lambda due: progress.track(due, description="Simulating")
        )
    summary = summarize(outcomes, simulation.targets)
    if args.json:
        print(msgspec.json.encode({"simulated": True} | msgspec.to_builtins(summary)).decode())
    else:
        print_summaries(Console(), {f"{traffic.name(args)}, simulated": summary})
    if not summary.completed:
        cause, context = next(iter(summary.errors)), simulation.router.registry.max_context
        raise KvRelayError(f"every request failed: {cause} (the context is {context:,} tokens)")
