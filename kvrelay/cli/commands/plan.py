"""Find, by simulation, the shape of cluster that suits a model and some traffic."""

import argparse
from pathlib import Path

from kvrelay.cli import hardware, traffic
from load_test.planning.deployments import MAX_GPUS


def configure(parser: argparse.ArgumentParser) -> None:
    about = "find the most traffic on this many; without it, the fewest for the traffic's rate"
    parser.add_argument("--gpus", type=traffic.between(int, 1, MAX_GPUS), metavar="N", help=about)
    hardware.add_flags(parser)
    traffic.add_flags(parser, requests=None)
    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print the answer as JSON")
    add("--html", type=Path, metavar="FILE", help="write a page that plots split against no split")
    add("--save-config", type=Path, metavar="FILE", help="write a YAML or TOML config for serve")


def run(args: argparse.Namespace) -> None:
    from kvrelay.cli.plan_run import run_plan  # The simulator is slow to import.

    run_plan(args)
