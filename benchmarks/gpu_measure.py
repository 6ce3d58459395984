"""One of `gpu.py`'s measurements, in a process of its own so that it has the whole card.

Each figure is written as soon as it is known, so a run that is cut short keeps what it has.
"""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks.gpu_cases import DRY_RUN, FULL, Case, Machine, Timing, Workload
from model_engine.engine import load_engine
from model_engine.step import Seat
from relay_protocol.requests import Request, Sampling
from relay_protocol.settings import Settings
from tests.gpu.serving import serve, write_tokenizer

# From prompts and how many tokens each gets, to the seconds after which each token came.
Generate = Callable[[list[list[int]], int], list[list[float]]]

OPTIONS = {"dtype": "bfloat16", "load_format": "dummy"}
PREFILL_REPEATS = 5


def measure_machine(workload: Workload) -> Machine:
    on_gpu = workload.device == "cuda"

    def seconds(work: Callable[[], object]) -> float:
        """The best of three bursts of ten."""
        bursts = []
        for _ in range(3):
            began = time.perf_counter()
            for _ in range(10):
                work()
            if on_gpu:
                torch.cuda.synchronize()
            bursts.append((time.perf_counter() - began) / 10)
        return min(bursts)

    source, target = torch.randn(2, workload.probe_bytes // 4, device=workload.device)
    side = workload.probe_side
    a, b = torch.randn(2, side, side, dtype=torch.bfloat16, device=workload.device)
    return Machine(
        torch.cuda.get_device_name() if on_gpu else "CPU",
        source.nbytes / min(seconds(source.sum), seconds(lambda: target.copy_(source)) / 2),
        2 * side**3 / seconds(lambda: a @ b.T),
    )


@contextlib.contextmanager
def worker(folder: Path, workload: Workload) -> Iterator[Generate]:
    """A decode worker's scheduler, step loop and engine, in this process."""
    settings = Settings(model=str(folder), **OPTIONS)
    engine = load_engine(folder, settings, Seat(gpu=0 if workload.device == "cuda" else None))

    def generate(prompts: list[list[int]], outputs: int) -> list[list[float]]:
        requests = [Request("", prompt, Sampling(max_tokens=outputs)) for prompt in prompts]
        return serve(engine, settings, requests).times

    yield generate


@contextlib.contextmanager
def cluster(folder: Path, workload: Workload) -> Iterator[Generate]:
    """That worker behind the router, as a gRPC client sees it."""
    import kvrelay

    async def generate(prompts: list[list[int]], outputs: int) -> list[list[float]]:
        async def time_tokens(prompt: list[int]) -> list[float]:
            stream = client.stream(prompt, max_tokens=outputs, temperature=0, ignore_eos=True)
            return [
                time.perf_counter() - began
                async for output in stream
                for choice in output.choices
                for _ in choice.token_ids
            ]

        async with running.async_client() as client:
            await client.cluster()  # connects
            began = time.perf_counter()
            return await asyncio.gather(*map(time_tokens, prompts))

    write_tokenizer(folder)
    with kvrelay.Cluster(folder, prefill=0, device=workload.device, **OPTIONS) as running:
        yield lambda prompts, outputs: asyncio.run(generate(prompts, outputs))


@contextlib.contextmanager
def continuous_batching(folder: Path, workload: Workload) -> Iterator[Generate]:
    """Transformers, with the attention that it chooses, and steps that hold any prefill case."""
    import transformers

    with torch.device(workload.device):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    block, cases = 256, workload.cases
    batching = transformers.ContinuousBatchingConfig(
        block_size=block,
        num_blocks=2 * max(c.streams * -(-(c.prompt + c.outputs) // block) for c in cases),
        max_batch_tokens=max(c.streams * c.prompt for c in cases if c.is_prefill),
    )
    greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)

    def generate(prompts: list[list[int]], outputs: int) -> list[list[float]]:
        began = time.perf_counter()
        manager.add_requests(prompts, max_new_tokens=outputs, record_timestamps=True)
        results = [manager.get_result(timeout=120) for _ in prompts]
        for result in results:
            if result is None or result.error:
                raise RuntimeError(f"transformers failed: {result and result.error}")
        return [[stamp - began for stamp in result.timestamps] for result in results]

    with model.continuous_batching_context_manager(
        greedy, continuous_batching_config=batching
    ) as manager:
        yield generate


SYSTEMS = {"worker": worker, "cluster": cluster, "transformers": continuous_batching}


def time_cases(generate: Generate, workload: Workload) -> Iterator[tuple[Case, Timing]]:
    tokens, rng = range(workload.config["vocab_size"]), random.Random(0)

    def run(case: Case) -> Timing:
        """Every prompt is new, so no prefix cache helps."""
        prompts = [rng.choices(tokens, k=case.prompt) for _ in range(case.streams)]
        return Timing.of(case, generate(prompts, case.outputs))

    run(workload.cases[0]._replace(outputs=8))  # warms up
    for case in workload.cases:
        repeats = PREFILL_REPEATS if case.is_prefill else 1  # a decode is many steps already
        yield case, statistics.median_low(run(case) for _ in range(repeats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("subject", choices=["machine", *SYSTEMS])
    parser.add_argument("folder", type=Path, help="holds config.json, and takes SUBJECT.json")
    parser.add_argument("--dry-run", action="store_true")
    arguments = parser.parse_args()
    workload = DRY_RUN if arguments.dry_run else FULL
    file = arguments.folder / f"{arguments.subject}.json"
    if arguments.subject == "machine":
        file.write_text(json.dumps(measure_machine(workload)))
        return
    timings = {}
    with SYSTEMS[arguments.subject](arguments.folder, workload) as generate:
        for case, timing in time_cases(generate, workload):
            timings[case.name] = timing
            file.write_text(json.dumps(timings))


if __name__ == "__main__":
    main()
