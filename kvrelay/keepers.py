"""Keeping the router, and each worker's post, filled.

Patience is counted in rounds and not in seconds, so that a pause of this process kills nothing.
"""

import logging
import secrets
import time
from abc import ABC, abstractmethod
from collections import deque
from pathlib import Path
from typing import Any

from msgspec import structs

from kvrelay.actors import Post, RouterActor, WorkerActor
from kvrelay.processes import ActorProcess, get, is_done
from relay_protocol.errors import KvRelayError
from relay_protocol.link import Pulse
from relay_protocol.logs import fields
from relay_protocol.settings import Settings

log = logging.getLogger(__name__)

ROUND_SECONDS = 0.25
_LONGEST_BACKOFF_S = 10.0
_SETTLED_S = 5.0  # in service, after which an end is no part of a crash loop
_ROUTER_PATIENCE = 3  # times a worker's: killing the router fails every open request
_LOADING_PATIENCE = 15  # times a step's: it may be downloading the model
_DEAD_REMEMBERED = 256


class Keeper(ABC):
    """Ends a process that has failed, waits until it is gone, and starts another, with backoff."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._backoff = 0.0
        self._begin()

    def tend(self) -> None:
        self.process.find()
        if self._restart_at is None:
            try:
                cause = self._fault()
            except KvRelayError as error:
                cause = str(error)
            if cause is not None:
                self._end(cause)
        elif self.process.has_ended():
            self._ended()
            if time.monotonic() >= self._restart_at:
                self._begin()

    @property
    def is_up(self) -> bool:
        return self._restart_at is None

    @abstractmethod
    def _start(self) -> ActorProcess: ...

    @abstractmethod
    def _fault(self) -> str | None:
        """Why it must be replaced, if it must. It may raise that instead."""

    def _ended(self) -> None:  # noqa: B027
        """Called once or more for each process."""

    def _begin(self) -> None:
        self._restart_at: float | None = None
        self._good_rounds = self._bad_rounds = 0
        self.process = self._start()

    def _end(self, cause: str) -> None:
        if self._good_rounds * ROUND_SECONDS >= _SETTLED_S:
            self._backoff = 0.0
        log.error("%s stopped", self.name, extra=fields(cause=cause, restart_in=self._backoff))
        self.process.kill()
        self._restart_at = time.monotonic() + self._backoff
        self._backoff = min(max(2 * self._backoff, ROUND_SECONDS), _LONGEST_BACKOFF_S)

    def _count(self, well: bool) -> float:
        """For how many seconds it has been unwell."""
        self._good_rounds += well
        self._bad_rounds = 0 if well else self._bad_rounds + 1
        return self._bad_rounds * ROUND_SECONDS


class RouterKeeper(Keeper):
    """Each router listens where the first one did."""

    def __init__(self, settings: Settings, model: Path) -> None:
        self._settings = settings
        self._model = model
        self.address: Any = None
        self.dead: deque[str] = deque(maxlen=_DEAD_REMEMBERED)
        self.draining = False
        super().__init__("the router")
        self.address = self.process.actor.link_address.remote()

    def settle(self) -> None:
        """Wait for the first router's doors, and raise if they cannot open."""
        self.ports = get(self._call)
        self.address = get(self.address)
        self._settings = structs.replace(
            self._settings, http_port=self.ports.http, grpc_port=self.ports.grpc
        )

    def _start(self) -> ActorProcess:
        process = ActorProcess(RouterActor, self._settings, self.address)
        self._call = process.actor.open.remote(self._model)
        self.pulse: Pulse | None = None  # if one came in the last round
        return process

    def _fault(self) -> str | None:
        self.pulse, answered = None, is_done(self._call)
        if answered:
            answer = get(self._call)
            self.pulse = answer if isinstance(answer, Pulse) else None
            self.draining |= bool(self.pulse and self.pulse.draining)
            self._call = self.process.actor.pulse.remote(list(self.dead), self.draining)
        limit = _ROUTER_PATIENCE * self._settings.worker_timeout
        if not self._good_rounds:
            limit += self._settings.step_timeout  # it is loading a tokenizer
        return "it did not answer" if self._count(answered) > limit else None


class WorkerKeeper(Keeper):
    """One that the router has lost gets as long again to come back, with its cache."""

    def __init__(self, post: Post, router: RouterKeeper) -> None:
        self._post = post
        self._router = router
        super().__init__(post.name)

    def _start(self) -> ActorProcess:
        post, self._joined = self._post, False
        self.incarnation = f"{post.name}-{secrets.token_hex(6)}"
        gpus = 0 if post.seat.gpu is None else post.seat.gpu_share
        # `serve` takes one of the actor's threads for good. It begins only once the pid is known.
        process = ActorProcess(WorkerActor, num_gpus=gpus, max_concurrency=2)
        self.serving = process.actor.serve.remote(
            post, self.incarnation, self._router.address, process.pid
        )
        return process

    def _fault(self) -> str | None:
        if is_done(self.serving):
            get(self.serving)
            return "it was drained"
        if (pulse := self._router.pulse) is None:
            return None
        self._joined |= self.incarnation in pulse.attached
        away, settings = (
            self._count(pulse.attached.get(self.incarnation, False)),
            self._post.settings,
        )
        if not self._joined:
            return "it did not join" if away > _LOADING_PATIENCE * settings.step_timeout else None
        return "it is frozen or cut off" if away > settings.worker_timeout else None

    def _ended(self) -> None:
        if self.incarnation not in self._router.dead:
            self._router.dead.append(self.incarnation)
