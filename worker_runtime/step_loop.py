"""The thread that drives a worker's core with a real engine."""

import contextlib
import logging
import queue
import time
from collections import deque
from collections.abc import Callable

from kv_transfer.writes import PlaneNews, PlaneOrder
from model_engine.step import Engine, EngineLostError, Launched, Step
from relay_protocol.messages import Command, Report
from worker_runtime.core import WorkerCore
from worker_runtime.inbound import ROUND_SECONDS

log = logging.getLogger(__name__)


class StepLoop:
    """With `overlap`, step n + 1 is planned and launched before step n's tokens are read."""

    def __init__(self, core: WorkerCore, engine: Engine, overlap: bool) -> None:
        self.core = core
        self.engine = engine
        self._ahead = int(overlap)
        self._launched: deque[Launched] = deque()
        self._inbox: queue.Queue[list[Command] | PlaneNews | None] = queue.Queue()
        self.turned = time.monotonic()  # when it last came round, as it does even when idle

    def tell(self, message: list[Command] | PlaneNews) -> None:
        """From any thread."""
        self._inbox.put(message)

    def close(self) -> None:
        self._inbox.put(None)

    def run(self, report: Callable[[Report], None], order: Callable[[PlaneOrder], None]) -> None:
        def act() -> None:
            for plane_order in self.core.take_plane_orders():
                order(plane_order)
            if news := self.core.take_report():
                report(news)

        idle = False
        while self._read_inbox(wait=idle):
            self.turned = time.monotonic()
            step = self.core.plan(self.turned)
            idle = step is None and not self._launched
            if step is not None:
                if self.core.state.events or self.core.state.plane_orders:
                    act()  # a manifest or a stop should not wait out a step
                self._launch(step)
            if len(self._launched) > (self._ahead if step else 0):
                self._read_oldest()
            act()

    def _read_inbox(self, wait: bool) -> bool:
        # Only what is already here, so that a flood of commands cannot hold steps up.
        with contextlib.suppress(queue.Empty):
            for _ in range(max(self._inbox.qsize(), wait)):
                message = self._inbox.get(timeout=ROUND_SECONDS)
                if message is None:
                    return False
                self.core.take(message, time.monotonic())
        return True

    def _launch(self, step: Step) -> None:
        try:
            self._launched.append(self.engine.launch(step))
        except Exception as error:
            while self._launched:  # steps end in order, and none may feed on the failed one
                self._read_oldest()
            self._fail(error)

    def _read_oldest(self) -> None:
        try:
            result = self._launched.popleft().result()
        except Exception as error:
            self._fail(error)
        else:
            self.core.absorb(result, time.monotonic())

    def _fail(self, error: Exception) -> None:
        if isinstance(error, EngineLostError):
            raise error
        log.error("a step failed", exc_info=error)
        # A CUDA fault is for good, and is raised again here: the worker ends, and its rows move.
        self.engine.pool.view(-1)[:1].cpu()
        self.core.fail(f"a step failed on {self.core.state.hello.worker}: {error!r}")
