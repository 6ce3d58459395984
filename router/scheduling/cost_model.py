"""What each way of serving one prompt would cost, from the speeds that the workers measure.

Costs are in seconds of this request's time to first token. What it does to another request counts
by the share of that request's target which it uses up, times this one's first-token target.
"""

from operator import attrgetter
from typing import NamedTuple

from relay_protocol.messages import Pace
from relay_protocol.settings import Settings
from relay_protocol.step_time import (
    MIN_CHUNK_SHARE,
    SWAP_SPEEDS,
)
from router.scheduling.backlog import NO_DEADLINE, PrefillOrder
from router.scheduling.bookings import Bookings
from router.scheduling.holdings import Holdings
from router.scheduling.lateness import lateness, overtaking
from router.scheduling.outlook import Outlooks
from router.scheduling.prompt_times import PromptTimes
from router.workers.breakers import Circuit
from router.workers.registry import WorkerInfo
from router.workers.speeds import SpeedTracker

_LATE_WEIGHT = 4.0  # the extra cost of each second by which a gap passes its target
_COMPUTE_WEIGHT = 1.0  # what a second of computing costs the requests that come later
_LINK_WEIGHT = 0.25  # what a second on a link costs them
# These two weigh what a prompt does to the streams of a decode worker, and to a prefill queue.
_CROWDING_WEIGHT, _QUEUE_WEIGHT = 0.6, 0.2
_MEAN_STEP = 2  # With its prompts, a busy worker's mean step is about this many decode steps.
_REUSE_CHANCE = 0.25  # that an evicted block would have been needed again
_LOAD_SECONDS = 0.05  # to check and pack an adapter, apart from reading it
_MIN_IDLE = 1 / 16  # of a prefill worker's time
_MIN_SLACK = 1 / 32  # of the gap target
_HANDOVER_SHARES = 1 / 8, 1 / 4, 1 / 2  # of the uncached tokens, which decode may be left with


class CostEstimate(NamedTuple):
    """The cost of a plan, or of one worker's part in it."""

    worker: WorkerInfo
    cost: float
    first_token: float  # seconds that this adds to the time to first token
    seconds: float = 0.0  # how long the worker would be busy with the prompt
    reused: int = 0  # blocks that the worker would not have to compute
    source: WorkerInfo | None = None  # the worker that it would first fetch some of those from
    pace: Pace | None = None
    # After an early handover, this is the decode worker's part. It reuses what it has received.
    rest: "CostEstimate | None" = None


class _Source(NamedTuple):
    """A worker from which others could fetch a prefix."""

    blocks: int
    restore_seconds: float  # for the part that is in its swap
    worker: WorkerInfo


