"""kvrelay beside llama.cpp's server on the CPU, through one OpenAI streaming client.

    python -m benchmarks.worker.llama_cpp MODEL --llama-server PATH --gguf PATH

A round sends the same fresh prompts to each server in turn, while the others are paused.
Ratios are taken within a round. Every figure is the median of the rounds, with their range.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import shlex
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import aiohttp

from benchmarks import servers
from benchmarks.figures import print_header, print_row, spread
from benchmarks.worker.cpu_floor import MachineRates, measure_machine
from model_engine.loader.checkpoint import locate
from model_engine.loader.config import load_spec
from model_engine.spec import ModelSpec

PEER = "llama.cpp"
OUTPUT_TOKENS = 64
PEER_SLOTS, PEER_CONTEXT = 16, 16384
SETTLE_SECONDS = 0.5  # for a resumed server's overdue timers


class RunTimes(NamedTuple):
    """Of one burst of streams, in seconds."""

    total: float
    first_token: float  # the median over streams
    gap: float  # the median over streams of the mean time between tokens


async def stream(session: aiohttp.ClientSession, prompt: list[int]) -> tuple[float, float]:
    """When a completion's first and last chunks came."""
    body = {
        "prompt": prompt,
        "max_tokens": OUTPUT_TOKENS,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    arrivals = []
    usage: dict[str, int] = {}
    async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                arrivals.append(time.perf_counter())
                usage = json.loads(line.removeprefix(b"data: ")).get("usage") or usage
    if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (len(prompt), OUTPUT_TOKENS):
        raise RuntimeError(f"the server did other work than was asked: {usage}")
    return arrivals[0], arrivals[-1]


async def burst(url: str, prompts: list[list[int]]) -> RunTimes:
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(600)) as session:
        began = time.perf_counter()
        spans = await asyncio.gather(*(stream(session, prompt) for prompt in prompts))
    return RunTimes(
        max(last for _, last in spans) - began,
        statistics.median(first for first, _ in spans) - began,
        statistics.median(last - first for first, last in spans) / (OUTPUT_TOKENS - 1),
    )


def floor(machine: MachineRates, config: ModelSpec, streams: int, length: int) -> RunTimes:
    """One step for all the prompts, then one for each further token, each at its floor."""
    prefill = machine.floor(config, [(0, length)] * streams)
    positions = range(length, length + OUTPUT_TOKENS - 1)
    decodes = [machine.floor(config, [(at, at + 1)] * streams) for at in positions]
    return RunTimes(prefill + sum(decodes), prefill, statistics.mean(decodes))


def report(streams: int, timings: dict[str, list[RunTimes]], floors: list[RunTimes]) -> None:
    for name, rounds in timings.items():
        beside_peer = list(zip(rounds, timings[PEER], strict=True))
        beside_floor = list(zip(rounds, floors, strict=True))
        shares = [
            f"{statistics.median(least[i] / ours[i] for ours, least in beside_floor):.0%}"
            for i in range(3 if streams == 1 else 1)  # among many, latency has no one floor
        ]
        print_row(
            streams,
            name,
            spread((streams * OUTPUT_TOKENS / each.total for each in rounds), ".1f"),
            spread((peer.total / ours.total for ours, peer in beside_peer), ".2f"),
            f"{statistics.median(each.first_token for each in rounds):.2f}",
            f"{statistics.median(each.gap for each in rounds) * 1e3:.1f}",
            spread((ours.gap / peer.gap for ours, peer in beside_peer), ".2f"),
            " / ".join(shares),
        )


def main(args: argparse.Namespace) -> None:
    config = load_spec(locate(args.model))
    threads = len(os.sched_getaffinity(0))
    rng = random.Random(0)

    def prompts(count: int, length: int) -> list[list[int]]:
        ordinary = range(config.vocab_size // 50, config.vocab_size // 2)  # no special token
        return [rng.choices(ordinary, k=length) for _ in range(count)]

    # llama.cpp divides its context among its slots, so long prompts leave room for fewer.
    slots = min(PEER_SLOTS, PEER_CONTEXT // (args.prompt_tokens + OUTPUT_TOKENS))
    peer_flags = shlex.split(f"-t {threads} -np {slots} -c {PEER_CONTEXT} {args.llama_flags}")
    flags = shlex.split("--device cpu --dtype bfloat16 --decode 1 --disagg always")
    contenders = {PEER: servers.llama_server(args.llama_server, args.gguf, *peer_flags)} | {
        f"kvrelay {count} + 1": servers.kvrelay(args.model, "--prefill", str(count), *flags)
        for count in args.prefill
    }
    for more in args.also:
        aggregated = "--prefill", "0", *flags, *shlex.split(more)
        contenders[f"kvrelay 0 + 1, {more}"] = servers.kvrelay(args.model, *aggregated)
    with contextlib.ExitStack() as stack:
        running = {}
        for name, contender in contenders.items():
            running[name] = server = stack.enter_context(contender)
            asyncio.run(burst(server.url, prompts(1, 128)))
            server.pause()

        machines = []
        print_header(
            *("Streams", "Server", "Output tokens/s", f"Over {PEER}", "First token, s"),
            *("Gap, ms", f"Gap over {PEER}", "Share of floor: all / first token / gap"),
        )
        for streams in args.streams:
            timings: dict[str, list[RunTimes]] = {name: [] for name in running}
            floors = []
            for turn in range(args.rounds):
                machines.append(measure_machine(threads))
                floors.append(floor(machines[-1], config, streams, args.prompt_tokens))
                fresh = prompts(streams, args.prompt_tokens)
                for name, server in list(running.items())[:: -1 if turn % 2 else 1]:
                    server.resume()
                    time.sleep(SETTLE_SECONDS)
                    timings[name].append(asyncio.run(burst(server.url, fresh)))
                    server.pause()
            report(streams, timings, floors)
    bandwidth, peak = (
        spread((rate / 1e9 for rate in rates), ".0f") for rates in zip(*machines, strict=True)
    )
    print(f"\n{args.model}, {args.prompt_tokens}-token prompts, {args.rounds} rounds")
    print(f"{threads} cores: {bandwidth} GB/s, {peak} GFLOP/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--llama-server", type=Path, required=True, help="a native build")
    parser.add_argument("--gguf", type=Path, required=True, help="the same model, in bfloat16")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prefill", type=int, nargs="+", default=[0, 1], help="a row for each")
    parser.add_argument("--also", action="append", default=[], help="as --also='--scheduler fifo'")
    parser.add_argument("--llama-flags", default="")
    main(parser.parse_args())
