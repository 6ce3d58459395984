"""Properties of the router, both schedulers and the transfer protocol, over seeded schedules."""

import pytest

from relay_protocol.requests import FinishReason, Request, SamplingParams
from tests.faults.checks import check_index
from tests.support import scenarios
from tests.support.scenarios import check_output, random_request, random_settings
from tests.support.toy import expected_output
from tests.support.virtual import VirtualCluster, output_of


def random_cluster(seed, **fixed):
    return VirtualCluster(seed, **random_settings(seed) | fixed)


@pytest.fixture(autouse=True)
def moving_always_pays():
    with scenarios.moving_always_pays():
        yield


def exercise(cluster, cancels=0.25, requests=25):
    rng, reqs, cut = cluster.random, [], set()
    for index in range(requests):
        reqs.append(cluster.submit(random_request(rng, str(index))))
        cluster.run(rng.choice([0, 3, 10, 40]))
        if rng.random() < cancels:
            victim = rng.choice(reqs[-3:])
            cut.add(victim)
            if rng.random() < 0.7:
                cluster.router.abort(victim, FinishReason.CANCELLED, cluster.now)
            else:
                cluster.router.end_choice(victim, 0, cluster.now)
    assert cluster.run(), "it never settled"
    for req in reqs:
        assert req.ended and req.error is None
        check_output(req, whole=req not in cut)
    return reqs


@pytest.mark.parametrize(
    "seeds", [range(110), pytest.param(range(110, 240), marks=pytest.mark.slow)]
)
def test_every_schedule_gives_the_right_tokens_and_ends_clean(seeds):
    preemptions = fetches = accepted = restored = 0
    for seed in seeds:
        cluster = random_cluster(seed)
        cluster.fabric.refusal_rate = 0.1 * (seed % 2)
        fetches += sum(req.receipt.blocks_fetched > 0 for req in exercise(cluster))
        assert cluster.view().clean, seed
        for worker in cluster.workers.values():
            info = cluster.router.registry.connected[worker.hello.incarnation]
            check_index(worker, cluster.router)
            preemptions += info.load.preemptions
            accepted, restored = accepted + info.load.accepted, restored + info.load.restored
    assert preemptions > 100 and fetches > 30 and accepted > 1000 and restored > 300


def test_no_step_passes_its_limits():
    for seed in range(40):
        cluster = random_cluster(seed, max_batch_tokens=10, two_phase_prefill=False)
        exercise(cluster)
        for worker in cluster.workers.values():
            limits = worker.core.hello.limits
            for step in worker.steps:
                lengths = [row.stop - row.start for row in step.rows]
                assert len(lengths) <= limits.max_batch_size
                assert sum(lengths[: step.num_extends]) <= limits.max_prefill_tokens
                assert sum(lengths) <= 10


def test_a_thousand_cancels_leave_room_for_a_request_the_size_of_the_pool():
    cluster = VirtualCluster(kv_blocks=16, max_prefill_tokens=8, overlap=True)
    exercise(cluster, cancels=1, requests=1000)
    assert cluster.view().clean
    request = Request("whole", [7] * 60, SamplingParams(max_tokens=4))
    req = cluster.submit(request)
    cluster.run()
    assert output_of(req) == expected_output(request)


def test_transfers_that_ask_for_ten_pools_do_not_deadlock():
    cluster = VirtualCluster(kv_blocks=16, disagg="always")
    requests = [Request(str(i), [i] * 40, SamplingParams(max_tokens=20)) for i in range(16)]
    reqs = [cluster.submit(request) for request in requests]
    assert cluster.run()
    assert list(map(output_of, reqs)) == list(map(expected_output, requests))
