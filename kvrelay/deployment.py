"""Starting a cluster's actors, keeping them running, and taking them down."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil
import ray
from ray.exceptions import RayError

from kvrelay.actors import Post
from kvrelay.config import join_host
from kvrelay.keepers import ROUND_SECONDS, RouterKeeper, WorkerKeeper
from kvrelay.private_ray import private_ray
from kvrelay.processes import get, is_done
from kvrelay.seats import seat_for
from model_engine.checkpoint import locate
from model_engine.config import ModelConfig
from relay_protocol.errors import UnavailableError
from relay_protocol.settings import Settings
from relay_protocol.views import ClusterView, Role

log = logging.getLogger(__name__)

Progress = Callable[[str], None]
_CLOSE_TIMEOUT_S = 5


@contextlib.contextmanager
def deploy(settings: Settings, progress: Progress = log.info) -> Iterator["Deployment"]:
    """A cluster on a private Ray, ready to serve. One at a time in a process."""
    progress(f"Finding {settings.model}")
    weights = settings.engine == "torch" and settings.load_format == "safetensors"
    model = locate(settings.model, weights).resolve()
    ModelConfig.load(model).context(settings)  # refuse a model before anything is started
    progress("Starting Ray")
    with private_ray():
        deployment = Deployment(settings, model)
        try:
            deployment.wait_until_ready(progress)
            yield deployment
        finally:
            deployment.close()


class Deployment:
    def __init__(self, settings: Settings, model: Path) -> None:
        resources = ray.cluster_resources()
        cores = min(int(resources.get("CPU", 1)), psutil.cpu_count(logical=False) or 1)
        seat = seat_for(settings, cores, int(resources.get("GPU", 0)))
        self.settings = settings
        self.router = RouterKeeper(settings, model)
        counts: dict[Role, int] = {"prefill": settings.prefill, "decode": settings.decode}
        posts = [
            Post(f"{role}-{index}", role, model, settings, seat)
            for role, count in counts.items()
            for index in range(count)
        ]
        self.workers = {post.name: WorkerKeeper(post, self.router) for post in posts}
        self._closing = threading.Event()
        self._supervisor = ThreadPoolExecutor(1, "supervisor")
        self._supervising: Future[None] = Future()

    @property
    def http_url(self) -> str:
        scheme = "https" if self.settings.tls_cert else "http"
        return f"{scheme}://{join_host(self.settings.host, self.router.ports.http)}"

    @property
    def grpc_address(self) -> str:
        return join_host(self.settings.host, self.router.ports.grpc)

    def view(self) -> ClusterView:
        view: ClusterView = get(self.router.process.actor.cluster.remote())
        return view

    def wait_until_ready(self, progress: Progress) -> None:
        """Until now any failure is raised. From now on, what fails is replaced."""
        progress("Starting the router and the workers")
        self.router.settle()
        joined: set[str] = set()
        while True:
            view = self.view()
            for worker in view.workers:
                if worker.id not in joined:
                    joined.add(worker.id)
                    progress(f"{worker.id} has joined, on {worker.device}")
            if view.ready and all(worker.blocks.total for worker in view.workers):
                break
            for keeper in self.workers.values():
                if is_done(keeper.serving):
                    get(keeper.serving)
                    raise UnavailableError(f"{keeper.name} stopped while starting")
            time.sleep(0.1)
        self._supervising = self._supervisor.submit(self._supervise)

    def wait(self) -> None:
        """Until the cluster has been drained."""
        self._supervising.result()

    def drain(self) -> None:
        self.router.draining = True

    def close(self) -> None:
        self._closing.set()
        self._supervisor.shutdown()
        with contextlib.suppress(RayError):
            ray.get(self.router.process.actor.close.remote(), timeout=_CLOSE_TIMEOUT_S)

    def _supervise(self) -> None:
        router = self.router
        while not self._closing.wait(ROUND_SECONDS):
            for keeper in (router, *self.workers.values()):
                keeper.tend()
            if router.pulse.drained if router.pulse else router.draining and not router.is_up:
                return
