"""Routing and scheduling for data-parallel ranks that share experts, on simulated H100s."""

import pytest
from msgspec import structs

from relay_protocol.requests import Placement, Request, SamplingParams
from relay_protocol.step_time import LONE_STEP
from router.autoscaling.reconciler import ReplicaCounts
from tests.router.scheduling.test_auto import H100, Run, call

SHARED = {"decode_dp": 8, "enable_expert_parallel": True}


def local_and_remote_cost(**settings):
    """Of a cold prompt, while seven of the eight ranks are decoding."""
    run = Run(prefill=1, **settings)
    names = [worker.name for worker in run.router.registry.ready["decode"]]
    for n in range(56):
        request = Request(str(n), [n] * 20, SamplingParams(max_tokens=400))
        run.router.submit(request, Placement(decode_worker=names[n % 7]), 0)
    route = run.router.preview(
        Request("", [99] * 4000, SamplingParams(max_tokens=1)), Placement(), 0
    )
    return route.local_cost_ms, route.remote_cost_ms, route.path


def test_an_idle_rank_is_no_free_place_for_a_prompt():
    assert local_and_remote_cost(decode_dp=8) == local_and_remote_cost(decode=8)
    assert local_and_remote_cost(decode_dp=8)[2] == "local"
    assert local_and_remote_cost(**SHARED)[2] == "remote"


def test_that_price_follows_the_measured_cost_of_prefill():
    def stall(factor):
        step = structs.replace(H100.step, per_token=factor * H100.step.per_token)
        profiles = [structs.replace(H100, step=step)]
        local, remote, _ = local_and_remote_cost(profiles=profiles, ttft_target=2000, **SHARED)
        return local - remote

    assert stall(2) > 1.5 * stall(1) > 0


@pytest.mark.parametrize(("scheduler", "is_on_target"), [("slai", True), ("fifo", False)])
def test_a_rank_slices_its_prompt_for_another_ranks_streams(scheduler, is_on_target):
    run = Run(decode_dp=2, enable_expert_parallel=True, scheduler=scheduler, routing="round-robin")
    stream, _ = run.run([call(0, (1, 20), output=200), call(0.1, (2, 30_000), output=1)])
    assert (max(stream.gaps) <= 0.055) == is_on_target
    assert max(stream.gaps) > 0.03


def test_an_idle_rank_keeps_step_and_learns_what_the_steps_take():
    run = Run(counts_rows=False, decode_dp=2, enable_expert_parallel=True)
    run.receipts([call(0, (1, 3000), output=300)])
    ranks = run.router.view(run.clock.now).workers
    assert sorted(rank.generated for rank in ranks) == [0, 300]
    for rank in ranks:
        assert rank.steps == 300
        wanted = H100.step.predict(LONE_STEP)
        assert rank.profile.step.predict(LONE_STEP) == pytest.approx(wanted, rel=0.1)


def test_streams_spread_over_the_ranks_and_a_prefix_returns_to_its_own():
    again = [call(30 + n, (n, 2000), (100 + n, 10)) for n in range(8)]
    receipts = Run(**SHARED).receipts([*(call(n / 100, (n, 2000)) for n in range(8)), *again])
    ranks = [receipt.decode_dp_rank for receipt in receipts]
    assert sorted(ranks[:8]) == list(range(8)) and ranks[8:] == ranks[:8]
    assert [x.decode_worker for x in receipts] == [f"decode-0.dp{rank}" for rank in ranks]


def test_scaling_in_drains_all_of_a_workers_ranks_and_moves_no_stream():
    run = Run(decode=2, decode_dp=2, enable_expert_parallel=True)

    def scale(_):
        run.router.scale(ReplicaCounts(0, 1), run.clock.now)
        assert [w.state for w in run.router.view(0).workers] == ["ready"] * 2 + ["draining"] * 2

    run.clock.at(1, scale, None)
    receipts = run.receipts([call(n / 100, (n, 20), output=200 * n) for n in range(1, 5)])
    assert len({x.decode_worker for x in receipts}) == 4 and not any(x.migrations for x in receipts)
    assert [w.id for w in run.router.view(0).workers] == ["decode-0.dp0", "decode-0.dp1"]
    assert run.router.reconciler.is_settled and list(run.router.presence()) == ["decode-0"]
