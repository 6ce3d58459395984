"""Scaling and changes of role, on the production cores."""

import itertools
import logging

import pytest

from relay_protocol.errors import InvalidRequestError
from router.autoscaling.reconciler import ReplicaCounts
from router.requests.attempts import Attempt
from tests.faults.checks import check_blocks, check_drained
from tests.router.requests.test_failover import is_right, request, states
from tests.support.scenarios import (
    check_output,
    moving_always_pays,
    random_request,
    random_settings,
)
from tests.support.virtual import VirtualCluster

LIVES = itertools.count()


def supervise(cluster):
    """Do what the router's replicas say."""
    cluster.router.tick(cluster.now)
    replicas = cluster.router.reconciler.replicas
    for name in cluster.workers.keys() - replicas.keys():
        cluster.report_dead(cluster.kill(name))
    for name, wanted in cluster.router.reconciler.replicas.items():
        if wanted and name not in cluster.workers:
            cluster.start(name, life=next(LIVES))


def scale(cluster, prefill, decode):
    cluster.router.scale(ReplicaCounts(prefill, decode), cluster.now)


def test_a_worker_changes_role_once_its_streams_end_and_keeps_its_cache():
    cluster = VirtualCluster(prefill=1, decode=2)
    req = cluster.submit(request("a"), decode_worker="decode-1")
    worker = cluster.workers["decode-1"]
    scale(cluster, 2, 1)
    assert states(cluster)["decode-1"] == "draining"
    assert cluster.router.reconciler.replicas == {
        "prefill-0": True,
        "decode-0": True,
        "decode-1": False,
    }
    cluster.settle()
    assert is_right(req) and req.receipt.migrations == 0
    assert cluster.workers["prefill-1"] is worker and cluster.router.reconciler.is_settled
    assert states(cluster) == dict.fromkeys(["prefill-0", "prefill-1", "decode-0"], "ready")
    again = cluster.submit(request("a"), prefill_worker="prefill-1")
    cluster.settle()
    assert is_right(again) and again.receipt.cached_tokens == 8


@pytest.mark.parametrize("draining", [False, True])
def test_a_flush_does_not_look_at_every_running_request(monkeypatch, draining):
    cluster = VirtualCluster(prefill=0, decode=2)
    for number, worker in enumerate(["decode-1"] + ["decode-0"] * 200):
        cluster.submit(request(str(number)), decode_worker=worker)
    if draining:
        scale(cluster, 0, 1)
    cluster.router.take_actions(cluster.now)
    looks, needs = [], Attempt.needs
    monkeypatch.setattr(Attempt, "needs", lambda *pair: looks.append(pair) or needs(*pair))
    for _ in range(10):
        assert not cluster.router.take_actions(cluster.now).commands
    assert len(looks) == (10 if draining else 0)


def test_between_unequal_sizes_one_worker_exits_and_another_starts():
    cluster = VirtualCluster(prefill=1, decode=2, prefill_tp=2)
    scale(cluster, 2, 1)
    cluster.settle()
    assert list(cluster.workers) == ["prefill-0", "decode-0"]
    assert (
        cluster.router.reconciler.replicas["prefill-1"] and not cluster.router.reconciler.is_settled
    )


def test_a_worker_that_dies_while_it_changes_role_leaves_its_new_post_to_be_filled():
    cluster = VirtualCluster(prefill=1, decode=2)
    scale(cluster, 2, 1)
    cluster.flush()
    dead = cluster.kill("decode-1")
    assert "prefill-1" not in cluster.router.reconciler.replicas
    cluster.report_dead(dead)
    assert list(cluster.router.reconciler.replicas) == ["prefill-0", "decode-0", "prefill-1"]


def test_the_last_live_decode_worker_stays_until_another_serves():
    cluster = VirtualCluster(prefill=0, decode=2)
    dead = cluster.kill("decode-0")
    scale(cluster, 0, 1)
    cluster.settle()
    assert cluster.router.ready
    cluster.replace(dead)
    cluster.settle()
    assert states(cluster) == {"decode-0": "ready"}


def test_a_worker_that_joins_after_its_post_has_gone_is_drained_and_forgotten():
    cluster = VirtualCluster(prefill=0)
    cluster.start("decode-1", life="late")
    cluster.settle()
    assert list(cluster.workers) == list(states(cluster)) == ["decode-0"]


def test_a_failure_to_start_is_forgotten_once_a_replacement_has_joined():
    cluster = VirtualCluster()
    reconciler, dead = cluster.router.reconciler, cluster.kill("decode-0")
    cluster.update_router(failures={"decode-0": "out of memory"})
    assert [(w.id, w.failure) for w in reconciler.starting] == [("decode-0", "out of memory")]
    cluster.replace(dead)
    cluster.update_router(failures={"decode-0": "out of memory"})  # The controller is behind.
    cluster.kill("decode-0")
    assert [(w.id, w.failure) for w in reconciler.starting] == [("decode-0", None)]


def test_a_shape_is_refused_if_its_ranks_would_not_fit():
    cluster = VirtualCluster(decode_tp=4)
    cluster.update_router(max_ranks=8)
    scale(cluster, 4, 1)
    with pytest.raises(InvalidRequestError, match="9 ranks, and this machine has room for 8"):
        scale(cluster, 1, 2)


@pytest.mark.parametrize("counts", [(1, 0), (-1, 3), (4, 4), (0, 1)])
def test_a_shape_out_of_bounds_is_refused(counts):
    cluster = VirtualCluster(min_workers=2, max_workers=7)
    with pytest.raises(InvalidRequestError):
        scale(cluster, *counts)
    assert cluster.router.reconciler.is_settled


@pytest.mark.parametrize("seed", range(100))
def test_any_run_of_changes_under_load_ends_in_the_last_shape_with_every_answer_right(seed, caplog):
    caplog.set_level(logging.ERROR, "router")
    cluster = VirtualCluster(seed, **random_settings(seed), drain_timeout=seed % 3 / 10)
    rng, reqs = cluster.random, []
    with moving_always_pays():
        for turn in range(50):
            if rng.random() < 0.5:
                reqs.append(cluster.submit(random_request(rng, str(turn))))
            if rng.random() < 0.25:
                scale(cluster, rng.randint(0, 3), rng.randint(1, 3))
            if rng.random() < 0.04 and cluster.workers:
                cluster.report_dead(cluster.kill(rng.choice(list(cluster.workers))))
            if rng.random() < 0.6:
                supervise(cluster)
            cluster.run(rng.choice([0, 3, 10, 40]))
            for worker in cluster.workers.values():
                check_blocks(worker)
        for _ in range(4):
            supervise(cluster)
            cluster.settle(rounds=3, seconds=6)
    for req in reqs:
        assert req.error is None
        check_output(req, whole=True)
    assert (
        set(states(cluster))
        == set(cluster.router.reconciler.wanted.replicas())
        == set(cluster.workers)
    )
    assert cluster.router.reconciler.is_settled
    check_drained(cluster)
