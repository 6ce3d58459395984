"""A running worker: a core and an engine, with a thread each for steps, blocks and the router."""

import os
from concurrent import futures

from kv_transfer.agent import Agent
from kv_transfer.data_plane import DataPlane
from model_engine.step import Engine
from relay_protocol import views
from relay_protocol.link import LinkAddress
from relay_protocol.messages import Hello
from relay_protocol.settings import Settings
from worker_runtime.core import RoleFactory, WorkerCore
from worker_runtime.link import RouterLink
from worker_runtime.state import WorkerState
from worker_runtime.step_loop import StepLoop


class Worker:
    def __init__(
        self,
        name: str,
        incarnation: str,
        role: tuple[views.Role, RoleFactory],
        engine: Engine,
        settings: Settings,
    ) -> None:
        agent = Agent(incarnation, engine.pool)
        self.hello = Hello(
            worker=name,
            incarnation=incarnation,
            role=role[0],
            pid=os.getpid(),
            device="simulated" if settings.engine == "simulated" else str(engine.pool.device),
            blocks=len(engine.pool),
            max_context=min(engine.max_context, len(engine.pool) * engine.format.block_size),
            limits=engine.limits,
            format=engine.format,
            endpoint=agent.endpoint,
        )
        core = WorkerCore(WorkerState(self.hello, settings, engine.limits), role[1])
        overlap = engine.pool.is_cuda if settings.overlap is None else settings.overlap
        self.loop = StepLoop(core, engine, overlap)
        self.plane = DataPlane(agent, self.hello, self.loop.tell, settings.verify_transfers)
        self.link = RouterLink(self.loop, self.plane)

    def serve(self, address: LinkAddress) -> None:
        """Serve until drained. If one thread fails, all stop, and its error is raised."""
        with futures.ThreadPoolExecutor(3, self.hello.worker) as threads:
            parts = [
                threads.submit(self._step),
                threads.submit(self.plane.run),
                threads.submit(self.link.run, address),
            ]
            futures.wait(parts, return_when=futures.FIRST_COMPLETED)
            self.link.close()
            self.loop.close()
            self.plane.close()
        for part in parts:
            part.result()

    def _step(self) -> None:
        self.plane.agent.bind_thread()
        self.loop.run(self.link.send, self.plane.order)
