"""Kills and freezes a real cluster's workers under load, and checks what its clients got."""

import asyncio
import contextlib
import os
import random
import signal
import time
from collections.abc import Callable, Iterator
from typing import Literal

from msgspec import Struct

from load_test.chaos.recording_client import RecordingClient
from relay_protocol.errors import KvRelayError, SettingsError
from relay_protocol.views import ClusterView, WorkerView
from worker_runtime.marks import is_marked

FaultKind = Literal["kill", "freeze", "pause"]

_KINDS: tuple[FaultKind, ...] = ("kill", "freeze", "kill", "pause")
_PAUSE_S = 1.0, 8.0  # Only the longer pauses make the cluster give the worker up.
_BETWEEN_FAULTS_S = 0.5, 2.0  # counted from the recovery
_MAX_RECOVERY_S = 600.0
_MAX_CLEANUP_S = 30.0


class InjectedFault(Struct, frozen=True):
    at: float  # seconds into the run
    worker: str
    kind: FaultKind  # A kill is SIGKILL, a freeze is SIGSTOP, and a pause is SIGSTOP and SIGCONT.
    requests: int  # the requests that were on the worker just before the fault
    recovered_in: float  # seconds until every worker was ready again
    longest_gap: float  # the longest wait for a token during the recovery, in seconds


class ChaosReport(Struct, frozen=True):
    faults: list[InjectedFault]
    migrations: int
    compared: int  # Outputs are not compared where batching may change their rounding.
    wrong: int  # the compared outputs that differ from a run without faults
    clean: bool  # whether the cluster was left with no block, transfer or booking in use

    def describe(self, failed: int) -> Iterator[str]:
        yield (
            f"Through {len(self.faults)} faults and {self.migrations:,} migrations, {failed:,}"
            f" requests failed, and the cluster was {'' if self.clean else 'not '}left clean."
        )
        if self.compared:
            yield f"Of {self.compared:,} answers, {self.wrong:,} differ from one without faults."
        else:
            yield "No answers were compared: that needs --deterministic, or --dtype float32."
        for kind in dict.fromkeys(_KINDS):
            if faults := [fault for fault in self.faults if fault.kind == kind]:
                yield (
                    f"After a {kind} ({len(faults)}), streams paused for at most"
                    f" {max(fault.longest_gap for fault in faults):.1f} s, and all workers were"
                    f" ready within {max(fault.recovered_in for fault in faults):.1f} s."
                )


class FaultInjector:
    """Injects one fault at a time, each after the cluster has recovered from the last."""

    def __init__(self, client: RecordingClient, seed: int) -> None:
        self._client = client
        self._random = random.Random(seed)
        self.faults: list[InjectedFault] = []

    async def prepare(self) -> None:
        self._client.clear_recordings()  # So far, it has only recorded probes.
        for worker in (await self._wait_until_ready()).workers:
            self._client.is_greedy |= not worker.capabilities.exact_resume
            if not is_marked(worker.pid, worker.incarnation):
                raise SettingsError(
                    f"--chaos cannot signal {worker.id}: run it on the cluster's own machine,"
                    " as the user who started it"
                )

    async def inject(self, count: int) -> None:
        began, pending = time.monotonic(), list[tuple[str, FaultKind]]()
        for _ in range(count):
            await asyncio.sleep(self._random.uniform(*_BETWEEN_FAULTS_S))
            workers = (await self._wait_until_ready()).workers
            pending = pending or self._shuffled_faults(workers)
            role, kind = pending.pop()
            candidates = [worker for worker in workers if worker.role == role]
            victim = max(candidates, key=lambda each: (each.requests > 0, self._random.random()))
            start = time.monotonic()
            await self._apply(victim, kind)
            await self._wait_until_ready(without=None if kind == "pause" else victim.incarnation)
            took, gap = time.monotonic() - start, self._client.longest_gap(since=start)
            fault = InjectedFault(start - began, victim.id, kind, victim.requests, took, gap)
            self.faults.append(fault)

    async def report(self, progress: Callable[[str], None]) -> ChaosReport:
        """Check the cluster and the recorded outputs. The load must have stopped."""
        view = await self._wait_for(lambda view: view.clean, _MAX_CLEANUP_S)
        exact = view.deterministic or view.dtype not in ("bfloat16", "float16", "fp8", "int8")
        compared, wrong = await self._client.replay(progress) if exact else (0, 0)
        return ChaosReport(self.faults, self._client.migrations, compared, wrong, view.clean)

    def _shuffled_faults(self, workers: list[WorkerView]) -> list[tuple[str, FaultKind]]:
        """Every role gets every kind of fault before any pair repeats."""
        pending = [(str(r), kind) for r in sorted({w.role for w in workers}) for kind in _KINDS]
        return self._random.sample(pending, len(pending))

    async def _apply(self, victim: WorkerView, kind: FaultKind) -> None:
        _signal(victim, signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
        if kind == "pause":
            try:
                await asyncio.sleep(self._random.uniform(*_PAUSE_S))
            finally:
                _signal(victim, signal.SIGCONT)

    async def _wait_until_ready(self, without: str | None = None) -> ClusterView:
        def all_ready(view: ClusterView) -> bool:
            return all(w.state == "ready" and w.incarnation != without for w in view.workers)

        if not all_ready(view := await self._wait_for(all_ready, _MAX_RECOVERY_S)):
            raise KvRelayError(f"the cluster's workers were not all ready in {_MAX_RECOVERY_S:g} s")
        return view

    async def _wait_for(self, done: Callable[[ClusterView], bool], timeout: float) -> ClusterView:
        deadline = time.monotonic() + timeout
        while not done(view := await self._client.cluster()) and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
        return view


def _signal(worker: WorkerView, number: int) -> None:
    if is_marked(worker.pid, worker.incarnation):
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker.pid, number)
