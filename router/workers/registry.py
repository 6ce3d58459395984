"""Which workers the router has, and which of them can take new requests."""

from collections import deque

from msgspec import structs

from kv_cache.groups import groups_of
from relay_protocol.errors import NotFoundError, SettingsError
from relay_protocol.messages import Endpoint, ExpertTokens, Hello, KvFormat, OwnEvent
from relay_protocol.requests import Request
from relay_protocol.shard import dp_rank_of, worker_of
from relay_protocol.views import ExpertLoad, Role, State, WorkerLoad


class WorkerInfo:
    """One connection of one worker, or of one data-parallel rank. Only the registry changes it."""

    def __init__(self, hello: Hello, index: int, restarts: int) -> None:
        self.hello = hello
        self.name, self.role, self.incarnation = hello.worker, hello.role, hello.incarnation
        self.capabilities, self.groups = hello.capabilities, groups_of(hello.format)
        self.replica, self.dp_rank = worker_of(self.name), dp_rank_of(self.name)
        self.ranks = [self]  # the latest under each of the replica's ranks, even if it is lost
        self.lockstep: list[WorkerInfo] = []  # the other connected ranks that enter its every step
        self.index = index  # its bit in every mask of workers
        self.restarts = restarts  # earlier processes that served under this name
        self.state: State = "ready"
        self.lost_at = 0.0
        self.is_suspect = False  # see `WorkerRegistry.mark_suspect`
        self.load: WorkerLoad | None = None
        self.experts: ExpertLoad | None = None
        self.cache_clears = 0
        self.token_counts: deque[tuple[float, int]] = deque(maxlen=2)  # (time, tokens generated)

    @property
    def is_whole(self) -> bool:
        """Whether all of its replica's ranks are connected."""
        return sum(rank.state != "lost" for rank in self.ranks) == self.hello.dp_ranks

    def blocks_when_paged(self, blocks: int) -> int:
        """What a paged sequence of this many blocks takes of the pool."""
        hello = self.hello
        return self.groups.held_when_paged(blocks, hello.blocks, hello.limits.max_prefill_tokens)

    def tokens_per_second(self, now: float) -> float:
        if not (self.load and self.load.decoding and now > self.token_counts[0][0]):
            return 0.0
        since, generated = self.token_counts[0]
        return round((self.load.generated - generated) / (now - since), 1)


