"""Being a driver of Ray, whether a private one or a cluster that runs already."""

import contextlib
import logging
import socket
from collections.abc import Iterator
from unittest.mock import patch

import ray
from ray._private import ray_constants, ray_logging, utils

from relay_protocol.errors import SettingsError

_CONNECT_TIMEOUT_S = 5


@contextlib.contextmanager
def plain_driver() -> Iterator[None]:
    with (
        # What a signal means is the caller's choice, and SIGTERM is no crash.
        patch.object(utils, "set_sigterm_handler"),
        patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        # Actors' log lines arrive as written: not prefixed, nor dropped for being alike.
        patch.object(ray_constants, "RAY_DISABLE_WORKER_LOG_PREFIX", True),
        patch.object(ray_logging, "RAY_DEDUP_LOGS", False),
    ):
        yield


@contextlib.contextmanager
def joined_ray(address: str) -> Iterator[None]:
    """From one of its machines. Our actors end with this process."""
    with plain_driver():
        try:
            if address != "auto":  # Ray itself would go on trying for minutes
                host, _, port = address.rpartition(":")
                socket.create_connection((host, int(port)), _CONNECT_TIMEOUT_S).close()
            ray.init(address, logging_level=logging.ERROR)
        except (OSError, RuntimeError, ray.exceptions.RayError) as error:
            raise SettingsError(f"cannot join Ray at --address {address}: {error}") from None
        try:
            yield
        finally:
            ray.shutdown()
