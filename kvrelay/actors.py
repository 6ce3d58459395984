"""What runs inside the Ray actors. Imports wait until there, to keep torch out of the rest."""

import gc
import logging
import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from model_engine.step import Engine, Seat
from relay_protocol import logs
from relay_protocol.errors import SettingsError
from relay_protocol.link import LinkAddress, Pulse
from relay_protocol.settings import Settings
from relay_protocol.views import ClusterView, Role
from worker_runtime.marks import mark

if TYPE_CHECKING:
    from router.server import Ports
    from worker_runtime.worker import Worker

log = logging.getLogger(__name__)


class Post(Struct, frozen=True):
    """A place in the cluster, which one incarnation after another fills."""

    name: str
    role: Role
    model: Path
    settings: Settings
    seat: Seat


class Actor:
    def pid(self) -> int:
        return os.getpid()


class RouterActor(Actor):
    def __init__(self, settings: Settings, predecessor: LinkAddress | None) -> None:
        from router.server import RouterServer

        logs.configure(settings, "router")
        self.server = RouterServer(settings, predecessor)

    def link_address(self) -> LinkAddress:
        return self.server.link_address()

    def open(self, model: Path) -> "Ports":
        ports = self.server.open(model)
        gc.freeze()  # or each full collection would walk every imported module between tokens
        return ports

    def cluster(self) -> ClusterView:
        return self.server.cluster()

    def pulse(self, dead: list[str], drain: bool) -> Pulse:
        return self.server.pulse(dead, drain)

    def close(self) -> None:
        self.server.close()


class WorkerActor(Actor):
    def __init__(self) -> None:
        self.worker: Worker | None = None
        signal.signal(signal.SIGTERM, self._on_sigterm)

    def serve(self, post: Post, incarnation: str, router: LinkAddress, _after: object) -> None:
        """Load the model, join the router, and return only when this worker is finished."""
        from decode_worker.scheduler import DecodeScheduler
        from prefill_worker.planner import PrefillPlanner
        from worker_runtime.worker import Worker

        logs.configure(post.settings, post.name)
        mark(incarnation)
        role = post.role, PrefillPlanner if post.role == "prefill" else DecodeScheduler
        engine = _load_engine(post.model, post.settings, post.seat)
        self.worker = Worker(post.name, incarnation, role, engine, post.settings)
        gc.freeze()
        self.worker.serve(router)

    def _on_sigterm(self, *_: object) -> None:
        if self.worker is None:
            os._exit(0)
        self.worker.link.leave()


def _load_engine(model: Path, settings: Settings, seat: Seat) -> Engine:
    import torch

    from model_engine.engine import load_engine
    from model_engine.simulated import SimulatedEngine

    if settings.engine == "simulated":
        return SimulatedEngine(model, settings)
    if seat.gpu is not None and not torch.cuda.is_available():
        problem = f"there is a GPU, but torch {torch.__version__} cannot use it"
        if settings.device == "cuda":
            raise SettingsError(problem)
        log.warning("%s, so the model runs on the CPU", problem)
        seat = structs.replace(seat, gpu=None)
    return load_engine(model, settings, seat)
