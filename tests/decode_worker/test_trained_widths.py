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


def per_round(name, sequences=1, pass_seconds=0.0, per_row=0.0002, **settings):
    """A sequence's drafts that are verified, those accepted, and the passes, in an average step.

    The drafter is right four times in five. A step takes 10 ms, and `per_row` for each row.
    """
    bench = Bench(speculative=name, max_batch_size=512, **settings)
    bench.core.step_time.model = StepTime(0.010, per_row, 0, 0, 0)
    drafter = drafter_of(bench.worker, name)
    drafter.pass_seconds = pass_seconds
    for attempt in range(sequences):
        bench.serve(attempt, 2, max_tokens=200)
    for _ in range(31):
        bench.step()
    rounds = 30 * sequences
    return bench.core._drafted / rounds, bench.core._accepted / rounds, drafter.passes / 30


def test_a_block_is_verified_as_far_as_it_is_likely_and_less_as_the_batch_grows():
    assert per_round("dflash", adaptive_drafts=False)[0] == 5  # --num-drafts, of 4, is no limit.
    alone, _, passes = per_round("dflash")
    verified, accepted, _ = per_round("dflash", sequences=8, per_row=0.002)
    assert passes == 1 and 2 < verified < alone < 5
    assert accepted > 0.9 * verified
    assert per_round("dflash", sequences=8, per_row=0.02)[0] == 0


def test_a_slow_pass_that_drafts_a_block_pays_where_a_chain_of_them_does_not():
    assert per_round("dflash", pass_seconds=0.008)[1] > 2
    assert per_round("mtp", pass_seconds=0.008)[2] < 0.5


def test_a_drafter_that_was_too_slow_is_tried_again():
    bench = Bench(speculative="dflash")
    drafter = drafter_of(bench.worker, "dflash")
    drafter.pass_seconds = 1.0
    bench.serve(1, 2, max_tokens=200)
    rows = [bench.step()[1] for _ in range(135)]
    assert drafter.passes == 1 and set(rows[1:128]) == {1}


def test_a_chain_stops_after_a_token_that_its_drafter_doubts():
    _, all_accepted, all_passes = per_round("mtp", pass_seconds=0.0005, adaptive_drafts=False)
    _, accepted, passes = per_round("mtp", pass_seconds=0.0005)
    assert accepted == all_accepted and passes < 3.5 < all_passes == 4


def test_a_drafters_confidence_is_corrected_by_how_often_it_was_right():
    acceptance, draft = AcceptanceEstimator(), Draft([1, 2], confidences=(0.3, 1.0))
    assert list(acceptance.chances(draft)) == pytest.approx([0.35, 0.35 * 0.95])
    for _ in range(400):
        acceptance.observe(draft, right=1, then_wrong=True)
    assert list(acceptance.chances(draft)) == pytest.approx([1, 0], abs=0.01)
    assert acceptance.expected_surplus(2, price=0.25) == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize("name", ["mtp", "dflash"])
def test_a_lookups_match_replaces_the_drafter_for_that_round(name):
    bench = Bench(speculative=f"prompt-lookup,{name}", adaptive_drafts=False)
    drafter, asked = drafter_of(bench.worker, name), []
    run = drafter.run
    drafter.run = lambda widths, _: asked.extend(seq.attempt for seq in widths) or run(widths)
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

    def drafting(widths, _):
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
