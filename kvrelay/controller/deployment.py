"""Starts a cluster's controller, and follows the cluster from the process that started it."""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path

import ray
from msgspec.structs import replace
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kv_cache.hashes import blocks_for
from kvrelay.config import join_host
from kvrelay.controller import preflight, resources
from kvrelay.controller.controller import CLOSE_TIMEOUT_S, Controller, StartProgress
from kvrelay.controller.key_file import read_keys
from kvrelay.controller.pools import new_pool
from kvrelay.controller.preflight import ModelFiles
from kvrelay.controller.state import ClusterState
from kvrelay.diagnostics.link_checks import require_no_tcp
from kvrelay.diagnostics.software import require_gpu_driver
from kvrelay.launch.launcher import ClusterReady, Progress
from kvrelay.launch.signals import DrainRequested, ignore_stop_signals, interrupt_once
from kvrelay.pids import ProcessHandle
from kvrelay.ray_backend import store
from kvrelay.ray_backend.driver import OnLoss, joined_ray
from kvrelay.ray_backend.private_ray import private_ray
from kvrelay.ray_backend.processes import end_all_but, get, own_node, start_detached
from kvrelay.ray_backend.router_actor import CONTROLLER
from relay_protocol.keys import Tenant
from relay_protocol.logs import fields
from relay_protocol.settings import Settings
from relay_protocol.views import Capabilities, ClusterView, WorkerView

log = logging.getLogger(__name__)

_CONTROLLER_THREADS = 16
_FILE_KEYS = ("api_keys", "tls_cert", "tls_key")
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
    *models: Settings, progress: Progress | None = None, on_loss: OnLoss = log_cluster_end
) -> Iterator["Deployment"]:
    """Start a cluster, and yield it once it is ready. A process can run only one at a time.

    If Ray dies, `on_loss` is called with the cause on another thread, and the process exits with 1.
    Without `progress`, the steps of the start are logged, and what a user must know is a warning.
    """
    progress, warn = (progress, progress) if progress else (log.info, log.warning)
    server, files = models[0].server, []
    tenants = read_keys(Path(server.api_keys)) if server.api_keys else None
    for settings in models:  # All that can be checked is checked before anything is started.
        require_gpu_driver(settings)
        progress(f"Finding {settings.model.name_or_path}")
        files.append(preflight.find_files(settings))
    private = server.address == "local"
    progress("Starting Ray" if private else "Joining Ray")
    with private_ray(on_loss) if private else joined_ray(server.address, on_loss):
        deployment = Deployment(initial_state(list(models), files, tenants, warn))
        try:
            deployment.wait_until_ready(progress, warn)
            yield deployment
        finally:
            deployment.close()


def initial_state(
    models: list[Settings],
    files: list[ModelFiles],
    tenants: dict[bytes, Tenant] | None,
    warn: Progress,
) -> ClusterState:
    cores, gpus = resources.cores_and_gpus()
    models = list(map(ModelFiles.settle_expert_parallel, files, models))
    if any(resources.aggregates_on_one_gpu(each, gpus) for each in models):
        warn(_AGGREGATED_WARNING)
    models = [
        x.replace(prefill=0) if resources.aggregates_on_one_gpu(x, gpus) else x for x in models
    ]
    name, pools = secrets.token_hex(8), []
    for number, (settings, found) in enumerate(zip(models, files, strict=True)):
        others = models[:number] + models[number + 1 :]
        share = replace(resources.rank_resources(settings, cores, gpus, others), cluster=name)
        limit = resources.max_ranks(settings, share, cores, gpus, others)
        pools.append(new_pool(number, settings, found, share, limit, "serving"))
    server = models[0].server
    return ClusterState(
        server=replace(server, **{key: _absolute(getattr(server, key)) for key in _FILE_KEYS}),
        id=name,
        secret=secrets.token_hex(32),
        home=own_node(),
        starter=ProcessHandle.own(),
        pools=pools,
        file_tenants=tenants,
        pools_made=len(pools),
    )


