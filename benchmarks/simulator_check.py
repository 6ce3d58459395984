"""A real CPU cluster beside the simulator's prediction of it, under each policy.

    python -m benchmarks.simulator_check [POLICY ...]

Each cluster first serves other traffic, and the profile that its workers then have times the
simulator. So no prediction has seen the run that it predicts.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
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
WARM_UP = "--workload chat --length-scale 0.4 --requests 16 --rate 1.5 --seed 9"
WORKLOADS = {
    "chat": "--length-scale 0.25 --requests 50 --rate 2",
    "multi-turn": "--length-scale 0.15 --requests 50 --rate 2",
    "long-document": "--length-scale 0.04 --requests 30 --rate 1.2",
}


def command(line: str) -> Any:
    arguments = [sys.executable, "-m", "kvrelay", *line.split(), "--json"]
    return json.loads(subprocess.run(arguments, stdout=subprocess.PIPE, check=True).stdout)


def beside(real: float, simulated: float) -> str:
    return f"{real:.0f}, {simulated:.0f} ({simulated / real - 1:+.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policies", nargs="*", default=list(POLICIES))
    print_header(
        "policy",
        "workload",
        "tokens/s: real, simulated",
        "median first token, ms",
        "median gap, ms",
        "real: on target",
        "remote",
    )
    for policy in parser.parse_args().policies:
        flags = " ".join(f"--{key} {value}" for key, value in POLICIES[policy].items())
        with (
            kvrelay.Cluster(MODEL, ttft_target=2000, **POLICIES[policy]) as cluster,
            tempfile.TemporaryDirectory() as folder,
        ):
            port = f"--grpc-port {cluster.grpc_address.rpartition(':')[2]}"
            profile = Path(folder) / "profile.json"
            command(f"bench {port} {TARGETS} {WARM_UP}")
            command(f"status {port} --save-profile {profile}")
            for workload, shape in WORKLOADS.items():
                traffic = f"{TARGETS} --workload {workload} {shape}"
                real = command(f"bench {port} {traffic}")
                predicted = command(f"simulate --profile {profile} {flags} {traffic}")
                print_row(
                    policy,
                    workload,
                    beside(real["output_tokens_per_second"], predicted["output_tokens_per_second"]),
                    *(beside(real[k]["p50"], predicted[k]["p50"]) for k in ("ttft_ms", "itl_ms")),
                    f"{real['within_target']:.0%}",
                    f"{real['paths'].get('remote', 0) / real['requests']:.0%}",
                )


if __name__ == "__main__":
    main()
