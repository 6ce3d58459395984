"""Properties of the router, both schedulers and the transfer protocol, over seeded schedules."""

import random

import pytest

from kv_transfer.receiver import Receiver
from relay_protocol.requests import FinishReason, Request, Sampling
from router.pricing import Prices
from tests.support.virtual import VirtualCluster, expected_output, output_of
from tests.support.waiting import is_clean


def random_cluster(seed, **fixed):
    rng = random.Random(seed)
    size = rng.choice([1, 2, 4, 4, 8])
    settings = {
        "prefill": rng.choice([0, 1, 1, 2]),
        "decode": rng.choice([1, 1, 2]),
        "disagg": rng.choice(["auto", "isl-bounding", "always", "isl-or-load"]),
        "prefill_busy_threshold": 1.0,
        "routing": rng.choice(["auto", "auto", "kv", "round-robin"]),
        "scheduler": rng.choice(["fifo", "slai"]),
        "itl_target": rng.choice([1.0, 100.0]),
        "overlap": rng.random() < 0.5,
        "block_size": size,
        "kv_blocks": rng.choice([48, 64, 400]) // size,
        "max_batch_size": rng.choice([2, 8]),
        "max_prefill_tokens": rng.choice([3, 8, 64]),
    }
    return VirtualCluster(seed, **settings | fixed)


@pytest.fixture(autouse=True)
def fetching_always_pays(monkeypatch):
    """Toy prefixes are too short to be worth moving."""
    quote = Prices._quote

    def discounted(*arguments):
        priced = quote(*arguments)
        return priced._replace(cost=priced.cost - 1000 * bool(priced.source))

    monkeypatch.setattr(Prices, "_quote", discounted)


def random_request(rng, name):
    stem = [rng.randrange(3)] * rng.choice([0, 8, 16, 24])
    tail = [rng.randrange(50) for _ in range(rng.choice([0, 0, 1, 3, 8]) or not stem)]
    sampling = Sampling(
        max_tokens=rng.choice([1, 2, 9, 40]),
        seed=rng.randrange(3),
        n=rng.choice([1, 1, 1, 4]),
        eos_token_ids=frozenset({0, 1}),
        prompt_logprobs=rng.choice([None, None, None, 0]),
    )
    return Request(name, stem + tail, sampling, priority=rng.choice([0, 0, 1]))


def exercise(cluster, cancels=0.25, requests=25, midway=None):
    rng, flights, cut = cluster.random, [], set()
    for index in range(requests):
        flights.append(cluster.submit(random_request(rng, str(index))))
        cluster.run(rng.choice([0, 3, 10, 40]))
        if rng.random() < cancels:
            victim = rng.choice(flights[-3:])
            cut.add(victim)
            if rng.random() < 0.7:
                cluster.router.cut_short(victim, FinishReason.CANCELLED)
            else:
                cluster.router.end_choice(victim, 0)
        if midway and index == requests // 2:
            midway()
    assert cluster.run(), "it never settled"
    for flight in flights:
        assert flight.ended and flight.error is None
        request = flight.request
        for choice in range(request.sampling.n):
            got, wanted = output_of(flight, choice), expected_output(request, choice)
            assert got == (wanted[: len(got)] if flight in cut else wanted)
        if request.sampling.prompt_logprobs is not None and flight.unread:
            positions = [-entry.logprob for entry in flight.prompt_logprobs]
            assert positions == list(range(1, len(request.prompt)))
        assert flight.receipt.cached_tokens < len(request.prompt)
    return flights


@pytest.mark.parametrize("seeds", [range(start, start + 100) for start in range(0, 400, 100)])
def test_every_schedule_gives_the_right_tokens_and_ends_clean(seeds):
    preemptions = fetches = 0
    for seed in seeds:
        cluster = random_cluster(seed)
        cluster.write_failure_rate = 0.1 * (seed % 2)
        fetches += sum(flight.receipt.blocks_fetched > 0 for flight in exercise(cluster))
        assert is_clean(cluster.router.view()), seed
        for worker in cluster.workers.values():
            member = cluster.router.fleet.by_incarnation[worker.hello.incarnation]
            assert member.stored == set(worker.core.state.pool._copies)
            assert cluster.router.fleet.cached.size(member.number) == len(member.stored)
            preemptions += member.load.preemptions
    assert preemptions > 100 and fetches > 30


def test_no_step_passes_its_limits():
    for seed in range(40):
        cluster = random_cluster(seed, max_batch_tokens=10)
        exercise(cluster)
        for worker in cluster.workers.values():
            limits = worker.core.state.limits
            for step in worker.steps:
                lengths = [row.stop - row.start for row in step.rows]
                assert len(lengths) <= limits.max_batch_size
                assert sum(lengths[: step.num_extends]) <= limits.max_prefill_tokens
                assert sum(lengths) <= 10


@pytest.mark.parametrize("victim", ["prefill-0", "decode-0"])
def test_requests_go_on_when_a_worker_is_lost(victim):
    for seed in range(60):
        cluster = random_cluster(seed, prefill=1, decode=2, kv_blocks=400)
        exercise(cluster, midway=lambda c=cluster: c.kill(victim))
        assert all(worker.blocks.in_use == 0 for worker in cluster.router.view().workers)


def test_a_thousand_cancels_leave_room_for_a_request_the_size_of_the_pool():
    cluster = VirtualCluster(kv_blocks=16, max_prefill_tokens=8, overlap=True)
    exercise(cluster, cancels=1, requests=1000)
    assert is_clean(cluster.router.view())
    request = Request("whole", [7] * 60, Sampling(max_tokens=4))
    flight = cluster.submit(request)
    cluster.run()
    assert output_of(flight) == expected_output(request)


def test_transfers_that_ask_for_ten_pools_do_not_deadlock():
    cluster = VirtualCluster(kv_blocks=16, disagg="always")
    requests = [Request(str(i), [i] * 40, Sampling(max_tokens=20)) for i in range(16)]
    flights = [cluster.submit(request) for request in requests]
    assert cluster.run()
    assert list(map(output_of, flights)) == list(map(expected_output, requests))


def free_at_once(receiver, job):
    del receiver._incoming[job]


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (Receiver, "close", free_at_once),
        (Receiver, "is_complete", lambda receiver, job: True),
    ],
    ids=["no quarantine", "no block count"],
)
def test_these_tests_notice_a_missing_safeguard(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises((AssertionError, RuntimeError)):
        for seed in range(400):
            exercise(random_cluster(seed, overlap=True, prefill=1), cancels=0.5)
