"""A worker's production core, with a timing model where its engine and its NIXL agent would be."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec import structs

from decode_worker.scheduler import DecodeScheduler
from kv_cache.groups import groups_of
from kv_cache.swap import SwapDone, SwapJob, swap_sizes
from kv_transfer.events import CloseAgent, ExpectWrites, OpenAgent, Write, WriteTimed
from kv_transfer.sender import Sender
from load_test.simulator.clock import VirtualClock
from load_test.simulator.counted_rows import CountedRows
from load_test.simulator.hardware import Device, Drafting
from load_test.simulator.shared_cores import SharedCores
from model_engine.step import Step, StepResult
from prefill_worker.scheduler import PrefillScheduler
from relay_protocol.messages import Endpoint, Hello, KvFormat, Report
from relay_protocol.settings import Settings, StepLimits
from relay_protocol.step_time import SWAP_SPEEDS, StepWork
from relay_protocol.views import Profile, Role
from worker_runtime.core import Inbound, WorkerCore, is_urgent
from worker_runtime.scheduling.interface import Roles, Scheduler, SchedulerArgs
from worker_runtime.scheduling.timing import calibrate

ROLES: Roles = {"prefill": PrefillScheduler, "decode": DecodeScheduler}
_JITTER = 0.05  # A step's time varies by this share around the device's, so no fit is exact.
_QUIET_STEPS = 8  # A worker with no news but its load reports once in this many steps.


class Surroundings(NamedTuple):
    """What all the workers of a simulation share."""

    settings: Settings
    clock: VirtualClock
    workers: dict[str, "VirtualWorker"]  # by incarnation
    report: Callable[[Report], None]
    seed: int = 0
    drafting: Drafting | None = None
    counts_rows: bool = True  # If not, each decode row is built, and each token is reported.


class _Coast(NamedTuple):
    """A run of equal steps that the scheduler need not see, unless a message cuts it short."""

    steps: int
    work: StepWork
    seconds: float  # of each
    tokens: list[int]  # one for each step so far


class VirtualLockstep:
    """Data-parallel ranks that share experts, and so begin and end each step together."""

    def __init__(self) -> None:
        self.ranks: list[VirtualWorker] = []
        self.offers: dict[VirtualWorker, StepWork] = {}

    def offer(self, rank: "VirtualWorker", work: StepWork) -> None:
        self.offers[rank] = work
        if len(self.offers) < len(self.ranks):
            for other in self.ranks if len(self.offers) == 1 else ():
                other.submit([])
            return
        works, self.offers = list(self.offers.values()), {}
        seconds = rank.step_seconds(works) + max(each.draft_seconds for each in self.ranks)
        # A rank needs to know only of the slowest of these, and whether any is decoding.
        notable = [max(works, key=rank.device.profile.step.predict), max(works)]
        for each in self.ranks:
            each.launch(seconds, notable)


class VirtualWorker:
    """Like the step loop, it reads its messages between steps, or as soon as one is urgent."""

    def __init__(
        self,
        hello: Hello,
        device: Device,
        around: Surroundings,
        machine: int = 0,
        lockstep: VirtualLockstep | None = None,
        cores: SharedCores | None = None,
    ) -> None:
        self.device, self.machine, self._lockstep = device, machine, lockstep
        self._around, self._clock, settings = around, around.clock, around.settings.worker
        self._after_step = partial(cores.run, device.profile) if cores else self._clock.after
        if lockstep:
            lockstep.ranks.append(self)
        self._random = random.Random(f"{around.seed} {hello.worker}")
        self._rows: CountedRows | None = None
        roles = {**ROLES, "decode": self._counting_scheduler} if around.counts_rows else ROLES
        self._core = WorkerCore(hello, settings, roles, swap=swap_sizes(settings, hello.format))
        calibrate(self._core.step_time, hello, lambda step: device.step_seconds([step.work]))
        self._sender = Sender(hello)
        self._inbox: list[tuple[Inbound, float]] = []  # each with when it came
        self._awake = self._reports_every_token = False
        self._link_free = self._swap_free = 0.0
        self._quiet_steps = 0
        self._has_mail = False  # A message has come since the last step was scheduled.
        self._coast: _Coast | None = None
        self.submit([])

    @property
    def hello(self) -> Hello:
        return self._core.hello

    @property
    def draft_seconds(self) -> float:
        """The time of the drafter's passes before the step that was just scheduled."""
        return 0.0 if self._coast else self._core.in_flight[-1].draft_seconds

    def submit(self, message: Inbound) -> None:
        self._inbox.append((message, self._clock.now))
        self._has_mail = self._has_mail or message != []
        if not self._awake:
            self._awake = True
            self._clock.after(0, self._tick, None)
        elif is_urgent(message):
            self._clock.after(0, self._interrupt, None)

    def report_every_token(self) -> None:
        """Its requests may be moved, or judged before they end. This lasts as long as its role."""
        self._reports_every_token = True

    def step_seconds(self, works: Sequence[StepWork]) -> float:
        return self._jittered(self.device.step_seconds(works))

    def launch(self, seconds: float, peer_work: Sequence[StepWork] = ()) -> None:
        """Run the step that was just scheduled."""
        if self._coast:
            self._after_step(seconds, self._finish_coasting_step, self._coast)
            return
        if peer_work:
            self._core.record_peer_work(peer_work)
        self._after_step(seconds, self._tick, self._core.in_flight[-1].step)

    def _jittered(self, seconds: float) -> float:
        return seconds * (1 + _JITTER * (2 * self._random.random() - 1))

    def _counting_scheduler(self, args: SchedulerArgs) -> Scheduler:
        self._rows = CountedRows(args, self._around.drafting, self._random)
        self._reports_every_token = False
        return DecodeScheduler(args, self._rows)

    def _interrupt(self, _: None) -> None:
        inbox, self._inbox = self._inbox, []
        for message, arrived in inbox:
            self._core.handle(message, self._clock.now, arrived)
        self._flush()

    def _tick(self, finished: Step | None) -> None:
        core, now = self._core, self._clock.now
        inbox, self._inbox = self._inbox, []  # An answer to this step's report would come later.
        if finished is not None:
            self._finish_step(finished)
            if self._start_coasting():
                return
        self._has_mail = False
        for message, arrived in inbox:
            core.handle(message, now, arrived)
        step = next(core.schedule(now), None)
        if step is None and self._lockstep and self._lockstep.offers:
            step = core.schedule_empty(now)
        if step is None or core.has_urgent_actions:
            self._flush()
        if step and self._lockstep:
            self._lockstep.offer(self, core.in_flight[-1].work)
        elif step:
            self.launch(self.draft_seconds + self.step_seconds([core.in_flight[-1].work]))
        elif self._inbox:
            self._clock.after(0, self._tick, None)
        else:
            self._awake = False

    def _finish_step(self, step: Step) -> None:
        samples = [self._clock.stamp()] * (1 + len(step.rows))
        self._core.update_from_output(StepResult(samples), self._clock.now)
        if self._rows and self._reports_every_token:
            self._rows.report_tokens()
        self._quiet_steps += 1
        if step.rows or self._core.has_news or self._quiet_steps >= _QUIET_STEPS:
            self._flush()

    def _start_coasting(self) -> bool:
        if self._has_mail or self._reports_every_token or not self._rows:
            return False
        stats = self._core.scheduler.stats()
        steps, work = self._rows.uneventful_steps(stats.decoding)
        if stats.waiting or stats.prefilling or not steps:
            return False
        self._coast = _Coast(steps, work, self.device.step_seconds([work]), [])
        self._launch_coasting_step(self._coast)
        return True

    def _launch_coasting_step(self, coast: _Coast) -> None:
        if self._lockstep:
            self._lockstep.offer(self, coast.work)
        else:
            self.launch(self._jittered(coast.seconds))

    def _finish_coasting_step(self, coast: _Coast) -> None:
        coast.tokens.append(self._clock.stamp())
        if len(coast.tokens) < coast.steps and not (self._has_mail or self._reports_every_token):
            self._launch_coasting_step(coast)
            return
        assert self._rows is not None
        self._rows.coast(coast.tokens, self._clock.now)
        self._coast = None
        self._tick(None)

    def _flush(self) -> None:
        self._quiet_steps = 0
        commands, swap_jobs, report = self._core.take_actions()
        for command in commands:
            if not isinstance(command, ExpectWrites | OpenAgent | CloseAgent):
                for write in self._sender.handle(command):
                    self._link_free = max(self._link_free, self._clock.now) + self._seconds(write)
                    self._clock.at(self._link_free, self._finish_write, write)
                self._pass_events()
        for job in swap_jobs:
            self._swap_free = max(self._swap_free, self._clock.now) + self._copy_seconds(job)
            self._clock.at(self._swap_free, self.submit, SwapDone(set(), job.pool))
        if report:
            self._around.report(report)

    def _finish_write(self, write: Write) -> None:
        self._around.workers[write.agent].submit(write.notice)
        size = self.hello.bytes_of(write.sources)
        self.submit(WriteTimed(size, self._seconds(write), write.agent))
        self._sender.record_finished(write)
        self._pass_events()

    def _pass_events(self) -> None:
        for event in self._sender.take_events():
            self.submit(event)

    def _seconds(self, write: Write) -> float:
        receiver = self._around.workers[write.agent]
        speed = self.device.link_speed(receiver.hello.ranks, receiver.machine == self.machine)
        return self.hello.bytes_of(write.sources) / speed

    def _copy_seconds(self, job: SwapJob) -> float:
        size = self.hello.format.state_bytes if job.pool else self.hello.format.block_bytes
        tiers = ("disk" if "disk" in (start, end) else "host" for (start, _), (end, _) in job.moves)
        return sum(size / SWAP_SPEEDS[tier] for tier in tiers)