class CostModel:
    """Estimates for one prompt at one moment. It reads the router's state, and changes nothing."""

    def __init__(
        self,
        settings: Settings,
        holdings: Holdings,
        bookings: Bookings,
        speeds: SpeedTracker,
        resting: set[Circuit],
        chunk: int,
        now: float,
    ) -> None:
        """`chunk` is the number of prompt tokens in one of a decode worker's steps."""
        self.holdings, self.resting, self._now = holdings, resting, now
        self.prompt = prompt = holdings.prompt
        self._bookings, self._speeds = bookings, speeds
        self._loads, self._mean_output = bookings.loads, bookings.mean_output_tokens
        self._step, self._median_step = speeds.step, speeds.median_step
        self._outlooks = Outlooks(bookings, speeds, now)
        self._outlook, self._order = self._outlooks.of, PrefillOrder.of(prompt)
        self._decode_costs: dict[WorkerInfo, CostEstimate] = {}
        self._source: _Source | None = None
        self._times = PromptTimes(settings, prompt, bookings, speeds, self._outlooks, chunk, now)
        self.ttft_target = self._times.ttft_target

    def allow_fetch_from(self, holders: list[WorkerInfo]) -> None:
        """Let plans fetch the prefix from whichever of these has reported the most of it."""
        sources = []
        for worker in holders:
            stored = self.holdings.stored.of(worker.index)
            swapped = self.holdings.swapped(worker, stored)
            sources.append(_Source(stored + swapped.blocks, swapped.seconds, worker))
        self._source = max(sources, key=lambda x: (x.blocks, -x.restore_seconds), default=None)

    def waiting_cost(self, seconds: float) -> float:
        """The part of a plan's cost that is due to its first token coming in `seconds` from now."""
        return self.ttft_target * lateness((self.prompt.waited + seconds) / self.ttft_target)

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
        writes = self._write_time(fastest, decode, self.holdings.missing_blocks(decode))
        return _LINK_WEIGHT * writes + self._stall_cost(writes - self._times.unloaded)

    def remote(self, prefill: WorkerInfo, receive: CostEstimate) -> CostEstimate:
        decode, holdings = receive.worker, self.holdings
        # kvrelay's own workers reserve blocks in the middle of a step.
        reserving = 0.0 if decode.capabilities.own_scheduler else self._times.message_delay(decode)
        plan = self._best_plan(prefill, receive, reserving)
        if prefill.hello.pages(self.prompt.length):  # It computes all that decode lacks.
            cached = holdings.cached.of(decode.index)
            reused = min(plan.reused, cached + holdings.swapped(decode, cached).blocks)
            plan = self._plan(prefill, receive, reserving, reused)
        writes, last_write = self._write_times(prefill, decode)
        if decode.capabilities.handoff == "pull":
            # Decode reads the blocks only when they are all computed, and samples the first token.
            late = writes + self._times.message_delay(decode) + self._outlook(decode).decode_step
            cost = plan.cost + _LINK_WEIGHT * writes + late
            return plan._replace(cost=cost, first_token=plan.first_token + late)
        not_overlapped = max(last_write, writes - plan.seconds)
        cost = plan.cost + _LINK_WEIGHT * writes + self._stall_cost(not_overlapped)
        return plan._replace(cost=cost)

    def with_early_handover(self, whole: CostEstimate, receive: CostEstimate) -> CostEstimate:
        """Leave the end of a remote prompt to its decode worker, if that is cheaper.

        That frees a prefill worker which is in demand, and uses a decode worker's slack.
        """
        prefill, decode, prompt = whole.worker, receive.worker, self.prompt
        first = max(whole.reused, self.holdings.cached.of(decode.index))
        new = len(prompt.hashes) - first
        if whole.source or not self._can_hand_over(prefill, decode, new * prompt.block_size):
            return whole
        (writes, last_write), plans = self._write_times(prefill, decode), [whole]
        for boundary in (len(prompt.hashes) - round(share * new) for share in _HANDOVER_SHARES):
            start = self._plan(prefill, receive, 0.0, whole.reused, boundary * prompt.block_size)
            arrival = start.first_token + max(last_write, writes - start.seconds)
            cost = start.cost - self.waiting_cost(start.first_token) + _LINK_WEIGHT * writes
            # Decode hears of the last write, and then of its own part, only between steps.
            before = CostEstimate(decode, cost - self._eviction_cost(decode), arrival)
            rest = self._plan(decode, before, self._times.message_delay(decode), boundary)
            plans.append(start._replace(cost=rest.cost, first_token=rest.first_token, rest=rest))
        return _cheapest(*plans)

    def _can_hand_over(self, prefill: WorkerInfo, decode: WorkerInfo, new_tokens: int) -> bool:
        prompt = self.prompt
        least = max(prompt.block_size, MIN_CHUNK_SHARE * prefill.hello.limits.max_prefill_tokens)
        return (
            new_tokens * _HANDOVER_SHARES[0] >= least
            and not (prompt.needs_logprobs or prompt.images)
            and all(self._times.is_paced(each) for each in (prefill, decode))
            and not any(each.hello.pages(prompt.length) for each in (prefill, decode))
        )

    def _write_times(self, prefill: WorkerInfo, decode: WorkerInfo) -> tuple[float, float]:
        """The seconds to write all that decode lacks, and the last chunk alone."""
        missing = self.holdings.missing_blocks(decode)
        last = min(missing, self._times.chunk(prefill) // self.prompt.block_size + 1)
        return self._write_time(prefill, decode, missing), self._write_time(prefill, decode, last)

    def _stall_cost(self, seconds: float) -> float:
        """The cost of writes that continue for this long after the first token."""
        return max(0.0, seconds) + _LATE_WEIGHT * max(0.0, seconds - self._times.itl_target)

    def _decode_cost(self, decode: WorkerInfo) -> CostEstimate:
        """The request's own token gaps, what it adds to others' gaps, and any wait for room."""
        step, prompt, load = self._step(decode), self.prompt, self._loads[decode.index]
        context = prompt.length + self._mean_output / 2
        added = prompt.choices * (step.per_row + step.per_context * context)
        gap, others = (
            self._outlooks.decode_step(decode, load.sequences, load.context) + added,
            load.sequences * added,
        )
        if decode.lockstep:
            slowest, sequences, *_ = self._outlook(decode)
            gap = max(gap, slowest)
            others += (sequences - load.sequences) * (gap - slowest)
        gaps = gap + others + _LATE_WEIGHT * max(0.0, gap - self._times.itl_target)
        wait = max(0.0, self._fullness(decode) - 1) * self._mean_output * gap
        cost = self.ttft_target * gaps / self._times.itl_target
        if prompt.adapter and self.holdings.lacks_adapter(decode):
            wait += self._load_time()
            cost += _COMPUTE_WEIGHT * self._load_time()
        return CostEstimate(decode, cost, wait)

    def _fullness(self, decode: WorkerInfo) -> float:
        """The share of its pool or of its batch that the worker would use, with this request."""
        prompt, load = self.prompt, self._loads[decode.index]
        # The request would preempt less urgent sequences, each assumed to hold an equal share.
        staying, blocks = load.sequences_up_to(prompt.priority), self.holdings.active_blocks(decode)
        if staying < load.sequences:
            own = decode.groups.held(prompt.blocks)
            blocks = own + (blocks - own) * staying // load.sequences
        rows = (staying + prompt.choices) / decode.hello.limits.max_batch_size
        return max(blocks / decode.hello.blocks, rows)

    def _load_time(self) -> float:
        adapter = self.prompt.adapter
        return _LOAD_SECONDS + adapter.size / SWAP_SPEEDS["disk"] if adapter else 0

    def _preparation(self, worker: WorkerInfo, reused: int) -> float:
        """The seconds that the worker would spend beside its steps, before it has all it needs."""
        tokens = sum(image.tokens for image in self.holdings.images_to_encode(worker, reused))
        seconds = tokens * self._speeds.per_image_token(worker) if tokens else 0.0
        is_loading = worker.role == "prefill" and self.holdings.lacks_adapter(worker)
        return seconds + (self._load_time() if is_loading else 0.0)

    def _best_plan(self, worker: WorkerInfo, decoding: CostEstimate, delay: float) -> CostEstimate:
        """The cheapest way for `worker` to get the prompt's KV: by cache, swap or prefix fetch."""
        if self.prompt.needs_logprobs:
            return self._plan(worker, decoding, delay, 0)
        holdings, source = self.holdings, self._source
        cached = holdings.cached.of(worker.index)
        if cached and self._loads[worker.index].incoming:
            cached = holdings.stored.of(worker.index)  # Booked blocks may still be in transit.
        swapped = holdings.swapped(worker, cached)
        plan = self._plan(worker, decoding, delay + swapped.seconds, cached + swapped.blocks)
        if source is None or source.blocks <= cached or source.worker is worker:
            return plan
        if (source.worker, worker) in self.resting or not worker.capabilities.prefix_fetch:
            return plan
        fetching = delay + 2 * self._times.message_delay(worker)  # The source answers in mid-step.
        fetching += source.restore_seconds
        fetching += self._write_time(source.worker, worker, source.blocks - cached)
        fetched = self._plan(worker, decoding, fetching, source.blocks)
        fetched = fetched._replace(source=source.worker)
        return _cheapest(plan, fetched)

    def _plan(
        self,
        worker: WorkerInfo,
        decoding: CostEstimate,
        delay: float,
        reused: int,
        length: int | None = None,
    ) -> CostEstimate:
        """`delay` is the time until the prompt could start if the worker were idle.

        With a `length`, the worker computes only that much of the prompt.
        """
        prompt, length = self.prompt, length or self.prompt.length
        start = min(reused * prompt.block_size, length - 1)
        work, seconds, stall = self._times.compute_times(worker, start, length + prompt.generated)
        prepared = self._preparation(worker, reused) if prompt.images or prompt.adapter else 0.0
        work, seconds = work + prepared, seconds + prepared
        is_paced, load = self._times.is_paced(worker), self._loads[worker.index]
        ready, to_others = delay + decoding.first_token, self._crowding(worker, work)
        wait = ready + self._times.message_delay(worker)
        if load.prefill_tokens:
            deadline = self._times.deadline if is_paced else NO_DEADLINE
            ahead, overtaken = load.backlog.place_of(self._order, deadline, self._now)
            wait = max(ready, ahead, self._times.message_delay(worker)) if ahead else wait
            to_others += overtaking(overtaken, seconds, self._now)
        cost = (
            decoding.cost
            + self.waiting_cost(wait + seconds)
            + _LATE_WEIGHT * stall
            + self.ttft_target * to_others
            + _COMPUTE_WEIGHT * (self._median_step.arithmetic(start, length) + prepared)
            + self._eviction_cost(worker)
        )
        pace = (
            Pace(self._times.deadline.at - self._now, self._times.max_step(worker))
            if is_paced
            else None
        )
        return CostEstimate(worker, cost, wait + seconds, seconds, reused, pace=pace)

    def _crowding(self, worker: WorkerInfo, work: float) -> float:
        """What `work` seconds of the worker's time cost those that run there, or will come.

        On a decode worker it lengthens the steps, and so fills the batch with unfinished replies.
        That costs the more, the nearer the worker is to its gap target or to being full. On a
        prefill worker it delays the prompts that come until the worker is next idle.
        """
        decode_step, running, backlog, _ = self._outlook(worker)
        if worker.role == "prefill":
            rate = self._bookings.prompt_rate(worker, self._now)
            idle = max(_MIN_IDLE, 1 - rate * self._bookings.recent.mean_remote_seconds)
            later = rate * (backlog + work / 2) / idle  # prompts that come before the queue clears
            their_target = self._times.mean_target
            if self._times.is_paced(worker):  # Only prompts with later deadlines wait for it.
                their_target = max(their_target, self.ttft_target)
            return _QUEUE_WEIGHT * later * work / their_target
        if not running:
            return 0.0
        until_full = _MEAN_STEP * decode_step * (1 / self._fullness(worker) - 1)
        slack = max(
            _MIN_SLACK * self._times.itl_target,
            min(self._times.itl_target - decode_step, until_full),
        )
        return _CROWDING_WEIGHT * self._times.protected(worker) * work / (slack * self._mean_output)

    def _eviction_cost(self, worker: WorkerInfo) -> float:
        """The cost of recomputing what the prompt evicts. A busy cache evicts newer blocks."""
        tokens = self.holdings.missing_blocks(worker) * self.prompt.block_size * _REUSE_CHANCE
        tokens *= self._bookings.churn(worker)
        return (1 + _COMPUTE_WEIGHT) * tokens * self._median_step.per_token

    def _write_time(self, sender: WorkerInfo, receiver: WorkerInfo, blocks: int) -> float:
        return receiver.groups.transfer_bytes(blocks) / self._speeds.bandwidth(sender, receiver)


def _cheapest(*plans: CostEstimate) -> CostEstimate:
    """A tie goes to the first, which is the simplest."""
    return min(plans, key=attrgetter("cost"))
