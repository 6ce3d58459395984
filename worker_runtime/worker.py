"""A running worker: its core and engine, and threads for steps, transfers, swap and the link."""

import os
import time
from concurrent import futures
from functools import partial
from typing import NamedTuple

from guided_decoding.backend import GrammarBackend
from kv_cache.groups import groups_of
from kv_cache.swap import swap_sizes
from kv_transfer.data_plane import IDLE_POLL_S, DataPlane
from kv_transfer.nixl.agent import NixlAgent, Region
from kv_transfer.nixl.agents import AgentGroup
from model_engine.offload import RankSwap
from model_engine.step import EncodeImage, Engine, EngineLostError, Step
from relay_protocol.messages import Hello
from relay_protocol.settings import WorkerSettings
from relay_protocol.shard import Shard
from relay_protocol.views import Machine, Role, SelfCheck
from worker_runtime.core import WorkerActions, WorkerCore
from worker_runtime.link import FindRouter, RouterLink
from worker_runtime.peer_ranks import PeerRanks
from worker_runtime.ranks import FollowerGroup, TensorParallelEngine
from worker_runtime.scheduling.adapter_queue import AdapterQueue
from worker_runtime.scheduling.background import Submit
from worker_runtime.scheduling.encoder_cache import EncoderCache
from worker_runtime.scheduling.grammar_queue import GrammarQueue
from worker_runtime.scheduling.interface import Roles
from worker_runtime.scheduling.paging import with_paging
from worker_runtime.scheduling.timing import OwnCoresFit, calibrate
from worker_runtime.spec_decode.models import DraftModelProposer, SelfDraftProposer
from worker_runtime.spec_decode.proposer import Proposer
from worker_runtime.spec_decode.trained import trained_proposer
from worker_runtime.step_loop import StepLoop
from worker_runtime.transfers.swap_thread import SwapThread


class WorkerIdentity(NamedTuple):
    name: str
    incarnation: str
    role: Role
    machine: Machine = Machine()


def open_agent(
    incarnation: str, engine: Engine, shard: Shard, settings: WorkerSettings
) -> NixlAgent:
    states = Region(engine.states, engine.state_heads) if len(engine.states) else None
    return NixlAgent(
        incarnation, engine.pool, shard, engine.kv_heads, settings.nixl_backend, states
    )


def _time_step(engine: Engine, lockstep: PeerRanks | None, own: OwnCoresFit, step: Step) -> float:
    if lockstep and lockstep.join_step(step.work) is None:
        raise EngineLostError("another rank ended while this one was starting")
    started = time.perf_counter()
    result = engine.launch(step).result()
    own.observe(step.work, seconds := time.perf_counter() - started, result.core_multiple)
    return seconds


def _self_check(engine: Engine, draft_engine: Engine | None) -> SelfCheck:
    if draft_engine is None:
        return engine.self_check
    own, draft = engine.self_check, draft_engine.self_check
    return SelfCheck(
        own.paths | {f"draft {part}": path for part, path in draft.paths.items()},
        own.fallbacks + [f"in the draft model, {reason}" for reason in draft.fallbacks],
        own.seconds + draft.seconds,
    )