def hello_of(
    name: str, incarnation: str, role: Role, profile: Profile, settings: Settings
) -> Hello:
    """Flags win over the profile's own sizes."""
    size = settings.worker.block_size
    kv = KvFormat("", "", size, "", size * profile.kv_bytes_per_token)
    kv = structs.replace(kv, windows=profile.windows, state_bytes=profile.state_bytes)
    groups = len(profile.windows)
    blocks = groups * (settings.worker.kv_blocks or 0) or max(groups, profile.kv_tokens // size)
    states = profile.states and (settings.worker.state_slots or profile.states)
    context = settings.worker.max_model_len or profile.max_context
    rows = settings.worker.max_batch_size or profile.limits.max_batch_size
    chunk = settings.worker.max_prefill_tokens or profile.limits.max_prefill_tokens
    sized = settings.replace(max_batch_size=rows, max_prefill_tokens=chunk)
    return Hello(
        worker=name,
        incarnation=incarnation,
        role=role,
        pid=0,
        device=profile.device,
        blocks=blocks,
        max_context=groups_of(kv).longest_sequence(blocks, chunk, context),
        limits=StepLimits.of(sized.worker, gpu=False).within(states),
        format=kv,
        endpoint=Endpoint(incarnation, blocks, states=states),
        ranks=settings.model.tp(role),
        dp_ranks=settings.model.dp(role),
        in_lockstep=settings.model.enable_expert_parallel and settings.model.dp(role) > 1,
    )
