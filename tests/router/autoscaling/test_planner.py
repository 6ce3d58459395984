"""The planner's decisions, and its effect on simulated traffic."""

import itertools
import random

import pytest

from load_test.simulator.simulation import Simulation
from load_test.workloads import synthetic as workloads
from load_test.workloads.traffic import at_rate
from relay_protocol.settings import Settings
from router.autoscaling.demand import Demand
from router.autoscaling.planner import Planner
from router.autoscaling.reconciler import ReplicaCounts
from tests.router.scheduling.test_auto import call
from tests.support.simulated import H100, hardware_of, linear_gpu

SLOW = hardware_of(linear_gpu(bandwidth=1000, peak=80))


def follow(demands, counts, disagg="always", **bounds):
    """The history that it goes through, given a demand each second."""
    settings = Settings.from_flat(
        model="", planner=True, disagg=disagg, **counts._asdict(), **bounds
    )
    planner, history = Planner(settings.model), [counts]
    for now, demand in enumerate(demands):
        history.append(planner.decide(Demand(*demand), history[-1], now))
    return [counts for counts, _ in itertools.groupby(history)]


def test_roles_change_before_any_worker_is_added():
    assert follow([(4, 1)] * 30, ReplicaCounts(4, 4), max_workers=16) == [(4, 4), (6, 2)]
    assert follow([(6, 2)] * 30, ReplicaCounts(4, 4), max_workers=16) == [(4, 4), (6, 2), (9, 3)]
    assert follow([(60, 2)] * 30, ReplicaCounts(4, 4), max_workers=9) == [(4, 4), (7, 1), (8, 1)]


def test_under_auto_it_leans_to_decode_and_adds_no_worker_for_prompts_that_decode_can_take():
    assert follow([(4.5, 1.5)] * 30, ReplicaCounts(2, 6), "auto", max_workers=16) == [
        (2, 6),
        (5, 3),
    ]


def test_workers_go_one_at_a_time_after_a_quiet_minute_each_and_not_below_the_bound():
    assert follow([(0, 0)] * 59, ReplicaCounts(2, 3), min_workers=3) == [(2, 3)]
    assert follow([(0, 0)] * 600, ReplicaCounts(2, 3), min_workers=3) == [(2, 3), (2, 2), (2, 1)]
    assert follow([(0, 0)] * 600, ReplicaCounts(2, 3), min_workers=1)[-1] == (1, 1)


def test_between_unequal_sizes_no_role_grows_at_the_others_cost():
    assert follow([(1, 2)] * 30, ReplicaCounts(4, 1), decode_tp=4) == [(4, 1)]
    assert follow([(1, 2)] * 30, ReplicaCounts(4, 1), decode_tp=4, max_workers=9) == [
        (4, 1),
        (4, 3),
    ]


def test_under_a_fixed_policy_an_aggregated_cluster_stays_so():
    assert follow([(2, 1)] * 9, ReplicaCounts(0, 2), max_workers=9) == [(0, 2), (0, 5)]


@pytest.mark.parametrize("disagg", ["auto", "always"])
def test_noise_on_a_steady_demand_never_makes_it_swing(disagg):
    rng = random.Random(0)
    for _ in range(100):
        mean = rng.uniform(0.1, 6), rng.uniform(0.1, 6)
        noisy = [[part * rng.uniform(0.92, 1.08) for part in mean] for _ in range(600)]
        history = follow(
            noisy, ReplicaCounts(4, 4), disagg, min_workers=2, max_workers=rng.choice([8, 24])
        )
        for sizes in ([s.prefill for s in history], [sum(s) for s in history]):
            moves = [b > a for a, b in itertools.pairwise(sizes) if a != b]
            assert len(list(itertools.groupby(moves))) <= 2, (mean, history)


@pytest.mark.slow
def test_it_follows_each_phase_of_simulated_traffic_and_fails_no_request():
    settings = Settings.from_flat(
        model="",
        prefill=2,
        decode=2,
        planner=True,
        disagg="always",
        block_size=64,
        max_batch_size=12,
    )
    simulation = Simulation(settings, SLOW)
    outcomes = simulation.run(at_rate(workloads.generate("shifting", 800), 1.5))
    prefills = [counts.prefill for _, counts in simulation.replica_history]
    moves = [b > a for a, b in itertools.pairwise(prefills)]
    assert [up for up, _ in itertools.groupby(moves)] == [True, False, True, False]
    assert (
        not any(outcome.error for outcome in outcomes)
        and simulation.router.view(simulation.clock.now).clean
    )


@pytest.mark.slow
def test_under_auto_it_splits_for_long_prompts_and_joins_up_again_for_long_replies():
    settings = Settings.from_flat(
        model="", prefill=0, decode=4, planner=True, itl_target=10, block_size=64
    )
    phases = [(2000, 150, 30), (100, 500, 45), (2000, 150, 30)]  # in, out, requests a second
    calls, rng = [], random.Random(0)
    for number, (prompt, output, rate) in enumerate(phases):
        times = sorted(40 * (number + rng.random()) for _ in range(40 * rate))
        calls += [call(at, (len(calls) + n, prompt), output=output) for n, at in enumerate(times)]
    simulation = Simulation(settings, hardware_of(H100))
    assert not any(outcome.error for outcome in simulation.run(calls))
    ends = [
        [x.prefill for at, x in simulation.replica_history if at < end][-1] for end in (40, 80, 120)
    ]
    assert ends[0] > 0 == ends[1] < ends[2], simulation.replica_history


def test_it_takes_the_split_with_the_least_load_unless_the_gain_is_small_or_not_needed():
    def decide(now, alone):
        settings = Settings.from_flat(model="", planner=True, prefill=1, decode=3)
        loads = {ReplicaCounts(1, 3): now, ReplicaCounts(0, 4): alone}
        return Planner(settings.model).decide(Demand(1, 1), ReplicaCounts(1, 3), 0, loads)

    assert [decide(1.0, 0.8), decide(1.0, 0.95), decide(0.6, 0.3)] == [(0, 4), (1, 3), (1, 3)]


def test_it_adds_no_worker_while_the_splits_are_being_estimated():
    settings = Settings.from_flat(model="", planner=True, prefill=3, decode=1, max_workers=9)
    assert Planner(settings.model, True).decide(Demand(0.5, 1), ReplicaCounts(3, 1), 0, {}) == (
        3,
        1,
    )


def test_without_estimates_it_keeps_a_prefill_worker_that_it_could_not_get_back():
    assert follow([(0, 0)] * 600, ReplicaCounts(2, 3), "auto", min_workers=1)[-1] == (1, 1)


@pytest.mark.slow
def test_a_simulated_cluster_grows_under_load():
    settings = Settings.from_flat(model="", planner=True, max_workers=4, block_size=64)
    simulation = Simulation(settings, SLOW)
    simulation.run(at_rate(workloads.generate("long-document", 150), 1))
    assert max(sum(counts) for _, counts in simulation.replica_history) == 4
    assert len(simulation.workers) == 4 and simulation.router.reconciler.is_settled
