"""Where a guided job waits while its grammar compiles, so that no step waits for that."""

from concurrent.futures import Future
from functools import partial

from relay_protocol.messages import Command, Prefill, Receive, Serve
from steering.guide import Guide
from steering.lexicon import Lexicon
from worker_runtime.aids import Guides, at_once
from worker_runtime.state import WorkerState


class Lobby:
    def __init__(self, state: WorkerState) -> None:
        self._state = state
        self.jobs: dict[int, tuple[Future[Guides], list[Command]]] = {}

    def enter(self, order: Serve | Receive | Prefill) -> None:
        aids, guidance = self._state.aids, order.request.guidance
        assert aids.lexicon is not None and guidance is not None
        is_slow = guidance.grammar or (isinstance(order, Serve) and order.resume)
        run = aids.later if is_slow else at_once
        job = order.manifest.job if isinstance(order, Prefill) else order.job
        self.jobs[job] = run(partial(_guides, order, aids.lexicon)), [order]

    def defer(self, job: int, command: Command) -> None:
        self.jobs[job][1].append(command)

    def drop(self, job: int) -> None:
        if waiting := self.jobs.pop(job, None):
            waiting[0].cancel()

    def release(self) -> list[Command]:
        """The commands of each job that is ready, with its guides left for the role to take."""
        released = []
        for job in [job for job, (guides, _) in self.jobs.items() if guides.done()]:
            guides, commands = self.jobs.pop(job)
            self._state.guides[job] = guides.result()
            released += commands
        return released


def _guides(order: Serve | Receive | Prefill, lexicon: Lexicon) -> Guides:
    request = order.request
    if not (isinstance(order, Serve) and order.resume):
        return {choice: Guide(request, lexicon) for choice in range(request.sampling.n)}
    guides = {choice: Guide(request, lexicon, output) for choice, output in order.resume.items()}
    for choice, guide in guides.items():
        guide.calm = order.calm.get(choice, 0)
    return guides
