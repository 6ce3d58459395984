"""The thread that drives a worker's core with a real engine."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from model_engine.step import Engine, EngineLostError, LaunchedStep, Step
from worker_runtime.core import POLL_SECONDS, Inbound, WorkerActions, WorkerCore, is_urgent
from worker_runtime.peer_ranks import PeerRanks

log = logging.getLogger(__name__)


class StepLoop:
    """With `overlap`, step n + 1 is scheduled and launched before step n's tokens are read.

    Messages wait for the end of a step, unless one is urgent. The thread that submits an urgent
    message hands the whole inbox to the core itself, while the engine computes.
    """

    def __init__(
        self, core: WorkerCore, engine: Engine, overlap: bool, lockstep: PeerRanks | None = None
    ) -> None:
        """`lockstep` has the other ranks that must enter each step."""
        self.core, self.engine, self._lockstep = core, engine, lockstep
        self._steps_ahead = int(overlap)
        self._launched: deque[LaunchedStep] = deque()
        self._inbox: deque[tuple[Inbound, float]] = deque()  # each with when it came
        self._woken = threading.Event()
        self._closed = False
        self._core_lock = threading.Lock()  # The loop does not hold it while a step runs.
        self._flush: Callable[[], None] = lambda: None  # a no-op until `run` replaces it
        self.last_turn = time.monotonic()  # The loop turns even when it is idle.

    def submit(self, message: Inbound) -> None:
        """Any thread may call this."""
        self._inbox.append((message, time.monotonic()))
        if is_urgent(message):
            with self._core_lock:
                self._read_inbox()
                self._flush()
        self._woken.set()

    def close(self) -> None:
        self._closed = True
        self._woken.set()

    def run(self, execute: Callable[[WorkerActions], None]) -> None:
        self._flush = lambda: execute(self.core.take_actions())
        while not self._closed:
            step = self._schedule()
            if self._lockstep:
                step = self._join_peers(step, self._lockstep)
            is_idle = step is None and not self._launched
            if step is not None:
                self._launch(step)
            if len(self._launched) > (self._steps_ahead if step else 0):
                self._read_oldest()
            with self._core_lock:
                self._flush()
            if is_idle:
                self._woken.wait(POLL_SECONDS)
                self._woken.clear()

    def _schedule(self) -> Step | None:
        """The lock is held during drafting, so that no message frees a block which a draft uses."""
        with self._core_lock:
            self._read_inbox()
            self.last_turn = time.monotonic()
            for action in self.core.schedule(self.last_turn):
                if isinstance(action, Step):
                    if self.core.has_urgent_actions:
                        self._flush()
                    return action
                started = time.monotonic()
                action.drafts = action.proposer.propose_while(action.widths, action.choose_longer)
                action.seconds = time.monotonic() - started
        return None

    def _join_peers(self, step: Step | None, peers: PeerRanks) -> Step | None:
        """A rank with a step in flight reads that first, as it may then have rows of its own."""
        if step is None:
            if self._launched or not peers.are_stepping:
                return None
            with self._core_lock:
                step = self.core.schedule_empty(time.monotonic())
        if (others := peers.join_step(self.core.in_flight[-1].work)) is None:
            self.close()
            return None
        with self._core_lock:
            self.core.record_peer_work(others)
        return step

    def _read_inbox(self) -> None:
        # This reads only what is already here, so that a flood of commands cannot hold steps up.
        for _ in range(len(self._inbox)):
            message, arrived = self._inbox.popleft()
            self.core.handle(message, time.monotonic(), arrived)

    def _launch(self, step: Step) -> None:
        try:
            self._launched.append(self.engine.launch(step))
        except Exception as error:
            while self._launched:  # Steps must end in order.
                self._read_oldest()
            self._fail(error)

    def _read_oldest(self) -> None:
        try:
            result = self._launched.popleft().result()
        except Exception as error:
            self._fail(error)
        else:
            with self._core_lock:
                self.core.update_from_output(result, time.monotonic())

    def _fail(self, error: Exception) -> None:
        if isinstance(error, EngineLostError):
            raise error
        if self._lockstep:  # The other ranks may be waiting in the middle of the step.
            raise EngineLostError(f"the ranks are out of step: {error!r}") from error
        log.error("a step failed", exc_info=error)
        # A CUDA fault is permanent, so this read raises it again, and the worker ends.
        self.engine.pool.view(-1)[:1].cpu()
        with self._core_lock:
            self.core.fail_step(f"a step failed on {self.core.hello.worker}: {error!r}")
