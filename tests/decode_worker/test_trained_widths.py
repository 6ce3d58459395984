"""How many of a trained drafter's tokens are verified, and how prefill hands over the first."""

import pytest

from decode_worker.acceptance import AcceptanceEstimator
from relay_protocol.requests import Request, SamplingParams
from relay_protocol.step_time import StepTime
from tests.support.stepped import Bench
from tests.support.toy import expected_output
from tests.support.virtual import VirtualCluster, output_of
from worker_runtime.spec_decode.proposer import Draft


def drafter_of(worker, name):
    return worker.core._args.drafters[name]


def mean_width(name, sequences=1, pass_seconds=0.0):
    """The drafter is right four times in five. A step takes 10 ms, and 0.2 ms for each row."""
    bench = Bench(speculative=name, max_batch_size=512)
    bench.core.step_time.model = StepTime(0.010, 0.0002, 0, 0, 0)
    drafter_of(bench.worker, name).pass_seconds = pass_seconds
    for attempt in range(sequences):
        bench.serve(attempt, 2, max_tokens=80)
    bench.step()
    return sum(bench.step()[1] - sequences for _ in range(8)) / (8 * sequences)


def test_less_of_a_block_is_verified_as_the_batch_grows():
    assert mean_width("dflash") == 5  # That is the whole block, though --num-drafts is 4.
    assert 1 <= mean_width("dflash", sequences=32) < 3


def test_a_slow_pass_that_drafts_a_block_pays_where_a_chain_of_them_does_not():
    assert mean_width("dflash", pass_seconds=0.008) == 5
    assert mean_width("mtp", pass_seconds=0.008) == 0
    assert mean_width("mtp", pass_seconds=0.0005) == 4


def test_a_trained_drafters_acceptance_is_learned_for_each_depth():
    acceptance, draft = AcceptanceEstimator(by_depth=True), Draft([1, 2, 3])
    for _ in range(200):
        acceptance.observe(draft, right=2, then_wrong=True)
    assert list(acceptance.chances(draft)) == pytest.approx([1, 1, 0], abs=0.01)


@pytest.mark.parametrize("name", ["mtp", "dflash"])
def test_a_lookups_match_replaces_the_drafter_for_that_round(name):
    bench = Bench(speculative=f"prompt-lookup,{name}", adaptive_drafts=False)
    drafter, asked = drafter_of(bench.worker, name), []
    run = drafter.run
    drafter.run = lambda widths: asked.extend(seq.attempt for seq in widths) or run(widths)
    bench.serve(1, [*(t for first in range(50) for t in (60, first)), 60])  # Any token matches.
    bench.serve(2, [61, 62])
    bench.step()
    assert bench.step()[1] > 4 and asked == [2]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("name", "width"), [("mtp", 2), ("dflash", 5)])
def test_decodes_first_step_verifies_prefills_drafts(name, width, overlap):
    options = {"adaptive_drafts": False, "verify_transfers": True, "max_prefill_tokens": 8}
    cluster = VirtualCluster(disagg="always", speculative=name, overlap=overlap, **options)
    prefill, decode = cluster.workers["prefill-0"], cluster.workers["decode-0"]
    drafter, sent = drafter_of(prefill, name), {}
    run = drafter.run

    def drafting(widths):
        assert not prefill.device.queued, "a later step has replaced the hidden states"
        sent.update({seq.tokens[0]: draft.tokens for seq, draft in run(widths).items()})
        return {seq: Draft(sent[seq.tokens[0]]) for seq in widths}

    drafter.run = drafting
    requests = [Request(str(n), [n] * n, SamplingParams(max_tokens=9)) for n in (11, 12, 19)]
    submitted = list(map(cluster.submit, requests))
    cluster.run()
    assert list(map(output_of, submitted)) == list(map(expected_output, requests))
    for length in (11, 12, 19):
        by_step = ([row for row in step.rows if row.tokens[0] == length] for step in decode.steps)
        first = next(filter(None, by_step))
        assert [row.tokens[row.start] for row in first[1:]] == sent[length]
        assert len(sent[length]) == width
    assert not decode.core._mismatches
