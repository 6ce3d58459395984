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
from msgspec import structs
from ray.exceptions import RayError

from kvrelay.actors import Source
from kvrelay.config import join_host
from kvrelay.keepers import ROUND_SECONDS, RouterKeeper, WorkerKeeper
from kvrelay.link_checks import require_no_tcp
from kvrelay.private_ray import private_ray
from kvrelay.processes import get
from kvrelay.ray_client import joined_ray
from kvrelay.seats import claim_of, room_for, seat_for
from kvrelay.signals import Terminated, ignore_ending, interrupt_once
from kvrelay.staff import Staff
from model_engine.config import ModelConfig
from relay_protocol.errors import SettingsError, UnavailableError
from relay_protocol.settings import Settings
from relay_protocol.views import ClusterView
from router.shape import Shape

log = logging.getLogger(__name__)

Progress = Callable[[str], None]
_CLOSE_TIMEOUT_S = 5
_PLACING_S = 20  # after which a worker that has no process is remarked on


@contextlib.contextmanager
def deploy(settings: Settings, progress: Progress = log.info) -> Iterator["Deployment"]:
    """A cluster that is ready to serve. One at a time in a process."""
    progress(f"Finding {settings.model}")
    model = Source(settings.model).find(settings)
    config = ModelConfig.load(model)  # refuse a model before anything is started
    config.context(settings)
    for role in ("prefill", "decode"):
        config.check_ranks(settings.ranks(role), f"--{role}-tp")
        if settings.engine == "simulated" and settings.ranks(role) > 1:
            raise SettingsError(f"--engine simulated has no ranks, so --{role}-tp must be 1")
    draft = _find_draft_model(settings, config) if settings.draft_model else None
    private = settings.address == "local"
    progress("Starting Ray" if private else "Joining Ray")
    with private_ray() if private else joined_ray(settings.address):
        deployment = Deployment(settings, model, draft)
        try:
            deployment.wait_until_ready(progress)
            yield deployment
        finally:
            deployment.close()


def _find_draft_model(settings: Settings, served: ModelConfig) -> Source:
    assert settings.draft_model is not None
    if settings.engine == "simulated":
        raise SettingsError("--engine simulated runs no model, so takes no --draft-model")
    folder = Source(settings.draft_model).find(settings)
    if (size := ModelConfig.load(folder).vocab_size) != served.vocab_size:
        raise SettingsError(
            f"--draft-model has a vocabulary of {size} tokens, and the model {served.vocab_size}:"
            " they must be the same"
        )
    return _source(settings.draft_model, folder, settings)


def _source(name: str, folder: Path, settings: Settings) -> Source:
    by_name = settings.address != "local" and not Path(name).expanduser().is_dir()
    return Source(name, folder.name) if by_name else Source(str(folder))


class Deployment:
    def __init__(self, settings: Settings, model: Path, draft: Source | None = None) -> None:
        resources = ray.cluster_resources()
        cores = min(int(resources.get("CPU", 1)), psutil.cpu_count(logical=False) or 1)
        gpus = int(resources.get("GPU", 0))
        seat = seat_for(settings, cores, gpus)
        fewest, most = settings.worker_bounds  # which go by the first shape, whatever follows
        self.settings = structs.replace(settings, min_workers=fewest, max_workers=most)
        self.router = RouterKeeper(self.settings, model, room_for(settings, seat, cores, gpus))
        source = _source(settings.model, model, settings)
        self._staff = Staff(self.router, source, settings, seat, draft)
        self._staff.hire(Shape(settings.prefill, settings.decode).posts())
        self._closing = threading.Event()
        self._supervisor = ThreadPoolExecutor(1, "supervisor")
        self._supervising: Future[None] = Future()

    @property
    def workers(self) -> dict[str, WorkerKeeper]:
        return self._staff.keepers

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
        said: set[str] = set()
        overdue = time.monotonic() + _PLACING_S
        while True:
            view = self.view()
            news = [
                f"{w.id} has joined, on {w.device}{self._at(w.machine.address)}"
                for w in view.workers
            ]
            for keeper in self.workers.values():
                if keeper.has_returned():
                    raise UnavailableError(f"{keeper.name} stopped while starting")
                if time.monotonic() > overdue and not keeper.process.find():
                    news.append(_unplaced(keeper))
            for line in news:
                if line not in said:
                    said.add(line)
                    progress(line)
            if view.ready and all(worker.blocks.total for worker in view.workers):
                break
            time.sleep(0.1)
        if self.settings.require_rdma:
            require_no_tcp(self.view)
        self._supervising = self._supervisor.submit(self._supervise)

    def wait(self) -> None:
        """Until the cluster has been drained."""
        self._supervising.result()

    def serve_until_drained(self, progress: Progress) -> None:
        """In a process that has called `interrupt_once`. SIGTERM begins a drain."""
        try:
            self.wait()
        except Terminated:
            interrupt_once()
            progress("Draining; another signal stops it at once")
            self.router.draining = True
            self.wait()
        ignore_ending()

    def close(self) -> None:
        self._closing.set()
        self._supervisor.shutdown()
        with contextlib.suppress(RayError):
            ray.get(self.router.process.actor.close.remote(), timeout=_CLOSE_TIMEOUT_S)

    def _at(self, address: str) -> str:
        return "" if self.settings.address == "local" else f" at {address}"

    def _supervise(self) -> None:
        router = self.router
        while not self._closing.wait(ROUND_SECONDS):
            router.tend()
            self._staff.tend()
            if router.pulse.drained if router.pulse else router.draining and not router.is_up:
                return


def _unplaced(keeper: WorkerKeeper) -> str:
    post = keeper.post
    [(kind, amount)] = claim_of(post.seat, post.settings).items()
    amount *= post.settings.ranks(post.role)
    return f"{post.name} is waiting for Ray to start it, on a machine with {amount:g} {kind} free"
