"""The host's time for one decode step of a GPU worker, with the kernels stubbed out.

    python -m benchmarks.worker.host_time

It runs the real step loop, scheduler, batch building, sampler set-up, broadcast to a second rank,
and reports. Every row has all three penalties and top-p. No GPU is needed: tensors are on the CPU,
and are small because the vocabulary is.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import cast

import torch
from torch import Tensor

from benchmarks.figures import print_header, print_row, spread
from kvrelay.diagnostics.offline import decode_loop
from model_engine.backends.gpu.device import CudaDevice
from model_engine.backends.gpu.graphs import DecodeGraphs
from model_engine.backends.gpu.runner import GpuRunner
from model_engine.batch import ForwardBatch
from model_engine.config import EngineConfig
from model_engine.sampling.sampler import SamplingKernels
from model_engine.step import Engine, RankResources
from relay_protocol.messages import Serve
from relay_protocol.requests import Request, SamplingParams
from relay_protocol.settings import WorkerSettings
from worker_runtime.core import WorkerActions
from worker_runtime.packing import packed
from worker_runtime.ranks import FollowerGroup, TensorParallelEngine

CASES = [(256, 2048), (256, 20_480), (64, 2048), (1024, 2048), (2560, 2048)]  # rows, context
BLOCK, VOCAB, STEPS, WARM_UP = 16, 32, 64, 16
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": 2,
    "intermediate_size": 2,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 2**15,
}


class NoModel:
    def forward(self, batch: ForwardBatch, pool: Tensor) -> Tensor:
        return torch.empty(len(batch.wanted), 2)

    def logits(self, hidden: Tensor) -> Tensor:
        return torch.empty(len(hidden), VOCAB)


class NoCard:
    """It has the methods of `CudaDevice` that a step calls."""

    def select(self) -> None:
        pass

    def send(self, source: Tensor, destination: Tensor) -> None:
        destination.copy_(source)

    def fetch(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def mark(self) -> Callable[[], None]:
        return lambda: None

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        return lambda: None


def stubbed_engine(folder: Path, settings: WorkerSettings) -> Engine:
    plan, card, model = (
        EngineConfig.of(folder, settings, RankResources()),
        cast(CudaDevice, NoCard()),
        NoModel(),
    )
    kernels = SamplingKernels(
        pick=lambda logits, _: torch.randint(VOCAB, logits.shape[:1]), penalize=lambda *_: None
    )
    runner = GpuRunner(plan, card, model, plan.allocate_pool(), kernels)
    runner.graphs = DecodeGraphs(runner, card)
    follower = SimpleNamespace(send_bytes=len)  # The message is encoded, and goes nowhere.
    return TensorParallelEngine(runner, cast(FollowerGroup, SimpleNamespace(steps=[follower])))


def step_milliseconds(folder: Path, rows: int, context: int) -> float:
    """The mean CPU time of a step, once every row is decoding."""
    settings = WorkerSettings(
        load_format="dummy",
        scheduler="fifo",
        max_batch_size=rows,
        max_prefill_tokens=2**20,
        kv_blocks=rows * (context + 4 * STEPS) // BLOCK,
    )
    loop, times = decode_loop(stubbed_engine(folder, settings), settings), list[float]()

    def hear(actions: WorkerActions) -> None:
        if (report := actions.report) is None:
            return
        list(packed([report]))
        if len(report.tokens) == rows:
            times.append(time.thread_time())
        elif times:
            raise RuntimeError(f"a step made {len(report.tokens)} tokens for {rows} rows")
        if len(times) > WARM_UP + STEPS:
            loop.close()

    # Lengths differ, so that a sixteenth of the rows need a new block at each step.
    loop.submit(
        [Serve(attempt, request(attempt, context + attempt % BLOCK)) for attempt in range(rows)]
    )
    loop.run(hear)
    return 1000 * statistics.mean(b - a for a, b in pairwise(times[WARM_UP:]))


def request(seed: int, length: int) -> Request:
    sampling = SamplingParams(
        max_tokens=1000,
        seed=seed,
        temperature=0.7,
        top_p=0.8,
        repetition_penalty=1.05,
        frequency_penalty=0.1,
        presence_penalty=0.1,
    )
    return Request(str(seed), random.choices(range(VOCAB), k=length), sampling)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        runs = [[step_milliseconds(Path(folder), *case) for case in CASES] for _ in range(rounds)]
    print_header("Rows", "Context", "ms a step", "µs a row")
    for (rows, context), times in zip(CASES, zip(*runs, strict=True), strict=True):
        each_row = 1000 * statistics.median(times) / rows
        print_row(f"{rows:,}", f"{context:,}", spread(times, ".2f"), f"{each_row:.1f}")


if __name__ == "__main__":
    main()
