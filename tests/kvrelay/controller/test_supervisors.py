"""The supervisors' timeouts and backoff, with stand-ins for processes."""

import itertools
import logging
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from ray.exceptions import ActorDiedError, RayTaskError

from kvrelay.controller import replicas, routers, supervisors
from kvrelay.ray_backend import processes
from kvrelay.ray_backend.actors import ReplicaSpec
from kvrelay.ray_backend.router_actor import RouterAnswer
from model_engine.step import RankResources
from relay_protocol.control import PoolStatus, PoolTargets, WorkerPresence
from relay_protocol.errors import UnavailableError
from relay_protocol.settings import Settings


class Crashing(supervisors.Supervisor):
    def __init__(self, clock, lifetimes):
        self.clock, self.lifetimes, self.starts = clock, iter(lifetimes), []
        super().__init__("it")

    def _create_actors(self):
        self.starts.append(self.clock.now)
        self.dies_at = self.clock.now + next(self.lifetimes, 1e9)
        return Mock()

    def _check_health(self):
        self._record_health(healthy=True)
        return "it crashed" if self.clock.now >= self.dies_at else None


def test_backoff_doubles_to_ten_seconds_and_a_stable_run_resets_it(monkeypatch):
    clock, lifetimes = Mock(now=0.0), [1] * 9 + [6, 1]
    monkeypatch.setattr(supervisors, "time", Mock(monotonic=lambda: clock.now))
    supervisor = Crashing(clock, lifetimes)
    for _ in range(400):
        clock.now += supervisors.TICK_SECONDS
        supervisor.tick()
    gaps = itertools.pairwise(supervisor.starts)
    waits = [b - a - lifetime for (a, b), lifetime in zip(gaps, lifetimes, strict=True)]
    assert waits == [0.25, 0.25, 0.5, 1, 2, 4, 8, 10, 10, 0.25, 0.25]


@pytest.mark.parametrize(
    ("cause", "level"), [("it crashed", "ERROR"), (supervisors.DRAINED, "WARNING")]
)
def test_a_drain_is_not_logged_as_an_error(monkeypatch, caplog, cause, level):
    monkeypatch.setattr(Crashing, "_check_health", lambda _: cause)
    Crashing(Mock(now=0.0), []).tick()
    assert [record.levelname for record in caplog.records] == [level]


SETTINGS = Settings.from_flat(model="m", worker_timeout=5)
DECODE = Mock(settings=SETTINGS, role="decode", url=None)
SILENT = object()
GROUP = {"count": 1, "is_first": True, "lead": None, "choose_node": Mock(), "make_update": Mock()}
GROUP["spec"] = Mock(pools=[DECODE])


def status(**presence):
    return PoolStatus(presence=presence, replicas={}, targets=PoolTargets.of(SETTINGS))


@pytest.fixture
def router(monkeypatch):
    """A supervisor whose router gives `router.answer` to each call, unless that is `SILENT`.

    It also stands in for the pool that a worker's supervisor watches.
    """
    for module in routers, supervisors:
        for name in "ActorGroup", "ActorProcess", "on_node":
            monkeypatch.setattr(module, name, Mock())
    monkeypatch.setattr(supervisors, "ray_bundle", Mock())
    monkeypatch.setattr(routers, "is_done", lambda _: supervisor.answer is not SILENT)
    monkeypatch.setattr(routers, "get", lambda _: RouterAnswer("a:1", (1, 2), supervisor.answer))
    supervisor = routers.RouterSupervisor(0, SimpleNamespace(**GROUP))
    supervisor.answer, supervisor.warn = status(), logging.getLogger().warning
    supervisor.tick()
    supervisor.tick()
    return supervisor


def seconds_until_killed(supervisor, router, answers):
    for ticks, router.answer in enumerate(itertools.islice(itertools.cycle(answers), 2000)):
        for each in dict.fromkeys([router, supervisor]):
            each.tick()
        if not supervisor.is_up:
            return ticks * supervisors.TICK_SECONDS
    return None


@pytest.mark.parametrize(
    ("answers", "seconds"), [([SILENT], 15), ([SILENT, SILENT, None], None)], ids=["frozen", "busy"]
)
def test_a_frozen_router_is_killed_and_a_busy_one_is_not(router, answers, seconds):
    assert seconds_until_killed(router, router, answers) == seconds


