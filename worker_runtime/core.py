"""A worker with no threads, sockets or tensors: events and the time go in, actions come out."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import structs

from kv_cache.manager import CacheManager
from kv_cache.pool import BlockPool
from kv_cache.swap import SwapDone, SwapJob, SwapSizes
from kv_transfer import events as t
from kv_transfer.receiver import Receiver
from model_engine.step import Step, StepResult
from relay_protocol import messages as m
from relay_protocol.settings import WorkerSettings
from relay_protocol.step_time import TYPICAL_ON_CPU, TYPICAL_ON_GPU, MeasuredSpeeds, StepWork
from relay_protocol.views import Blocks, ExpertLoad, WorkerLoad
from worker_runtime.packing import paged
from worker_runtime.scheduling.adapter_queue import AdapterQueue
from worker_runtime.scheduling.encoder_cache import EncoderCache
from worker_runtime.scheduling.grammar_queue import GrammarQueue
from worker_runtime.scheduling.interface import Outbox, Roles, SchedulerArgs
from worker_runtime.scheduling.output import SchedulerOutput, StepsInFlight
from worker_runtime.scheduling.timing import BandwidthFit, OwnCoresFit, StepTimeFit
from worker_runtime.spec_decode.proposer import DraftRequest, Proposer
from worker_runtime.transfers.prefix_fetch import PrefixFetcher

POLL_SECONDS = 0.1  # between checks of stalled and quarantined transfers
_EXPERT_LOAD_SECONDS = 1.0  # between reports of it
_URGENT = m.SendPrefix, m.SendMore, m.Receive
_NO_STATES = Blocks()

Inbound = list[m.Command] | t.TransferEvent | SwapDone

_CLOSED_AGENTS_KEPT = 8


class WorkerActions(NamedTuple):
    transfers: list[t.TransferCommand]
    swap_jobs: list[SwapJob]
    report: m.Report | None


def is_urgent(message: Inbound) -> bool:
    """Whether another worker waits for blocks or a manifest, which can be sent in mid-step."""
    return isinstance(message, list) and any(isinstance(each, _URGENT) for each in message)


class WorkerCore:
    def __init__(
        self,
        hello: m.Hello,
        settings: WorkerSettings,
        roles: Roles,
        grammars: GrammarQueue | None = None,
        drafters: Mapping[str, Proposer] | None = None,
        swap: Sequence[SwapSizes] = (),
        adapters: AdapterQueue | None = None,
        encoder: EncoderCache | None = None,
        expert_load: Callable[[], ExpertLoad | None] = lambda: None,
    ) -> None:
        self.hello = hello
        sizes = hello.blocks, hello.endpoint.states, hello.limits.max_prefill_tokens
        self.cache = cache = CacheManager(hello.format, *sizes, swap)
        self.in_flight = StepsInFlight(cache)
        self.step_time = StepTimeFit(TYPICAL_ON_CPU if hello.device == "cpu" else TYPICAL_ON_GPU)
        self.own_cores = OwnCoresFit(self.step_time)
        self._receiver = Receiver(cache, hello, settings.worker_timeout)
        self._outbox = Outbox()
        self._fetcher = PrefixFetcher(cache, self._receiver, self._outbox)
        self._grammars = grammars or GrammarQueue()
        self._adapters = adapters or AdapterQueue(settings.max_loras)
        self._encoder = encoder or EncoderCache(hello.limits.max_prefill_tokens)
        parts = cache, self.in_flight, self._receiver, self.step_time, drafters or {}, self._outbox
        self._args = SchedulerArgs(settings, hello.limits, *parts, self._encoder, hello.paging)
        self._roles, self.scheduler = roles, roles[hello.role](self._args)
        self._role_change: m.ChangeRole | None = None
        self._closed_agents = deque[m.AgentClosed](maxlen=_CLOSED_AGENTS_KEPT)
        self._bandwidth = BandwidthFit()  # to all receivers together
        self._bandwidths = defaultdict[str, BandwidthFit](BandwidthFit)  # by receiver
        self._expert_load, self._next_expert_load = expert_load, 0.0
        self._busy_since = self._next_poll = self._send_seconds = 0.0
        self._steps = self._sent_bytes = self._mismatches = 0
        self._generated = self._drafted = self._accepted = 0
        # These record what the router and the data plane were last told.
        self._kv_sequence = 0
        self._reported_load: WorkerLoad | None = None
        self._reported_resident: set[int] | None = set()
        self._has_new_timing = True
        self._expects_writes = False

    @property
    def has_urgent_actions(self) -> bool:
        """Whether a manifest, a stop or a swap copy should leave before the next step runs."""
        return bool(self._outbox.events or self._outbox.transfers or self.cache.copying)

    @property
    def has_news(self) -> bool:
        """Whether the next actions hold more than the load and the cache's changes."""
        return bool(self._outbox.tokens) or self.has_urgent_actions

    def handle(self, message: Inbound, now: float, arrived: float | None = None) -> None:
        """A prompt's deadline counts from when it `arrived`, which may be a whole step ago."""
        if isinstance(message, list):
            for command in message:
                is_prompt = isinstance(command, m.Serve | m.Prefill)
                self.handle_command(command, arrived if arrived and is_prompt else now)
        elif isinstance(message, SwapDone):
            self.cache.finish_swap_job(message)
            self._fetcher.resume(now)
        else:
            self._handle_transfer_event(message, now)

    def handle_command(self, command: m.Command, now: float) -> None:
        match command:
            case m.Hello() | m.AgentClosed() | m.SendMore():
                self._outbox.transfers.append(command)
            case m.PeerLost(incarnation):
                self._bandwidths.pop(incarnation, None)
                self._outbox.transfers.append(command)
            case m.Disconnected():
                self._drop_attempts(command)
            case m.ChangeRole():
                self._role_change = command
            case m.SendingStopped():
                self._receiver.quarantine.record_stop(command)
            case m.SendSnapshot():
                self._report_everything()
            case m.SetLevers(levers):
                self._args = self._args._replace(settings=self._args.settings.with_levers(levers))
                self.scheduler.handle(self._args.settings, now)
            case m.ClearCache():
                self.cache.clear()
                self._encoder.clear()
                self._outbox.events.append(m.CacheCleared())
            case m.Serve() | m.Receive() | m.Prefill() if command.request.adapter:
                self._adapters.add(command)
            case m.Serve() | m.Receive() | m.Prefill():
                self._start(command, now)
            case m.FetchPrefix():
                self._fetcher.fetch(command, self.scheduler.stats().decoding, now)
            case m.SendPrefix():
                self._fetcher.send(command, self.scheduler.stats().decoding)
            case m.Demote(hashes):
                self._fetcher.demote(hashes)
            case m.Cancel(attempt, None):
                self._fetcher.close(attempt)
                self._abort(attempt)
            case m.Cancel(attempt) if attempt in self._adapters.waiting:
                self._adapters.defer(attempt, command)
            case m.Cancel(attempt) if attempt in self._grammars.waiting:
                self._grammars.defer(attempt, command)
            case m.StopSending(attempt):
                self._abort(attempt)
                self._outbox.transfers.append(command)
            case _:
                self.scheduler.handle(command, now)

    def schedule(self, now: float) -> Iterator[DraftRequest | Step]:
        """Yield the draft requests to run first, and then the step to launch, if there is one.

        Each step must come back through `update_from_output` or `fail_step`, in order.
        """
        if now >= self._next_poll:
            self._poll_transfers(now)
        if now >= self._next_expert_load:
            self._report_expert_load(now)
        if self._role_change:
            self._change_role(self._role_change)
        if self._adapters.is_busy:
            self._start_with_adapters(now)
        for command, guided in self._grammars.take_ready() if self._grammars.waiting else ():
            self.scheduler.handle(command, now, guided)
        for action in self.scheduler.schedule(now):
            if isinstance(action, DraftRequest):
                yield action
            elif action.sequences or action.work.rows:
                yield self._begin_step(action, now)

    def schedule_empty(self, now: float) -> Step:
        """A rank that shares experts must enter the other ranks' steps, even with no rows."""
        return self._begin_step(SchedulerOutput(), now)

    def record_peer_work(self, others: Sequence[StepWork]) -> None:
        """The newest step will last as long as its slowest rank's, so that is the work to time."""
        output = self.in_flight[-1]
        output.work = max(output.work, *others, key=self.step_time.model.predict)
        self.in_flight.peers_are_decoding = any(work.rows for work in others)

    def update_from_output(self, result: StepResult, now: float) -> None:
        output = self.in_flight.finish_oldest()
        if output.step.paging is None:
            seconds = now - self._busy_since
            self.own_cores.observe(output.work, seconds, result.core_multiple)
            self._has_new_timing |= self.step_time.observe(output.work, seconds)
        output.started, self._busy_since = self._busy_since, now
        self.scheduler.update_from_output(output, result, now)
        self._steps += 1
        self._generated += output.generated
        self._drafted += output.draft_rows
        self._accepted += output.accepted

    def fail_step(self, error: str) -> None:
        """The oldest step has failed. Only the attempts that had a row in it fail too."""
        self._steps += 1
        for attempt in dict.fromkeys(s.attempt for s in self.in_flight.finish_oldest().sequences):
            self.scheduler.abort(attempt)
            self._outbox.events.append(m.Failed(attempt, error, "step"))

    def take_actions(self) -> WorkerActions:
        if self._expects_writes != self._receiver.expecting:
            self._expects_writes = not self._expects_writes
            self._outbox.transfers.append(t.ExpectWrites(self._expects_writes))
        transfers, self._outbox.transfers = self._outbox.transfers, []
        return WorkerActions(transfers, self.cache.take_swap_jobs(), self._take_report())

    def _begin_step(self, output: SchedulerOutput[Any], now: float) -> Step:
        if not self.in_flight:
            self._busy_since = now + output.draft_seconds
        if self.cache.groups.state and not (output.step.paging and output.step.paging.start):
            output.assign_states()
        self.in_flight.append(output)
        return output.step

    def _report_expert_load(self, now: float) -> None:
        self._next_expert_load = now + _EXPERT_LOAD_SECONDS
        if load := self._expert_load():
            self._outbox.events.append(m.ExpertTokens(load))

    def _start(self, command: m.NewRequest, now: float) -> None:
        if command.request.guidance:
            self._grammars.add(command)
        else:
            self.scheduler.handle(command, now)

    def _start_with_adapters(self, now: float) -> None:
        # Another rank may have yet to launch a step in flight, even if its attempts have ended.
        in_flight = [seq.attempt for output in self.in_flight for seq in output.sequences]
        for ready in self._adapters.take_ready(self._started_attempts() + in_flight):
            if isinstance(ready, m.Failed):
                self._outbox.events.append(ready)
                continue
            self._start(ready[0], now)
            for command in ready[1]:
                self.handle_command(command, now)

    def _started_attempts(self) -> list[int]:
        return [*self._grammars.waiting, *self.scheduler.attempts()]

    def _handle_transfer_event(self, event: t.TransferEvent, now: float) -> None:
        receiver, events = self._receiver, self._outbox.events
        match event:
            case m.SendingStopped() | m.Failed() | m.LinkPassed() | m.LinkFailed():
                events.append(event)
            case t.WriteComplete():
                receiver.record_write(event)
                self._fetcher.finish_if_complete(event.attempt)
            case t.ChecksumMismatch(attempt):
                if receiver.is_open(attempt):
                    self._mismatches += 1
                    events.append(m.Failed(attempt, "KV blocks failed their checksum", "link"))
            case m.Endpoint():
                receiver.quarantine.record_new_agent(event.agent)
                self.hello = structs.replace(self.hello, endpoint=event)
                events.append(self.hello)
            case m.AgentClosed():
                receiver.quarantine.record_closed_agent(event.agent)
                self._closed_agents.append(event)
                events.append(event)
            case t.SendFinished(attempt) if attempt in self._fetcher.sending:
                self._fetcher.finish_send(attempt)
            case t.WriteTimed():
                self._record_write_time(event)
            case _:
                self.scheduler.handle(event, now)

    def _poll_transfers(self, now: float) -> None:
        """Each poll repeats every open question, so no single lost message matters."""
        self._next_poll = now + POLL_SECONDS
        self.cache.advance_to(now)
        receiver, outbox = self._receiver, self._outbox
        for attempt in receiver.take_stalled(now):
            outbox.events.append(m.Failed(attempt, "a KV transfer stalled", "link"))
        outbox.events += receiver.quarantine.questions()
        outbox.transfers += receiver.quarantine.agent_commands(receiver.agents_in_use)

    def _record_write_time(self, write: t.WriteTimed) -> None:
        self._has_new_timing |= self._bandwidth.observe(write.size, write.seconds)
        self._sent_bytes += write.size
        self._send_seconds += write.seconds
        if write.receiver is not None:
            (fit := self._bandwidths[write.receiver]).observe(write.size, write.seconds)
            self._outbox.events.append(m.LinkSpeed(write.receiver, fit.bytes_per_second))

    def _drop_attempts(self, broken: m.Disconnected) -> None:
        for attempt in list(filter(broken.ends, self._fetcher.fetching)):
            self._fetcher.close(attempt)
        for attempt in filter(broken.ends, (*self._adapters.waiting, *self._started_attempts())):
            self._abort(attempt)
        self._outbox.transfers.append(broken)

    def _report_everything(self) -> None:
        """A joining router may have been told of an agent that closed before its stream opened."""
        self._outbox.events += (self.hello, *self._closed_agents)
        self.cache.snapshot()
        self._has_new_timing, self._reported_resident = True, None

    def _abort(self, attempt: int) -> None:
        self._adapters.abort(attempt)
        self._grammars.abort(attempt)
        self.scheduler.abort(attempt)

    def _change_role(self, change: m.ChangeRole) -> None:
        """The old scheduler stays until its last steps and writes have finished."""
        if not (self.in_flight or self.scheduler.attempts() or self.scheduler.stats().sending):
            self.scheduler, self._role_change = self._roles[change.role](self._args), None
            self.hello = structs.replace(self.hello, worker=change.worker, role=change.role)

    def _take_report(self) -> m.Report | None:
        outbox, load, kv_events = self._outbox, self._load(), self.cache.take_events()
        if not (outbox.events or outbox.tokens or kv_events or load != self._reported_load):
            return None
        keys, resident = {*self._adapters.resident, *self._encoder.resident}, None
        if keys != self._reported_resident:
            self._reported_resident, resident = keys, list(keys)
        fit, kv_events, timing = self.step_time, paged(kv_events), None
        if self._has_new_timing and fit.is_measured:
            own = self.own_cores.model, self.own_cores.core_multiple
            timing = MeasuredSpeeds(fit.model, self._bandwidth.bytes_per_second, fit.usual, *own)
        sequence, self._kv_sequence = self._kv_sequence, self._kv_sequence + len(kv_events)
        events, tokens, outbox.events, outbox.tokens = outbox.events, outbox.tokens, [], []
        self._reported_load, self._has_new_timing = load, False
        name = self.hello.incarnation
        return m.Report(name, load, events, tokens, kv_events, sequence, timing, resident)

    def _load(self) -> WorkerLoad:
        cache, quarantine, stats = self.cache, self._receiver.quarantine, self.scheduler.stats()
        return WorkerLoad(
            _usage(cache.blocks, quarantine.blocks),
            waiting=stats.waiting + len(self._grammars.waiting) + len(self._adapters.waiting),
            swapped=stats.swapped if cache.blocks.swap else 0,
            prefilling=stats.prefilling,
            decoding=stats.decoding,
            transfers=self._receiver.transfers + stats.sending + len(self._fetcher.sending),
            steps=self._steps,
            preemptions=stats.preemptions,
            sent_bytes=self._sent_bytes,
            send_seconds=self._send_seconds,
            mismatches=self._mismatches,
            generated=self._generated,
            drafted=self._drafted,
            accepted=self._accepted,
            restored=cache.blocks.restored,
            states=_usage(cache.states, quarantine.states) if cache.states.total else _NO_STATES,
            adapter_loads=self._adapters.loads,
            encoded_images=self._encoder.images,
            encoded_tokens=self._encoder.tokens,
            encode_seconds=self._encoder.seconds,
            pages=cache.pages.in_use,
        )


def _usage(pool: BlockPool, quarantined: int) -> Blocks:
    tiers = (pool.swap.count("host"), pool.swap.count("disk")) if pool.swap else (0, 0)
    return Blocks(pool.total, pool.total - pool.free - quarantined, pool.idle, quarantined, *tiers)
