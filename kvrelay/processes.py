"""A Ray actor together with the process that it runs in."""

import contextlib
from typing import Any

import psutil
import ray
from ray.exceptions import RayError, RayTaskError

from relay_protocol.errors import KvRelayError, UnavailableError


class ActorProcess:
    """Ray calls an actor dead when it stops answering. Only the process's end proves that."""

    def __init__(self, kind: type, *args: object, **options: float) -> None:
        """It claims no cores from Ray: workers that share a machine split them by thread count."""
        remote: Any = ray.remote(kind)
        self.actor = remote.options(num_cpus=0, **options).remote(*args)
        self.pid = self.actor.pid.remote()
        self._process: psutil.Process | None = None

    def find(self) -> None:
        """Call this often. It pins the process down before its pid could pass to another."""
        if self._process is None and self.pid is not None and is_done(self.pid):
            with contextlib.suppress(KvRelayError, psutil.NoSuchProcess):
                self._process = psutil.Process(get(self.pid))
            self.pid = None

    def kill(self) -> None:
        self.find()
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process is not None:
                self._process.kill()
        ray.kill(self.actor)

    def has_ended(self) -> bool:
        """After `kill`. A zombie's other threads may still be running."""
        try:
            process = self._process
            return not (process and process.is_running()) or (
                process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
            )
        except psutil.NoSuchProcess:
            return True


def is_done(call: Any) -> bool:
    return bool(ray.wait([call], timeout=0)[0])


def get(call: Any) -> Any:
    """An actor's result, or its error without Ray's wrapping."""
    try:
        return ray.get(call)
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, KvRelayError):
            raise error.cause from None
        raise UnavailableError(str(error)) from None
