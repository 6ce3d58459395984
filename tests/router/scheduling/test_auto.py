"""`--disagg auto` and `--routing auto`, on simulated H100s."""

from collections import Counter
from statistics import median

import pytest
from msgspec import structs

from load_test.outcomes import summarize
from load_test.simulator.hardware import MeasuredDevice
from load_test.simulator.simulation import Simulation
from load_test.workloads import synthetic as workloads
from load_test.workloads.traffic import PromptSegment, SampleRequest, at_rate, scale_lengths
from relay_protocol.settings import Settings
from router.scheduling.backlog import PrefillBacklog
from tests.support.simulated import H100, hardware_of, linear_gpu

SLOW = linear_gpu(bandwidth=750, peak=200)


class Run(Simulation):
    def __init__(self, profiles=(H100,), counts_rows=True, **settings):
        defaults = {"model": "8B", "prefill": 0, "itl_target": 50, "block_size": 64}
        super().__init__(
            Settings.from_flat(**defaults | settings), hardware_of(*profiles), 0, counts_rows
        )

    def receipts(self, calls):
        reqs, submit = [], self.router.submit
        self.router.submit = lambda *given: reqs.append(submit(*given)) or reqs[-1]
        self.summary = summarize(self.run(calls), self.targets)
        assert self.summary.completed == len(calls) and self.router.view(self.clock.now).clean
        return [req.receipt for req in reqs]


def call(at, *parts, output=20):
    return SampleRequest(at, tuple(PromptSegment(*part) for part in parts), output)


