"""Empties workers that are about to exit or change role."""

from relay_protocol.messages import ChangeRole, DrainRequest, Exit
from router.requests.attempts import Attempt
from router.requests.dispatcher import Dispatcher
from router.workers.links import SendCommand
from router.workers.registry import WorkerInfo, WorkerRegistry


class WorkerDrainer:
    def __init__(
        self, registry: WorkerRegistry, dispatcher: Dispatcher, send: SendCommand, has_peers: bool
    ) -> None:
        self._registry, self._dispatcher, self._send = registry, dispatcher, send
        self._has_peers = has_peers
        self._draining: dict[WorkerInfo, tuple[float, Exit | ChangeRole]] = {}
        self._blockers: dict[WorkerInfo, Attempt | None] = {}  # the last attempt found on each

    def start(
        self, worker: WorkerInfo, then: Exit | ChangeRole, seconds: float, now: float
    ) -> None:
        """Stop routing to the worker's ranks, and send `then` once none has a running attempt."""
        for rank in worker.ranks:
            if rank.state == "ready":
                self._registry.mark_draining(rank)
                self._draining[rank] = now + seconds, then
                if self._has_peers:  # The worker passes this on to the other routers.
                    self._send(rank, DrainRequest(then, seconds))

    def move_overdue(self, now: float) -> None:
        for worker, (deadline, _) in self._draining.items():
            if deadline <= now:
                self._dispatcher.move_off(worker, now)

    def dismiss_idle(self) -> None:
        needed = {worker.replica for worker in self._draining if self._is_needed(worker)}
        for worker in [worker for worker in self._draining if worker.replica not in needed]:
            del self._blockers[worker]
            self._send(worker, self._draining.pop(worker)[1])

    def _is_needed(self, worker: WorkerInfo) -> bool:
        """This runs at every flush, so it searches only when the last attempt it found has gone.

        The search starts from the newest attempt, which is likely to end last.
        """
        running, found = self._dispatcher.running, self._blockers.get(worker)
        if found is None or found.id not in running or not found.needs(worker):
            found = next((each for each in reversed(running.values()) if each.needs(worker)), None)
            self._blockers[worker] = found
        return found is not None