class WorkerRegistry:
    def __init__(self, expected: int) -> None:
        """`expected` counts the data-parallel ranks of all the workers."""
        self._expected = expected
        self._by_index: list[WorkerInfo] = []
        self._free_indices: list[int] = []
        self.by_name: dict[str, WorkerInfo] = {}  # the latest under each name, even if it is lost
        self.by_replica: dict[str, list[WorkerInfo]] = {}  # the `ranks` of each
        self.connected: dict[str, WorkerInfo] = {}  # by incarnation
        self.ready: dict[Role, list[WorkerInfo]] = {"prefill": [], "decode": []}
        self.ready_masks: dict[Role, int] = {"prefill": 0, "decode": 0}
        self.fetch_mask = 0  # the ready workers that can send and fetch a prefix
        self.has_started = False  # Every expected worker has joined at least once.
        self.max_context = self.block_size = 0
        # The first worker fixes the format, so that no reply can mix two models.
        self.format: KvFormat | None = None
        self._is_format_fixed = False
        # A request can move to any worker, so each option needs them all. This names one without.
        self.unsupported_options: dict[str, WorkerInfo] = {}

    def add(self, hello: Hello) -> WorkerInfo:
        """A replacement takes over its predecessor's name and index."""
        before = self.by_name.get(hello.worker)
        if before and before.state != "lost":
            raise SettingsError(f"a worker named {hello.worker} is already serving")
        self._adopt_format(hello)
        if before:
            self._forget(before)
        index = self._free_indices.pop() if self._free_indices else len(self._by_index)
        restarts = before.restarts + (before.incarnation != hello.incarnation) if before else 0
        worker = WorkerInfo(hello, index, restarts)
        self._by_index[index : index + 1] = [worker]
        self.by_name[worker.name] = self.connected[worker.incarnation] = worker
        worker.ranks = self.by_replica.setdefault(worker.replica, [])
        worker.ranks.append(worker)
        _update_lockstep(worker.ranks)
        self.ready[worker.role].append(worker)
        self.ready_masks[worker.role] |= 1 << index
        self.fetch_mask |= worker.capabilities.prefix_fetch << index
        self.unsupported_options = {
            option: each
            for each in self.by_name.values()
            for option in each.capabilities.unsupported_options
        }
        self.max_context = min(each.hello.max_context for each in self.by_name.values())
        self.has_started |= len(self.by_name) >= self._expected
        return worker

    def context_for(self, request: Request) -> int:
        """Tokens that all attend to each other need their whole context in the pool."""
        if not any(image.is_bidirectional for image in request.images):
            return self.max_context
        pagings = filter(None, (each.hello.paging for each in self.by_name.values()))
        return min([self.max_context, *(paging.length for paging in pagings)])

    def mark_draining(self, worker: WorkerInfo) -> None:
        if worker.state == "ready":
            worker.state = "draining"
            self.ready[worker.role].remove(worker)
            self.ready_masks[worker.role] ^= 1 << worker.index
            self.fetch_mask &= ~(1 << worker.index)

    def mark_lost(self, worker: WorkerInfo, now: float) -> None:
        self.mark_draining(worker)
        worker.state, worker.lost_at = "lost", now
        del self.connected[worker.incarnation]
        _update_lockstep(worker.ranks)

    def mark_suspect(self) -> None:
        """Treat every decode worker as possibly dead until its next heartbeat.

        When a machine fails, its workers die together, but the router notices them one by one.
        """
        for worker in self.ready["decode"]:
            worker.is_suspect = True

    def forget(self, replica: str) -> None:
        """Remove a lost worker from the list."""
        for rank in self.by_replica.pop(replica, [])[:]:
            self._forget(rank)

    def record_heartbeat(self, incarnation: str) -> None:
        """A rank stays suspect while another is missing, as the worker may be about to end."""
        worker = self.connected[incarnation]
        worker.is_suspect = not worker.is_whole

    def record_load(self, worker: WorkerInfo, load: WorkerLoad, now: float) -> None:
        if not (worker.load and worker.load.decoding):
            worker.token_counts.clear()
        if not worker.token_counts or now - worker.token_counts[-1][0] >= 1:
            worker.token_counts.append((now, load.generated))
        worker.load = load

    def record_event(self, worker: WorkerInfo, event: OwnEvent) -> None:
        if isinstance(event, ExpertTokens):
            worker.experts = event.load
        else:
            worker.cache_clears += 1

    def record_endpoint(self, worker: WorkerInfo, endpoint: Endpoint) -> None:
        worker.hello = structs.replace(worker.hello, endpoint=endpoint)

    def find_ready(self, name: str, role: Role) -> WorkerInfo:
        return self.find_ready_ranks(name, role)[0]

    def find_ready_ranks(self, name: str, role: Role) -> list[WorkerInfo]:
        """The ready ranks of the worker with this name, or the one rank that has it."""
        if found := [
            each for each in self._named(name) if (each.role, each.state) == (role, "ready")
        ]:
            return found
        known = ", ".join(each.name for each in self.ready[role]) or "none"
        raise NotFoundError(f"no live {role} worker is named {name[:80]!r} (there are: {known})")

    def find_connected(self, name: str) -> WorkerInfo:
        """Of a worker with several ranks, this returns any one."""
        if found := next((each for each in self._named(name) if each.state != "lost"), None):
            return found
        known = ", ".join(each.name for each in self.connected.values()) or "none"
        raise NotFoundError(f"no live worker is named {name[:80]!r} (there are: {known})")

    def sample(self, mask: int, limit: int, turn: int) -> list[WorkerInfo]:
        """Up to `limit` of the workers in `mask`. The starting point rotates with `turn`."""
        found: list[WorkerInfo] = []
        below = mask & ((1 << turn * limit % len(self._by_index)) - 1)
        for part in (below, mask ^ below):
            while part and len(found) < limit:
                found.append(self._by_index[part.bit_length() - 1])
                part ^= 1 << found[-1].index
        return found

    def _named(self, name: str) -> list[WorkerInfo]:
        return [self.by_name[name]] if name in self.by_name else self.by_replica.get(name, [])

    def _forget(self, worker: WorkerInfo) -> None:
        del self.by_name[worker.name]
        worker.ranks.remove(worker)
        self._free_indices.append(worker.index)

    def _adopt_format(self, hello: Hello) -> None:
        """A worker with no KV events shares no hash or block, so its format binds no other."""
        binds = hello.capabilities.kv_events
        if not (self.format and self._is_format_fixed):
            self.format, self.block_size = hello.format, hello.format.block_size
            self._is_format_fixed = binds
        elif binds and (mismatch := hello.format.mismatch(self.format)):
            raise SettingsError(f"its model or KV format is not the cluster's: {mismatch}")


def _update_lockstep(ranks: list[WorkerInfo]) -> None:
    stepping = [rank for rank in ranks if rank.hello.in_lockstep and rank.state != "lost"]
    for rank in ranks:
        rank.lockstep = [other for other in stepping if other is not rank]
