"""Runs the checks, and keeps the record of which path each part of an engine takes."""

import logging
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

import torch

from model_engine.plan import Plan
from model_engine.self_check.compare import MismatchError
from relay_protocol.errors import SettingsError
from relay_protocol.views import SelfCheck

log = logging.getLogger(__name__)

T = TypeVar("T")
PLAIN = "torch"


class Checker:
    """All ranks of a worker make the same calls, and a path fails for all if it fails on one."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._paths: dict[str, str] = {}
        self._fallbacks: list[str] = []
        self._failed: set[tuple[str, str]] = set()
        self._seconds = 0.0

    def report(self) -> SelfCheck:
        return SelfCheck(dict(self._paths), list(self._fallbacks), self._seconds)

    def choose(
        self, part: str, fast: Mapping[str, T], plain: T, check: Callable[[Plan, T], None]
    ) -> T:
        """The first of the `fast` implementations to pass `check`, or else the `plain` one."""
        for path, candidate in fast.items():
            if self.passes(part, path, partial(check, self._plan, candidate)):
                return candidate
        self.use(part, PLAIN)
        return plain

    def passes(self, part: str, path: str, check: Callable[[], None]) -> bool:
        """If `check` returns, the part takes this path. One that has failed is not retried."""
        if (part, path) in self._failed:
            return False
        fault = self._run(check)
        if fault and not self._is_device_alive():
            raise SettingsError(f"{_failure(part, path, fault)}, and left the device unusable")
        if self._plan.ranks.least(int(fault is None)):
            self.use(part, path)
            return True
        self._failed.add((part, path))
        self.fall_back(_failure(part, path, fault or "it was wrong on another rank"))
        return False

    def require(self, part: str, path: str, check: Callable[[], None]) -> None:
        """Check a part that has no other path. The worker does not start if it fails."""
        if fault := self._run(check):
            raise SettingsError(_failure(part, path, fault))
        self.use(part, path)

    def use(self, part: str, path: str) -> None:
        self._paths[part] = path

    def fall_back(self, reason: str) -> None:
        self._fallbacks.append(reason)
        log.warning("Falling back to a slower path: %s", reason)

    def _run(self, check: Callable[[], None]) -> str | None:
        """What went wrong, if anything did."""
        began = time.monotonic()
        try:
            check()
        except torch.OutOfMemoryError:
            raise
        except MismatchError as error:
            return str(error)
        except Exception as error:  # Compilers, drivers and libraries each raise their own kinds.
            first_line = str(error).strip().partition("\n")[0]
            return f"it raised {type(error).__name__}: {first_line}"
        finally:
            self._seconds += time.monotonic() - began
        return None

    def _is_device_alive(self) -> bool:
        """After some errors, such as an illegal address, CUDA fails every later call."""
        try:
            return bool(torch.ones(1, device=self._plan.device))
        except RuntimeError:
            return False


def _failure(part: str, path: str, fault: str) -> str:
    return f"{part} ({path}) failed the self-check: {fault}"
