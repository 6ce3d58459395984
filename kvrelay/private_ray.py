"""A Ray instance of our own, which speaks only over loopback and leaves nothing behind."""

import contextlib
import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants
from ray._private.node import Node

from kvrelay.ray_client import plain_driver

_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray trades 127.0.0.1 for the host's address
    "RAY_USAGE_STATS_ENABLED": "0",
    # Its own token, so that none is read from the user's home or left there.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_worker_niceness": "0",  # at Ray's own 15, any busy neighbour starves the actors
    "GRPC_VERBOSITY": os.environ.get("GRPC_VERBOSITY", "ERROR"),  # closing a link is no news
    "UCX_NET_DEVICES": "lo",  # UCX's listener is unauthenticated, and writes where it is told
}
_OBJECT_STORE_BYTES = 80 * 2**20  # about the least that Ray takes; nothing of ours goes there


@contextlib.contextmanager
def private_ray() -> Iterator[None]:
    me = psutil.Process()
    others = set(me.children())
    with (
        # A short path, as Ray puts Unix sockets under it.
        tempfile.TemporaryDirectory(
            prefix="kvrelay-", dir=os.environ.get("RAY_TMPDIR", "/tmp"), ignore_cleanup_errors=True
        ) as folder,
        patch.dict(os.environ, _ENVIRONMENT),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # read when Ray was imported
        # Even with no dashboard and no usage reports, this process would ask the cloud
        # providers' metadata addresses where it runs. No setting turns that off.
        patch.object(Node, "start_api_server"),
        patch.object(Node, "start_monitor"),  # the autoscaler
        plain_driver(),
    ):
        try:
            try:
                ray.init(
                    address="local",
                    include_dashboard=False,
                    resources={"TPU": 0},  # looking for TPUs asks a metadata address too
                    object_store_memory=_OBJECT_STORE_BYTES,
                    logging_level=logging.ERROR,
                    _temp_dir=folder,
                )
            finally:
                daemons = set(me.children()) - others
            yield
        finally:
            _stop(daemons)


def _stop(daemons: set[psutil.Process]) -> None:
    """Ray's shutdown returns before its workers have gone, and misses a start cut short."""
    ours = set(daemons)
    for daemon in daemons:
        with contextlib.suppress(psutil.NoSuchProcess):
            ours.update(daemon.children(recursive=True))
    try:
        ray.shutdown()
    finally:
        for process in ours:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(list(ours), timeout=2)
