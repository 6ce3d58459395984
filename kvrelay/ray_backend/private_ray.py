"""A Ray instance of our own, which speaks only over loopback and leaves nothing behind."""

import contextlib
import fcntl
import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import ray
from ray._private import ray_constants, services
from ray._private.node import Node

from kvrelay.ray_backend import driver
from kvrelay.ray_backend.driver import OnLoss, do_nothing, override
from worker_runtime.reaper import Reaper

_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray's node address at 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    # This Ray gets its own token, so that none is read from the user's home or left there.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_worker_niceness": "0",  # at Ray's own 15, any busy neighbour starves the actors
    "GRPC_VERBOSITY": os.environ.get("GRPC_VERBOSITY", "ERROR"),  # hides notes on closed links
    "UCX_NET_DEVICES": "lo",  # UCX's listener is unauthenticated, and writes where it is told
}
_OBJECT_STORE_BYTES = 80 * 2**20  # about Ray's minimum, as kvrelay stores nothing there
_FOLDER_PREFIX = "kvrelay-"
_LOCK_FILE = "owner.lock"


@contextlib.contextmanager
def private_ray(on_loss: OnLoss) -> Iterator[None]:
    """Start Ray. If one of its daemons dies, call `on_loss` and exit this process with 1."""
    with (
        # The path must be short, because Ray puts Unix sockets under it.
        scratch_folder(Path(os.environ.get("RAY_TMPDIR", "/tmp"))) as folder,
        # Ray's own shutdown returns before all of its processes have gone.
        contextlib.closing(Reaper(folder)) as daemons,
        override(services, "ConsolePopen", daemons.start),
        _environment(_ENVIRONMENT),
        override(ray_constants, "ENABLE_RAY_CLUSTER", False),  # Ray read its variable on import.
        # Even with no dashboard and no usage reports, Ray's API server would ask the cloud
        # providers' metadata addresses where it runs. No setting turns that off.
        override(Node, "start_api_server", do_nothing),
        override(Node, "start_monitor", do_nothing),  # the autoscaler
        driver.driver_overrides(),
    ):

        def report_and_clean_up(cause: str) -> None:
            on_loss(cause)
            daemons.close()

        try:
            ray.init(
                address="local",
                job_config=driver.job_config(),
                include_dashboard=False,
                resources={"TPU": 0},  # looking for TPUs asks a metadata address too
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
                _temp_dir=str(folder),
            )
            with driver.exit_if_ray_dies(report_and_clean_up):
                yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    """Set environment variables. Afterwards, undo those and any that Ray has set."""
    original = dict(os.environ)
    os.environ.update(changes)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(original)


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A temporary folder, with a file in it that stays locked while this process uses it."""
    _remove_abandoned_folders(parent)
    with tempfile.TemporaryDirectory(
        prefix=_FOLDER_PREFIX, dir=parent, ignore_cleanup_errors=True
    ) as name:
        # The file gets its name only once it is locked, so no other cluster finds it unlocked.
        new_file = Path(name, f"{_LOCK_FILE}.new")
        with new_file.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            new_file.rename(Path(name, _LOCK_FILE))
            yield Path(name)


def _remove_abandoned_folders(parent: Path) -> None:
    """A folder with no lock file is left alone: nothing shows that it is ours, or unused."""
    for folder in parent.glob(f"{_FOLDER_PREFIX}*"):
        with contextlib.suppress(OSError):
            if folder.lstat().st_uid == os.getuid():
                with (folder / _LOCK_FILE).open("r+") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
