"""How a decode worker shares its steps and its swap among paged sequences and others."""

from collections import deque
from itertools import pairwise

import pytest

from kv_cache.paged_table import PagedTable
from kv_cache.swap import SwapDone
from relay_protocol.messages import Cancel, Failed, Paging, Prefilled
from relay_protocol.requests import Request, SamplingParams
from tests.faults.checks import check_blocks
from tests.support import toy, virtual
from tests.support.stepped import Bench
from tests.support.toy import expected_output
from tests.support.virtual import VirtualCluster, output_of

STAGES = 30


@pytest.fixture(autouse=True)
def thirty_stages(monkeypatch):
    for module in toy, virtual:
        monkeypatch.setattr(module, "STAGES", STAGES)


class PagingBench(Bench):
    """The pool holds 256 tokens. A paged row takes `streaming` seconds more than its work."""

    def __init__(self, streaming=0.0, **settings):
        super().__init__(**{"kv_blocks": 64, "swap_host_mib": 400} | settings)
        self.streaming, self.outputs, self.times, self.steps = streaming, {}, {}, []
        self.disk_seconds, self._jobs = 0.0, deque()  # for each move, and with when each job ends

    def run(self, until=lambda: False):
        jobs = self._jobs
        while not until():
            step = self.worker.schedule(self.now)
            for job in self.core.cache.take_swap_jobs():
                seconds = self.disk_seconds * sum(to[0] == "disk" for _, to in job.moves)
                jobs.append((max(self.now, jobs[-1][0] if jobs else 0) + seconds, job))
            if step:
                self._run_step(step)
            elif jobs:
                self.now = max(self.now, jobs[0][0])
            else:
                return
            while jobs and jobs[0][0] <= self.now:
                job = jobs.popleft()[1]
                self.core.handle(SwapDone(self.device.copy(job), job.pool), self.now)
            check_blocks(self.worker)

    def _run_step(self, step):
        seconds = self.core.step_time.model.predict(step.work)
        if stages := step.paging:
            seconds = (seconds + self.streaming) * (stages.stop - stages.start) / STAGES
        self.now += seconds
        self.steps.append(step)
        self.device.launch(step)
        self.read()
        events = [each for each in self.outbox.events if isinstance(each, Prefilled)]
        for token in [*(token for each in events for token in each.first), *self.outbox.tokens]:
            self.outputs.setdefault(token.attempt, []).append(token.id)
            self.times.setdefault(token.attempt, []).append(self.now)
        self.outbox.events = [each for each in self.outbox.events if each not in events]
        self.outbox.tokens.clear()

    def time_to_first_token(self, attempt, length):
        began = self.now
        self.serve(attempt, length, max_tokens=2)
        self.run(until=lambda: attempt in self.outputs)
        return self.times[attempt][0] - began

    def worst_gap(self, attempt):
        return max(later - earlier for earlier, later in pairwise(self.times[attempt]))


def test_the_context_is_what_the_swap_holds_unless_the_pool_holds_more():
    hello = PagingBench().core.hello
    assert (hello.max_context, hello.paging) == (1600, Paging(256, STAGES))
    hello = PagingBench(swap_host_mib=64).core.hello
    assert (hello.max_context, hello.paging) == (256, None)


def test_other_streams_keep_their_gap_though_a_paged_token_takes_six_times_that():
    bench = PagingBench(streaming=0.6)
    short, long = bench.serve(1, 4, max_tokens=170), bench.serve(2, 300, max_tokens=5)
    bench.run()
    assert bench.outputs == {1: expected_output(short), 2: expected_output(long)}
    assert bench.times[2][-1] < bench.times[1][-1]
    assert 0.06 < bench.worst_gap(1) <= 0.1 and bench.worst_gap(2) > 0.6


def test_a_short_prompt_is_not_kept_waiting_by_a_paged_one():
    bench = PagingBench(streaming=1.0)
    bench.serve(1, 1000)
    bench.run(until=lambda: bench.now > 2)
    assert bench.time_to_first_token(2, 20) < 0.15 and 1 not in bench.outputs


def test_a_short_prompt_gets_its_slice_though_one_stage_fills_a_streams_gap():
    bench = PagingBench(streaming=2.4)
    bench.serve(1, 300, max_tokens=40)
    bench.run(until=lambda: 1 in bench.outputs)
    bench.serve(2, 4, max_tokens=150)
    bench.run(until=lambda: len(bench.outputs.get(2, ())) > 3)
    assert bench.time_to_first_token(3, 20) < 0.25


def test_a_warm_host_tier_is_moved_to_disk_a_chunk_at_a_time():
    bench = PagingBench(swap_host_mib=500, swap_disk_mib=1000)
    for attempt in range(10, 22):
        bench.serve(attempt, 200, max_tokens=1)
        bench.run()
    bench.disk_seconds = 0.002
    bench.serve(1, 4, max_tokens=60)
    bench.run(until=lambda: 1 in bench.outputs)
    bench.serve(2, 2000, max_tokens=1)
    bench.run(until=lambda: len(bench.outputs[1]) == 60)
    assert bench.core.cache.blocks.swap.count("disk") > 100 and bench.worst_gap(1) < 0.15


