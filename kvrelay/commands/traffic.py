"""The flags that say what traffic to send, which `bench`, `simulate` and `plan` share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from load_test import workloads
from load_test.traces import read_trace
from load_test.traffic import MAX_CALLS, Call, at_rate, resized
from relay_protocol.errors import SettingsError

N = TypeVar("N", int, float)


def between(kind: type[N], least: N, most: N) -> Callable[[str], N]:
    def number(text: str) -> N:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least:,} to {most:,}")
        return value

    return number


def add_flags(parser: argparse.ArgumentParser, requests: int | None) -> None:
    """`requests` is a workload's default length. With None, the command settles it."""
    how_many = "to play" if requests is None else f"(default: {requests}, or the whole trace)"
    group = parser.add_argument_group("traffic")
    source = group.add_mutually_exclusive_group()
    source.add_argument("--workload", choices=list(workloads.WORKLOADS), help="(default: chat)")
    source.add_argument("--trace", type=Path, metavar="FILE", help="Mooncake JSONL or Azure CSV")
    for flag, kind, text in [
        ("--requests", between(int, 1, MAX_CALLS), how_many),
        ("--rate", between(float, 1e-4, 1e6), "requests a second (default: 1, or the trace's own)"),
        ("--burstiness", between(float, 0.01, 10.0), "of a workload; 1 is Poisson, 3 is bursty"),
        ("--length-scale", between(float, 1e-4, 16.0), "multiplies prompts and outputs"),
        ("--seed", between(int, 0, 2**32), "(default: 0)"),
    ]:
        group.add_argument(flag, type=kind, metavar="N", help=text)
    parser.set_defaults(seed=0, workload_requests=requests)


def name(args: argparse.Namespace) -> str:
    return str(args.trace.name if args.trace else args.workload or "chat")


def calls(args: argparse.Namespace) -> list[Call]:
    if args.trace is None:
        count = args.requests or args.workload_requests
        made = workloads.generate(name(args), count, args.seed, args.burstiness or 1.0)
    elif args.burstiness is None:
        made = read_trace(args.trace, args.requests)
    else:
        raise SettingsError("--burstiness is for workloads: a trace has its own")
    if args.length_scale is not None:
        made = resized(made, args.length_scale)
    return made if args.rate is None else at_rate(made, args.rate)
