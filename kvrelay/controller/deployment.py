"""Starting a cluster's actors, keeping them running, and taking them down."""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil
import ray
from msgspec.structs import replace
from ray.exceptions import RayError

from kv_cache.hashes import blocks_for
from kvrelay.config import join_host
from kvrelay.controller import preflight
from kvrelay.controller.preflight import ModelFiles
from kvrelay.controller.replicas import ReplicaManager
from kvrelay.controller.resources import aggregates_on_one_gpu, max_ranks, rank_resources
from kvrelay.controller.supervisors import TICK_SECONDS, RouterSupervisor, WorkerSupervisor
from kvrelay.diagnostics.link_checks import require_no_tcp
from kvrelay.diagnostics.software import require_gpu_driver
from kvrelay.launch.launcher import ClusterReady, Progress
from kvrelay.launch.signals import DrainRequested, ignore_stop_signals, interrupt_once
from kvrelay.ray_backend.actors import ModelSource, ReplicaSpec
from kvrelay.ray_backend.driver import OnLoss, joined_ray
from kvrelay.ray_backend.private_ray import private_ray
from kvrelay.ray_backend.processes import get
from relay_protocol.errors import UnavailableError
from relay_protocol.logs import fields
from relay_protocol.settings import Settings
from relay_protocol.views import Capabilities, ClusterView
from router.autoscaling.reconciler import ReplicaCounts

log = logging.getLogger(__name__)

_CLOSE_TIMEOUT_S = 5
_AGGREGATED_WARNING = (
    "There is one GPU, so one worker does both prefill and decode."
    " --prefill 1 splits them, and loads the model twice"
)
# A wrapper such as `timeout` or `uv run` forwards a signal that this process has already got.
_REPEATED_SIGNAL_S = 0.2


def log_cluster_end(cause: str) -> None:
    log.error("the cluster has ended", extra=fields(cause=cause))


@contextlib.contextmanager
def deploy(
    settings: Settings, progress: Progress | None = None, on_loss: OnLoss = log_cluster_end
) -> Iterator["ClusterController"]:
    """Start a cluster, and yield it once it is ready. A process can run only one at a time.

    If Ray dies, `on_loss` is called with the cause on another thread, and the process exits with 1.
    Without `progress`, the steps of the start are logged, and what a user must know is a warning.
    """
    progress, warn = (progress, progress) if progress else (log.info, log.warning)
    require_gpu_driver(settings)
    progress(f"Finding {settings.model.name_or_path}")
    folder = preflight.find_for_router(settings.model.name_or_path, settings)
    preflight.checked_context(settings, folder)  # before anything is started
    files = ModelFiles(settings, folder, preflight.find_draft(settings))
    private = settings.server.address == "local"
    progress("Starting Ray" if private else "Joining Ray")
    with private_ray(on_loss) if private else joined_ray(settings.server.address, on_loss):
        if aggregates_on_one_gpu(settings, int(ray.cluster_resources().get("GPU", 0))):
            settings = settings.replace(prefill=0)
            warn(_AGGREGATED_WARNING)
        deployment = ClusterController(settings, files)
        try:
            deployment.wait_until_ready(progress, warn)
            yield deployment
        finally:
            deployment.close()


def _model_source(name: str, folder: Path, settings: Settings) -> ModelSource:
    by_name = preflight.is_fetched_by_workers(name, settings)
    return ModelSource(name, folder.name) if by_name else ModelSource(str(folder))


