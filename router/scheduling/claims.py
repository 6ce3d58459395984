"""Books claims on workers: this router's, which it tells the others of, and theirs."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import structs

from kv_cache.groups import groups_of
from kv_cache.hashes import blocks_for
from relay_protocol.peers import Advanced, Booked
from router.scheduling.backlog import NO_DEADLINE, Deadline
from router.scheduling.bookings import Booking, Bookings
from router.scheduling.kv_index import KvIndex
from router.scheduling.prefix_index import HashedPrompt
from router.scheduling.recent import RecentPrompt
from router.workers.registry import WorkerInfo, WorkerRegistry
from router.workers.speeds import SpeedTracker


class Claim(NamedTuple):
    """What one request asks of one worker."""

    tokens: int  # to compute there
    seconds: float  # that those should take
    new_blocks: int
    demand: float | None = None  # what the planner counts it as, in seconds of prefill
    due: tuple[float, float] | None = None  # the seconds until its deadline, and its whole target
    is_incoming: bool = False  # Another worker computes the prompt, or its start.


@dataclass(slots=True)
class _PeerClaim:
    message: Booked
    is_prefilled: bool = False
    booking: Booking | None = None  # while this router has the worker


class ClaimBook:
    """Another router's claims are booked just as this one's are, so all see the same load."""

    def __init__(
        self,
        registry: WorkerRegistry,
        index: KvIndex,
        bookings: Bookings,
        speeds: SpeedTracker,
        has_peers: bool,
    ) -> None:
        self._registry, self._index = registry, index
        self._bookings, self._speeds = bookings, speeds
        self._has_peers, self._ids = has_peers, itertools.count()
        self._own: dict[Booking, Booked] = {}
        self._changes: dict[tuple[int, type], Booked | Advanced] = {}  # since the last gossip
        self._peers = defaultdict[int, dict[int, _PeerClaim]](dict)  # by router, and then by id
        if has_peers:
            bookings.on_advance = self._record_advance

    @property
    def has_changes(self) -> bool:
        return bool(self._changes)

    def book(self, worker: WorkerInfo, prompt: HashedPrompt, claim: Claim, now: float) -> Booking:
        booking = self._book(worker, prompt, claim, now)
        if self._has_peers:
            sizes = prompt.length, prompt.choices, prompt.priority, prompt.generated
            message = Booked(next(self._ids), worker.incarnation, *claim, prompt.hashes, *sizes)
            self._own[booking] = self._changes[message.id, Booked] = message
        return booking

    def take_changes(self) -> list[Booked | Advanced]:
        changes, self._changes = self._changes, {}
        return list(changes.values())

    def snapshot(self) -> list[Booked | Advanced]:
        """Every open claim of this router. Call `take_changes` first."""
        prefilled = (Advanced(sent.id, False) for b, sent in self._own.items() if b.is_prefilled)
        return [*map(_without_history, self._own.values()), *prefilled]

    def apply(self, router: int, changes: list[Booked | Advanced], now: float) -> None:
        claims = self._peers[router]
        for change in changes:
            if isinstance(change, Booked):
                claims[change.id] = _PeerClaim(change)
                self._book_for_peer(claims[change.id], now)
            elif claim := claims.get(change.id):
                claim.is_prefilled = True
                if change.is_released:
                    self._release(claims.pop(change.id), now)
                elif claim.booking:
                    self._bookings.mark_prefilled(claim.booking, now)

    def remove_peer(self, router: int, now: float) -> None:
        for claim in self._peers.pop(router, {}).values():
            self._release(claim, now)

    def add_worker(self, worker: WorkerInfo, now: float) -> None:
        for claim in self._peer_claims_on(worker):
            self._book_for_peer(claim, now)

    def remove_worker(self, worker: WorkerInfo, now: float) -> None:
        """The other routers may still have the worker, so their claims are kept for its return."""
        for claim in self._peer_claims_on(worker):
            self._release(claim, now)

    def has_peer_prompts(self, worker: WorkerInfo) -> bool:
        """Whether another router has a request on the worker that is not decoding yet."""
        return any(not claim.is_prefilled for claim in self._peer_claims_on(worker))

    def _book(self, worker: WorkerInfo, prompt: HashedPrompt, claim: Claim, now: float) -> Booking:
        self._speeds.record_booking(worker)
        self._bookings.record_new_blocks(worker, claim.new_blocks)
        if not worker.capabilities.kv_events:
            self._index.record_route(worker, prompt.hashes)
        if claim.demand is not None:
            remote = claim.demand if worker.role == "prefill" else 0.0
            recent = RecentPrompt(now, prompt.length, claim.tokens, remote)
            self._bookings.record_prompt(recent, claim.demand)
            self._bookings.reuse.observe(prompt.hashes, now)
        deadline = Deadline(now + claim.due[0], claim.due[1]) if claim.due else NO_DEADLINE
        work = claim.tokens, claim.seconds, deadline
        return self._bookings.book(worker, prompt, now, *work, claim.is_incoming)

    def _record_advance(self, booking: Booking) -> None:
        if message := self._own.get(booking):
            self._changes[message.id, Advanced] = Advanced(message.id, booking.is_released)
            if booking.is_released:
                del self._own[booking]

    def _book_for_peer(self, claim: _PeerClaim, now: float) -> None:
        sent, kv_format = claim.message, self._registry.format
        if (worker := self._registry.connected.get(sent.worker)) is None or kv_format is None:
            return
        prompt = HashedPrompt(
            length=sent.length,
            block_size=kv_format.block_size,
            blocks=blocks_for(sent.length, kv_format.block_size),
            hashes=sent.hashes,
            choices=sent.choices,
            needs_logprobs=False,
            priority=sent.priority,
            groups=groups_of(kv_format),
            generated=sent.generated,
        )
        asked = Claim(
            sent.tokens, sent.seconds, sent.new_blocks, sent.demand, sent.due, sent.is_incoming
        )
        claim.booking = self._book(worker, prompt, asked, now)
        claim.message = _without_history(sent)
        if claim.is_prefilled:
            self._bookings.mark_prefilled(claim.booking, now)

    def _release(self, claim: _PeerClaim, now: float) -> None:
        if claim.booking:
            self._bookings.release(claim.booking, now)
            claim.booking = None

    def _peer_claims_on(self, worker: WorkerInfo) -> list[_PeerClaim]:
        claims = (claim for each in self._peers.values() for claim in each.values())
        return [claim for claim in claims if claim.message.worker == worker.incarnation]


def _without_history(message: Booked) -> Booked:
    """A claim that is booked again must not count as new traffic."""
    return structs.replace(message, new_blocks=0, demand=None)
