"""Starting a cluster's actors, watching them, and taking them down."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import psutil
import ray
from ray.exceptions import RayError, RayTaskError

from kvrelay.actors import RouterActor, WorkerActor
from kvrelay.config import join_host
from kvrelay.private_ray import private_ray
from kvrelay.seats import seat_for
from model_engine.checkpoint import locate
from model_engine.config import ModelConfig
from relay_protocol.errors import KvRelayError, UnavailableError
from relay_protocol.logs import fields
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
        self.router = _start_actor(RouterActor, settings)
        address = self.router.link_address.remote()
        self._ports = self.router.open.remote(model)
        gpus = 0 if seat.gpu is None else seat.gpu_share
        self.workers: dict[str, Any] = {}
        self._serving: dict[Any, str] = {}  # each worker's `serve` call
        counts: dict[Role, int] = {"prefill": settings.prefill, "decode": settings.decode}
        for role, count in counts.items():
            for name in (f"{role}-{index}" for index in range(count)):
                # `serve` takes one of the actor's threads for good.
                worker = _start_actor(WorkerActor, num_gpus=gpus, max_concurrency=2)
                self.workers[name] = worker
                self._serving[worker.serve.remote(name, role, model, settings, seat, address)] = (
                    name
                )

    @property
    def http_url(self) -> str:
        scheme = "https" if self.settings.tls_cert else "http"
        return f"{scheme}://{join_host(self.settings.host, _get(self._ports).http)}"

    @property
    def grpc_address(self) -> str:
        return join_host(self.settings.host, _get(self._ports).grpc)

    def view(self) -> ClusterView:
        view: ClusterView = _get(self.router.cluster.remote())
        return view

    def wait_until_ready(self, progress: Progress) -> None:
        progress("Starting the router and the workers")
        _get(self._ports)
        joined: set[str] = set()
        while True:
            view = self.view()
            for worker in view.workers:
                if worker.id not in joined:
                    joined.add(worker.id)
                    progress(f"{worker.id} has joined, on {worker.device}")
            if view.ready and all(worker.blocks.total for worker in view.workers):
                return
            for ended in ray.wait(list(self._serving), timeout=0)[0]:
                _get(ended)
                raise UnavailableError(f"{self._serving[ended]} stopped while starting")
            time.sleep(0.1)

    def supervise(self) -> NoReturn:
        """Report workers as they stop, until none is left that can decode."""
        while any(name.startswith("decode") for name in self._serving.values()):
            (ended,), _ = ray.wait(list(self._serving))
            name = self._serving.pop(ended)
            try:
                _get(ended)
                cause = "it lost the router"
            except KvRelayError as error:
                cause = str(error)
            log.error("%s stopped", name, extra=fields(cause=cause))
            ray.kill(self.workers.pop(name))
        raise UnavailableError("no decode worker is left")

    def close(self) -> None:
        with contextlib.suppress(RayError):
            ray.get(self.router.close.remote(), timeout=_CLOSE_TIMEOUT_S)


def _start_actor(kind: type, *args: object, **options: float) -> Any:
    """It claims no cores from Ray: workers that share a machine split them by thread count."""
    actor: Any = ray.remote(kind)
    return actor.options(num_cpus=0, **options).remote(*args)


def _get(result: Any) -> Any:
    """An actor's result, or its error without Ray's wrapping."""
    try:
        return ray.get(result)
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, KvRelayError):
            raise error.cause from None
        raise UnavailableError(str(error)) from None
