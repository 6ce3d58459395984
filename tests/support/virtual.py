"""The production cores and data plane, joined by queues that a seeded schedule drains."""

import math
import random
from collections import Counter, deque

from msgspec import structs

from kv_cache.groups import groups_of
from kv_cache.swap import SwapDone
from kv_transfer.data_plane import DataPlane
from load_test.simulator.virtual_worker import ROLES
from model_engine.step import Step
from relay_protocol.control import PoolUpdate
from relay_protocol.messages import (
    ChangeRole,
    Disconnected,
    Endpoint,
    Exit,
    Hello,
    KvFormat,
    SendSnapshot,
)
from relay_protocol.requests import Placement
from relay_protocol.settings import Settings, StepLimits
from relay_protocol.shard import rank_ids, worker_of
from router.core import RouterCore
from tests.support.fabric import Fabric, ToyAgent
from tests.support.models import FIXED_POLICIES
from tests.support.toy import (
    GRAMMAR_BACKEND,
    STAGES,
    TOYS,
    Oracle,
    ToyDevice,
    TrainedOracle,
    encode_image,
)
from worker_runtime.core import WorkerCore, is_urgent
from worker_runtime.scheduling.adapter_queue import AdapterQueue
from worker_runtime.scheduling.encoder_cache import EncoderCache
from worker_runtime.scheduling.grammar_queue import GrammarQueue
from worker_runtime.scheduling.paging import with_paging

CPU_LIMITS = StepLimits(64, 512, 576)


def hello(
    name, blocks=64, block_size=4, limits=CPU_LIMITS, dtype="toy", life="i", model="toy", states=8
):
    windows, has_state = TOYS[model]
    kv = KvFormat("toy", dtype, block_size, "toy", block_size, windows, 50 * has_state)
    blocks, states = blocks * len(windows), states * has_state
    incarnation = name.replace(worker_of(name), f"{worker_of(name)}-{life}")
    return Hello(
        worker=name,
        incarnation=incarnation,
        role=name.partition("-")[0],
        pid=0,
        device="virtual",
        blocks=blocks,
        max_context=groups_of(kv).longest_sequence(blocks, limits.max_prefill_tokens, 2**30),
        limits=limits.within(states),
        format=kv,
        endpoint=Endpoint(f"{incarnation}/0", blocks, states=states),
    )


class VirtualWorker:
    def __init__(self, name, settings, fabric=None, life="i"):
        limits = StepLimits.of(settings.worker, gpu=False)
        toy = {"model": settings.model.name_or_path, "states": settings.worker.state_slots or 16}
        self.hello = hello(
            name, settings.worker.kv_blocks, settings.worker.block_size, limits, life=life, **toy
        )
        # The two sizes count blocks here.
        sizes = {"host": settings.worker.swap_host_mib, "disk": settings.worker.swap_disk_mib}
        swap = [sizes] * 2 if any(sizes.values()) else []
        self.hello = structs.replace(self.hello, dp_ranks=settings.model.dp(self.hello.role))
        self.hello = with_paging(self.hello, sum(sizes.values()), STAGES, 2**30)
        self.device = ToyDevice(self.hello, sizes["host"])
        self.compiling, self.swap_jobs, self.drafter = deque(), deque(), Oracle()
        grammars, drafters = (
            GrammarQueue(GRAMMAR_BACKEND, self.compiling.append),
            {"draft": self.drafter, "mtp": TrainedOracle(), "dflash": TrainedOracle(block_size=6)},
        )
        slots, chunk = settings.worker.max_loras, limits.max_prefill_tokens
        adapters = AdapterQueue(slots, self.device.load_adapter, self.compiling.append)
        encoder = EncoderCache(chunk, encode_image, self.compiling.append)
        helpers = grammars, drafters, swap, adapters, encoder
        self.core = WorkerCore(self.hello, settings.worker, ROLES, *helpers)
        self.agent = ToyAgent(self.hello, self.device.memory, fabric or Fabric(None, 0))
        self.commands, self.orders, self.news = deque(), deque(), deque()
        self.plane = DataPlane(
            self.agent, self.hello, self.news.append, settings.worker.verify_transfers
        )
        self.outbox = self.reports = deque()  # one queue for as long as the stream holds
        self.linked = True
        self.ahead = int(bool(settings.worker.overlap))
        self.awake, self.reading = True, False
        self.fails = lambda step: False
        self.steps = []

    def compile(self):
        self.compiling.popleft()()
        self.awake = True

    def copy_swap_blocks(self):
        job = self.swap_jobs.popleft()
        self.news.append(SwapDone(self.device.copy(job), job.pool))

    def schedule(self, now):
        for action in self.core.schedule(now):
            if isinstance(action, Step):
                return action
            proposer = action.proposer
            action.drafts = proposer.run(action.widths, action.choose_longer)
            action.seconds = proposer.seconds
            for seq, width in action.widths.items() if proposer.is_trained else ():
                block = min(proposer.block_size, seq.table.capacity - seq.scheduled)
                self.device.scribble(seq, max(block, width + 1))
        return None

    def flush(self):
        transfers, swap_jobs, report = self.core.take_actions()
        self.orders += transfers
        self.swap_jobs += swap_jobs
        if report:
            self.outbox.append(report)

    def tick(self, now):
        """Half a turn of the step loop: up to its wait for the device, or on from there."""
        if self.reading:
            while is_urgent(list(self.commands)):
                self.core.handle_command(self.commands.popleft(), now)
            self.reading = False
            if self.fails(self.core.in_flight[0].step):
                self.device.fail_oldest()
                self.core.fail_step("injected")
            else:
                self.core.update_from_output(self.device.run_oldest(), now)
        else:
            while self.commands:
                self.core.handle_command(self.commands.popleft(), now)
            while self.news:
                self.core.handle(self.news.popleft(), now)
            step = self.schedule(now)
            self.awake = bool(step or self.device.queued)
            if step:
                self.steps.append(step)
                self.device.launch(step)
            self.reading = len(self.device.queued) > (self.ahead if step else 0)
        self.flush()


