"""A tensor-parallel worker. Rank 0 leads, and the followers repeat its steps, writes and swaps.

The ranks share a machine, and talk over Unix sockets that need the cluster's secret. Every step has
all-reduces, so a failure on one rank ends them all.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from concurrent import futures
from multiprocessing.connection import Client, Connection, Listener

from msgspec import Struct, msgpack

from kv_cache.state_table import RowState
from kv_cache.swap import SwapJob, swap_sizes
from kv_transfer.nixl.agent import NixlAgent
from kv_transfer.nixl.agents import serve_follower
from model_engine.list_tracker import ListDelta, ListTracker
from model_engine.offload import RankSwap
from model_engine.step import (
    Engine,
    EngineLostError,
    LaunchedStep,
    PagedStep,
    Row,
    Step,
    StepResult,
)
from relay_protocol.errors import SettingsError
from relay_protocol.link import BEAT_SECONDS
from relay_protocol.requests import Adapter, Image, SamplingParams
from relay_protocol.settings import WorkerSettings
from worker_runtime.transfers.swap_thread import CopyBlocks

_UNSAMPLED = SamplingParams(max_tokens=1)
_CHANNELS = "steps", "plane", "swap", "adapters"


class _FollowerStep(Struct, array_like=True):
    """A step as a follower needs it. Followers sample nothing, and keep the block tables."""

    starts: list[int]  # This and the next three have one entry for each row.
    stops: list[int]
    tables: list[int]  # indices of the kept block tables
    choices: list[tuple[int, ...]]
    scored: dict[int, int]  # the prompt's length, for each row that needs prompt logprobs
    grown: list[ListDelta]
    num_extends: int
    copies: list[tuple[int, int]]
    shallow: bool
    states: list[RowState]  # by row, if the model has any
    adapters: dict[int, int]  # This and the next are by row, for the rows that have any.
    images: dict[int, list[Image]]
    drafter_pass: int
    paging: PagedStep | None


class FollowerGroup:
    """The leader's side. Each follower has a connection for each of `_CHANNELS`."""

    def __init__(self, incarnation: str, ranks: int, secret: str) -> None:
        self.meeting = f"/proc/{os.getpid()}/fd/{os.memfd_create('meeting')}"  # a nameless file
        self._closed = threading.Event()
        ends: dict[tuple[int, str], Connection] = {}
        count = len(_CHANNELS) * (ranks - 1)
        with Listener(f"\0{incarnation}", backlog=count, authkey=secret.encode()) as listener:
            for _ in range(count):
                connection = listener.accept()
                ends[connection.recv()] = connection
        self.steps, self.planes, self._swaps, self.adapters = (
            [ends[rank, channel] for rank in range(1, ranks)] for channel in _CHANNELS
        )
        for follower in self.steps:
            follower.send(self.meeting)

    def copy_blocks(self, own: CopyBlocks, job: SwapJob) -> set[int]:
        """Every rank copies its own heads of each block. A move fails if it fails on any rank."""
        try:
            for follower in self._swaps:
                follower.send(job)
            return own(job).union(*(follower.recv() for follower in self._swaps))
        except (EOFError, OSError) as error:
            raise EngineLostError("a rank has ended") from error

    def watch(self, timeout: float) -> None:
        """Raise when a follower dies or freezes. It counts sleeps, so its own pause is harmless."""
        missed = dict.fromkeys(self.steps, 0)
        while not self._closed.wait(BEAT_SECONDS):
            for rank, follower in enumerate(self.steps, 1):
                missed[follower] += 1
                try:
                    while follower.poll():
                        missed[follower] = follower.recv()
                except (EOFError, OSError):
                    raise EngineLostError(f"rank {rank} has ended") from None
                if missed[follower] * BEAT_SECONDS > timeout:
                    raise EngineLostError(f"rank {rank} is silent")

    def stop_watching(self) -> None:
        self._closed.set()

    def close(self) -> None:
        for connection in (*self.steps, *self.planes, *self._swaps, *self.adapters):
            connection.close()


class _AwaitedDraw:
    """A step whose draws are deferred, while the followers wait for them in a drafter's layers."""

    def __init__(self, launched: LaunchedStep) -> None:
        self._launched = launched
        self._result: StepResult | None = None

    def result(self) -> StepResult:
        with _in_step():
            self._result = self._result or self._launched.result()
        return self._result


