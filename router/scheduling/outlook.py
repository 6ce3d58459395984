"""How busy each worker is at one moment, in the terms that a plan's cost needs."""

from typing import NamedTuple

from router.scheduling.bookings import Bookings
from router.workers.registry import WorkerInfo
from router.workers.speeds import SpeedTracker


class Outlook(NamedTuple):
    """For ranks in lockstep, this covers them all, as a step lasts as long as the slowest's."""

    decode_step: float  # the seconds of a step with no prompt in it
    sequences: int  # that are decoding, or soon will be
    backlog: float  # the seconds of prefill that are left, on the rank that has the most
    has_prompts: bool


class Outlooks:
    """Each is worked out once."""

    def __init__(self, bookings: Bookings, speeds: SpeedTracker, now: float) -> None:
        self._loads, self._mean_output = bookings.loads, bookings.mean_output_tokens
        self._speeds, self._now = speeds, now
        self._known: dict[str, Outlook] = {}

    def of(self, worker: WorkerInfo) -> Outlook:
        name = worker.replica if worker.lockstep else worker.name
        if (outlook := self._known.get(name)) is None:
            outlook = self._of_rank(worker)
            if worker.lockstep:
                ranks = outlook, *map(self._of_rank, worker.lockstep)
                steps, sequences, backlogs, prompts = zip(*ranks, strict=True)
                outlook = Outlook(max(steps), sum(sequences), max(backlogs), any(prompts))
            self._known[name] = outlook
        return outlook

    def decode_step(self, worker: WorkerInfo, sequences: int, prompt_tokens: int) -> float:
        step, context = self._speeds.step(worker), prompt_tokens + sequences * self._mean_output / 2
        return step.base + step.per_row * sequences + step.per_context * context

    def _of_rank(self, worker: WorkerInfo) -> Outlook:
        load = self._loads[worker.index]
        backlog, has_prompts = load.backlog.remaining(self._now), bool(load.prefill_tokens)
        if worker.role == "prefill":
            return Outlook(0.0, 0, backlog, has_prompts)
        # By the time that incoming prompts arrive, about as many replies will have ended.
        running, context = load.sequences - load.incoming, load.context - load.incoming_context
        step = self.decode_step(worker, running, context)
        return Outlook(step, load.sequences, backlog, has_prompts)