class Deployment:
    def __init__(self, state: ClusterState) -> None:
        self.id, self.server, self._pools = state.id, state.server, state.pools
        self._contexts: list[int] = []  # each model's, once it is ready
        self._controller = start_detached(
            Controller,
            CONTROLLER,
            state,
            scheduling_strategy=NodeAffinitySchedulingStrategy(state.home, soft=True),
            memory=2**20,  # Ray ignores a soft affinity of an actor that claims nothing.
            max_restarts=-1,
            max_task_retries=-1,
            max_concurrency=_CONTROLLER_THREADS,
        )
        self._drained = Future[None]()

    @property
    def grpc_address(self) -> str:
        return join_host(self.server.host, self.server.grpc_port)

    def ready_message(self) -> ClusterReady:
        scheme = "https" if self.server.tls_cert else "http"
        http_url = f"{scheme}://{join_host(self.server.host, self.server.http_port)}"
        warnings = []
        for pool, context in zip(self._pools, self._contexts, strict=True):
            settings = pool.spec.settings
            wanted = preflight.checked_context(settings, pool.files.model)
            if warning := _context_warning(settings, context, wanted):
                warnings.append(f"for {settings.model.name}, " * (len(self._pools) > 1) + warning)
        return ClusterReady(
            http_url, self.grpc_address, self._contexts[0], "; ".join(warnings) or None
        )

    def view(self) -> ClusterView:
        view: ClusterView = get(self._controller.view.remote())
        return view

    def wait_until_ready(self, progress: Progress, warn: Progress) -> None:
        """Raise any failure during the start. After that, a process that fails is replaced."""
        progress(f"Starting the router{'s' * (self.server.routers > 1)} and the workers")
        announced: set[str] = set()
        while True:
            start: StartProgress = get(self._controller.start_progress.remote())
            for warning in start.warnings:
                warn(warning)
            workers = start.view.workers if start.view else []
            for line in map(self._describe_join, workers):
                if line not in announced:
                    announced.add(line)
                    progress(line)
            if start.view and start.ports and all(worker.blocks.total for worker in workers):
                break
            time.sleep(0.1)
        self.server = replace(self.server, http_port=start.ports[0], grpc_port=start.ports[1])
        self._contexts = [model.max_context for model in start.view.models]
        if self.server.require_rdma:
            require_no_tcp(self.view)

    def wait(self) -> None:
        """Block until the cluster has been drained."""
        if not (self._drained.running() or self._drained.done()):
            self._drained.set_running_or_notify_cancel()
            threading.Thread(target=self._wait_for_controller, name="drain", daemon=True).start()
        self._drained.result()

    def serve_until_drained(self, progress: Progress) -> None:
        """SIGTERM or SIGHUP begins a drain. Ctrl-C, or a second SIGTERM, ends it at once.

        The process must have called `interrupt_once`.
        """
        try:
            self.wait()
        except DrainRequested:
            self._controller.drain.remote()
            time.sleep(_REPEATED_SIGNAL_S)  # Signals are ignored meanwhile.
            interrupt_once()  # SIGHUP stays ignored, as a terminal that closes may send several
            progress("Draining; Ctrl-C or SIGTERM stops it at once")
            self.wait()
        ignore_stop_signals()

    def close(self) -> None:
        with contextlib.suppress(RayError):
            ray.get(self._controller.close.remote(), timeout=CLOSE_TIMEOUT_S + 1)
        if self.server.address != "local":  # A private Ray takes its actors with it.
            ray.kill(self._controller)
            end_all_but(())
            store.delete()

    def _wait_for_controller(self) -> None:
        """Ray's own wait would turn a signal's exception into a plain KeyboardInterrupt."""
        try:
            self._drained.set_result(get(self._controller.wait_until_drained.remote()))
        except Exception as error:
            self._drained.set_exception(error)

    def _describe_join(self, worker: WorkerView) -> str:
        whose = f" of {worker.model}" if len(self._pools) > 1 else ""
        line = f"{worker.id}{whose} has joined, on {worker.device}"
        if worker.capabilities != Capabilities():
            line += f", with {worker.capabilities.engine}"
        return line if self.server.address == "local" else f"{line} at {worker.machine.address}"


def _absolute(path: str | None) -> str | None:
    """Ray's processes may have another working directory. A link stays one, as it may be moved."""
    return path and str(Path(path).absolute())


def _context_warning(settings: Settings, usable: int, wanted: int | None) -> str | None:
    # An attached server has its own limit, which no flag of ours can raise.
    if wanted is None or usable >= wanted or settings.model.attach:
        return None
    whose = "--max-model-len" if settings.worker.max_model_len else "the model's"
    store = "KV pool or its swap" if settings.worker.has_swap else "KV pool"
    return (
        f"the context is cut from {whose} {wanted:,} tokens to {usable:,}, which is all that a"
        f" worker's {store} holds. If there is memory for it, --kv-blocks"
        f" {blocks_for(wanted, settings.worker.block_size)} gives the whole context;"
        f" --max-model-len {usable} accepts this one"
    )
