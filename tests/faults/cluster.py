"""A virtual cluster that can be made to fail. Each fault unfolds in stages, at random moments."""

from collections import defaultdict

from msgspec import structs

from relay_protocol import messages as m
from relay_protocol.shard import rank_ids, worker_of
from router.core import RouterCore
from tests.faults.network import NetworkedCluster

_REPEATABLE_COMMANDS = m.Prefilled | m.Cancel | m.StopSending | m.SendingStopped
_REPEATABLE_EVENTS = m.AttemptEvent | m.SendingStopped | m.Quarantined


class FaultyCluster(NetworkedCluster):
    def __init__(self, seed, **settings):
        self.stages = []  # generators: what is still to come of each fault
        self._commands, self._events = defaultdict(list), defaultdict(list)  # by worker's name
        self._restarts = self._controllers_down = 0
        self._doomed = set()
        super().__init__(seed, **settings)

    def begin(self, fault, *subjects):
        if stages := fault(*subjects):
            self.stages.append(stages)
            self.advance(stages)
        self.flush()

    def advance(self, stages=None):
        stages = stages or self.random.choice(self.stages)
        if next(stages, "done") == "done":
            self.stages.remove(stages)
        self.flush()

    # Processes and streams

    def crash(self, worker):
        """Its other data-parallel ranks go on for a while, and are replaced with it."""
        if worker.agent.dead or worker in self._doomed:
            return
        name = worker_of(worker.hello.worker)
        others = [x for x in self.workers.values() if worker_of(x.hello.worker) == name]
        ranks = list(dict.fromkeys([worker, *others]))
        self._doomed.update(ranks)
        for rank in ranks:
            yield from self._end(rank)
        for stage in self.random.sample([self.report_dead, self._succeed], 2):
            yield
            yield from self._wait_for_controller()
            stage(worker)

    def _end(self, rank):
        rank.agent.dead = True
        self.fabric.silence(rank.agent)
        streams = list(rank.streams.values())
        for stream in streams:
            self._break(stream)
        for stream in self.random.sample(streams, len(streams)):
            yield
            self._lose(stream)

    def freeze(self, worker):
        """It thaws before the router minds, or after, or it is killed."""
        if not worker.agent.running:
            return
        worker.agent.frozen = True
        yield
        if self.random.random() < 0.7:
            self.begin(self.cut_off, worker)
            yield
            if self.random.random() < 0.5:
                self.begin(self.crash, worker)
        worker.agent.frozen = False

    def cut_off(self, worker):
        for stream in list(worker.streams.values()):
            self.begin(self.cut_stream, stream)

    def cut_stream(self, stream):
        """Each end finds out in its own time, and until then goes on as if nothing had happened."""
        if stream.is_broken:
            return
        self._break(stream)
        for find_out in self.random.sample([self._lose, self._disconnect], 2):
            yield
            find_out(stream)
        while self.random.random() < 0.3:
            yield
            self._disconnect(stream)  # an attempt to join has failed
        yield
        if not stream.worker.agent.dead:
            self.connect(stream.worker, stream.index)

    def drain(self, worker):
        router = self.random.choice(self.routers)
        if info := router.registry.connected.get(worker.hello.incarnation):
            router.drain_worker(info, self.now)
            yield
            for router in self.routers:
                router.tick(self.now + self.settings.server.drain_timeout)

    def restart_router(self):
        index = self.random.randrange(len(self.routers))
        self._restarts += 1
        self.routers[index] = RouterCore(self.settings, self._restarts * 10**6, True, index)
        self.router = self.routers[0]
        for worker in list(self.workers.values()):
            worker.streams[index].reports.clear()
            self.begin(self.cut_stream, worker.streams[index])
        for pair in [pair for pair in self.gossip if index in pair]:
            self.begin(self.cut_gossip, pair)
        yield
        yield from self._wait_for_controller()
        self.update_router()

    def freeze_router(self):
        """What it had decided before reaches the workers all the later."""
        self.frozen_routers.add(router := self.random.choice(self.routers))
        for _ in range(self.random.choice([1, 4])):
            yield
        self.frozen_routers.discard(router)

    def delay_commands(self, stream):
        stream.is_delayed = True
        for _ in range(self.random.choice([1, 4, 12])):
            yield
        stream.is_delayed = False

    def cut_gossip(self, pair=None):
        if self.gossip:
            del self.gossip[pair := pair or self.random.choice(list(self.gossip))]
            yield
            self.routers[pair[1]].gossip.lose_peer(pair[0], self.now)
            yield
            self.open_gossip(*pair)

    def restart_controller(self):
        """Meanwhile, nothing is replaced, and no death is reported."""
        self._controllers_down += 1
        for _ in range(self.random.choice([1, 4, 12])):
            yield
        self._controllers_down -= 1

    def crash_machine(self):
        """It held a router, about half of the workers, and perhaps the controller."""
        if self.random.random() < 0.5:
            self.begin(self.restart_controller)
        self.begin(self.restart_router)
        for worker in list(self.workers.values()):
            if self.random.random() < 0.5:
                self.begin(self.crash, worker)

    def fail_step(self, worker):
        def once(step):
            worker.fails = lambda step: False
            return True

        worker.fails = once
        yield
        worker.fails = lambda step: False

    def fail_disk(self, worker):
        """Some of what the disk holds is damaged, and for a while copies fail."""
        device = worker.device
        for place in [x for x in device.swapped if x[1] == "disk" and self.random.random() < 0.2]:
            device.swapped[place] = [0] * device.size
        device.is_disk_failing = True
        yield
        device.is_disk_failing = not worker.hello.paging

    # Messages

    def repeat_command(self, worker):
        """Perhaps one that was meant for an earlier incarnation."""
        stream = self.random.choice(list(worker.streams.values()))
        if not stream.is_broken and (sent := self._commands[worker.hello.worker, stream.index]):
            stream.commands.append(self.random.choices(sent[-8:], k=3))

    def repeat_event(self, worker):
        if said := self._events[worker.hello.worker]:
            worker.core._outbox.events += self.random.choices(said[-8:], k=3)
            worker.awake = True

    def drop_kv_events(self, worker):
        reports = self.random.choice(list(worker.streams.values())).reports
        for at, report in enumerate(reports):
            if isinstance(report, m.Report):
                reports[at] = structs.replace(report, kv_events=[])

    def clear_caches(self):
        self.random.choice(self.routers).clear_caches()

    def lose_notice(self):
        self.fabric.notices[:1] = []

    def repeat_notice(self):
        for notice in self.fabric.notices[:1]:
            yield
            self.fabric.notices.append(notice)

    # Writes

    def hold_write(self, flow):
        flow.held = True
        for _ in range(self.random.choice([1, 4, 12])):
            yield
        flow.held = False

    def break_write(self, flow):
        flow.broken = flow.sender.has_news = True
        return self.hold_write(flow)

    def crash_in_write(self, flow):
        """With its bytes in a buffer, where there are buffers."""
        if self.fabric.tcp and flow.unsent:
            self.fabric._send(flow)
        for worker in list(self.workers.values()):
            if worker.agent is flow.sender:
                self.begin(self.crash, worker)
        return self.hold_write(flow)

    def power_off_receiver(self, flow):
        """The write neither finishes nor breaks."""
        flow.held = True
        for worker in list(self.workers.values()):
            if worker.agent is flow.receiver:
                self.begin(self.crash, worker)

    def garble_write(self, flow):
        if self.settings.worker.verify_transfers and flow.unsent and not flow.broken:
            _, block = flow.unsent.pop()
            flow.buffered.append(([1] * self.settings.worker.block_size, block))
            if not self.fabric.tcp:
                self.fabric._deliver(flow)

    def partition_writes(self):
        self.fabric.hold_all = True
        yield
        self.fabric.hold_all = False

    def _succeed(self, dead):
        """The replacement may be asked, by mistake, about its predecessor's writes."""
        life, names = len(self.fabric.agents), (worker_of(dead.hello.worker), dead.hello.dp_ranks)
        successor, *_ = [self.start(name, life) for name in rank_ids(*names)]
        if self.random.random() < 0.5:
            successor.commands += [
                m.StopSending(event.attempt, worker.hello.incarnation)
                for worker in self.workers.values()
                for event in worker.core._receiver.quarantine.questions()
                if event.sender == dead.hello.incarnation
            ]

    def _wait_for_controller(self):
        while self._controllers_down:
            yield

    def _break(self, stream):
        if not stream.is_broken:
            stream.is_broken = True
            for queue in (stream.reports, stream.commands):
                for _ in range(self.random.randint(0, len(queue))):
                    queue.pop()

    def _lose(self, stream):
        stream.reports.clear()
        if not stream.is_lost:
            stream.is_lost = True
            stream.router.lose_worker(stream.worker.hello.incarnation, self.now)

    def _disconnect(self, stream):
        stream.commands.clear()
        self._pass_on(stream.worker, stream.worker.mux.close(stream.index))

    def _exit(self, worker):
        self.begin(self.crash, worker)

    def _send(self, stream, commands):
        repeatable = (each for each in commands if isinstance(each, _REPEATABLE_COMMANDS))
        self._commands[stream.worker.hello.worker, stream.index] += repeatable
        super()._send(stream, commands)

    def _hear(self, stream):
        events = getattr(stream.reports[0], "events", ())
        repeatable = (each for each in events if isinstance(each, _REPEATABLE_EVENTS))
        self._events[stream.worker.hello.worker] += repeatable
        super()._hear(stream)
