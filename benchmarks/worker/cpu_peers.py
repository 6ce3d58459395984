"""kvrelay beside llama.cpp and vLLM on the CPU, through one OpenAI streaming client.

    python -m benchmarks.worker.cpu_peers MODEL --llama-server PATH --gguf PATH ... [--vllm PATH]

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
from benchmarks.worker.cpu_floor import best_of, measure_machine
from model_engine.loader.checkpoint import locate
from model_engine.loader.config import load_spec

OUTPUT_TOKENS = 64
PEER_SLOTS, PEER_CONTEXT = 16, 16384
SETTLE_SECONDS = 0.5  # for a resumed server's overdue timers

Starting = contextlib.AbstractContextManager[servers.Server]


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


def report(streams: int, timings: dict[str, list[RunTimes]], peers: list[str]) -> None:
    """Each peer is represented by its fastest server."""

    def median(name: str, figure: str) -> float:
        return statistics.median(getattr(each, figure) for each in timings[name])

    fastest = [
        min((name for name in timings if name.startswith(peer)), key=lambda x: median(x, "total"))
        for peer in peers
    ]
    for name, rounds in timings.items():
        pairs = (zip(timings[peer], rounds, strict=True) for peer in fastest)
        print_row(
            streams,
            name,
            spread((streams * OUTPUT_TOKENS / each.total for each in rounds), ".1f"),
            *(spread((theirs.total / ours.total for theirs, ours in x), ".2f") for x in pairs),
            f"{median(name, 'first_token'):.2f}",
            f"{median(name, 'gap') * 1e3:.1f}",
        )


def contenders(args: argparse.Namespace, threads: int) -> dict[str, Starting]:
    # llama.cpp divides its context among its slots, so long prompts leave room for fewer.
    slots = min(PEER_SLOTS, PEER_CONTEXT // (args.prompt_tokens + OUTPUT_TOKENS))
    flags = shlex.split(f"-t {threads} -np {slots} -c {PEER_CONTEXT} {args.llama_flags}")
    found = {
        f"llama.cpp {gguf.stem}": servers.llama_server(args.llama_server, gguf, *flags)
        for gguf in args.gguf
    }
    for dtype in args.vllm_dtypes if args.vllm else ():
        flags = shlex.split(f"--dtype {dtype} {args.vllm_flags}")
        found[f"vLLM {dtype}"] = servers.vllm(args.vllm, locate(args.model), *flags)
    for more in args.kvrelay or [""]:
        flags = ["--device", "cpu", *shlex.split(more)]
        found[f"kvrelay {more}".strip()] = servers.kvrelay(args.model, *flags)
    return found


def main(args: argparse.Namespace) -> None:
    vocab_size = load_spec(locate(args.model)).vocab_size
    threads = len(os.sched_getaffinity(0))
    rng = random.Random(0)

    def prompts(count: int, length: int) -> list[list[int]]:
        ordinary = range(vocab_size // 50, vocab_size // 2)  # no special token
        return [rng.choices(ordinary, k=length) for _ in range(count)]

    with contextlib.ExitStack() as stack:
        running = {}
        for name, contender in contenders(args, threads).items():
            running[name] = server = stack.enter_context(contender)
            asyncio.run(burst(server.url, prompts(1, 128)))
            server.pause()

        machines, peers = [], [peer for peer in ("llama.cpp", "vLLM") if peer in " ".join(running)]
        ratios = (f"Over {peer}'s best" for peer in peers)
        print_header("Streams", "Server", "Output tokens/s", *ratios, "First token, s", "Gap, ms")
        for streams in args.streams:
            timings: dict[str, list[RunTimes]] = {name: [] for name in running}
            machines.append(measure_machine(threads))
            for turn in range(args.rounds):
                fresh = prompts(streams, args.prompt_tokens)
                for name, server in list(running.items())[:: -1 if turn % 2 else 1]:
                    server.resume()
                    time.sleep(SETTLE_SECONDS)
                    timings[name].append(asyncio.run(burst(server.url, fresh)))
                    server.pause()
            report(streams, timings, peers)
    print(f"\n{args.model}, {args.prompt_tokens}-token prompts, {args.rounds} rounds")
    print(f"{threads} cores: {best_of(machines)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--llama-server", type=Path, help="built for this CPU")
    parser.add_argument("--gguf", type=Path, nargs="+", default=[], help="a row for each")
    parser.add_argument("--llama-flags", default="")
    parser.add_argument("--vllm", type=Path, help="the `vllm` command of a CPU build")
    parser.add_argument("--vllm-dtypes", nargs="+", default=["bfloat16"])
    parser.add_argument("--vllm-flags", default="")
    parser.add_argument(
        "--kvrelay", action="append", help="a row with these flags, as --kvrelay='--prefill 0'"
    )
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    main(parser.parse_args())
