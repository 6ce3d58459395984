"""Rollouts over stand-in pools, whose workers start, fail and exit at random moments."""

import math
import pickle
import random

import pytest

from kvrelay.controller.operations import NO_WORKERS, Addition, Removal, Rollout
from relay_protocol.control import PoolTargets
from relay_protocol.settings import Settings
from router.autoscaling.reconciler import ReplicaCounts

TARGETS = PoolTargets.of(Settings.from_flat(model="m"))


class FakePool:
    def __init__(self, rng, counts, state, sizes=(1, 1), fails_at=math.inf):
        self.rng, self.state, self.sizes, self.fails_at = rng, state, sizes, fails_at
        self.counts = self.running = counts
        self.is_rolling, self.is_stopping = True, False
        self.is_idle, self.has_answered, self.failure = False, False, None
        self.targets = TARGETS

    has_surplus = property(lambda self: sum(self.running) > sum(self.counts))
    is_settled = property(lambda self: self.running == self.counts != NO_WORKERS)

    def ranks_of(self, counts):
        return counts.prefill * self.sizes[0] + counts.decode * self.sizes[1]

    def set_state(self, state):
        assert state != "serving" or self.has_answered
        self.state = state

    def set_rolling(self, is_rolling):
        self.is_rolling = is_rolling

    def set_counts(self, counts):
        self.counts = counts

    def follow_levers(self, targets):
        self.targets = self.targets.with_newer_levers(targets)

    def stop(self):
        assert self.is_idle
        self.is_stopping = True

    def tick(self):
        if self.rng.random() < 0.3:
            if sum(self.counts) >= self.fails_at:
                self.failure = "decode-0 did not start: bad weights"
            else:
                self.running = self.counts
        self.has_answered |= self.is_settled and self.rng.random() < 0.5
        self.is_idle |= self.state == "retiring" and self.rng.random() < 0.2


def run(operation, pools, check=lambda: None):
    for _ in range(5000):
        operation = pickle.loads(pickle.dumps(operation))  # as across a controller's restart
        operation.advance(pools)
        check()
        if operation.is_done:
            return operation
        for name, pool in list(pools.items()):
            pool.tick()
            if pool.is_stopping and pool.rng.random() < 0.5:
                del pools[name]
    raise AssertionError(f"it never ended: {operation.steps}")


@pytest.mark.parametrize("seed", range(200))
def test_a_rollout_stays_within_its_room_always_serves_and_ends_with_one_pool(seed):
    rng = random.Random(seed)
    counts = ReplicaCounts(rng.randrange(4), rng.randint(1, 4))
    sizes, fails_at = rng.choice([(1, 1), (2, 1), (1, 2)]), rng.choice([math.inf, math.inf, 1, 3])
    old = FakePool(rng, counts, "serving", sizes)
    new = FakePool(rng, NO_WORKERS, "starting", sizes, fails_at)
    room = max(old.ranks_of(counts) + rng.choice([0, 0, 1, 3, math.inf]), 2 * sizes[1])
    pools = {"old": old, "new": new}

    def check():
        assert any(x.state == "serving" and x.running.decode for x in pools.values())
        assert sum(max(map(x.ranks_of, (x.counts, x.running))) for x in pools.values()) <= room

    ended = run(Rollout(model="m", old="old", new="new", counts=counts, ranks=room), pools, check)
    [left] = pools.values()
    assert (left.counts, left.state, left.is_rolling) == (counts, "serving", False)
    assert (ended.failure is None) == (sum(counts) < fails_at)
    if left is old:
        assert "the old revision serves on: decode-0 did not start" in ended.failure
    assert left is old or fails_at > 1


def test_with_room_the_old_pool_keeps_every_worker_until_the_new_one_serves():
    rng, counts = random.Random(0), ReplicaCounts(2, 3)
    pools = {"old": FakePool(rng, counts, "serving"), "new": FakePool(rng, NO_WORKERS, "starting")}
    assert run(Rollout(model="m", old="old", new="new", counts=counts, ranks=10), pools).steps == [
        "Starting new workers, to have 2 prefill and 3 decode",
        "The new workers answer, and take new requests",
        "Waiting for the old revision's requests to finish",
        "m has only the new revision",
    ]


def test_a_lever_that_the_controller_hears_of_late_reaches_the_new_pool():
    rng, counts = random.Random(0), ReplicaCounts(0, 1)
    old, new = FakePool(rng, counts, "serving"), FakePool(rng, NO_WORKERS, "starting")
    pools = {"old": old, "new": new}
    (rollout := Rollout(model="m", old="old", new="new", counts=counts, ranks=2)).advance(pools)
    old.targets = old.targets.with_levers(Settings.from_flat(model="m", itl_target=77).levers, 0)
    run(rollout, pools)
    assert new.targets.levers.itl_target == 77


@pytest.mark.parametrize("fails_at", [math.inf, 1])
def test_a_model_is_added_only_if_it_answers_and_is_removed_once_idle(fails_at):
    pools = {"it": FakePool(random.Random(0), ReplicaCounts(1, 1), "starting", fails_at=fails_at)}
    pools["it"].running = NO_WORKERS
    failure = run(Addition(model="m", pool="it"), pools).status.error
    if fails_at == 1:
        assert failure == "m was not added: decode-0 did not start: bad weights"
    else:
        assert failure is None and pools["it"].state == "serving"
        run(Removal(model="m", pool="it"), pools)
    assert not pools
