"""Deadlines, early handovers and stale plans under `auto`, on simulated H100s."""

import pytest

from load_test.simulator.hardware import MeasuredDevice
from load_test.workloads.synthetic import arrival_times
from router.scheduling.backlog import NO_DEADLINE, Deadline, PrefillBacklog, PrefillOrder
from tests.router.scheduling.test_auto import SLOW, Run, call
from tests.support.simulated import H100


@pytest.mark.parametrize("disagg", ["always", "never"])
@pytest.mark.parametrize(
    ("settings", "overtakes"),
    [
        ({}, True),
        ({"ttft_target": 2000}, False),
        ({"routing": "kv"}, False),
        ({"scheduler": "fifo"}, False),
    ],
    ids=str,
)
def test_the_earliest_deadline_goes_first(disagg, settings, overtakes):
    run = Run(prefill=1, disagg=disagg, **settings)
    long, short = run.run([call(0, (1, 8192 * 5)), call(0.1, (2, 8000))])
    assert (short.first_token < long.first_token) == overtakes


def test_a_stream_of_short_prompts_holds_a_long_one_back_only_until_its_deadline():
    flood = [call(n / 40, (n, 1000), output=1) for n in range(400)]  # It alone is too much.
    run = Run(prefill=1, disagg="always")
    long = run.run([*flood[:41], call(1, (-1, 8000), output=1), *flood[41:]])[41]
    overtakers = [x for x in run.outcomes if x.due > 1 and x.first_token < long.first_token]
    assert overtakers and max(each.due for each in overtakers) < 1 + run.targets.ttft(8000)


def test_long_prompts_take_short_steps_only_where_short_prompts_come_too():
    def longest_wait(length):
        warm_up = [call(n, (n, length)) for n in range(32)]
        probes = [call(40.05 + n / 5, (100 + n, 100)) for n in range(3)]
        run = Run(prefill=1, disagg="always")
        outcomes = run.run([*warm_up, call(40, (99, 30_000)), *probes])
        return max(each.first_token - each.due for each in outcomes[-3:])

    assert longest_wait(100) < 0.08 and longest_wait(8000) > 0.15


def test_a_long_prompt_takes_a_busy_prefill_worker_as_short_ones_would_overtake_it():
    short = [call(n / 10, (n, 2000), output=100) for n in range(100)]
    receipts = Run(prefill=1, itl_target=25).receipts([*short, call(10, (-1, 100_000))])
    assert receipts[-1].path == "remote" and receipts[-1].blocks_transferred > 100_000 // 64


def test_a_remote_prompt_does_not_wait_for_the_end_of_a_decode_step():
    run = Run([H100, SLOW], prefill=1, decode=2, disagg="always", routing="round-robin")
    run.workers["decode-0"].device = MeasuredDevice(SLOW)
    streams = [call(0, (n, 20), output=200) for n in range(2)]
    later = run.run([*streams, *(call(1 + n / 7, (9 + n, 20)) for n in range(8))])[2:]
    assert max(each.first_token - each.due for each in later) < 1.1 * H100.step.prefill(0, 20, 99)


@pytest.mark.parametrize("gate", [None, 0])
def test_a_busy_prefill_worker_hands_the_end_of_a_prompt_to_decode_unless_its_gate_is_shut(gate):
    calls = [call(at / 5, (n, 8000), output=150) for n, at in enumerate(arrival_times(120, 1, 1))]
    run = Run(prefill=1, decode=2, itl_target=12, ttft_target=900, decode_busy_threshold=gate)
    handed = [x for x in run.receipts(calls) if "the last" in x.explanation and not x.migrations]
    assert bool(handed) == (gate is None)
    for receipt in handed:
        left = int(receipt.explanation.split()[-2])
        assert (receipt.reason, receipt.cached_tokens) == ("remote_prefill_handed_over_early", 0)
        assert 64 * receipt.blocks_transferred + left == 8000
    assert [each.output_tokens for each in run.outcomes] == [150] * 120


@pytest.mark.parametrize("disagg", ["auto", "always"])
def test_queued_prompts_move_to_a_worker_that_joins(disagg):
    run = Run(prefill=1, disagg=disagg, ttft_target=5000)

    def join(_):
        run.router.scale(run.router.reconciler.wanted._replace(prefill=2), run.clock.now)
        run.add_worker("prefill-1", "prefill", MeasuredDevice(H100))

    run.clock.at(0.5, join, None)
    receipts = run.receipts([call(n / 100, (n, 30_000)) for n in range(8)])
    moved = [each for each in receipts if each.migrations]
    assert {(x.reason, x.migrations) for x in moved} == {("queued_prompt_repriced", 1)}
    assert "prefill-1" in {each.prefill_worker for each in moved}
    assert disagg == "auto" or {each.path for each in receipts} == {"remote"}


def test_a_plan_that_comes_true_is_left_alone():
    run = Run(prefill=2, disagg="always", ttft_target=5000)
    receipts = run.receipts([call(n / 100, (n, 30_000)) for n in range(16)])
    assert max(each.queue_ms for each in receipts) > 2000
    assert not any(each.migrations for each in receipts)


def test_a_backlog_says_what_comes_first_and_what_would_be_overtaken():
    backlog, order = PrefillBacklog(), PrefillOrder()
    late, early = Deadline(20, 20), Deadline(5, 5)
    backlog.add("late", 4, 0, order, late)
    backlog.add("early", 2, 0, order, early)
    assert backlog.place_of(order, Deadline(9, 8), now=1) == (2, [(5, late)])
    assert backlog.place_of(order, NO_DEADLINE, now=1) == (5, ())
    assert backlog.place_of(PrefillOrder(-1), Deadline(99, 98), now=1) == (0, [])
