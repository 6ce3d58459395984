"""What each way of serving one prompt would cost, from the speeds that the workers measure.

Costs are in seconds of this request's time to first token. A delay to another sequence's tokens
is multiplied by the first-token target, and divided by the token-gap target.
"""

from operator import itemgetter
from typing import NamedTuple

from relay_protocol.requests import Image
from relay_protocol.settings import Settings
from relay_protocol.step_time import LONE_STEP, RESUME_SECONDS, SLOWDOWN
from relay_protocol.views import Blocks
from router.scheduling.bookings import BookedLoad, Bookings, PrefillOrder
from router.scheduling.kv_index import KvIndex, SwappedRun
from router.scheduling.prefix_index import HashedPrompt
from router.workers.breakers import Circuit
from router.workers.registry import WorkerInfo
from router.workers.speeds import SpeedTracker

_LATE_WEIGHT = 4.0  # the extra cost of each second past a target
_COMPUTE_WEIGHT = 1.0  # what a second of computing costs the requests that come later
_LINK_WEIGHT = 0.25  # what a second on a link costs them
_REUSE_CHANCE = 0.25  # that an evicted block would have been needed again
_HOST_SPEED, _DISK_SPEED = 8e9, 1e9  # bytes a second read from the swap: assumed, not measured
_LOAD_SECONDS = 0.05  # to check and pack an adapter, apart from reading it
_MIN_PREFILL_SHARE = 1 / 16  # of a decode worker's time
_NOTHING_SWAPPED = SwappedRun()


class CostEstimate(NamedTuple):
    """The cost of a plan, or of one worker's part in it."""

    worker: WorkerInfo
    cost: float
    first_token: float  # seconds that this adds to the time to first token
    seconds: float = 0.0  # how long the worker would be busy with the prompt
    reused: int = 0  # blocks that the worker would not have to compute
    source: WorkerInfo | None = None  # the worker that it would first fetch some of those from


