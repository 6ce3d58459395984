"""What windows and states hold, send and reuse, with the production cores and the toy model."""

import pytest

from kv_cache.manager import CHECKPOINT_IDLE_SECONDS
from relay_protocol.messages import Stored
from relay_protocol.requests import Placement, Request, SamplingParams
from tests.support.scenarios import check_output, fetching_always_pays
from tests.support.stepped import Bench
from tests.support.toy import expected_output
from tests.support.virtual import VirtualCluster

REMOTE = {"prefill_worker": "prefill-0"}
GROUPED = "toy-windows", "toy-sliding", "toy-state", "toy-hybrid"


def request(prompt, max_tokens=1, name="", **sampling):
    return Request(name, list(prompt), SamplingParams(max_tokens=max_tokens, **sampling))


def cluster_of(model, **settings):
    defaults = {"kv_blocks": 200, "max_prefill_tokens": 16, "bypass_ratio": 2, "state_slots": 32}
    return VirtualCluster(model=model, **defaults | settings)


def ask(cluster, prompt, max_tokens=1, **pins):
    req = cluster.submit(request(prompt, max_tokens), **pins)
    assert cluster.run()
    check_output(req, whole=True)
    return req.receipt


def previewed(cluster, prompt, worker):
    route = cluster.router.preview(request(prompt), Placement(), cluster.now)
    return next(each for each in route.candidates if each.worker == worker)


@pytest.mark.parametrize("length", range(90, 94))
def test_at_ten_times_its_window_a_sequence_holds_the_window_and_a_block(length):
    """The window of 9 tokens touches three blocks."""
    bench = Bench(model="toy-sliding", max_prefill_tokens=16, scheduler="fifo")
    bench.serve(1, length)
    in_use = []
    for _ in range(30):
        _, decodes = bench.step()
        in_use += [bench.core.cache.blocks.total - bench.core.cache.blocks.free] * decodes
    assert len(in_use) > 20 and max(in_use) == 4


def test_a_prompt_far_longer_than_the_pool_slides_through_it():
    cluster = cluster_of("toy-sliding", kv_blocks=8)
    assert ask(cluster, range(500), 20).path == "local"
    assert ask(cluster, range(1, 500), 20, **REMOTE).blocks_transferred == 4


def test_a_transfer_moves_only_what_decode_lacks_in_each_group():
    """Two groups are full, and two have windows of two blocks."""
    cluster, prompt = cluster_of("toy-windows"), [*range(82)]
    assert ask(cluster, prompt, **REMOTE).blocks_transferred == 2 * 21 + 2 * 3
    assert ask(cluster, prompt, **REMOTE).blocks_transferred == 4
    assert ask(cluster, [*prompt, 1, 2, 3], **REMOTE).blocks_transferred == 4 * 2
    assert cluster.fabric.blocks_written == 48 + 4 + 8


