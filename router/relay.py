"""The router core on an event loop: what the front doors call."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable

from msgspec import structs

from relay_protocol.errors import InvalidRequestError, KvRelayError, OverloadedError
from relay_protocol.link import BEAT_SECONDS
from relay_protocol.messages import Command, Hello, KvBatch, Report
from relay_protocol.requests import FinishReason, Logprobs, Placement, Receipt, Request, Token
from relay_protocol.settings import Settings
from relay_protocol.views import ClusterView, Reservation, Route
from router.core import RouterCore
from router.flight import Flight
from router.telemetry.observer import Observer
from router.telemetry.records import Stopwatch

ANYWHERE = Placement()
_RESERVATION_TTL_S = 30.0
_WATCH_BACKLOG = 10_000  # batches of KV events


class Reply:
    """One request's tokens as they come. Close it, or its workers run on for nobody."""

    def __init__(self, relay: "Relay", flight: Flight) -> None:
        self._relay = relay
        self._flight = flight
        self._news = asyncio.Event()

    async def __aiter__(self) -> AsyncIterator[list[Token]]:
        """Yield all that arrived since the last read, so a slow reader gets longer lists.

        Each choice's last token has its `finish` set, unless the request is cut short: then see
        `cut_short`. A request that fails raises its error, after the tokens that it did get.
        """
        flight = self._flight
        while flight.unread or not flight.ended:
            if flight.unread:
                tokens, flight.unread = flight.unread, []
                yield tokens
            else:
                self._news.clear()
                await self._news.wait()
        if flight.error is not None:
            raise flight.error

    @property
    def receipt(self) -> Receipt:
        return self._flight.receipt

    @property
    def prompt_logprobs(self) -> list[Logprobs]:
        """For the prompt's second token on. Whole before the first output token is yielded."""
        return self._flight.prompt_logprobs

    @property
    def cut_short(self) -> FinishReason | None:
        """`timeout`, `cancelled` or `error`, if that is how the unfinished choices ended."""
        return self._flight.cut_short

    def end_choice(self, choice: int) -> None:
        """Stop one choice, as for a stop string. Tokens of it that were on their way may follow."""
        self._relay.core.end_choice(self._flight, choice)
        self._relay.flush()

    def close(self) -> None:
        self._relay.unclosed.discard(self)
        self._relay.core.cut_short(self._flight, FinishReason.CANCELLED)
        self._relay.flush()

    def wake(self) -> None:
        self._news.set()


