"""A real CPU cluster beside the simulator's prediction of it, under each policy.

    python -m benchmarks.cluster.simulator_check [POLICY ...]

Before each run the cluster serves like traffic from another seed, and the profile that its workers
then have times the simulator. So no prediction has seen the run that it predicts. A cluster that
keeps up delivers what it is offered, so throughput is taken from a run at far too high a rate.
Latencies are the means of three seeds, because one short run's median moves by a quarter.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import kvrelay
from benchmarks.figures import print_header, print_row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
POLICIES = {
    "auto": {"disagg": "auto", "routing": "auto"},
    "isl-bounding": {"disagg": "isl-bounding", "routing": "kv"},
    "always": {"disagg": "always", "routing": "kv"},
}
TARGETS = "--itl-target 100 --ttft-target 2000"
FLOOD, SEEDS = "--rate 20", 3
WORKLOADS = {
    "chat": "--length-scale 0.25 --requests 40 --rate 2",
    "multi-turn": "--length-scale 0.15 --requests 40 --rate 2",
    "long-document": "--length-scale 0.04 --requests 24 --rate 1",
}

Pair = tuple[Any, Any]  # a real run's summary, and the simulated one


def command(line: str) -> Any:
    arguments = [sys.executable, "-m", "kvrelay", *line.split(), "--json"]
    return json.loads(subprocess.run(arguments, stdout=subprocess.PIPE, check=True).stdout)


def beside(runs: list[Pair], figure: Callable[[Any], float]) -> str:
    real, simulated = (fmean(map(figure, side)) for side in zip(*runs, strict=True))
    return f"{real:.1f}, {simulated:.1f} ({simulated / real - 1:+.0%})"


def run_and_predict(port: str, flags: str, traffic: str, seeds: int) -> list[Pair]:
    command(f"bench {port} {traffic} --seed {seeds}")
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(seeds):
            command(f"status {port} --save-profile {(profile := Path(folder) / f'{seed}.json')}")
            real = command(f"bench {port} {traffic} --seed {seed}")
            simulated = command(f"simulate --profile {profile} {flags} {traffic} --seed {seed}")
            runs.append((real, simulated))
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policies", nargs="*", default=list(POLICIES))
    print_header(
        "policy",
        "workload",
        "median first token, ms: real, simulated",
        "median gap, ms",
        "flooded, tokens/s",
        "real: on target",
        "remote",
    )
    for policy in parser.parse_args().policies:
        flags = " ".join(f"--{key} {value}" for key, value in POLICIES[policy].items())
        with kvrelay.Cluster(MODEL, ttft_target=2000, **POLICIES[policy]) as cluster:
            port = f"--grpc-port {cluster.grpc_address.rpartition(':')[2]}"
            loads = {name: f"{TARGETS} --workload {name} {how}" for name, how in WORKLOADS.items()}
            paced = [run_and_predict(port, flags, load, SEEDS) for load in loads.values()]
            floods = [run_and_predict(port, flags, f"{x} {FLOOD}", 1) for x in loads.values()]
        for workload, runs, flooded in zip(loads, paced, floods, strict=True):
            print_row(
                policy,
                workload,
                beside(runs, lambda run: run["ttft_ms"]["p50"]),
                beside(runs, lambda run: run["itl_ms"]["p50"]),
                beside(flooded, lambda run: run["output_tokens_per_second"]),
                f"{fmean(real['within_target'] for real, _ in runs):.0%}",
                f"{fmean(x['paths'].get('remote', 0) / x['requests'] for x, _ in runs):.0%}",
            )


if __name__ == "__main__":
    main()