class TensorParallelEngine:
    """A step's last all-reduce follows all its KV writes, so its result covers every rank."""

    def __init__(self, own: Engine, followers: FollowerGroup) -> None:
        self._own, self._followers = own, followers
        self.pool, self.states, self.format = own.pool, own.states, own.format
        self.kv_heads, self.state_heads = own.kv_heads, own.state_heads
        self.limits, self.max_context = own.limits, own.max_context
        self.self_check, self.expert_load = own.self_check, own.expert_load
        self.drafter, self.paging = own.drafter, own.paging
        # A drafter knows a batch's tables by identity, so they must outlast a step that it skips.
        self._tables = ListTracker(2 * own.limits.max_batch_size)
        self._awaited: _AwaitedDraw | None = None

    def launch(self, step: Step) -> LaunchedStep:
        if self._awaited:  # No follower reads its socket until then.
            self._awaited.result()
        with _in_step():
            message = msgpack.encode(self._for_followers(step))
            for follower in self._followers.steps:
                follower.send_bytes(message)
            launched = self._own.launch(step)
        self._awaited = _AwaitedDraw(launched) if step.defers_draws and self.drafter else None
        return self._awaited or launched

    def load_adapter(self, adapter: Adapter, evicted: int | None = None) -> None:
        for follower in self._followers.adapters:
            follower.send((adapter, evicted))
        errors = [_try_loading(self._own, adapter, evicted)]
        errors += [follower.recv() for follower in self._followers.adapters]
        if error := next(filter(None, errors), None):
            raise SettingsError(error)

    def _for_followers(self, step: Step) -> _FollowerStep:
        rows = step.rows
        indices, grown = self._tables.follow([row.blocks for row in rows])
        return _FollowerStep(
            [row.start for row in rows],
            [row.stop for row in rows],
            indices,
            [row.choices for row in rows],
            {index: row.prompt_length for index, row in enumerate(rows) if row.scored},
            grown,
            step.num_extends,
            step.copies,
            step.shallow,
            [row.state for row in rows if row.state],
            {index: row.adapter for index, row in enumerate(rows) if row.adapter},
            {index: list(row.images) for index, row in enumerate(rows) if row.images},
            step.drafter_pass,
            step.paging,
        )


class FollowerRank:
    def __init__(self, incarnation: str, rank: int, secret: str) -> None:
        self._steps, self._plane, self._swap, self._adapters = (
            _connect(incarnation, secret, (rank, channel)) for channel in _CHANNELS
        )
        self.meeting: str = self._steps.recv()

    def serve(self, engine: Engine, agent: NixlAgent, settings: WorkerSettings) -> None:
        """Run until the leader has gone, or until something fails here."""
        threads = futures.ThreadPoolExecutor(len(_CHANNELS), "follower")
        parts = [
            threads.submit(self._step, engine),
            threads.submit(serve_follower, agent, self._plane),
            threads.submit(self._load_adapters, engine),
        ]
        if any(swap_sizes(settings, engine.format)):
            parts.append(threads.submit(self._copy_blocks, RankSwap(engine, settings).copy))
        threads.shutdown(wait=False)
        with contextlib.suppress(EOFError, ConnectionError):
            while not (ended := futures.wait(parts, BEAT_SECONDS, futures.FIRST_COMPLETED).done):
                self._steps.send(0)  # The leader resets its count of missed heartbeats to this.
            ended.pop().result()

    def _step(self, engine: Engine) -> None:
        tokens = [0] * engine.max_context
        tables: dict[int, list[int]] = {}
        while True:
            step = msgpack.decode(self._steps.recv_bytes(), type=_FollowerStep)
            for index, start, blocks in step.grown:
                if start:
                    tables[index] += blocks
                else:
                    tables[index] = blocks
            columns = zip(step.starts, step.stops, step.tables, step.choices, strict=True)
            rows = [
                Row(tokens, start, stop, tables[index], 0, _UNSAMPLED, choices)
                for start, stop, index, choices in columns
            ]
            for index, prompt_length in step.scored.items():
                rows[index].scored, rows[index].prompt_length = True, prompt_length
            for row, state in zip(rows, step.states, strict=False):
                row.state = state
            for index, adapter in step.adapters.items():
                rows[index].adapter = adapter
            for index, images in step.images.items():
                rows[index].images = images
            common = rows, step.num_extends, step.copies, step.shallow
            engine.launch(Step(*common, drafter_pass=step.drafter_pass, paging=step.paging))

    def _copy_blocks(self, copy: CopyBlocks) -> None:
        while True:
            self._swap.send(copy(self._swap.recv()))

    def _load_adapters(self, engine: Engine) -> None:
        while True:
            self._adapters.send(_try_loading(engine, *self._adapters.recv()))


@contextlib.contextmanager
def _in_step() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise EngineLostError(f"the ranks are out of step: {error!r}") from error


def _try_loading(engine: Engine, adapter: Adapter, evicted: int | None) -> str | None:
    try:
        engine.load_adapter(adapter, evicted)
    except Exception as error:
        return str(error)
    return None


def _connect(incarnation: str, secret: str, name: tuple[int, str]) -> Connection:
    while True:
        with contextlib.suppress(ConnectionRefusedError):  # The leader is still starting.
            connection = Client(f"\0{incarnation}", authkey=secret.encode())
            connection.send(name)
            return connection
        time.sleep(0.05)