@pytest.mark.parametrize("priority, preemptions", [(-1, 1), (0, 0)])
def test_a_prompt_that_lacks_pages_takes_them_by_priority_and_holds_back_no_short_one(
    priority, preemptions
):
    bench = PagingBench(streaming=0.6)
    requests = {1: bench.serve(1, 1000, max_tokens=20)}
    bench.run(until=lambda: 1 in bench.outputs)
    requests[2] = bench.serve(2, 1000, priority=priority, max_tokens=2)
    assert bench.time_to_first_token(3, 8) < 0.2
    bench.run()
    assert bench.core.scheduler.stats().preemptions == preemptions
    assert (bench.times[2][-1] < bench.times[1][-1]) == bool(preemptions)
    assert all(bench.outputs[n] == expected_output(each) for n, each in requests.items())


def test_no_sequence_is_preempted_for_pages_that_a_more_urgent_one_shares():
    bench = PagingBench()
    bench.serve(1, [7] * 1000, priority=-1, max_tokens=30)
    bench.run(until=lambda: 1 in bench.outputs)
    bench.serve(2, [7] * 1000 + [8], priority=1, max_tokens=9)
    bench.run(until=lambda: bench.core.scheduler.stats().prefilling)
    bench.serve(3, 1000)
    bench.run(until=lambda: len(bench.outputs[1]) == 29)
    assert bench.core.scheduler.stats().preemptions == 0


def test_a_prompt_that_waits_for_pages_is_planned_only_once(monkeypatch):
    bench, plans, open_table = PagingBench(), [], PagedTable.open
    bench.serve(1, 1000, max_tokens=20)
    bench.run(until=lambda: 1 in bench.outputs)
    monkeypatch.setattr(PagedTable, "open", lambda *args: plans.append(1) or open_table(*args))
    bench.serve(2, 1000)
    bench.run(until=lambda: len(bench.outputs[1]) == 19)
    assert len(plans) == 1


def test_many_paged_sequences_leave_about_half_of_the_pool_to_others():
    bench = PagingBench(streaming=0.6)
    bench.serve(1, 301, n=4, max_tokens=30)
    bench.run(until=lambda: len(bench.outputs.get(1, ())) > 8)
    assert bench.core.cache.blocks.free == 64 - (16 + 8 + 4 + 2)
    assert bench.time_to_first_token(2, 8) < 0.2


def test_alone_a_quick_pass_is_one_step_and_it_holds_a_quarter_of_the_pool():
    bench = PagingBench()
    bench.serve(1, 1024, max_tokens=20)
    bench.run(until=lambda: len(bench.outputs.get(1, ())) == 10)
    assert [(x.paging.start, x.paging.stop) for x in bench.steps[-5:]] == [(0, STAGES)] * 5
    assert bench.core.cache.blocks.free == 48


def test_a_reply_that_outgrows_the_pool_recomputes_only_its_last_block():
    bench = PagingBench()
    request = bench.serve(1, 250, max_tokens=30)
    bench.run()
    assert bench.outputs[1] == expected_output(request)
    first = next(step for step in bench.steps if step.paging)
    assert (first.rows[0].start, first.rows[0].stop) == (256, 257)


def test_two_prompts_that_do_not_fit_the_swap_together_take_turns():
    bench = PagingBench()
    requests = {n: bench.serve(n, 790, max_tokens=40) for n in (1, 2)}
    bench.run()
    assert bench.outputs == {n: expected_output(each) for n, each in requests.items()}
    assert bench.core.scheduler.stats().preemptions == 1 and not bench.core.cache.pages.in_use


def test_prompts_with_one_prefix_share_its_pages_and_a_cancel_leaves_them_cached():
    bench = PagingBench()
    bench.serve(1, [7] * 1200)
    bench.run(until=lambda: 1 in bench.outputs)
    second = bench.serve(2, [7] * 1200 + [8] * 9, max_tokens=3)
    bench.run(until=lambda: len(bench.outputs.get(2, ())) == 2)
    assert bench.core.cache.pages.in_use < 330  # Each has over 300.
    bench.core.handle_command(Cancel(1), bench.now)
    bench.run()
    assert bench.outputs[2] == expected_output(second)
    assert bench.core.cache.blocks.swap.count("host") >= 300 and not bench.core.cache.pages.in_use


def test_a_damaged_page_fails_only_its_own_sequence_and_is_never_used_again():
    bench = PagingBench(swap_host_mib=40, swap_disk_mib=400)
    short, long = bench.serve(1, 4, max_tokens=60), bench.serve(2, 300, max_tokens=9)
    bench.run(until=lambda: 2 in bench.outputs)
    bench.device.swapped[0, "disk", 9] = [0] * 4
    bench.run()
    assert [(x.attempt, x.fault) for x in bench.outbox.events if isinstance(x, Failed)] == [
        (2, "preparing")
    ]
    assert bench.outputs == {1: expected_output(short), 2: expected_output(long)[:1]}
    bench.serve(3, long.prompt, max_tokens=9)
    bench.run()
    assert bench.outputs[3] == expected_output(long)


@pytest.mark.parametrize("model", ["toy", "toy-windows", "toy-state", "toy-hybrid"])
@pytest.mark.parametrize("extra", [40, 42])
def test_the_choices_of_a_remote_paged_prompt_compute_none_of_it_again(model, extra):
    cluster = VirtualCluster(model=model, swap_host_mib=4000, disagg="always", max_prefill_tokens=8)
    decode = cluster.workers["decode-0"]
    prompt = [at % 50 for at in range(decode.hello.paging.length + extra)]
    asked = Request("", prompt, SamplingParams(max_tokens=6, n=2))
    req = cluster.submit(asked)
    cluster.run()
    assert [output_of(req, c) for c in (0, 1)] == [expected_output(asked, c) for c in (0, 1)]
    assert not any(step.num_extends for step in decode.steps)
