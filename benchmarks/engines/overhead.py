"""What the router and the adapter add to the time of one vLLM, beside calling it directly.

    python -m benchmarks.engines.overhead --python PYTHON_WITH_VLLM

Both ways reach the same vLLM process, in alternating order. During a direct call, kvrelay's own
processes are paused. Every prompt is new.
"""

import argparse
import asyncio
import contextlib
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
SETTLE_SECONDS = 0.3  # for a resumed process's overdue timers


class Load(NamedTuple):
    streams: int
    prompt_tokens: int
    output_tokens: int
    rounds: int
    bursts: int  # each way, in a round


LOADS = [Load(1, 16, 1, 20, 10), Load(1, 128, 32, 20, 1), Load(16, 32, 32, 12, 1)]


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


async def timed(session: aiohttp.ClientSession, load: Load) -> tuple[float, float]:
    """The median seconds to the first token of a burst, and to its end."""
    await asyncio.sleep(SETTLE_SECONDS)
    times = []
    for _ in range(load.bursts):
        began = time.perf_counter()
        firsts = await asyncio.gather(*(first_token_at(session, load) for _ in range(load.streams)))
        times.append((min(firsts) - began, time.perf_counter() - began))
    first, total = map(statistics.median, zip(*times, strict=True))
    return first, total


def with_quartiles(values: list[float], form: str) -> str:
    low, median, high = statistics.quantiles(values)
    return f"{median:{form}} ({low:{form}} to {high:{form}})"


async def compare(server: servers.Server) -> None:
    engine = Engine(server)
    async with (
        aiohttp.ClientSession(engine.url, headers=engine.headers) as to_engine,
        aiohttp.ClientSession(server.url) as to_router,
    ):
        for load in LOADS:
            direct, routed = [], []
            for turn in range(2 * load.rounds):
                if turn % 4 in (1, 2):
                    with engine.alone():
                        direct.append(await timed(to_engine, load))
                else:
                    routed.append(await timed(to_router, load))
            pairs = list(zip(direct, routed, strict=True))
            print_row(
                f"{load.streams} x {load.prompt_tokens} in, {load.output_tokens} out",
                f"{1000 * statistics.median(first for first, _ in direct):.1f}",
                with_quartiles([1000 * (ours[0] - theirs[0]) for theirs, ours in pairs], "+.1f"),
                f"{statistics.median(total for _, total in direct):.2f}",
                with_quartiles([ours[1] / theirs[1] - 1 for theirs, ours in pairs], "+.1%"),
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