class Worker:
    def __init__(
        self,
        me: WorkerIdentity,
        roles: Roles,
        engine: Engine,
        settings: WorkerSettings,
        followers: FollowerGroup | None = None,
        grammar_backend: GrammarBackend | None = None,
        draft_engine: Engine | None = None,
        encode_image: EncodeImage | None = None,
        peers: PeerRanks | None = None,
    ) -> None:
        """If there are `peers`, this is one of a worker's data-parallel ranks."""
        self._peers, lockstep = peers, peers if peers and peers.in_lockstep else None
        self._followers, self._timeout = followers, settings.worker_timeout
        self._step_timeout = settings.step_timeout
        planes = followers.planes if followers else []
        own = open_agent(me.incarnation, engine, Shard(0, 1 + len(planes)), settings)
        agents = AgentGroup(own, planes)
        self.hello = Hello(
            worker=me.name,
            incarnation=me.incarnation,
            role=me.role,
            pid=os.getpid(),
            device="simulated" if settings.engine == "simulated" else str(engine.pool.device),
            blocks=len(engine.pool),
            max_context=groups_of(engine.format).longest_sequence(
                len(engine.pool), engine.limits.max_prefill_tokens, engine.max_context
            ),
            limits=engine.limits.within(len(engine.states)),
            format=engine.format,
            endpoint=agents.endpoint,
            machine=me.machine,
            self_check=_self_check(engine, draft_engine),
            ranks=1 + len(planes),
            dp_ranks=peers.dp.ranks if peers else 1,
            in_lockstep=lockstep is not None,
        )
        all_ranks = TensorParallelEngine(engine, followers) if followers else engine
        drafters: dict[str, Proposer] = {"self": SelfDraftProposer(all_ranks)}
        if draft_engine:
            drafters["draft"] = DraftModelProposer(draft_engine)
        if drafter := engine.drafter:
            drafters[drafter.name] = trained_proposer(all_ranks, drafter)
        self._helpers: list[futures.ThreadPoolExecutor] = []
        grammars = GrammarQueue(grammar_backend, self._helper("grammars", 2))
        adapters = AdapterQueue(
            settings.max_loras, all_ranks.load_adapter, self._helper("adapters")
        )
        encoder = EncoderCache(
            engine.limits.max_prefill_tokens, encode_image, self._helper("images")
        )
        sizes = swap_sizes(settings, engine.format)
        fitting = self.hello  # Calibration's steps must fit the pool.
        if engine.paging and not lockstep:  # Ranks in lockstep must all run every layer of a step.
            pages, stages = sum(sizes[0].values()), engine.paging.stages
            self.hello = with_paging(fitting, pages, stages, engine.max_context)
        parts = grammars, drafters, sizes, adapters, encoder, engine.expert_load
        core = WorkerCore(self.hello, settings, roles, *parts)
        calibrate(core.step_time, fitting, partial(_time_step, all_ranks, lockstep, core.own_cores))
        overlap = engine.pool.is_cuda if settings.overlap is None else settings.overlap
        self.loop = StepLoop(core, all_ranks, overlap, lockstep)
        self.plane = DataPlane(agents, self.hello, self.loop.submit, settings.verify_transfers)
        self.swap: SwapThread | None = None
        if any(sizes):
            own_copy = RankSwap(engine, settings).copy
            copy = partial(followers.copy_blocks, own_copy) if followers else own_copy
            self.swap = SwapThread(copy, self.loop.submit)
        self.link = RouterLink(lambda: core.hello, self.loop.submit, settings, self._hang)

    def serve(self, *routers: FindRouter) -> None:
        """Serve until drained. If one thread fails, all stop, and its error is raised."""
        followers, peers = self._followers, self._peers
        if peers:
            peers.start_serving(partial(self.loop.submit, []))
        with futures.ThreadPoolExecutor(5, self.hello.worker) as threads:
            parts = [
                threads.submit(self._step),
                threads.submit(self.plane.run),
                threads.submit(self.link.run, routers),
                *([threads.submit(self.swap.run)] if self.swap else []),
                *([threads.submit(followers.watch, self._timeout)] if followers else []),
                *([peers.ended] if peers else []),
            ]
            first = futures.wait(parts, return_when=futures.FIRST_COMPLETED).done
            if peers:
                peers.close(is_drained=not any(part.exception() for part in first))
            self.link.close()
            self.loop.close()
            self.plane.close()
            if self.swap:
                self.swap.close()
            if followers:
                followers.stop_watching()
        for helper in self._helpers:
            helper.shutdown(cancel_futures=True)
        if followers:
            followers.close()
        for part in (*first, *parts):
            part.result()

    def _helper(self, name: str, threads: int = 1) -> Submit:
        self._helpers.append(helper := futures.ThreadPoolExecutor(threads, name))
        return lambda work: helper.submit(work).add_done_callback(lambda _: self.loop.submit([]))

    def _step(self) -> None:
        self.plane.agent.bind_thread()
        self.loop.run(self._execute)

    def _execute(self, actions: WorkerActions) -> None:
        for command in actions.transfers:
            self.plane.submit(command)
        for job in actions.swap_jobs:
            assert self.swap is not None
            self.swap.submit(job)
        if actions.report:
            self.link.send(actions.report)

    def _hang(self) -> str | None:
        """The worker is hung if any one of its threads has stopped making progress."""
        since = min(self.loop.last_turn, self.plane.last_progress)
        since = min(since, self.swap.busy_since) if self.swap else since
        is_hung = time.monotonic() - since > self._step_timeout + IDLE_POLL_S
        return "a step or a write has taken over --step-timeout" if is_hung else None
