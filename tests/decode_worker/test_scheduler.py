import pytest

from decode_worker.policy import SlaiPolicy, TokenGap
from decode_worker.queues import DecodeSequence
from relay_protocol.guidance import GuidedParams
from relay_protocol.messages import Cancel, Failed, Manifest, Prefilled, Receive, Serve
from relay_protocol.requests import Request, SamplingParams
from relay_protocol.step_time import StepTime, StepWork
from tests.support.stepped import Bench
from tests.support.toy import expected_output
from worker_runtime.scheduling.timing import StepTimeFit


def decoding_with_a_long_prompt(**settings):
    bench = Bench(**settings)
    bench.serve(1, 3)
    bench.step()
    bench.serve(2, 1000)
    return bench


def test_with_nothing_decoding_prompts_run_in_waves():
    bench = Bench(scheduler="fifo")
    for attempt, length in enumerate([100, 60, 28], 1):
        bench.serve(attempt, length)
    assert bench.step() == ([(1, 100), (3, 28)], 0)
    assert bench.step() == ([(2, 60)], 2)


def test_all_chunks_but_the_last_end_on_a_block_boundary():
    bench = Bench(max_prefill_tokens=10)
    bench.serve(1, 26)
    assert [bench.step()[0] for _ in range(3)] == [[(1, 8)], [(1, 8)], [(1, 10)]]


@pytest.mark.parametrize(
    ("settings", "gap", "length"),
    [
        ({"scheduler": "fifo"}, 5.0, 128),
        ({"scheduler": "fifo", "mixed_slice_tokens": 20}, 0.0, 20),
        ({"scheduler": "fifo", "max_batch_tokens": 64}, 0.0, 60),
        ({}, 0.0, 88),  # 10 + 1 + 88 ms is the most that meets 100 ms
        ({}, 0.05, 36),
        ({}, 0.081, None),
        ({"always_mixed": True}, 0.081, 8),
        ({"always_mixed": True}, 0.101, None),
        ({"itl_target": 5.0}, 0.0, 8),  # it cannot be met, so the floor keeps prefill moving
    ],
)
def test_the_slice_that_is_fused_with_decodes(settings, gap, length):
    chunks = [(2, length)] if length else []
    assert decoding_with_a_long_prompt(**settings).step(gap) == (chunks, 1)


@pytest.mark.parametrize(("start", "length"), [(0, 512), (100_000, 102), (1_000_000, 13)])
def test_the_least_slice_takes_as_long_anywhere_in_a_prompt(start, length):
    """A token takes 25 µs, and as long again for each 25,000 before it. No step meets 1 ms."""
    policy = SlaiPolicy(StepTimeFit(StepTime(0.007, 0, 6e-8, 25e-6, 1e-9)), 8192)
    fused = policy.slice(8192, TokenGap(0, 0.001, False), StepWork(1), start)
    assert fused == pytest.approx(length, abs=2)


@pytest.mark.parametrize(("policy", "order"), [("fifo", [1, 2, 3]), ("slai", [1, 3, 2])])
def test_slai_takes_the_oldest_prompt_and_then_the_shortest(policy, order):
    bench = Bench(scheduler=policy)
    for attempt, length in enumerate([50, 40, 30], 1):
        bench.serve(attempt, length)
    assert [attempt for attempt, _ in bench.step()[0]] == order


def test_the_queue_is_first_in_first_out_within_a_priority():
    bench = Bench(max_batch_size=1)
    for attempt, priority in enumerate([1, 0, 1, 0], 1):
        bench.serve(attempt, 3, priority, max_tokens=1)
    assert [bench.step()[0][0][0] for _ in range(4)] == [2, 4, 1, 3]


def test_a_burst_on_one_prefix_computes_it_once():
    bench = Bench()
    for attempt in (1, 2, 3):
        bench.serve(attempt, [7] * 256 + [attempt], max_tokens=1)
    computed = 0
    while bench.core.scheduler.stats().prefilling or not computed:
        computed += sum(length for _, length in bench.step()[0])
    assert computed == 256 + 3


def test_choices_share_whole_blocks_and_copy_the_partial_one():
    bench = Bench()
    bench.serve(1, 10, n=3)
    assert bench.step() == ([(1, 10)], 0)
    step = bench.launch()
    assert len({tuple(row.blocks[:2]) for row in step.rows}) == 1
    assert len({row.blocks[2] for row in step.rows}) == 3
    assert len(step.copies) == 2