@pytest.mark.parametrize(("unanswered", "seconds"), [(0, 5), (1, 80.25)], ids=["idle", "busy"])
def test_a_worker_gets_longer_to_rejoin_a_busy_router(router, monkeypatch, unanswered, seconds):
    monkeypatch.setattr(supervisors.WorkerSupervisor, "_why_returned", lambda _: None)
    supervisors.ActorGroup.place.return_value.processes = [Mock()]
    worker = supervisors.WorkerSupervisor(DECODE, router)
    detached = status(**{worker.incarnation: WorkerPresence("decode-0", attached=False)})
    assert seconds_until_killed(worker, router, [None] * unanswered + [detached]) == seconds


def test_a_slow_start_does_not_count_against_a_worker_first_seen_changing_role(
    router, monkeypatch, caplog
):
    monkeypatch.setattr(supervisors.WorkerSupervisor, "_why_returned", lambda _: None)
    supervisors.ActorGroup.place.return_value.processes = [Mock()]
    worker = supervisors.WorkerSupervisor(DECODE, router)
    worker.reassign(DECODE, should_restart=False)
    detached = status(**{worker.incarnation: WorkerPresence("decode-0", attached=False)})
    assert seconds_until_killed(worker, router, [status()] * 120 + [detached] * 120) == 30 + 5
    assert [record.levelname for record in caplog.records] == ["ERROR"]


@pytest.mark.parametrize(
    ("error", "failure"),
    [
        (ActorDiedError(), "its process died"),
        (
            RayTaskError("run_first_rank", "Traceback:\n  a frame\nOSError: full\n", OSError()),
            "OSError: full",
        ),
    ],
)
def test_a_worker_that_fails_to_start_leaves_one_line_that_says_why(
    router, monkeypatch, error, failure
):
    monkeypatch.setattr(processes.ray, "get", Mock(side_effect=error))
    monkeypatch.setattr(supervisors, "is_done", lambda _: True)
    supervisors.ActorGroup.place.return_value.processes = [Mock()]
    worker = supervisors.WorkerSupervisor(DECODE, router)
    worker.tick()
    assert worker.start_failure.startswith(failure)


def test_a_worker_that_changes_role_twice_between_polls_is_kept(monkeypatch):
    monkeypatch.setattr(replicas, "WorkerSupervisor", lambda spec, router: Mock(incarnation="it"))
    manager = replicas.ReplicaManager(Mock(), Mock())
    manager.start_missing(["decode-1"])
    supervisor = manager.supervisors["decode-1"]
    supervisor.replica = "decode-1"
    changed = Mock(
        presence={"it": WorkerPresence("prefill-1", attached=False)}, replicas={"prefill-1": False}
    )
    manager.reconcile(changed)
    assert manager.supervisors == {"prefill-1": supervisor} and not supervisor.stop.called


@pytest.fixture
def unplaced(router, monkeypatch):
    """A worker of four ranks that Ray does not start. The largest live machine has two GPUs."""
    nodes = [
        {"Alive": True, "Resources": {"CPU": 8}},
        {"Alive": True, "Resources": {"GPU": 2}},
        {"Alive": True, "Resources": {"GPU": 2}},
        {"Alive": False, "Resources": {"GPU": 8}},
    ]
    clock = Mock(now=0.0)
    monkeypatch.setattr(processes.ray, "nodes", lambda: nodes)
    monkeypatch.setattr(supervisors, "time", Mock(monotonic=lambda: clock.now))
    monkeypatch.setattr(supervisors.WorkerSupervisor, "_why_returned", lambda _: None)
    supervisors.ActorGroup.place.return_value = Mock(processes=[Mock()], poll_started=lambda: False)
    spec = ReplicaSpec(
        "decode-0", None, Settings.from_flat(model="m", decode_tp=4), RankResources(gpu=0)
    )
    return supervisors.WorkerSupervisor(spec, router), clock, nodes


def test_a_worker_that_no_machine_can_hold_says_so_once_and_then_fails(unplaced, caplog):
    worker, clock, _ = unplaced
    cause = "it needs 4 GPU on one machine, and the most that any has is 2"
    for clock.now, warnings in (19, 0), (21, 1), (1799, 1):
        worker.tick()
        assert [cause in message for message in caplog.messages] == [True] * warnings
        assert worker.is_up and worker.start_failure is None
    clock.now = 1801
    with pytest.raises(UnavailableError, match=cause):  # which ends a cluster that is starting
        worker.tick(is_starting=True)
    worker.tick()
    assert cause in worker.start_failure and worker.start_failure.endswith("lower --decode-tp")


def test_a_worker_waits_on_for_a_machine_that_is_only_busy(unplaced, caplog):
    worker, clock, nodes = unplaced
    nodes.append({"Alive": True, "Resources": {"GPU": 4}})
    clock.now = 10_000
    worker.tick()
    assert worker.is_up and caplog.messages == [
        "decode-0 is waiting for Ray to start it, on a machine with 4 GPU free"
    ]
