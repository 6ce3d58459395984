"""An event loop in a thread of its own, which other threads can call and watch."""

import asyncio
import gc
import sys
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from types import FrameType
from typing import TypeVar

import uvloop

T = TypeVar("T")


class LoopThread:
    def __init__(self, name: str) -> None:
        self._loop = uvloop.new_event_loop()
        self._base: FrameType | None = None  # the frame from which the loop makes its calls
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[object, object, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def running_callback(self) -> FrameType | None:
        """The outermost frame of what the loop is running, or None between callbacks.

        While it is held, no other callback can have the same frame. So two different results
        prove that the loop has moved on, however much is still queued.
        """
        frame = _frame_of(self._thread)
        while frame is not None and frame.f_back is not self._base:
            frame = frame.f_back
        return frame

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _run(self) -> None:
        self._base = sys._getframe()
        self._loop.run_forever()


def _frame_of(thread: threading.Thread) -> FrameType | None:
    """On Python 3.11, a garbage collection inside `_current_frames` can deadlock."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames().get(thread.ident or 0)
    finally:
        if collecting:
            gc.enable()
