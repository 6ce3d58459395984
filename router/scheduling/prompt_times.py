"""One prompt's targets, and how long each worker would take over it."""

from relay_protocol.settings import Settings
from relay_protocol.step_time import LONE_STEP, MIN_CHUNK_SHARE, RESUME_SECONDS, SLOWDOWN
from router.scheduling.backlog import NO_DEADLINE, Deadline
from router.scheduling.bookings import Bookings
from router.scheduling.outlook import Outlooks
from router.scheduling.prefix_index import HashedPrompt
from router.workers.registry import WorkerInfo
from router.workers.speeds import SpeedTracker

_MIN_PREFILL_SHARE = 1 / 16  # of a decode worker's time
_STEP_SHARE, _LOCKSTEP_SHARE = 0.9, 0.6  # of a short prompt's target, which one step may take


class PromptTimes:
    """Every time is in seconds."""

    def __init__(
        self,
        settings: Settings,
        prompt: HashedPrompt,
        bookings: Bookings,
        speeds: SpeedTracker,
        outlooks: Outlooks,
        chunk: int,
        now: float,
    ) -> None:
        self.prompt, self._loads = prompt, bookings.loads
        self._step, self._outlook = speeds.step, outlooks.of

        def ttft_target(tokens: int) -> float:
            given = settings.model.ttft_target
            return given / 1000 if given else SLOWDOWN * speeds.idle_prefill(tokens, chunk)

        self.unloaded, recent = speeds.idle_prefill(prompt.length, chunk), bookings.recent
        self.ttft_target = ttft_target(prompt.length)
        self.mean_target = ttft_target(recent.mean_length or prompt.length)  # of recent prompts
        self._short_target = recent.short_length and ttft_target(recent.short_length)
        self.deadline = NO_DEADLINE
        has_deadlines = settings.model.routing == "auto" and settings.worker.scheduler == "slai"
        if has_deadlines and not prompt.generated:
            self.deadline = Deadline(now - prompt.waited + self.ttft_target, self.ttft_target)
        self.itl_target = self._sliced_step = settings.worker.itl_target / 1000
        if (shortest_gap := speeds.median_step.predict(LONE_STEP)) > self.itl_target:
            # No plan can meet that target, and gaps that are weighed by it would drown all else.
            self.itl_target = SLOWDOWN * shortest_gap

    def compute_times(
        self, worker: WorkerInfo, start: int, stop: int
    ) -> tuple[float, float, float]:
        """The seconds of work, those until it is done, and those by which it overruns a gap."""
        step, (decode_step, running, backlog, _) = self._step(worker), self._outlook(worker)
        if not running:
            chunk = self.chunk(worker)
            work = step.prefill(start, stop, chunk)
            if not worker.lockstep:
                return work, work, 0.0
            # Its steps are held up by the other ranks' chunks.
            held_up = min(backlog, -(-(stop - start) // chunk) * step.prefill(0, chunk, chunk))
            return work, max(work, held_up), 0.0
        work = step.arithmetic(start, stop)
        if not worker.capabilities.own_scheduler:  # Another engine computes whole chunks.
            return work, work + decode_step, max(0.0, work + decode_step - self.itl_target)
        return work, max(work + decode_step, work / self._prefill_share(worker, decode_step)), 0.0

    def protected(self, decode: WorkerInfo) -> int:
        """The sequences that the prompt is sliced for. On its own rank, less urgent ones wait."""
        load = self._loads[decode.index]
        waiting = load.sequences - load.sequences_up_to(self.prompt.priority)
        return self._outlook(decode).sequences - waiting

    def is_paced(self, worker: WorkerInfo) -> bool:
        return self.deadline is not NO_DEADLINE and worker.capabilities.own_scheduler

    def max_step(self, worker: WorkerInfo) -> float | None:
        """A short prompt that comes during a step waits for it. In lockstep, it joins the next.

        Steps much shorter than the default target allows would waste most of their time.
        """
        if not (self._short_target and self.is_paced(worker)):
            return None
        share = _LOCKSTEP_SHARE if worker.lockstep else _STEP_SHARE
        return share * max(self._short_target, SLOWDOWN * self._step(worker).base)

    def chunk(self, worker: WorkerInfo) -> int:
        """The prompt's tokens in a step that no decoding sequence is waiting for."""
        step, most = self._step(worker), worker.hello.limits.max_prefill_tokens
        if (seconds := self.max_step(worker)) is None or not step.per_token:
            return most
        return int(
            min(most, max(1, most * MIN_CHUNK_SHARE, (seconds - step.base) / step.per_token))
        )

    def message_delay(self, worker: WorkerInfo) -> float:
        """A worker reads messages between steps, so a message waits half a step on average."""
        decode_step, running, backlog, has_prompts = self._outlook(worker)
        if not has_prompts:
            return decode_step / 2 if running else 0.0
        chunk = self.chunk(worker)
        step = self._sliced_step if running else self._step(worker).prefill(0, chunk, chunk)
        return min(backlog, step / 2)

    def _prefill_share(self, decode: WorkerInfo, decode_step: float) -> float:
        """The share of each step that a busy decode worker would give this prompt."""
        if not self.protected(decode):
            return 1.0
        gap = self._sliced_step
        if self.prompt.generated:
            gap = max(gap, decode_step + RESUME_SECONDS)
        return max(_MIN_PREFILL_SHARE, 1 - decode_step / gap)
