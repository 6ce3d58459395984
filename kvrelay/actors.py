"""What runs inside the Ray actors. Imports wait until there, to keep torch out of the rest."""

import gc
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from model_engine.step import Engine, Seat
from relay_protocol import logs
from relay_protocol.errors import SettingsError
from relay_protocol.link import LinkAddress
from relay_protocol.settings import Settings
from relay_protocol.views import ClusterView, Role

if TYPE_CHECKING:
    from router.server import Ports

log = logging.getLogger(__name__)


class RouterActor:
    def __init__(self, settings: Settings) -> None:
        from router.server import RouterServer

        logs.configure(settings, "router")
        self.server = RouterServer(settings)

    def link_address(self) -> LinkAddress:
        return self.server.link_address()

    def open(self, model: Path) -> "Ports":
        ports = self.server.open(model)
        gc.freeze()  # or each full collection would walk every imported module between tokens
        return ports

    def cluster(self) -> ClusterView:
        return self.server.cluster()

    def close(self) -> None:
        self.server.close()


class WorkerActor:
    def serve(
        self,
        name: str,
        role: Role,
        model: Path,
        settings: Settings,
        seat: Seat,
        router: LinkAddress,
    ) -> None:
        """Load the model, join the router, and return only when this worker is finished."""
        from decode_worker.scheduler import DecodeScheduler
        from prefill_worker.planner import PrefillPlanner
        from worker_runtime.worker import Worker

        logs.configure(settings, name)
        factory = PrefillPlanner if role == "prefill" else DecodeScheduler
        self.worker = Worker(name, (role, factory), _load_engine(model, settings, seat), settings)
        gc.freeze()
        self.worker.serve(router)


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
