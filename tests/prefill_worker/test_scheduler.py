import pytest

from kv_cache.groups import FULL_ATTENTION
from kv_transfer.batch_rows import Staged
from kv_transfer.events import SendFinished, StartSend
from relay_protocol.messages import Manifest, Prefill, Prefilled, StopSending
from relay_protocol.requests import Request, SamplingParams
from relay_protocol.settings import Settings
from tests.support.toy import expected_output
from tests.support.virtual import VirtualWorker


def planner(prompts, **settings):
    defaults = {"model": "toy", "block_size": 4, "kv_blocks": 16, "max_prefill_tokens": 16}
    worker = VirtualWorker("prefill-0", Settings.from_flat(**defaults | settings))
    requests = [Request("", prompt, SamplingParams(max_tokens=9, n=2)) for prompt in prompts]
    for attempt, request in enumerate(requests):
        worker.commands.append(Prefill(request, Manifest(attempt, "", "", 0, [])))
    return worker, requests


def staged_rows(worker):
    worker.tick(0)
    while worker.awake:
        worker.tick(0)
    orders, worker.orders = worker.orders, type(worker.orders)()
    return [order.take() for order in orders if isinstance(order, Staged)]


def test_each_step_stages_its_own_rows():
    worker, requests = planner([[1] * 22, [2] * 5])
    first, second = staged_rows(worker)
    assert (first.request_ids, first.input_lengths, first.decode_input_ids) == ([0], [16], [[]])
    assert (second.request_ids, second.num_extends) == ([0, 1], 2)
    assert (second.extend_prefix_lens, second.input_lengths) == ([16, 0], [6, 5])
    assert second.prefill_lengths == [22, 5]
    assert len(set(second.request_pool_indices)) == 2
    assert [len(table) for table in second.tables[FULL_ATTENTION]] == [6, 2]
    assert second.decode_input_ids == [[expected_output(r, c)[0] for c in (0, 1)] for r in requests]


def test_unsent_blocks_are_not_evicted_so_a_slow_peer_delays_admission():
    worker, _ = planner([[1] * 40, [2] * 40])
    assert {attempt for rows in staged_rows(worker) for attempt in rows.request_ids} == {0}
    worker.news.append(SendFinished(0))
    assert {attempt for rows in staged_rows(worker) for attempt in rows.request_ids} == {1}


def test_prefill_reuses_its_own_cache():
    worker, _ = planner([[1] * 18, [1] * 19])
    assert sum(sum(rows.input_lengths) for rows in staged_rows(worker)) == 18 + 3
    events = [event for report in worker.reports for event in report.events]
    assert [event.cached_tokens for event in events if isinstance(event, Prefilled)] == [0, 16]


def test_compute_time_runs_from_a_prompts_first_step_and_leaves_out_its_wait():
    worker, _ = planner([[1] * 16, [2] * 32])
    for second in range(3):
        worker.tick(second)
        worker.tick(second + 1)
    events = [event for report in worker.reports for event in report.events]
    assert [event.compute_seconds for event in events if isinstance(event, Prefilled)] == [1, 2]


@pytest.mark.parametrize("priority, preempted", [(0, []), (-1, [0])])
def test_a_prompt_that_lacks_pages_takes_them_by_priority_and_holds_back_no_short_one(
    priority, preempted
):
    worker, _ = planner([[1] * 100], swap_host_mib=40)
    worker.tick(0)
    for attempt, length in (1, 100), (2, 8):
        request = Request(
            "", [attempt + 1] * length, SamplingParams(max_tokens=9), priority=priority
        )
        worker.commands.append(Prefill(request, Manifest(attempt, "", "", 0, [])))
    for _ in range(3):
        worker.tick(0)
    assert [x.manifest.attempt for x in worker.orders if isinstance(x, StartSend)] == [0, 2]
    assert [x.attempt for x in worker.orders if isinstance(x, StopSending)] == preempted