class CostModel:
    """Estimates for one prompt at one moment. It reads the router's state, and changes nothing."""

    def __init__(
        self,
        settings: Settings,
        index: KvIndex,
        bookings: Bookings,
        speeds: SpeedTracker,
        resting: set[Circuit],
        prompt: HashedPrompt,
        chunk: int,
        now: float,
    ) -> None:
        """`chunk` is the number of prompt tokens in one of a decode worker's steps."""
        self.prompt, self.resting, self._now = prompt, resting, now
        self._index, self._bookings, self._speeds = index, bookings, speeds
        self._loads, self._mean_output = bookings.loads, bookings.mean_output_tokens
        self._step, self._median_step = speeds.step, speeds.median_step
        self._order = PrefillOrder.of(prompt)
        self._resident = index.resident
        present, self._stored = index.overlaps(prompt)
        pending = bookings.pending.overlaps(prompt.hashes)
        # A transfer skips the blocks that are present, even if the worker cannot resume on them.
        self.cached = self._present = present.union(pending)
        if not prompt.groups.is_plain:
            # A prompt that has already passed the branch will leave no checkpoint or window there.
            self.cached = self._stored.union(pending.beyond(present).up_to(prompt.last_boundary))
        self._active = bookings.active.overlaps(prompt.hashes)
        self._decode_costs: dict[WorkerInfo, CostEstimate] = {}
        self._source: tuple[WorkerInfo, int] | None = None
        self._unloaded_ttft = self._median_step.prefill(0, prompt.length, chunk)
        target = settings.model.ttft_target
        self._ttft_target = SLOWDOWN * self._unloaded_ttft if target is None else target / 1000
        self._itl_target = self._sliced_step = settings.worker.itl_target / 1000
        if (shortest_gap := self._median_step.predict(LONE_STEP)) > self._itl_target:
            # No plan can meet that target, and gaps that are weighed by it would drown all else.
            self._itl_target = SLOWDOWN * shortest_gap

    def allow_fetch_from(self, holders: list[WorkerInfo]) -> None:
        """Let plans fetch the prefix from whichever of these has reported the most of it."""
        stored = [(worker, self._stored.of(worker.index)) for worker in holders]
        self._source = max(stored, key=itemgetter(1), default=None)

    def swapped(self, worker: WorkerInfo, cached: int) -> SwappedRun:
        cache = self._index.caches[worker]
        return cache.swapped_run(self.prompt, cached) if cache.swapped else _NOTHING_SWAPPED

    def swap_holders(self) -> int:
        """A bitmask of the workers whose swap may have what some cached prefix lacks to go on."""
        hashes, last_group, mask = self.prompt.hashes, self.prompt.groups.all[-1], 0
        for depth in {0, *(depth for depth, _ in self._present.levels)}:
            keys = hashes[depth : depth + 1]
            if depth and last_group.reach:
                keys.append(last_group.key(hashes[depth - 1]))
            for key in keys:
                mask |= self._index.swapped.holders(key)
        return mask

    def active_blocks(self, worker: WorkerInfo) -> int:
        """The blocks that the worker would hold with this request.

        Bookings omit output tokens, and reports omit just-routed prompts, so the larger is used.
        """
        blocks = worker.load.blocks if worker.load else Blocks()
        held = max(self._bookings.blocks(worker), blocks.in_use) + blocks.quarantined
        if worker.hello.pages(self.prompt.length):
            return held + worker.blocks_when_paged(self.prompt.blocks)
        shared = worker.groups.full * self._active.of(worker.index)
        return held + worker.groups.held(self.prompt.blocks) - shared

    def missing_blocks(self, worker: WorkerInfo) -> int:
        return self.prompt.blocks - self._present.of(worker.index)

    def lacks_adapter(self, worker: WorkerInfo) -> bool:
        adapter = self.prompt.adapter
        return adapter is not None and not self._resident.has(worker, adapter.key)

    def images_to_encode(self, worker: WorkerInfo, cached: int) -> list[Image]:
        """A worker needs an image's features unless its `cached` blocks cover the whole image."""
        tokens = min(cached * self.prompt.block_size, self.prompt.length - 1)
        uncovered = (image for image in self.prompt.images if image.stop > tokens)
        return [image for image in uncovered if not self._resident.has(worker, image.key)]

    def local(self, decode: WorkerInfo) -> CostEstimate:
        decoding = self._decode_costs[decode] = self._decode_cost(decode)
        return self._best_plan(decode, decoding, 0.0)

    def receive(self, decode: WorkerInfo) -> CostEstimate:
        """The decode worker's part in a remote plan. Call `local` for that worker first."""
        decoding = self._decode_costs[decode]
        cost = decoding.cost + self._eviction_cost(decode)
        return CostEstimate(decode, cost, decoding.first_token)

    def best_link(self, prefills: list[WorkerInfo], decode: WorkerInfo) -> float:
        """The cost of writing the prompt to `decode` over the fastest of these workers' links."""
        fastest = max(prefills, key=lambda prefill: self._speeds.bandwidth(prefill, decode))
        writes = self._write_time(fastest, decode, self.missing_blocks(decode))
        return _LINK_WEIGHT * writes + self._stall_cost(writes - self._unloaded_ttft)

    def remote(self, prefill: WorkerInfo, receive: CostEstimate) -> CostEstimate:
        decode, missing = receive.worker, self.missing_blocks(receive.worker)
        plan = self._best_plan(prefill, receive, self._message_delay(decode))
        if prefill.hello.pages(self.prompt.length):  # It computes all that decode lacks.
            cached = self.cached.of(decode.index)
            reused = min(plan.reused, cached + sum(self.swapped(decode, cached)[:2]))
            plan = self._plan(prefill, receive, self._message_delay(decode), reused, None)
        chunk = prefill.hello.limits.max_prefill_tokens // self.prompt.block_size + 1
        writes = self._write_time(prefill, decode, missing)
        if decode.capabilities.handoff == "pull":
            # Decode reads the blocks only when they are all computed, and samples the first token.
            late = writes + self._message_delay(decode) + self._decode_step(decode)
            cost = plan.cost + _LINK_WEIGHT * writes + late
            return plan._replace(cost=cost, first_token=plan.first_token + late)
        last_write = self._write_time(prefill, decode, min(missing, chunk))
        not_overlapped = max(last_write, writes - plan.seconds)
        cost = plan.cost + _LINK_WEIGHT * writes + self._stall_cost(not_overlapped)
        return plan._replace(cost=cost)

    def _stall_cost(self, seconds: float) -> float:
        """The cost of writes that continue for this long after the first token."""
        return max(0.0, seconds) + _LATE_WEIGHT * max(0.0, seconds - self._itl_target)

    def _decode_cost(self, decode: WorkerInfo) -> CostEstimate:
        """The request's own token gaps, what it adds to others' gaps, and any wait for room."""
        step, prompt, load = self._step(decode), self.prompt, self._loads[decode.index]
        context = prompt.length + self._mean_output / 2
        added = prompt.choices * (step.per_row + step.per_context * context)
        gap, others = self._own_decode_step(decode) + added, load.sequences * added
        if decode.lockstep:
            slowest = self._decode_step(decode)
            gap = max(gap, slowest)
            others += self._peer_sequences(decode) * (gap - slowest)
        gaps = gap + others + _LATE_WEIGHT * max(0.0, gap - self._itl_target)
        # The request would preempt less urgent sequences, each assumed to hold an equal share.
        staying, blocks = load.sequences_up_to(prompt.priority), self.active_blocks(decode)
        if staying < load.sequences:
            own = decode.groups.held(prompt.blocks)
            blocks = own + (blocks - own) * staying // load.sequences
        fullness = max(
            blocks / decode.hello.blocks,
            (staying + prompt.choices) / decode.hello.limits.max_batch_size,
        )
        wait = max(0.0, fullness - 1) * self._mean_output * gap
        cost = self._ttft_target * gaps / self._itl_target
        if prompt.adapter and self.lacks_adapter(decode):
            wait += self._load_time()
            cost += _COMPUTE_WEIGHT * self._load_time()
        return CostEstimate(decode, cost, wait)

    def _load_time(self) -> float:
        return _LOAD_SECONDS + self.prompt.adapter.size / _DISK_SPEED if self.prompt.adapter else 0

    def _preparation(self, worker: WorkerInfo, reused: int) -> float:
        """The seconds that the worker would spend beside its steps, before it has all it needs."""
        tokens = sum(image.tokens for image in self.images_to_encode(worker, reused))
        seconds = tokens * self._speeds.per_image_token(worker) if tokens else 0.0
        is_loading = worker.role == "prefill" and self.lacks_adapter(worker)
        return seconds + (self._load_time() if is_loading else 0.0)

    def _best_plan(self, worker: WorkerInfo, decoding: CostEstimate, delay: float) -> CostEstimate:
        """The cheapest way for `worker` to get the prompt's KV: by cache, swap or prefix fetch."""
        if self.prompt.needs_logprobs:
            return self._plan(worker, decoding, delay, 0, None)
        cached = self.cached.of(worker.index)
        if cached and self._loads[worker.index].incoming:
            cached = self._stored.of(worker.index)  # Booked blocks may still be in transit.
        in_memory, on_disk, host_bytes, disk_bytes = self.swapped(worker, cached)
        restoring = host_bytes / _HOST_SPEED + disk_bytes / _DISK_SPEED
        plan = self._plan(worker, decoding, delay + restoring, cached + in_memory + on_disk, None)
        if self._source is None or self._source[1] <= cached:
            return plan
        source, blocks = self._source
        if (source, worker) in self.resting or not worker.capabilities.prefix_fetch:
            return plan
        fetching = delay + 2 * self._message_delay(worker)  # The source answers in mid-step.
        fetching += self._write_time(source, worker, blocks - cached)
        fetched = self._plan(worker, decoding, fetching, blocks, source)
        return fetched if fetched.cost < plan.cost else plan

    def _plan(
        self,
        worker: WorkerInfo,
        decoding: CostEstimate,
        delay: float,
        reused: int,
        source: WorkerInfo | None,
    ) -> CostEstimate:
        """`delay` is the time until the prompt could start if the worker were idle."""
        prompt, step, load = self.prompt, self._step(worker), self._loads[worker.index]
        start = min(reused * prompt.block_size, prompt.length - 1)
        stop, running = prompt.length + prompt.generated, self._decoding_count(worker)
        stall = 0.0  # how far past the target the running sequences' next gap would go
        if running:
            decode_step, work = self._decode_step(worker), step.arithmetic(start, stop)
            seconds = work + decode_step
            if worker.capabilities.own_scheduler:
                seconds = max(seconds, work / self._prefill_share(worker, decode_step))
            else:  # Another engine computes the prompt in whole chunks.
                stall = max(0.0, seconds - self._itl_target)
        else:
            work = seconds = step.prefill(start, stop, worker.hello.limits.max_prefill_tokens)
            if worker.lockstep:
                seconds = max(seconds, self._behind_peers(worker, stop - start))
        prepared = self._preparation(worker, reused) if prompt.images or prompt.adapter else 0.0
        work, seconds = work + prepared, seconds + prepared
        if load.prefill_tokens and (ahead := load.backlog.ahead_of(self._order, self._now)):
            queue = max(ahead, self._message_delay(worker))
            wait = max(delay + decoding.first_token, queue) + seconds
        else:
            wait = delay + (decoding.first_token + self._message_delay(worker)) + seconds
        delayed = running and self._protected(worker)
        cost = (
            decoding.cost
            + wait
            + _LATE_WEIGHT * (max(0.0, wait - self._ttft_target) + stall)
            + self._ttft_target * delayed * work / (self._itl_target * self._mean_output)
            + _COMPUTE_WEIGHT * (self._median_step.arithmetic(start, prompt.length) + prepared)
            + self._eviction_cost(worker)
        )
        return CostEstimate(worker, cost, wait, seconds, reused, source)

    def _prefill_share(self, decode: WorkerInfo, decode_step: float) -> float:
        """The share of each step that a busy decode worker would give this prompt."""
        if not self._protected(decode):
            return 1.0
        gap = self._sliced_step
        if self.prompt.generated:
            gap = max(gap, decode_step + RESUME_SECONDS)
        return max(_MIN_PREFILL_SHARE, 1 - decode_step / gap)

    def _eviction_cost(self, worker: WorkerInfo) -> float:
        """The cost of recomputing what the prompt evicts. A busy cache evicts newer blocks."""
        tokens = self.missing_blocks(worker) * self.prompt.block_size * _REUSE_CHANCE
        tokens *= self._bookings.churn(worker)
        return (1 + _COMPUTE_WEIGHT) * tokens * self._median_step.per_token

    def _message_delay(self, worker: WorkerInfo) -> float:
        """A worker reads messages between steps, so a message waits half a step on average."""
        load, running = self._loads[worker.index], self._decoding_count(worker)
        if worker.lockstep:
            load = max(load, *self._peer_loads(worker), key=self._backlog)
        if not load.prefill_tokens:
            return self._decode_step(worker) / 2 if running else 0.0
        chunk = worker.hello.limits.max_prefill_tokens
        step = self._sliced_step if running else self._step(worker).prefill(0, chunk, chunk)
        return min(self._backlog(load), step / 2)

    def _backlog(self, load: BookedLoad) -> float:
        return load.backlog.remaining(self._now)

    def _behind_peers(self, worker: WorkerInfo, tokens: int) -> float:
        """How long a prompt's steps would be held up by the chunks of ranks in lockstep."""
        chunk = worker.hello.limits.max_prefill_tokens
        backlog = max(map(self._backlog, self._peer_loads(worker)))
        return min(backlog, -(-tokens // chunk) * self._step(worker).prefill(0, chunk, chunk))

    def _decode_step(self, decode: WorkerInfo) -> float:
        """A step lasts as long as that of the slowest rank in lockstep."""
        own = self._own_decode_step(decode)
        return max(own, *map(self._own_decode_step, decode.lockstep)) if decode.lockstep else own

    def _own_decode_step(self, decode: WorkerInfo) -> float:
        step, load = self._step(decode), self._loads[decode.index]
        context = load.context + load.sequences * self._mean_output / 2
        return step.base + step.per_row * load.sequences + step.per_context * context

    def _decoding_count(self, worker: WorkerInfo) -> int:
        if worker.role != "decode":
            return 0
        return self._loads[worker.index].sequences + self._peer_sequences(worker)

    def _protected(self, decode: WorkerInfo) -> int:
        """The sequences that the prompt is sliced for. On its own rank, less urgent ones wait."""
        own = self._loads[decode.index].sequences_up_to(self.prompt.priority)
        return own + self._peer_sequences(decode)

    def _peer_sequences(self, decode: WorkerInfo) -> int:
        return sum([load.sequences for load in self._peer_loads(decode)]) if decode.lockstep else 0

    def _peer_loads(self, worker: WorkerInfo) -> list[BookedLoad]:
        return [self._loads[rank.index] for rank in worker.lockstep]

    def _write_time(self, sender: WorkerInfo, receiver: WorkerInfo, blocks: int) -> float:
        return receiver.groups.transfer_bytes(blocks) / self._speeds.bandwidth(sender, receiver)
