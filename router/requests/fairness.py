"""Shares an overloaded pool among tenants, by the tokens that each has been served.

While the workers have room, nothing is held. Once they are full, a request waits here and not on a
worker, and the next place goes to the tenant that has been served least. A tenant that uses little
also gets a more urgent priority, so that it need not wait behind the prompts of one that floods.
"""

from collections import defaultdict

from relay_protocol.errors import OverloadedError
from router.requests.state import RequestState
from router.requests.tenants import TenantAccount, TenantLedger
from router.scheduling.bookings import Bookings
from router.scheduling.prefix_index import HashedPrompt
from router.workers.registry import WorkerRegistry

_HEAD_START = 2**32  # This is more than any two priorities that callers give can differ by.
_LIGHT_SHARE = 1 / 4  # A light tenant has at most this share of the room that another has.
_RECHECK_S = 0.25
# Routers' counts can disagree, so one waits for another's tenant only while the pool is this full.
_NEARLY_FULL = 0.75

_Queue = dict[int, dict[RequestState, None]]  # by priority, and then in order of arrival


class FairQueue:
    def __init__(
        self, registry: WorkerRegistry, bookings: Bookings, ledger: TenantLedger, router: int
    ) -> None:
        self._registry, self._bookings, self._ledger = registry, bookings, ledger
        self._router = router
        self._held = defaultdict[str, _Queue](dict)  # by tenant
        self._size = 0
        self._places: dict[object, tuple[str, float]] = {}  # each holder's tenant and share
        self._blocked_in: object = None  # the state in which no request could start

    def __len__(self) -> int:
        return self._size

    def __contains__(self, req: RequestState) -> bool:
        return req in self._held.get(req.request.tenant, {}).get(req.request.priority, ())

    def admit(self, req: RequestState, is_reserved: bool, now: float) -> bool:
        """True means that the request may start now. Otherwise `take_next` returns it later."""
        tenant = req.request.tenant
        self._ledger.charge(tenant, now, asked=req.prompt.length + req.inherited)
        self._ledger.count(tenant, held=1)
        self._held[tenant].setdefault(req.request.priority, {})[req] = None
        self._size += 1
        if is_reserved:
            self._start(req, self._priority(tenant, req.prompt, now), now)
        elif (turn := self._next_turn(now)) and turn[0] is req:
            self._start(*turn, now)
        return req not in self

    def take_next(self, now: float) -> RequestState | None:
        """This is called after every report, so it looks again only when something has changed."""
        registry, moment = self._registry, int(now / _RECHECK_S)
        state = (
            self._ledger.version,
            self._bookings.released,
            registry.ready_masks["decode"],
            moment,
        )
        if self._held and state != self._blocked_in and (turn := self._next_turn(now)):
            self._start(*turn, now)
            return turn[0]
        self._blocked_in = state
        return None

    def check_reservable(self, tenant: str, prompt: HashedPrompt, now: float) -> None:
        """A reserved request starts at once, so a reservation must not take another's turn."""
        served = self._ledger.account(tenant, now).served
        is_behind = any(x.served < served for x in self._ledger.active(now).values() if x.held)
        if is_behind or not self._has_room(tenant, self._priority(tenant, prompt, now), now):
            raise OverloadedError("the workers are full, and it is not this key's turn")

    def take_place(self, holder: object, tenant: str, prompt: HashedPrompt) -> None:
        """Count a running request, or a reservation."""
        self._places[holder] = tenant, (share := self._share(prompt))
        self._ledger.count(tenant, running=1, share=share)

    def record_token(self, req: RequestState) -> None:
        self._ledger.record_token(req.request.tenant)

    def discard(self, holder: RequestState | str) -> None:
        """The request or the reservation has ended."""
        if place := self._places.pop(holder, None):
            self._ledger.count(place[0], running=-1, share=-place[1])
        elif isinstance(holder, RequestState) and holder in self:
            self._remove(holder)

    def _next_turn(self, now: float) -> tuple[RequestState, int] | None:
        """The request that may start now, if there is one, and the priority that it gets."""
        tenant = min(self._held, key=lambda name: self._ledger.account(name, now).served)
        req = next(iter(self._held[tenant][min(self._held[tenant])]))
        priority = self._priority(tenant, req.prompt, now)
        return (req, priority) if self._has_room(tenant, priority, now) else None

    def _priority(self, tenant: str, prompt: HashedPrompt, now: float) -> int:
        """A light tenant goes ahead of one that fills the pool, or that has been served more."""
        own, accounts = self._ledger.account(tenant, now), self._ledger.active(now).values()
        share = (own.all_share + self._share(prompt)) / _LIGHT_SHARE
        heavy = [other for other in accounts if other.all_share >= share]
        if heavy and self._fullness(prompt.priority) >= _NEARLY_FULL:
            return prompt.priority - _HEAD_START
        has_had_less = any(own.served <= other.served for other in heavy)
        return prompt.priority - _HEAD_START * (has_had_less and self._prompts_queue())

    def _has_room(self, tenant: str, priority: int, now: float) -> bool:
        if (fullness := self._fullness(priority)) < _NEARLY_FULL:
            return True
        own = self._ledger.account(tenant, now)
        return fullness < 1 and not self._is_peers_turn(own, self._ledger.active(now))

    def _share(self, prompt: HashedPrompt) -> float:
        """How much of a decode worker a request fills."""
        if not (workers := self._registry.ready["decode"]):
            return 0.0
        hello, blocks = workers[0].hello, workers[0].groups.held(prompt.blocks)
        if hello.pages(prompt.length):
            blocks = workers[0].blocks_when_paged(prompt.blocks)
        return max(prompt.choices / hello.limits.max_batch_size, blocks / hello.blocks)

    def _prompts_queue(self) -> bool:
        workers, loads = self._registry.connected.values(), self._bookings.loads
        return sum(len(loads[worker.index].backlog) for worker in workers) >= len(workers)

    def _fullness(self, priority: int) -> float:
        """The share of the decode workers that a request of this priority could not take over."""
        workers, shares = self._registry.ready["decode"], 0.0
        for worker in workers:
            load, hello = self._bookings.loads[worker.index], worker.hello
            if staying := load.sequences_up_to(priority):
                blocks = self._bookings.blocks(worker) * staying / load.sequences
                shares += max(staying / hello.limits.max_batch_size, blocks / hello.blocks)
        return shares / len(workers) if workers else 1.0

    def _is_peers_turn(self, own: TenantAccount, accounts: dict[str, TenantAccount]) -> bool:
        """Within one tenant, the turn goes to the router that has the fewest running."""
        rank = own.served, own.running, self._router
        return any(
            load.held and (account.served, load.running, router) < rank
            for account in accounts.values()
            for router, load in account.peers.items()
        )

    def _start(self, req: RequestState, priority: int, now: float) -> None:
        self.take_place(req, req.request.tenant, req.prompt)
        self._ledger.charge(req.request.tenant, now, served=req.prompt.length + req.inherited)
        self._remove(req)
        if priority != req.request.priority:
            req.set_priority(priority)

    def _remove(self, req: RequestState) -> None:
        tenant, priority = req.request.tenant, req.request.priority
        queue = self._held[tenant]
        del queue[priority][req]
        self._size -= 1
        if not queue[priority]:
            del queue[priority]
        if not queue:
            del self._held[tenant]
        self._ledger.count(tenant, held=-1)