def test_out_of_blocks_the_newest_sequence_is_preempted_and_none_is_ended():
    bench = Bench(kv_blocks=6)
    requests = {attempt: bench.serve(attempt, 7, max_tokens=16) for attempt in (1, 2)}
    outputs = {1: [], 2: []}
    while len(outputs[2]) < 16:
        bench.step()
        report = bench.core.take_actions().report
        for token in [t for event in report.events for t in event.first] + report.tokens:
            outputs[token.attempt].append(token.id)
    assert report.load.preemptions == 1
    assert outputs == {attempt: expected_output(request) for attempt, request in requests.items()}


def test_blocks_under_a_launched_step_go_to_no_transfer():
    bench = Bench(kv_blocks=2)
    bench.serve(1, 7)
    bench.launch()
    bench.core.handle_command(Cancel(1), 0)
    bench.core.handle_command(
        Receive(2, Request("", [2] * 7, SamplingParams(max_tokens=1)), "prefill"), 0
    )
    assert bench.worker.schedule(0) is None
    assert bench.outbox.events == []
    bench.read()
    bench.worker.schedule(0)
    assert [type(event) for event in bench.outbox.events] == [Manifest]


def test_a_failed_step_fails_only_its_own_rows():
    bench = Bench()
    bench.serve(1, 128)
    bench.serve(2, 128)
    bench.worker.schedule(0)
    bench.core.fail_step("boom")
    assert bench.outbox.events == [Failed(1, "boom", "step")]
    assert bench.step() == ([(2, 128)], 0)


@pytest.mark.parametrize("pipeline_fault", [False, True])
def test_an_overlapped_row_past_the_end_is_discarded(monkeypatch, pipeline_fault):
    """With the fault, that row is kept, and the comparison must notice."""
    if pipeline_fault:
        monkeypatch.setattr(DecodeSequence, "has_ended", lambda sequence: False)
    bench = Bench(block_size=64)
    request = bench.serve(1, 3, eos_token_ids=frozenset(range(5)))
    wanted = expected_output(request)
    assert 2 < len(wanted) < 60
    bench.step()
    bench.launch()
    while bench.device.queued:
        if step := bench.worker.schedule(0):
            assert step.rows[0].feed == 0
            bench.device.launch(step)
        bench.read()
    output = [token.id for token in bench.outbox.events[0].first + bench.outbox.tokens]
    assert (output == wanted) != pipeline_fault


def test_a_guide_is_not_given_what_was_drawn_after_a_failed_step():
    bench = Bench()
    guidance = GuidedParams(r"start: /\x05+/")
    bench.core.handle_command(
        Serve(1, Request("", [1] * 200, SamplingParams(max_tokens=9), guidance=guidance)), 0
    )
    bench.worker.compile()
    bench.launch(), bench.launch()
    bench.device.fail_oldest()
    bench.core.fail_step("boom")
    bench.read()
    assert bench.outbox.events == [Failed(1, "boom", "step")] and not bench.outbox.tokens


@pytest.mark.parametrize("overlap", [False, True])
def test_compute_time_runs_from_a_prompts_first_step_and_leaves_out_its_wait(overlap):
    bench = Bench(scheduler="fifo")
    bench.serve(1, 128, max_tokens=1)
    bench.serve(2, 256, max_tokens=1)
    for _ in range(overlap):
        bench.launch()
    for bench.now in (0, 1, 2):  # three steps, of a second each
        if step := bench.worker.schedule(bench.now):
            bench.device.launch(step)
        bench.now += 1
        bench.read()
    computed = {
        e.attempt: e.compute_seconds for e in bench.outbox.events if isinstance(e, Prefilled)
    }
    assert computed == {1: 1, 2: 2}


def test_steps_with_a_grammar_overlap_and_get_their_masks_late():
    bench, guidance = Bench(), GuidedParams(r"start: /(\x05[\x06-\x09]){9}/")
    request = Request("", [1, 2], SamplingParams(max_tokens=12), guidance=guidance)
    bench.core.handle_command(Serve(1, request), 0)
    bench.worker.compile()
    bench.step()
    bench.launch()
    for _ in range(10):
        step = bench.launch()
        assert step.defers_draws and step.rows[0].constraint is None
        bench.read()
        assert step.rows[0].constraint.allowed
    bench.read()
    assert [token.id for token in bench.outbox.tokens] == expected_output(request)[1:]