class ClusterController:
    """The controller of a running cluster. One thread ticks all of its supervisors."""

    def __init__(self, settings: Settings, files: ModelFiles) -> None:
        totals, model = ray.cluster_resources(), settings.model
        cores = min(int(totals.get("CPU", 1)), psutil.cpu_count(logical=False) or 1)
        gpus = int(totals.get("GPU", 0))
        share = replace(rank_resources(settings, cores, gpus), cluster=secrets.token_hex(8))
        # The default bounds come from the starting counts, and must not move when those change.
        min_workers, max_workers = model.worker_bounds
        self.settings = settings.replace(min_workers=min_workers, max_workers=max_workers)
        self._wanted_context = preflight.checked_context(settings, files.model)
        rank_limit = max_ranks(settings, share, cores, gpus)
        self.router = RouterSupervisor(self.settings, files, rank_limit)
        source, draft = _model_source(model.name_or_path, files.model, settings), None
        if files.draft:
            draft = _model_source(settings.worker.draft_model or "", files.draft, settings)
        self._replicas = ReplicaManager(
            self.router, lambda name: ReplicaSpec(name, source, settings, share, draft)
        )
        own = ReplicaCounts(model.prefill, model.decode).replicas()
        self._replicas.start_missing([*own, *model.attached])
        self._closing = threading.Event()
        self._thread = ThreadPoolExecutor(1, "supervisor")
        self._supervising: Future[None] = Future()

    @property
    def workers(self) -> dict[str, WorkerSupervisor]:
        return self._replicas.supervisors

    @property
    def grpc_address(self) -> str:
        return join_host(self.settings.server.host, self.router.ports.grpc)

    def ready_message(self) -> ClusterReady:
        scheme = "https" if self.settings.server.tls_cert else "http"
        http_url = f"{scheme}://{join_host(self.settings.server.host, self.router.ports.http)}"
        warning = _context_warning(self.settings, self._context, self._wanted_context)
        return ClusterReady(http_url, self.grpc_address, self._context, warning)

    def view(self) -> ClusterView:
        view: ClusterView = get(self.router.process.actor.cluster.remote())
        return view

    def wait_until_ready(self, progress: Progress, warn: Progress) -> None:
        """Raise any failure during the start. After that, a process that fails is replaced."""
        progress("Starting the router and the workers")
        self.router.wait_until_listening()
        announced: set[str] = set()
        while True:
            view = self.view()
            for supervisor in self.workers.values():
                if supervisor.has_returned():
                    raise UnavailableError(f"{supervisor.name} stopped while starting")
                supervisor.report_placement(warn)
            for worker in view.workers:
                line = f"{worker.id} has joined, on {worker.device}"
                if worker.capabilities != Capabilities():
                    line += f", with {worker.capabilities.engine}"
                if self.settings.server.address != "local":
                    line += f" at {worker.machine.address}"
                if line not in announced:
                    announced.add(line)
                    progress(line)
            if view.ready and all(worker.blocks.total for worker in view.workers):
                break
            time.sleep(0.1)
        self._context = view.max_context
        if self.settings.server.require_rdma:
            require_no_tcp(self.view)
        self._supervising = self._thread.submit(self._supervise)

    def wait(self) -> None:
        """Block until the cluster has been drained."""
        self._supervising.result()

    def serve_until_drained(self, progress: Progress) -> None:
        """SIGTERM or SIGHUP begins a drain. Ctrl-C, or a second SIGTERM, ends it at once.

        The process must have called `interrupt_once`.
        """
        try:
            self.wait()
        except DrainRequested:
            self.router.drain()
            time.sleep(_REPEATED_SIGNAL_S)  # Signals are ignored meanwhile.
            interrupt_once()  # SIGHUP stays ignored, as a terminal that closes may send several
            progress("Draining; Ctrl-C or SIGTERM stops it at once")
            self.wait()
        ignore_stop_signals()

    def close(self) -> None:
        self._closing.set()
        self._thread.shutdown()
        with contextlib.suppress(RayError):
            ray.get(self.router.process.actor.close.remote(), timeout=_CLOSE_TIMEOUT_S)

    def _supervise(self) -> None:
        while not self._closing.wait(TICK_SECONDS):
            self.router.tick()
            self._replicas.tick()
            if self.router.is_drained:
                return


def _context_warning(settings: Settings, usable: int, wanted: int | None) -> str | None:
    # An attached server has its own limit, which no flag of ours can raise.
    if wanted is None or usable >= wanted or settings.model.attach:
        return None
    whose = "--max-model-len" if settings.worker.max_model_len else "the model's"
    return (
        f"the context is cut from {whose} {wanted:,} tokens to {usable:,}, which is all that a"
        f" worker's KV pool holds. If there is memory for it, --kv-blocks"
        f" {blocks_for(wanted, settings.worker.block_size)} gives the whole context;"
        f" --max-model-len {usable} accepts this one"
    )
