"""Serving with nothing downloaded: a tokenizer for any model, and a worker with no network."""

import time
from pathlib import Path
from typing import NamedTuple

import tokenizers

from decode_worker.scheduler import DecodeScheduler
from model_engine.step import Engine
from relay_protocol.messages import Endpoint, Failed, Hello, Prefilled, Serve
from relay_protocol.requests import Request
from relay_protocol.settings import WorkerSettings
from worker_runtime.core import WorkerActions, WorkerCore
from worker_runtime.step_loop import StepLoop


class OfflineResult(NamedTuple):
    tokens: list[list[int]]  # by request
    times: list[list[float]]  # of each token, in seconds since the requests were made
    preemptions: int


def write_tokenizer(folder: Path) -> None:
    """One token a byte. A model's further tokens have no text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {character: token for token, character in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def decode_loop(engine: Engine, settings: WorkerSettings) -> StepLoop:
    """A decode worker's scheduler and overlapped step loop, with no router and no peers."""
    blocks = len(engine.pool)
    hello = Hello(
        worker="decode-0",
        incarnation="decode-0",
        role="decode",
        pid=0,
        device=str(engine.pool.device),
        blocks=blocks,
        max_context=engine.max_context,
        limits=engine.limits.within(len(engine.states)),
        format=engine.format,
        endpoint=Endpoint("", blocks, states=len(engine.states)),
    )
    core = WorkerCore(hello, settings, {"decode": DecodeScheduler})
    return StepLoop(core, engine, overlap=True)


def serve(engine: Engine, settings: WorkerSettings, requests: list[Request]) -> OfflineResult:
    """Run requests of one choice each to their ends."""
    loop, running = decode_loop(engine, settings), set(range(len(requests)))
    tokens: list[list[int]] = [[] for _ in requests]
    times: list[list[float]] = [[] for _ in requests]

    def hear(actions: WorkerActions) -> None:
        if (report := actions.report) is None:
            return
        now = time.perf_counter() - began
        if failures := [event for event in report.events if isinstance(event, Failed)]:
            raise RuntimeError(failures[0].error)
        first = [t for event in report.events if isinstance(event, Prefilled) for t in event.first]
        for token in first + report.tokens:
            tokens[token.attempt].append(token.id)
            times[token.attempt].append(now)
            if token.finish:
                running.remove(token.attempt)
        if not running:
            loop.close()

    loop.submit([Serve(attempt, request) for attempt, request in enumerate(requests)])
    began = time.perf_counter()
    loop.run(hear)
    return OfflineResult(tokens, times, loop.core.scheduler.stats().preemptions)
