"""A worker's production core, with a timing model where its engine and its NIXL agent would be."""

import heapq
import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import structs

from decode_worker.scheduler import DecodeScheduler
from kv_cache.groups import groups_of
from kv_transfer.events import CloseAgent, ExpectWrites, OpenAgent, Write, WriteTimed
from kv_transfer.sender import Sender
from model_engine.step import Step, StepResult
from prefill_worker.scheduler import PrefillScheduler
from relay_protocol.messages import Endpoint, Hello, KvFormat, Report
from relay_protocol.settings import Settings, StepLimits
from relay_protocol.step_time import StepWork
from relay_protocol.views import Profile, Role
from worker_runtime.core import Inbound, WorkerCore, is_urgent
from worker_runtime.scheduling.interface import Roles
from worker_runtime.scheduling.timing import calibrate

ROLES: Roles = {"prefill": PrefillScheduler, "decode": DecodeScheduler}
_JITTER = 0.05  # A step's time varies by this share around its profile, so no fit is exact.


class VirtualClock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._order = itertools.count()

    def at(self, moment: float, action: Callable[[Any], None], subject: object) -> None:
        heapq.heappush(self._events, (moment, next(self._order), action, subject))

    def run(self) -> None:
        while self._events:
            self.now, _, action, subject = heapq.heappop(self._events)
            action(subject)

    def stop(self) -> None:
        self._events.clear()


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
        offers, self.offers = self.offers, {}
        seconds = max(each.step_seconds(work) for each, work in offers.items())
        for each in offers:
            each.launch(seconds, [work for other, work in offers.items() if other is not each])


class VirtualWorker:
    """Like the step loop, it reads its messages between steps, or as soon as one is urgent."""

    def __init__(
        self,
        hello: Hello,
        profile: Profile,
        settings: Settings,
        clock: VirtualClock,
        peers: dict[str, "VirtualWorker"],
        report: Callable[[Report], None],
        seed: int,
        lockstep: VirtualLockstep | None = None,
    ) -> None:
        self.profile, self._lockstep = profile, lockstep
        if lockstep:
            lockstep.ranks.append(self)
        self._core = WorkerCore(hello, settings.worker, ROLES)
        calibrate(self._core.step_time, hello, lambda step: profile.step.predict(step.work))
        self._sender = Sender(hello)
        self._clock = clock
        self._peers = peers
        self._report = report
        self._random = random.Random(f"{seed} {hello.worker}").random
        self._inbox: list[Inbound] = []
        self._awake = False
        self._link_free = 0.0
        self.submit([])

    @property
    def hello(self) -> Hello:
        return self._core.hello

    def submit(self, message: Inbound) -> None:
        self._inbox.append(message)
        if not self._awake:
            self._awake = True
            self._clock.at(self._clock.now, self._tick, None)
        elif is_urgent(message):
            self._clock.at(self._clock.now, self._interrupt, None)

    def step_seconds(self, work: StepWork) -> float:
        return self.profile.step.predict(work) * (1 + _JITTER * (2 * self._random() - 1))

    def launch(self, seconds: float, peer_work: Sequence[StepWork] = ()) -> None:
        """Run the step that was just scheduled."""
        if peer_work:
            self._core.record_peer_work(peer_work)
        self._clock.at(self._clock.now + seconds, self._tick, self._core.in_flight[-1].step)

    def _interrupt(self, _: None) -> None:
        inbox, self._inbox = self._inbox, []
        for message in inbox:
            self._core.handle(message, self._clock.now)
        self._flush()

    def _tick(self, finished: Step | None) -> None:
        core, now = self._core, self._clock.now
        inbox, self._inbox = self._inbox, []  # An answer to this step's report would come later.
        if finished is not None:
            core.update_from_output(
                StepResult([row.stop & 255 for row in finished.rows if row.choices]), now
            )
            self._flush()
        for message in inbox:
            core.handle(message, now)
        step = next(core.schedule(now), None)
        if step is None and self._lockstep and self._lockstep.offers:
            step = core.schedule_empty(now)
        if step is None or core.has_urgent_actions:
            self._flush()
        if step and self._lockstep:
            self._lockstep.offer(self, core.in_flight[-1].work)
        elif step:
            self.launch(self.step_seconds(core.in_flight[-1].work))
        elif self._inbox:
            self._clock.at(now, self._tick, None)
        else:
            self._awake = False

    def _flush(self) -> None:
        commands, _, report = self._core.take_actions()
        for command in commands:
            if not isinstance(command, ExpectWrites | OpenAgent | CloseAgent):
                for write in self._sender.handle(command):
                    self._link_free = max(self._link_free, self._clock.now) + self._seconds(write)
                    self._clock.at(self._link_free, self._finish_write, write)
                self._pass_events()
        if report:
            self._report(report)

    def _finish_write(self, write: Write) -> None:
        self._peers[write.agent].submit(write.notice)
        size = self.hello.bytes_of(write.sources)
        self.submit(WriteTimed(size, self._seconds(write), write.agent))
        self._sender.record_finished(write)
        self._pass_events()

    def _pass_events(self) -> None:
        for event in self._sender.take_events():
            self.submit(event)

    def _seconds(self, write: Write) -> float:
        return self.hello.bytes_of(write.sources) / self.profile.link_bytes_per_second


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
        dp_ranks=settings.model.dp(role),
        in_lockstep=settings.model.enable_expert_parallel and settings.model.dp(role) > 1,
    )
