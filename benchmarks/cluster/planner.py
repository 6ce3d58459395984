"""The planner beside fixed splits of 8 simulated H100s, on the shifting workload.

    python -m benchmarks.cluster.planner DISAGG ITL_TARGET RATE [--prefill N ...] [--seeds N]

Every cluster is offered the same traffic, and is credited with its share of requests on target.
Every figure is simulated.
"""

import argparse
import multiprocessing
from functools import partial

from benchmarks.figures import print_header, print_row, spread
from load_test.outcomes import summarize
from load_test.planning.catalog import CalculatedCatalog
from load_test.simulator.gpus import GPUS
from load_test.simulator.hardware import LLAMA_8B
from load_test.simulator.simulation import Simulation
from load_test.workloads import synthetic as workloads
from load_test.workloads.traffic import MAX_REQUESTS, at_rate
from relay_protocol.settings import Settings

WORKERS, REQUESTS = 8, 8000


def on_target(settings: Settings, rate: float, seed: int) -> float:
    hardware = CalculatedCatalog(LLAMA_8B, GPUS["h100"], settings.worker).hardware(settings.model)
    simulation = Simulation(settings, hardware, seed)
    outcomes = simulation.run(at_rate(workloads.generate("shifting", REQUESTS, seed), rate))
    return summarize(outcomes, simulation.targets).within_target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("disagg")
    parser.add_argument("itl_target", type=float)
    parser.add_argument("rate", type=float)
    parser.add_argument("--prefill", type=int, nargs="*", default=range(WORKERS), help="splits")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    given = {"disagg": args.disagg, "itl_target": args.itl_target, "max_requests": MAX_REQUESTS}
    base = Settings.from_flat(model="8B", block_size=64, **given)
    clusters = {"planner": base.replace(prefill=WORKERS // 2, decode=WORKERS // 2, planner=True)}
    for n in args.prefill:
        clusters[f"{n}+{WORKERS - n}"] = base.replace(prefill=n, decode=WORKERS - n)
    print_header("cluster", "requests on target")
    with multiprocessing.Pool() as pool:
        runs = {
            name: pool.map_async(partial(on_target, settings, args.rate), range(args.seeds))
            for name, settings in clusters.items()
        }
        for name, shares in runs.items():
            print_row(name, spread(shares.get(), ".1%"))


if __name__ == "__main__":
    main()
