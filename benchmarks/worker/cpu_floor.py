"""Engine step times on the CPU, compared with the shortest that this machine allows.

    python -m benchmarks.worker.cpu_floor [MODEL ...]

A step's floor is its bytes over the memory bandwidth or its operations over the peak rate,
whichever is longer. Both rates are measured again beside every timing.
"""

import argparse
import ctypes
import functools
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from model_engine.loader.checkpoint import locate
from model_engine.loader.config import load_spec
from model_engine.spec import ModelSpec
from model_engine.step import RankResources, Row, Step
from relay_protocol.requests import SamplingParams
from relay_protocol.settings import WorkerSettings

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
PROBE_BYTES = 2**30  # far more than any cache
BLOCK, CHUNK, CONTEXT, LONG = 16, 512, 544, 4096

Span = tuple[int, int]  # a row's start and stop


class MachineRates(NamedTuple):
    bandwidth: float  # bytes a second
    peak: float  # operations a second: bfloat16 where the CPU has it, else float32

    def floor(self, config: ModelSpec, rows: list[Span]) -> float:
        """The minimum time, in seconds, of one bfloat16 step in which each row draws a token."""
        c = config
        q, kv = c.heads * c.head_dim, c.kv_heads * c.head_dim
        layers, head = len(c.layers), c.hidden_size * c.vocab_size
        keys = sum(stop for _, stop in rows)
        tokens = sum(stop - start for start, stop in rows)
        pairs = sum((stop - start) * (start + stop + 1) // 2 for start, stop in rows)
        read = 2 * (c.layer_weights(tokens) + layers * 2 * kv * keys + head)
        layer = c.layer_weights(1) / layers
        # Of the last layer, a token that draws nothing needs only its key and value.
        products = (layers - 1) * (tokens * layer + 2 * q * pairs)
        products += tokens * c.hidden_size * 2 * kv + len(rows) * (layer + head)
        return max(read / self.bandwidth, 2 * products / self.peak)


def measure_machine(threads: int) -> MachineRates:
    """The best of a few tries at each rate. It takes about half a second, and needs `cc`."""
    probe = _probe()
    memory = np.ones(PROBE_BYTES, np.uint8)
    share = PROBE_BYTES // threads // 4096 * 4096

    def read(streams: int, thread: int) -> float:
        start = ctypes.c_void_p(memory.ctypes.data + thread * share)
        probe.read_memory(start, ctypes.c_size_t(share), streams)
        return share

    with ThreadPoolExecutor(threads) as pool:

        def rate(work: Callable[[int], float]) -> float:
            began = time.perf_counter()
            return sum(pool.map(work, range(threads))) / (time.perf_counter() - began)

        return MachineRates(
            max(rate(functools.partial(read, streams)) for streams in (1, 2, 4, 8)),
            max(rate(lambda _: probe.multiply(ctypes.c_long(10**7))) for _ in range(3)),
        )


@functools.cache
def _probe() -> ctypes.CDLL:
    flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/probe.so"
        subprocess.run(["cc", *flags, Path(__file__).with_suffix(".c"), "-o", built], check=True)
        probe = ctypes.CDLL(built)
    probe.multiply.restype = ctypes.c_double
    return probe


def report(model: str, threads: int, rounds: int) -> None:
    from model_engine.engine import load_engine  # importers of measure_machine need no torch

    path = locate(model)
    config = load_spec(path)
    blocks = 18 * CONTEXT // BLOCK
    settings = WorkerSettings(dtype="bfloat16", block_size=BLOCK, kv_blocks=blocks)
    engine = load_engine(path, settings, RankResources(threads=threads))
    engine.pool.normal_()
    rng = random.Random(0)
    tokens = [rng.randrange(config.vocab_size) for _ in range(LONG)]

    def seconds(rows: list[Span], sampling: SamplingParams) -> float:
        free = rng.sample(range(blocks), blocks)
        tables = [[free.pop() for _ in range(0, stop, BLOCK)] for _, stop in rows]
        batch = [
            Row(tokens, start, stop, table, start, sampling, (0,))
            for (start, stop), table in zip(rows, tables, strict=True)
        ]
        began = time.perf_counter()
        engine.launch(Step(batch, sum(stop - start > 1 for start, stop in rows))).result()
        return time.perf_counter() - began

    greedy = SamplingParams(max_tokens=1)
    nucleus = SamplingParams(max_tokens=1, temperature=1.0, top_p=0.9)
    decode = [(CONTEXT - 1, CONTEXT)]
    chunks = [[(start, start + CHUNK)] for start in range(0, LONG, CHUNK)]
    cases = {  # each is its steps, how often to repeat them, and how they sample
        "1 decode row": ([decode], 20, greedy),
        f"1 decode row after {LONG}": ([[(LONG - 1, LONG)]], 10, greedy),
        "16 decode rows": ([decode * 16], 10, greedy),
        "16 decode rows, top-p": ([decode * 16], 10, nucleus),
        "16 decode rows + 128 prefill": ([[(256, 384), *decode * 16]], 3, greedy),
        f"{CHUNK}-token prefill": (chunks[:1], 2, greedy),
        f"{LONG}-token prefill": (chunks, 1, greedy),
    }
    machines = []
    timings: dict[str, list[tuple[float, float]]] = {name: [] for name in cases}
    for _ in range(rounds):
        machines.append(measure_machine(threads))
        for name, (steps, repeats, sampling) in cases.items():
            took = [sum(seconds(rows, sampling) for rows in steps) for _ in range(repeats)]
            floor = sum(machines[-1].floor(config, rows) for rows in steps)
            timings[name].append((statistics.median(took), floor))

    bandwidth, peak = (statistics.median(rates) / 1e9 for rates in zip(*machines, strict=True))
    print(f"\n{model}, bfloat16, {threads} threads: {bandwidth:.1f} GB/s, {peak:.0f} GFLOP/s\n")
    print("| Step | ms | Floor, ms | Share of floor | Range |\n|---|---|---|---|---|")
    for name, pairs in timings.items():
        ms, floor = (1e3 * statistics.median(times) for times in zip(*pairs, strict=True))
        shares = [bound / actual for actual, bound in pairs]
        spread = f"{min(shares):.0%} to {max(shares):.0%}"
        print(f"| {name} | {ms:.1f} | {floor:.1f} | {statistics.median(shares):.0%} | {spread} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.models:
        report(name, arguments.threads, arguments.rounds)
