"""Lookups, and how many of their drafts a step takes."""

import random
from unittest.mock import Mock

import pytest

from kv_cache.manager import CacheManager
from model_engine.step import EngineLostError
from relay_protocol.guidance import GuidedParams
from relay_protocol.messages import Cancel, Serve, SetLevers
from relay_protocol.requests import Request, SamplingParams
from relay_protocol.settings import Settings
from relay_protocol.step_time import StepTime
from tests.support.stepped import Bench
from tests.support.toy import expected_output
from tests.support.virtual import VirtualCluster, hello, output_of
from worker_runtime.scheduling.sequence import Sequence
from worker_runtime.spec_decode.lookup import PromptLookup, as_text, copy_ahead
from worker_runtime.spec_decode.models import SelfDraftProposer
from worker_runtime.spec_decode.proposer import Draft
from worker_runtime.spec_decode.shared import SharedLookup


def sequence(prompt, output=(), salt=""):
    cache = CacheManager(hello("decode-0").format, 1, 0, chunk=8)
    made = Sequence(1, Request("", list(prompt), SamplingParams(max_tokens=99), salt), cache)
    made.tokens += output
    return made


def test_a_copy_follows_the_latest_of_the_longest_matches():
    rng = random.Random(0)
    for _ in range(500):
        tokens = rng.choices([0, 0xD800, 0xDC00, 150_000][: rng.randint(1, 4)], k=rng.randrange(40))
        matches = [
            (length, end)
            for length in range(2, 17)
            for end in range(length, len(tokens))
            if tokens[end - length : end] == tokens[-length:]
        ]
        draft = copy_ahead(as_text(tokens), 3)
        if matches:
            length, end = max(matches)
            assert draft == Draft((tokens[end:] * 3)[:3], length)
        else:
            assert draft is None


def test_the_window_doubles_halves_and_rests():
    lookup, copying, widths = PromptLookup(), sequence([*range(20), 0, 1]), []
    for right, then_wrong in [(1, False)] * 3 + [(1, True)] + [(0, True)] * 6:
        draft = lookup.propose({copying: 99}).get(copying)
        widths.append(len(draft.tokens) if draft else 0)
        if draft:
            lookup.observe(copying, right, then_wrong)
    assert widths == [2, 4, 8, 8, 4, 2, 1, 0, 0, 1]


def test_shared_lookup_keeps_salts_apart_and_forgets_the_oldest():
    shared = SharedLookup(1)
    shared.remember(sequence([1, 2, 3, 4], [5, 6, 7], "ours"))
    ours, theirs = sequence([9, 2, 3, 4], salt="ours"), sequence([9, 2, 3, 4], salt="theirs")
    assert shared.propose({ours: 8, theirs: 8}) == {ours: Draft([5, 6, 7], 3)}
    for start in range(10, 100_000, 10_000):
        shared.remember(sequence([0], range(start, start + 10_000), "ours"))
    late = sequence([99_000, 99_001, 99_002], salt="ours")
    assert shared.propose({ours: 8, late: 2}) == {late: Draft([99_003, 99_004], 3)}


def drafted_share(sequences, per_row):
    """Of the most that could be, with a drafter that is right four times in five."""
    bench = Bench(speculative="draft", max_batch_size=256)
    bench.core.step_time.model = StepTime(0.010, per_row, 0, 0, 0)
    for attempt in range(sequences):
        bench.serve(attempt, 2, max_tokens=80)
    bench.step()
    return sum(bench.step()[1] - sequences for _ in range(12)) / (12 * sequences * 4)


def test_width_falls_with_the_cost_of_a_row_and_the_size_of_the_batch():
    assert drafted_share(1, per_row=0.0001) == 1
    assert 0.1 < drafted_share(8, per_row=0.001) < 0.6
    assert drafted_share(40, per_row=0.001) < 0.02


def test_drafts_share_a_step_with_a_prompts_slice_until_the_lever_is_pulled():
    bench = Bench(speculative="draft", adaptive_drafts=False)
    bench.serve(1, 3)
    bench.step()
    bench.serve(2, 1000)
    chunks, rows = bench.step()
    assert chunks and rows == 5
    levers = Settings.from_flat(model="", mixed_slice_tokens=4).levers
    bench.core.handle_command(SetLevers(levers), 0)
    [(_, length)], rows = bench.step()
    assert length <= 4 and rows == 1


def test_prefills_drafts_travel_with_the_first_token():
    cluster = VirtualCluster(
        disagg="always", speculative="ngram", adaptive_drafts=False, kv_blocks=99
    )
    request = Request(
        "",
        [*(t for first in range(50) for t in (60, first, 61, 62)), 60],
        SamplingParams(max_tokens=9),
    )
    staged, plane = [], cluster.workers["prefill-0"].plane
    carry_out = plane.execute

    def watched(order, now):
        staged.extend(getattr(getattr(order, "_rows", None), "spec_candidate_ids", ()))
        carry_out(order, now)

    plane.execute = watched
    req = cluster.submit(request)
    cluster.run()
    assert staged == [[61, 62]]
    first_step = cluster.workers["decode-0"].steps[0]
    assert [row.tokens[row.start] for row in first_step.rows[1:]] == [61, 62]
    assert output_of(req) == expected_output(request)


def test_no_step_waits_for_a_grammar():
    bench = Bench()
    bench.serve(1, 3)
    guided = Request(
        "", [2], SamplingParams(max_tokens=9, n=2), guidance=GuidedParams(r"start: /\x05+/")
    )
    bench.core.handle_command(Serve(2, guided), 0)
    bench.core.handle_command(Cancel(2, 0), 0)
    assert [bench.step(), bench.step()] == [([(1, 3)], 0), ([], 1)]
    bench.worker.compile()
    assert bench.step() == ([(2, 1)], 1)
    assert [(token.choice, token.id) for token in bench.outbox.events[-1].first] == [(1, 5)]


def test_slow_drafting_leaves_prompts_a_slice():
    bench = Bench(speculative="draft", adaptive_drafts=False)
    bench.worker.drafter.seconds = 0.5
    bench.serve(1, 3)
    bench.step()
    bench.serve(2, 20)
    assert bench.step() == ([(2, 20)], 5)


def test_steps_overlap_again_while_a_model_is_not_worth_asking():
    bench = Bench(speculative="draft")
    drafter = bench.worker.drafter
    drafter.pass_seconds = drafter.seconds = 1.0
    bench.serve(1, 3)
    bench.step()
    overlapped = 0
    for _ in range(40):
        if step := bench.worker.schedule(0):
            overlapped += len(bench.device.queued)
            bench.device.launch(step)
        if len(bench.device.queued) > bool(step):
            bench.read()
    assert overlapped == 32


def test_a_drafter_that_fails_costs_only_its_drafts():
    engine = Mock(launch=Mock(side_effect=MemoryError))
    asking = sequence([1], [2])
    asking.table, asking.scheduled = Mock(blocks=[0]), 1
    assert SelfDraftProposer(engine).propose({asking: 2}) == {}
    engine.launch.side_effect = EngineLostError
    with pytest.raises(EngineLostError):
        SelfDraftProposer(engine).propose({asking: 2})