def chats(count, rate):
    calls = at_rate(workloads.generate("chat", count, seed=1), rate)
    return [structs.replace(each, output_tokens=each.output_tokens // 4 + 1) for each in calls]


def shares(receipts):
    counts = Counter(receipt.decode_worker for receipt in receipts)
    return {worker: count / len(receipts) for worker, count in counts.items()}


def test_a_short_cold_prompt_stays_local_and_a_long_one_spares_the_streams():
    streams = [call(0.5 + n / 10, (n, 20), output=500) for n in range(1, 9)]
    first, *_, long = Run(prefill=1).receipts([call(0, (0, 20)), *streams, call(2, (99, 20_000))])
    assert (first.path, first.reason) == ("local", "bypass_allowed_decode_gate_disabled")
    assert (long.path, long.reason) == ("remote", "bypass_declined_by_policy")
    assert first.local_cost_ms <= first.remote_cost_ms and long.remote_cost_ms < long.local_cost_ms


def test_a_prefill_queue_sends_prompts_to_decode():
    receipts = Run(prefill=1, decode=3).receipts([call(n / 100, (n, 8000)) for n in range(12)])
    assert 2 <= Counter(receipt.path for receipt in receipts)["remote"] <= 5


def test_the_decode_gate_still_applies():
    [receipt] = Run(prefill=1, decode_busy_threshold=0).receipts([call(0, (0, 20))])
    assert (receipt.path, receipt.reason) == ("remote", "bypass_denied_decode_busy")


@pytest.mark.parametrize(
    "gpu", [linear_gpu(), linear_gpu(bandwidth=750), linear_gpu(bandwidth=9000, peak=200)]
)
def test_predictions_come_true_whatever_the_hardware(gpu):
    receipts = Run([gpu], prefill=1, decode=2).receipts(chats(200, rate=10))
    errors = [abs(each.predicted_ttft_ms / each.ttft_ms - 1) for each in receipts[50:]]
    assert median(errors) < 0.2


@pytest.mark.parametrize(("link", "fetched"), [(40, 125), (0.1, 0)])
def test_a_prefix_moves_from_a_busy_worker_if_the_link_is_worth_it(link, fetched):
    def shared_twice(at, name):
        """The second user of a prefix finds its holder at work on a long prompt."""
        prefix = (name, 8000)
        return [call(at, prefix), call(at + 20, prefix, (name + 1, 90_000)), call(at + 21, prefix)]

    run = Run([linear_gpu(link=link)], decode=2, ttft_target=1000)
    # By the last round, the links have been measured.
    *_, first, long, last = run.receipts(
        [c for n in range(4) for c in shared_twice(100 * n, 10 * n)]
    )
    assert last.decode_worker != long.decode_worker
    # Either may be the one that leaves the holder, as the two workers cost the same at first.
    mover, holder = (long, last) if long.decode_worker != first.decode_worker else (last, long)
    assert (mover.blocks_fetched, holder.blocks_fetched) == (fetched, 0)
    assert mover.cached_tokens >= 7999 if fetched else mover.cached_tokens == 0
    assert mover.prefix_source == (holder.decode_worker if fetched else None)


def test_a_prefix_that_is_still_on_its_way_is_not_costd_as_cached():
    stream, prefix = call(0, (0, 20), output=2000), (1, 40_000)
    _, first, second = Run(prefill=1).receipts(
        [stream, call(1, prefix), call(1.01, prefix, (2, 9))]
    )
    assert (first.path, second.path, second.cached_tokens) == ("remote", "remote", 40_000)


def test_prompts_stay_local_once_a_link_has_proved_slow():
    calls = at_rate(workloads.generate("long-document", 40), 0.5)
    fast, slow = (Run([linear_gpu(link=link)], prefill=1) for link in (40, 0.5))
    assert sum(receipt.path == "remote" for receipt in fast.receipts(calls)) > 15
    assert sum(receipt.path == "remote" for receipt in slow.receipts(calls)[5:]) <= 2  # retries


@pytest.mark.parametrize("target", [50, 16])  # The second leaves room for under 64 tokens.
def test_a_slice_deep_in_a_long_prompt_keeps_to_the_gap_target(target):
    document, run = (1, 100_000), Run(itl_target=target)
    stream, short, deep = call(30, (2, 20), output=300), call(31, (3, 30)), (4, 1200)
    outcomes = run.run([call(0, document), stream, short, call(31, document, deep)])
    assert 0.8 < 1000 * max(outcomes[1].gaps) / target < 1.1


def test_prefill_fetches_a_conversations_replies_from_decode():
    question, reply = PromptSegment(0, 1000), PromptSegment(1, 3000)
    turns = [
        SampleRequest(0, (question,), 3000, reply.id),
        SampleRequest(60, (question, reply, PromptSegment(2, 500)), 5),
    ]
    _, second = Run(prefill=1, disagg="always").receipts(turns)
    assert (second.prefix_source, second.cached_tokens) == ("decode-0", 3999 // 64 * 64)
    assert second.blocks_fetched == 3999 // 64 - 1000 // 64


def test_a_hot_prefix_spreads_and_conversations_keep_their_hits():
    talks = at_rate(scale_lengths(workloads.generate("multi-turn", 300, seed=1), 0.5), 20)
    hot = [call(n / 60, (-1, 4000), (-2 - n, 300), output=30) for n in range(900)]
    calls = sorted(talks + hot, key=lambda each: each.at)
    alone, mixed = Run(decode=4).receipts(talks), Run(decode=4).receipts(calls)
    among = {False: [], True: []}
    for each, receipt in zip(calls, mixed, strict=True):
        among[each.segments[0].id == -1].append(receipt)
    assert [0.05 < share < 0.5 for share in shares(among[True]).values()] == [True] * 4
    hits = [sum(receipt.cached_tokens for receipt in group) for group in (alone, among[False])]
    assert hits[1] > 0.9 * hits[0]


@pytest.mark.parametrize("profile", [H100, SLOW])
def test_a_fresh_worker_gets_traffic_and_no_stampede(profile):
    calls = chats(600, rate=90 if profile is H100 else 12)
    run = Run([profile], decode=3)
    grown = run.router.reconciler.wanted._replace(decode=4)
    run.clock.at(calls[300].at, lambda counts: run.router.scale(counts, run.clock.now), grown)
    run.clock.at(
        calls[300].at,
        lambda name: run.add_worker(name, "decode", MeasuredDevice(profile)),
        "decode-3",
    )
    receipts = run.receipts(calls)
    assert 0.2 < shares(receipts[300:])["decode-3"] < 0.35
    assert shares(receipts[300:330])["decode-3"] < 0.6
    assert median(each.ttft_ms for each in receipts[300:330]) < 1.2 * run.summary.ttft_ms.p50


def test_unlike_workers_get_what_they_can_do():
    runs = [Run([H100, SLOW], decode=2, routing=routing) for routing in ("auto", "round-robin")]
    auto, _ = (run.receipts(chats(400, rate=35)) for run in runs)
    assert shares(auto)["decode-1"] < 0.2
    assert runs[0].summary.within_target > 0.85 > 0.6 > runs[1].summary.within_target


def test_traffic_leaves_a_worker_that_slows_down_and_returns_when_it_recovers():
    calls, run = chats(900, rate=40), Run(decode=3)
    for at, profile in ((calls[200].at, SLOW), (calls[500].at, H100)):
        run.clock.at(
            at, lambda p: setattr(run.workers["decode-0"], "device", p), MeasuredDevice(profile)
        )
    receipts = run.receipts(calls)
    assert shares(receipts[:200])["decode-0"] > 0.25
    assert shares(receipts[250:500]).get("decode-0", 0) < 0.1
    assert shares(receipts[700:]).get("decode-0", 0) > 0.25


def test_in_a_large_cluster_the_shortlist_finds_the_holder_and_uses_everyone():
    cold = [call(n / 50, (n, 2000), output=200) for n in range(120)]
    again = [call(10 + n / 5, (n, 2000), (1000 + n, 50)) for n in range(120)]
    receipts = Run(decode=40).receipts(cold + again)
    assert len(shares(receipts[:120])) == 40
    assert all(receipt.cached_tokens == 2000 // 64 * 64 for receipt in receipts[120:])


def test_a_backlog_drains_and_a_late_worker_is_not_taken_for_idle():
    backlog = PrefillBacklog()
    backlog.add(long := object(), 4, now=10)
    backlog.add(short := object(), 1, now=11)
    assert [backlog.remaining(now) for now in (11, 15, 17, 99)] == [4, 0, 2, 5]
    backlog.remove(short, now=12)  # it overtook, so the long one has had one second
    assert backlog.remaining(12) == 3
    backlog.add(object(), 2, now=12)
    backlog.remove(long, now=30)  # far later than predicted, which is now forgotten
    assert backlog.remaining(30) == 2
