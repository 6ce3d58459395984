"""What becomes of requests when a link fails its self-check, on the production cores."""

import pytest

from relay_protocol.views import Link
from tests.faults.cluster import FaultyCluster
from tests.router.requests.test_failover import is_right, request
from tests.support.scenarios import moving_always_pays


def spoil(cluster, sender, receiver):
    cluster.fabric.bad_links.add((cluster.workers[sender].agent, cluster.workers[receiver].agent))


def restart_router(cluster):
    cluster.begin(cluster.restart_router)
    while cluster.stages:
        cluster.advance()


def with_bad_link(**settings):
    """The link from prefill-0 to decode-0 has failed."""
    cluster = FaultyCluster(0, disagg="always", **settings)
    spoil(cluster, "prefill-0", "decode-0")
    restart_router(cluster)
    cluster.settle()
    return cluster


def served(cluster, name, **pins):
    req = cluster.submit(request(name), **pins)
    cluster.settle()
    assert is_right(req) and not req.receipt.migrations
    return req.receipt


@pytest.mark.parametrize("pins", [{}, {"prefill_worker": "prefill-0", "decode_worker": "decode-0"}])
def test_with_no_other_pair_the_prompt_is_local_and_the_link_is_named(caplog, pins):
    cluster = with_bad_link()
    cluster.elapse(1000)
    receipt = served(cluster, "a", **pins)
    assert (receipt.path, receipt.reason) == ("local", "link_failed_self_check")
    assert "prefill-0 to decode-0 failed its self-check: planted" in receipt.explanation
    assert cluster.view().workers[0].links == [Link("decode-0", "unknown", "planted")]
    assert "a link failed its self-check" in caplog.text


@pytest.mark.parametrize(
    ("settings", "pins", "pair"),
    [
        ({"prefill": 2}, {}, ("prefill-1", "decode-0")),
        ({"decode": 2, "routing": "auto"}, {}, ("prefill-0", "decode-1")),
        ({"decode": 2}, {"prefill_worker": "prefill-0"}, ("prefill-0", "decode-1")),
    ],
)
def test_another_pair_takes_the_prompt(settings, pins, pair):
    cluster = with_bad_link(**settings)
    for name in "abcd":
        receipt = served(cluster, name, **pins)
        assert (receipt.prefill_worker, receipt.decode_worker) == pair


@pytest.mark.parametrize("require_rdma", [False, True])
def test_a_replacement_gets_a_new_check(require_rdma):
    cluster = with_bad_link(require_rdma=require_rdma)
    cluster.fabric.tcp = False
    assert served(cluster, "a").path == "local"
    cluster.replace(cluster.kill("decode-0"))
    cluster.settle()
    assert served(cluster, "b").path == "remote"


def test_a_request_that_is_routed_before_the_verdict_moves():
    cluster = FaultyCluster(0, disagg="always")
    cluster.replace(cluster.kill("decode-0"))
    spoil(cluster, "prefill-0", "decode-0")
    req = cluster.submit(request("a"))
    cluster.settle()
    assert is_right(req) and req.receipt.reason == "remote_prefill_failed"
    assert not cluster.fabric.blocks_written and cluster.view().clean


@pytest.mark.parametrize("is_bad", [False, True])
def test_the_first_fetch_over_a_link_waits_for_its_check(is_bad):
    cluster, prompt = FaultyCluster(0, prefill=0, decode=2, routing="auto"), list(range(33))
    if is_bad:
        spoil(cluster, "decode-0", "decode-1")
    with moving_always_pays():
        for worker in ("decode-0", "decode-1"):
            req = cluster.submit(request(worker, prompt=prompt), decode_worker=worker)
            cluster.settle()
    assert is_right(req)
    assert req.receipt.blocks_fetched == cluster.fabric.blocks_written == (0 if is_bad else 8)


def test_a_link_is_checked_again_after_a_broken_write():
    cluster = FaultyCluster(0, disagg="always")
    req = cluster.submit(request("a"))
    cluster.run(until=lambda: cluster.fabric.flows)
    spoil(cluster, "prefill-0", "decode-0")
    cluster.fabric.flows[0].broken = True
    cluster.settle()
    assert is_right(req) and served(cluster, "b").reason == "link_failed_self_check"
