"""What the router and the adapter add to the time of one vLLM, beside calling it directly.

    python -m benchmarks.engines.overhead --python PYTHON_WITH_VLLM

Both ways reach the same vLLM process, in alternating order. During a direct call, kvrelay's own
processes are paused. Every prompt is new. The model's time varies by more than kvrelay adds, so
the time that vLLM itself counts for a first token is taken off each first token's time.
"""

import argparse
import asyncio
import contextlib
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import aiohttp
import psutil

from benchmarks import servers
from benchmarks.figures import print_header, print_row
from engine_adapter.vllm.command import SERVED_NAME

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = "--engine vllm --prefill 0 --dtype float32 --device cpu --enforce-eager"
FIRST_TOKEN_METRIC = "vllm:time_to_first_token_seconds_sum"
SETTLE_SECONDS = 0.3  # for a resumed process's overdue timers


class Load(NamedTuple):
    streams: int
    prompt_tokens: int
    output_tokens: int
    pairs: int  # of bursts, one each way


class Timing(NamedTuple):
    first_token: float  # the mean seconds over a burst's streams
    outside_vllm: float  # the part of that which vLLM does not count as its own
    whole: float


LOADS = [Load(1, 16, 1, 100), Load(1, 128, 32, 60), Load(16, 32, 32, 40)]


class Engine:
    """The vLLM behind a kvrelay server, with its address and its key."""

    def __init__(self, server: servers.Server) -> None:
        processes = server.processes()
        own = next(each for each in processes if "vllm.entrypoints.cli.main" in each.cmdline())
        words = own.cmdline()
        self.url = f"http://{servers.HOST}:{words[words.index('--port') + 1]}"
        self.headers = {"Authorization": f"Bearer {own.environ()['VLLM_API_KEY']}"}
        self._others = set(processes) - {own, *own.children(recursive=True)}

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        self._each(psutil.Process.suspend)
        try:
            yield
        finally:
            self._each(psutil.Process.resume)

    def _each(self, action: Callable[[psutil.Process], None]) -> None:
        for process in self._others:
            with contextlib.suppress(psutil.NoSuchProcess):
                action(process)


async def first_token_at(session: aiohttp.ClientSession, load: Load) -> float:
    prompt = random.choices(range(1000, 20000), k=load.prompt_tokens)
    body = {"model": SERVED_NAME, "prompt": prompt, "max_tokens": load.output_tokens}
    body |= {"temperature": 0, "ignore_eos": True, "stream": True}
    async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
        arrivals = [time.perf_counter() async for line in response.content if b"choices" in line]
    return arrivals[0]


async def counted_seconds(to_engine: aiohttp.ClientSession) -> float:
    async with to_engine.get("/metrics", raise_for_status=True) as page:
        lines = (await page.text()).splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(FIRST_TOKEN_METRIC))


async def time_burst(
    session: aiohttp.ClientSession, to_engine: aiohttp.ClientSession, load: Load
) -> Timing:
    before = await counted_seconds(to_engine)
    await asyncio.sleep(SETTLE_SECONDS)
    began = time.perf_counter()
    firsts = await asyncio.gather(*(first_token_at(session, load) for _ in range(load.streams)))
    whole, first = time.perf_counter() - began, statistics.mean(firsts) - began
    counted = (await counted_seconds(to_engine) - before) / load.streams
    return Timing(first, first - counted, whole)


def with_margin(values: list[float], form: str) -> str:
    """The mean, and its 95% margin of error."""
    margin = 1.96 * statistics.stdev(values) / math.sqrt(len(values))
    return f"{statistics.mean(values):+{form}} ± {margin:{form}}"


async def compare(server: servers.Server) -> None:
    engine = Engine(server)
    async with (
        aiohttp.ClientSession(engine.url, headers=engine.headers) as to_engine,
        aiohttp.ClientSession(server.url) as to_router,
    ):
        for load in LOADS:
            direct, routed = [], []
            for turn in range(2 * load.pairs):
                if turn % 4 in (1, 2):
                    with engine.alone():
                        direct.append(await time_burst(to_engine, to_engine, load))
                else:
                    routed.append(await time_burst(to_router, to_engine, load))
            pairs = list(zip(routed, direct, strict=True))
            whole = statistics.mean(each.whole for each in direct)
            print_row(
                f"{load.streams} x {load.prompt_tokens} in, {load.output_tokens} out",
                f"{1000 * statistics.mean(each.first_token for each in direct):.0f}",
                with_margin([1000 * (a.outside_vllm - b.outside_vllm) for a, b in pairs], ".1f"),
                f"{whole:.2f}",
                with_margin([(a.whole - b.whole) / whole for a, b in pairs], ".1%"),
            )


def main(args: argparse.Namespace) -> None:
    # The long timeout keeps a paused worker from being taken for a lost one.
    flags = *FLAGS.split(), "--served-model-name", SERVED_NAME, "--worker-timeout", "60"
    with servers.kvrelay(MODEL, *flags, "--engine-python", args.python, *args.flags) as server:
        print_header("Load", "First token, direct, ms", "Added, ms", "All, direct, s", "Added")
        asyncio.run(compare(server))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python", required=True, help="one that has vLLM")
    parser.add_argument("flags", nargs="*", help="more flags for kvrelay serve, after --")
    main(parser.parse_args())