class Relay:
    def __init__(self, settings: Settings, restarted: bool = False) -> None:
        self.core = RouterCore(settings, time.time_ns(), restarted)  # jobs above the last router's
        self.observer = Observer(settings, self.cluster)
        self.unclosed: set[Reply] = set()  # running, or ended and still being read
        self._request_timeout = settings.request_timeout
        self._replies: dict[str, tuple[Reply, Stopwatch, asyncio.TimerHandle]] = {}
        self._links: dict[str, Callable[[list[Command]], None]] = {}
        self._expiries: dict[str, asyncio.TimerHandle] = {}
        self._watchers: set[asyncio.Queue[KvBatch]] = set()

    # For the front doors.

    @property
    def ready(self) -> bool:
        return self.core.ready

    @property
    def max_context(self) -> int:
        """The most tokens, prompt and output together, that every worker can hold."""
        return self.core.fleet.max_context

    def cluster(self) -> ClusterView:
        return self.core.view(time.monotonic())

    def preview(self, request: Request, placement: Placement = ANYWHERE) -> Route:
        """Say where a request would go now. Books nothing."""
        return self.core.preview(request, placement, time.monotonic())

    def reserve(
        self, request: Request, placement: Placement = ANYWHERE, ttl: float | None = None
    ) -> Reservation:
        """Book a route that a later `submit` names in its placement."""
        ttl = _RESERVATION_TTL_S if ttl is None else ttl
        if not ttl > 0:
            raise InvalidRequestError(f"ttl must be above 0 seconds, not {ttl}", "ttl")
        ttl = min(ttl, self._request_timeout)
        name = f"route-{secrets.token_hex(12)}"
        route = self.core.reserve(name, request, placement, time.monotonic())
        self._expiries[name] = asyncio.get_running_loop().call_later(ttl, self.release, name)
        return Reservation(name, route, ttl)

    def release(self, reservation: str) -> bool:
        """False if it was already used, released or expired."""
        if timer := self._expiries.pop(reservation, None):
            timer.cancel()
        return self.core.release(reservation)

    async def watch_kv_events(self) -> AsyncGenerator[KvBatch, None]:
        """Each worker's whole cache, and then every change to it."""
        backlog: asyncio.Queue[KvBatch] = asyncio.Queue(_WATCH_BACKLOG)
        self._watchers.add(backlog)
        counts: Counter[str] = Counter()

        def numbered(batch: KvBatch) -> KvBatch:
            first = counts[batch.incarnation]
            counts[batch.incarnation] += len(batch.events)
            return structs.replace(batch, sequence=first)

        try:
            for batch in self.core.fleet.snapshots():
                yield numbered(batch)
            while backlog in self._watchers:
                yield numbered(await backlog.get())
        finally:
            self._watchers.discard(backlog)
        raise OverloadedError(f"this watcher fell {_WATCH_BACKLOG} batches behind; watch again")

    def submit(
        self, request: Request, placement: Placement, watch: Stopwatch, timeout: float | None
    ) -> Reply:
        """Route and start a request, or raise a `KvRelayError` having started nothing.

        A prompt that leaves no room for output is refused, and `max_tokens` is cut to the room.
        """
        now = time.monotonic()
        flight = self.core.submit(request, placement, now)
        reply = Reply(self, flight)
        self.observer.update(flight, watch, now)
        if placement.reservation is not None:
            self.release(placement.reservation)
        seconds = self._request_timeout if timeout is None else min(timeout, self._request_timeout)
        timer = asyncio.get_running_loop().call_later(
            seconds, self.abort, request.id, FinishReason.TIMEOUT
        )
        self._replies[request.id] = reply, watch, timer
        self.unclosed.add(reply)
        self.flush()
        return reply

    def abort(self, request_id: str, reason: FinishReason = FinishReason.CANCELLED) -> bool:
        """End a request, or each prompt of a call, with the tokens so far. False if none runs."""
        running = self.core.flights
        if request_id in running:
            flights = [running[request_id]]
        else:
            flights = [running[name] for name in running if name.startswith(f"{request_id}/")]
        for flight in flights:
            self.core.cut_short(flight, reason)
        self.flush()
        return bool(flights)

    def shut_down(self, error: KvRelayError) -> None:
        for flight in list(self.core.flights.values()):
            self.core.cut_short(flight, FinishReason.ERROR, error)
        self.unclosed.clear()
        self.flush()

    # For the workers' links.

    def join(self, hello: Hello, send: Callable[[list[Command]], None]) -> None:
        self.core.join(hello, time.monotonic())
        self._links[hello.incarnation] = send
        self.flush()

    def hear_beat(self, incarnation: str) -> None:
        self.core.fleet.by_incarnation[incarnation].doubted = False

    def hear(self, reports: list[Report]) -> None:
        now = time.monotonic()
        for report in reports:
            self.core.hear(report, now)
        self.flush()

    def lose(self, incarnation: str) -> None:
        del self._links[incarnation]
        self.core.lose(incarnation, time.monotonic())
        self.core.doubt()
        self.flush()

    async def keep_time(self) -> None:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            self.core.tick(time.monotonic())
            self.flush()

    def flush(self) -> None:
        """Carry out what the core has decided."""
        commands, changed, kv_batches = self.core.take_actions()
        for incarnation, orders in commands.items():
            if send := self._links.get(incarnation):
                send(orders)
        for batch in kv_batches:
            self._watchers -= {backlog for backlog in self._watchers if backlog.full()}
            for backlog in self._watchers:
                backlog.put_nowait(batch)
        now = time.monotonic()
        for flight in changed:
            reply, watch, timer = self._replies[flight.request.id]
            self.observer.update(flight, watch, now)
            reply.wake()
            if flight.ended:
                timer.cancel()
                del self._replies[flight.request.id]
