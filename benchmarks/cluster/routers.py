"""What four routers cost, against one.

    python -m benchmarks.cluster.routers simulated [WORKLOAD_OR_TRACE ...]
    python -m benchmarks.cluster.routers cpu

`simulated` compares the hit rate and the goodput on 8 simulated H100s. `cpu` measures real routers
in front of simulated workers.
"""

import argparse
import asyncio
import contextlib
import math
import os
import random
import time
from collections.abc import Callable
from functools import partial

import aiohttp
import psutil
import uvloop

import kvrelay
from benchmarks.cluster.policies import Case, Entry, measure
from benchmarks.cluster.scale import cpu_seconds
from benchmarks.cluster.simulator_check import MODEL
from benchmarks.figures import print_header, print_row, spread
from load_test.planning.deployments import Deployment, Workers
from load_test.planning.estimates import Estimator
from load_test.planning.question import Question
from load_test.simulator.roofline import Parallelism
from load_test.workloads.synthetic import WORKLOADS

ROUTERS = 1, 4
STREAMS = 25, 100, 400
ARRIVAL_S = 3
SPLIT = Deployment(Workers(2, Parallelism()), Workers(6, Parallelism()))
PROMPT_TOKENS, OUTPUT_TOKENS = 1000, 100
WORDS = ["the", "of", "relay", "block", "cache", "token", "worker", "prompt", "route", "model"]


def hit_rate(question: Question, entry: Entry, rate: float) -> float:
    summary = question.run_trial(question.trial_setup(SPLIT, rate, **entry.flags), rate).summary
    return summary.cache_hit_rate if summary else math.nan


def simulated(sources: list[str]) -> None:
    """Both hit rates are taken at the highest rate that both sustain."""
    print_header("Traffic", "Requests/s, 1", "4", "Share", "Hit rate, 1", "4", "Share")
    for source in sources or WORKLOADS:
        question = Case(source, "Llama 8B", SPLIT.gpus, 50).question(seed=0)
        guess = Estimator(question).rate(SPLIT)
        one, four = (measure(question, Entry(SPLIT, {"routers": n}), guess) for n in ROUTERS)
        hits = [hit_rate(question, each, min(one.rate, four.rate)) for each in (one, four)]
        rates = f"{one.rate:.3g}", f"{four.rate:.3g}", f"{four.rate / one.rate:.0%}"
        print_row(source, *rates, *(f"{each:.1%}" for each in hits), f"{hits[1] / hits[0]:.0%}")


async def send(url: str, streams: int) -> None:
    """Each stream has a connection of its own, and the system spreads those over the routers."""

    async def user() -> None:
        await asyncio.sleep(random.uniform(0, ARRIVAL_S))
        prompt = " ".join(random.choices(WORDS, k=PROMPT_TOKENS))
        body = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "stream": True}
        async with (
            aiohttp.ClientSession(url, raise_for_status=True) as session,
            session.post("/v1/completions", json=body) as response,
        ):
            await response.read()

    await asyncio.gather(*(user() for _ in range(streams)))


def give_first_core_to(routers: list[psutil.Process]) -> None:
    """Otherwise four routers would get more of the machine than one, and batch their work less."""
    first, *others = sorted(os.sched_getaffinity(0))
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        for thread in process.threads():
            os.sched_setaffinity(thread.id, [first] if process in routers else others)


def cores_used(processes: list[psutil.Process], work: Callable[[], object]) -> tuple[float, float]:
    """The cores that the processes use while `work` runs, and the seconds that it takes."""
    began, before = time.monotonic(), cpu_seconds(processes)
    work()
    seconds = time.monotonic() - began
    return (cpu_seconds(processes) - before) / seconds, seconds


def cpu(rounds: int) -> None:
    """What the routers use while they are idle is left out."""
    settings = {"engine": "simulated", "decode": 2, "kv_blocks": 2**16}
    with contextlib.ExitStack() as stack:
        urls, processes = {}, {}
        for count in ROUTERS:
            cluster = stack.enter_context(kvrelay.Cluster(MODEL, routers=count, **settings))
            view = stack.enter_context(cluster.client()).cluster()
            urls[count] = cluster.http_url
            processes[count] = [psutil.Process(router.pid) for router in view.routers]
            uvloop.run(send(cluster.http_url, STREAMS[0]))
        give_first_core_to([each for group in processes.values() for each in group])
        idle = {n: cores_used(processes[n], partial(time.sleep, 5))[0] for n in ROUTERS}

        def cost(routers: int, streams: int) -> float:
            load = send(urls[routers], streams)
            cores, seconds = cores_used(processes[routers], partial(uvloop.run, load))
            return 1000 * (cores - idle[routers]) * seconds / streams

        cases = [(routers, streams) for streams in STREAMS for routers in ROUTERS]
        costs = [{case: cost(*case) for case in cases} for _ in range(rounds)]
    print(f"An idle router uses {idle[1]:.1%} of a core, and each of four {idle[4] / 4:.1%}.")
    print_header(
        "Routers",
        "Streams",
        "Router CPU for each request, ms",
        "Over one router with as many streams in all",
        "And with as many as each of these has",
    )
    for routers, streams in cases:
        ratios = (
            spread((x[routers, streams] / x[1, base] for x in costs), ".2f")
            if (1, base) in cases
            else ""
            for base in (streams, streams // routers)
        )
        print_row(routers, streams, spread((x[routers, streams] for x in costs), ".1f"), *ratios)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=("simulated", "cpu"))
    parser.add_argument("sources", nargs="*")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.measure == "cpu":
        cpu(args.rounds)
    else:
        simulated(args.sources)
