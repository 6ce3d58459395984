"""The production cores joined by queues that a seeded schedule drains in any order.

The model is a toy whose KV is a hash chain and whose next token depends on every KV entry that
the row reads, so a single wrong, stale or overwritten block changes the output.
"""

import random
from collections import deque

from decode_worker.scheduler import DecodeScheduler
from kv_transfer.sender import Sender
from kv_transfer.writes import Listen
from model_engine.step import StepResult
from prefill_worker.planner import PrefillPlanner
from relay_protocol.messages import Endpoint, Hello, KvFormat
from relay_protocol.requests import Logprobs, Placement
from relay_protocol.settings import Settings, StepLimits
from router.core import RouterCore
from tests.support.models import FIXED_POLICIES
from worker_runtime.core import WorkerCore
from worker_runtime.state import WorkerState

VOCABULARY = 50
CPU_LIMITS = StepLimits(64, 512, 576)


def next_token(kv, seed, choice):
    return hash((tuple(kv), seed, choice)) % VOCABULARY


def expected_output(request, choice=0):
    kv, output, sampling = [], [], request.sampling
    for token in request.prompt:
        kv.append(hash((kv[-1] if kv else 0, token)))
    while not (output and sampling.finish_reason(output[-1], len(output))):
        output.append(next_token(kv, sampling.seed, choice))
        kv.append(hash((kv[-1], output[-1])))
    return output


def hello(name, blocks=64, block_size=4, limits=CPU_LIMITS, dtype="toy"):
    return Hello(
        worker=name,
        incarnation=f"{name}-i",
        role=name.partition("-")[0],
        pid=0,
        device="virtual",
        blocks=blocks,
        max_context=blocks * block_size,
        limits=limits,
        format=KvFormat("toy", dtype, block_size, "toy", block_size),
        endpoint=Endpoint(f"{name}-i/0", b"", 0, blocks, None),
    )


class ToyDevice:
    """Like a GPU, it runs a step some time after its launch."""

    def __init__(self, blocks, block_size):
        self.size = block_size
        self.memory = [[None] * block_size for _ in range(blocks)]
        self.queued = deque()
        self.drawn = []

    def launch(self, step):
        inputs = [
            (row, row.tokens[row.start : row.stop + 1], list(row.blocks)) for row in step.rows
        ]
        self.queued.append((step.copies, inputs))

    def run_oldest(self):
        copies, inputs = self.queued.popleft()
        for source, destination in copies:
            self.memory[destination] = list(self.memory[source])
        result = StepResult([])
        for index, (row, tokens, blocks) in enumerate(inputs):
            fed = tokens[: row.stop - row.start] if row.feed is None else [self.drawn[row.feed]]
            kv = [self.memory[blocks[at // self.size]][at % self.size] for at in range(row.start)]
            for at, token in enumerate(fed, row.start):
                kv.append(hash((kv[-1] if kv else 0, token)))
                self.memory[blocks[at // self.size]][at % self.size] = kv[-1]
            result.tokens += [next_token(kv, row.sampling.seed, c) for c in row.choices]
            if row.scored:
                positions = range(row.start + 1, min(row.stop + 1, row.prompt_length))
                result.scores[index] = [Logprobs(-float(at), []) for at in positions]
        self.drawn = result.tokens
        return result


class VirtualWorker:
    def __init__(self, name, settings):
        limits = StepLimits.of(settings, gpu=False)
        self.hello = hello(name, settings.kv_blocks, settings.block_size, limits)
        role = PrefillPlanner if self.hello.role == "prefill" else DecodeScheduler
        self.core = WorkerCore(WorkerState(self.hello, settings, limits), role)
        self.device = ToyDevice(settings.kv_blocks, settings.block_size)
        self.sender = Sender(self.hello)
        self.ahead = int(bool(settings.overlap))
        self.commands, self.reports, self.orders, self.news = deque(), deque(), deque(), deque()
        self.awake, self.reading = True, False
        self.steps = []

    def tick(self, now):
        """Half a turn of the step loop: up to its wait for the device, or on from there."""
        if self.reading:
            self.reading = False
            self.core.absorb(self.device.run_oldest(), now)
        else:
            while self.commands:
                self.core.obey(self.commands.popleft(), now)
            while self.news:
                self.core.hear(self.news.popleft(), now)
            step = self.core.plan(now)
            self.awake = bool(step or self.device.queued)
            if step:
                self.steps.append(step)
                self.device.launch(step)
            self.reading = len(self.device.queued) > (self.ahead if step else 0)
        self.orders += self.core.take_plane_orders()
        if report := self.core.take_report():
            self.reports.append(report)


class VirtualCluster:
    def __init__(self, seed=0, **settings):
        defaults = {"model": "toy", "block_size": 4, "kv_blocks": 64} | FIXED_POLICIES
        self.settings = Settings(**defaults | settings)
        self.random = random.Random(seed)
        self.router = RouterCore(self.settings)
        self.now = 0.0
        self.step_rate = self.random.choice([0.2, 1, 5])  # against messages and writes
        self.writes = []  # (sending worker, write): posted, and not yet landed
        self.hold_writes = False
        self.write_failure_rate = 0.0
        self.blocks_written = 0
        self.workers = {}
        for role in ("prefill", "decode"):
            for index in range(getattr(self.settings, role)):
                worker = self.workers[f"{role}-{index}"] = VirtualWorker(
                    f"{role}-{index}", self.settings
                )
                self.router.join(worker.hello)
        self.run()

    def submit(self, request, **pins):
        return self.router.submit(request, Placement(**pins), self.now)

    def kill(self, name):
        """Its writes may land yet."""
        self.router.lose(self.workers.pop(name).hello.incarnation, self.now)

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

    def _possible_moves(self):
        by_incarnation = {worker.hello.incarnation: worker for worker in self.workers.values()}
        for incarnation, commands in self.router.take_actions().commands.items():
            if incarnation in by_incarnation:
                by_incarnation[incarnation].commands += commands
        moves = [] if self.hold_writes else [(self._land, write) for write in self.writes[:3]]
        for worker in self.workers.values():
            if worker.awake or worker.commands or worker.news:
                moves.append((self._tick, worker))
            if worker.reports:
                moves.append((lambda w: self.router.hear(w.reports.popleft(), self.now), worker))
            if worker.orders:
                moves.append((self._run_plane, worker))
        return moves

    def _tick(self, worker):
        worker.tick(self.now)

    def _run_plane(self, worker):
        if not isinstance(order := worker.orders.popleft(), Listen):
            self.writes += [(worker, write) for write in worker.sender.obey(order)]
        worker.news += worker.sender.take_news()

    def _land(self, posted):
        self.writes.remove(posted)
        source, write = posted
        target = self.workers.get(write.agent.removesuffix("-i/0"))
        if target is None or self.random.random() < self.write_failure_rate:
            source.sender.failed(write, "injected", posted=target is None)
        else:
            for read, written in zip(write.sources, write.destinations, strict=True):
                target.device.memory[written] = list(source.device.memory[read])
            self.blocks_written += len(write.sources)
            target.news.append(write.notice)
            source.sender.finished(write)
        source.news += source.sender.take_news()


def output_of(flight, choice=0):
    return [token.id for token in flight.unread if token.choice == choice]