@pytest.mark.parametrize(("length", "second"), [(42, 1), (40, 0)])
def test_no_state_moves_if_decode_has_the_prompts_checkpoint(length, second):
    cluster = cluster_of("toy-state")
    assert ask(cluster, range(length), 9, **REMOTE).blocks_transferred == -(-length // 4) + 1
    written = cluster.fabric.blocks_written
    assert ask(cluster, range(length), 9, **REMOTE).blocks_transferred == second
    assert cluster.fabric.blocks_written == written + second


@pytest.mark.parametrize("features", [{}, {"overlap": True}, {"speculative": "draft"}], ids=str)
@pytest.mark.parametrize("pins", [{}, REMOTE], ids=["local", "remote"])
@pytest.mark.parametrize("model", GROUPED)
def test_each_turn_recomputes_at_most_a_block_of_the_last(model, pins, features):
    cluster, history = cluster_of(model, adaptive_drafts=False, **features), [*range(30)]
    ask(cluster, history, 20, **pins)
    reply = 20
    for turn in range(5):
        history += expected_output(request(history, reply))
        known, reply = len(history), 17 + turn
        history += [7] * 6
        predicted = previewed(cluster, history, "decode-0").cached_tokens
        assert known - 4 <= ask(cluster, history, reply).cached_tokens == predicted


@pytest.mark.parametrize("model", GROUPED)
def test_a_turn_that_drops_the_reply_resumes_at_the_prompts_end(model):
    """Other work has meanwhile pushed out all that was demoted."""
    cluster = cluster_of(model, prefill=0, kv_blocks=50, state_slots=8)
    ask(cluster, range(42), 60)
    ask(cluster, range(100, 200), 20)
    assert ask(cluster, [*range(42), 1, 2, 3]).cached_tokens == 40


def test_the_router_prices_where_the_state_can_resume_and_a_branch_gets_a_checkpoint():
    cluster, stem = cluster_of("toy-state", prefill=0, max_prefill_tokens=128), [*range(41)]
    ask(cluster, [*stem, *[1] * 20])
    for question, cached in (2, 0), (3, 40):
        prompt = [*stem, *[question] * 20]
        assert previewed(cluster, prompt, "decode-0").cached_tokens == cached
        assert ask(cluster, prompt).cached_tokens == cached


@pytest.mark.parametrize("seen_before", [False, True])
@pytest.mark.parametrize("model", GROUPED)
def test_a_burst_computes_its_shared_prefix_once(model, seen_before):
    bench, stem = Bench(model=model, max_prefill_tokens=28, state_slots=64), [*range(1, 62)]
    if seen_before:
        bench.serve(9, [*stem, *[9] * 30], max_tokens=1)
        while bench.core.scheduler.attempts():
            bench.step()
    for attempt in range(5):
        bench.serve(attempt, [*stem, *[attempt] * 9], max_tokens=1)
    computed = 0
    while bench.core.scheduler.attempts():
        computed += sum(length for _, length in bench.step()[0])
    assert computed <= 60 + 5 * 10


@pytest.mark.parametrize("model", GROUPED)
def test_a_fetch_brings_every_group(model):
    cluster, prompt = cluster_of(model, prefill=0, decode=2, routing="auto"), [*range(62)]
    ask(cluster, prompt, decode_worker="decode-0")
    with fetching_always_pays():
        receipt = ask(cluster, prompt, 5, decode_worker="decode-1")
    assert (receipt.prefix_source, receipt.cached_tokens) == ("decode-0", 60)


@pytest.mark.parametrize("model", GROUPED)
def test_the_swap_brings_every_group_back(model):
    cluster = cluster_of(model, prefill=0, kv_blocks=16, state_slots=4, swap_host_mib=999)
    for first in range(0, 700, 100):
        ask(cluster, range(first, first + 42))
    seen = previewed(cluster, range(42), "decode-0")
    assert (seen.overlap_blocks, seen.host_blocks) == (0, 10)
    assert ask(cluster, range(42)).cached_tokens == 40


def test_checkpoints_expire_and_leave_their_blocks_cached():
    cluster = cluster_of("toy-state", prefill=0)
    ask(cluster, range(42))
    cluster.settle(rounds=1, seconds=CHECKPOINT_IDLE_SECONDS - 9)
    assert previewed(cluster, range(42), "decode-0").cached_tokens == 40
    cluster.settle(rounds=1, seconds=10)
    [worker] = cluster.view().workers
    assert (worker.states.cached, worker.blocks.cached) == (0, 10)
    assert previewed(cluster, range(42), "decode-0").cached_tokens == 0


def test_gateways_hear_only_of_block_hashes():
    cluster, heard = cluster_of("toy-hybrid", prefill=0), []
    take = cluster.router.kv_index.take_batches
    cluster.router.kv_index.take_batches = lambda: heard.extend(take()) or []
    req = cluster.submit(request(range(42)))
    hashes = list(req.prompt.hashes)
    cluster.run()
    events = [event for batch in heard for event in batch.events]
    assert [key for event in events if isinstance(event, Stored) for key in event.hashes] == hashes


def test_two_phase_prefill_takes_a_lone_prompt_whole_and_only_then():
    bench = Bench(model="toy-state", max_prefill_tokens=16, two_phase_prefill=True)
    bench.serve(1, 50)
    assert bench.step() == ([(1, 50)], 0)
    bench.serve(2, 50)
    assert bench.step() == ([(2, 16)], 1)