class VirtualCluster:
    def __init__(self, seed=0, **settings):
        defaults = {"model": "toy", "block_size": 4, "kv_blocks": 64} | FIXED_POLICIES
        self.settings = Settings.from_flat(**defaults | settings)
        self.random = random.Random(seed)
        self.router = RouterCore(self.settings)
        self.fabric = Fabric(self.random, tcp=self.random.random() < 0.5)
        self.now = 0.0
        self.step_rate = self.random.choice([0.2, 1, 5])  # against messages and writes
        self.endings = Counter()  # times that the router has said so, of each request
        self.dead = []
        self.workers = {}
        for role in ("prefill", "decode"):
            for index in range(getattr(self.settings.model, role)):
                for name in rank_ids(f"{role}-{index}", self.settings.model.dp(role)):
                    self.start(name, life="i")
        self.run()

    def submit(self, request, **pins):
        return self.router.submit(request, Placement(**pins), self.now)

    def start(self, name, life, **changes):
        settings = self.settings.replace(**changes)
        worker = self.workers[name] = VirtualWorker(name, settings, self.fabric, life)
        self._join(worker)
        return worker

    def kill(self, name):
        """What it had put into buffers may land yet."""
        worker = self.workers.pop(name)
        worker.agent.dead = True
        self.fabric.silence(worker.agent)
        if worker.linked:
            self.router.lose_worker(worker.hello.incarnation, self.now)
        return worker

    def report_dead(self, worker):
        self.dead.append(worker_of(worker.hello.incarnation))
        self.update_router()

    def update_router(self, failures=None, max_ranks=math.inf):
        """Tell the router what the controller knows."""
        self.router.handle_update(PoolUpdate(self.dead, failures or {}, max_ranks), self.now)

    def beat(self):
        """Every worker's heartbeat arrives, so the requests of a lost worker can move."""
        for worker in self.workers.values():
            self._beat(worker)
        self.flush()

    def view(self):
        return self.router.view(self.now)

    def replace(self, worker, **changes):
        self.report_dead(worker)
        return self.start(worker.hello.worker, life=len(self.dead), **changes)

    def elapse(self, seconds):
        self.now += seconds
        for worker in self.workers.values():
            worker.awake = worker.agent.has_news = True

    def settle(self, rounds=8, seconds=0.2):
        """Run to the end, and again after each of several waits."""
        for _ in range(rounds):
            assert self.run(), "it never settled"
            self.elapse(seconds)
        assert self.run(), "it never settled"

    def run(self, moves=200_000, until=None):
        """Make random moves. True once none is left."""
        for _ in range(moves):
            possible = self._possible_moves()
            if not possible:
                return True
            if until and until():
                break
            self.now += 0.002
            weights = [self.step_rate if move == self._tick else 1 for move, _ in possible]
            [(move, subject)] = self.random.choices(possible, weights)
            move(subject)
        return False

    def flush(self):
        commands, changed, *_ = self.router.take_actions(self.now)
        self.endings.update(req for req in changed if req.ended)
        for worker in list(self.workers.values()) if commands else ():
            if worker.linked and (orders := commands.get(worker.hello.incarnation)):
                self._deliver(worker, orders)

    def _join(self, worker):
        self.router.add_worker(worker.hello, self.now)

    def _deliver(self, worker, commands):
        if Exit() in commands:
            self._exit(worker)
            return
        worker.commands += commands
        if isinstance(commands[-1], ChangeRole):
            self.router.lose_worker(worker.hello.incarnation, self.now)
            worker.commands.append(Disconnected())
            worker.linked = False

    def _rejoin_in_new_role(self, worker):
        del self.workers[worker.hello.worker]
        worker.hello, worker.linked = worker.core.hello, True
        worker.reports.clear()
        worker.commands.append(SendSnapshot())
        self.workers[worker.hello.worker] = worker
        self.router.add_worker(worker.hello, self.now)

    def _exit(self, worker):
        self.report_dead(self.kill(worker.hello.worker))

    def _possible_moves(self):
        self.flush()
        moves = self.fabric.moves()
        for worker in self.workers.values():
            moves += self._moves_of_link(worker)
            if not worker.agent.running:
                continue
            if worker.core.hello.role != worker.hello.role:
                moves.append((self._rejoin_in_new_role, worker))
            if worker.awake or worker.commands or worker.news:
                moves.append((self._tick, worker))
            if worker.swap_jobs:
                moves.append((VirtualWorker.copy_swap_blocks, worker))
            if worker.compiling:
                moves.append((VirtualWorker.compile, worker))
            if worker.orders or worker.agent.has_news:
                moves.append((self._run_plane, worker))
        return moves

    def _moves_of_link(self, worker):
        if worker.reports:
            yield self._hear, worker
        info = worker.linked and self.router.registry.connected[worker.hello.incarnation]
        if info and info.is_suspect and worker.agent.running:
            yield self._beat, worker

    def _tick(self, worker):
        worker.tick(self.now)

    def _beat(self, worker):
        self.router.handle_heartbeat(worker.hello.incarnation)

    def _hear(self, worker):
        self.router.handle_report(worker.reports.popleft(), self.now)

    def _run_plane(self, worker):
        worker.agent.has_news = False
        if worker.orders:
            worker.plane.execute(worker.orders.popleft(), self.now)
        worker.plane.poll(lambda: self.now)


def output_of(req, choice=0):
    return [token.id for token in req.unread if token.choice == choice]
