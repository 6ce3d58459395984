"""The thread that copies blocks to and from the swap, while the step loop goes on."""

import math
import queue
import time
from collections.abc import Callable

from kv_cache.swap import SwapDone, SwapJob

CopyBlocks = Callable[[SwapJob], set[int]]  # It makes the moves in order, and returns failures.


class SwapThread:
    def __init__(self, copy: CopyBlocks, emit: Callable[[SwapDone], None]) -> None:
        self._copy, self._emit = copy, emit
        self._queue: queue.Queue[SwapJob | None] = queue.Queue()
        self.submit = self._queue.put
        self.busy_since = math.inf

    def close(self) -> None:
        self._queue.put(None)

    def run(self) -> None:
        while (job := self._queue.get()) is not None:
            self.busy_since = time.monotonic()
            self._emit(SwapDone(self._copy(job), job.pool))
            self.busy_since = math.inf
