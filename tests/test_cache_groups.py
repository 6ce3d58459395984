"""What windows and states hold, send and reuse, with the production cores and the toy model."""

import random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from kv_cache.manager import CHECKPOINT_IDLE_SECONDS
from relay_protocol.messages import Cancel, Stored
from relay_protocol.requests import Placement, Request, SamplingParams
from relay_protocol.views import Capabilities
from tests.faults.checks import check_blocks
from tests.support import virtual
from tests.support.scenarios import check_output, moving_always_pays, random_request
from tests.support.stepped import Bench
from tests.support.toy import ToyDevice, expected_output
from tests.support.virtual import VirtualCluster, hello
from worker_runtime.spec_decode.models import DraftModelProposer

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
    cluster = cluster_of(model, prefill=0, kv_blocks=56, state_slots=10)
    ask(cluster, range(42), 60)
    ask(cluster, range(100, 200), 20)
    assert ask(cluster, [*range(42), 1, 2, 3]).cached_tokens == 40
    assert ask(cluster, [*range(39), 1, 2, 3]).cached_tokens == 36  # It drops a tag of the prompt.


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
    with moving_always_pays():
        receipt = ask(cluster, prompt, 5, decode_worker="decode-1")
    assert (receipt.prefix_source, receipt.cached_tokens) == ("decode-0", 60)


@pytest.mark.parametrize("model", GROUPED)
def test_the_swap_brings_every_group_back(model):
    cluster = cluster_of(model, prefill=0, kv_blocks=16, state_slots=6, swap_host_mib=999)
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


def test_an_attached_server_beside_grouped_workers_keeps_its_estimated_overlap():
    cluster = cluster_of("toy-state", prefill=0, decode=2)
    cluster.kill("decode-1")
    me = replace(
        hello("decode-1", life="new"), capabilities=Capabilities(kv_events=False, handoff="none")
    )
    cluster.router.add_worker(me, cluster.now)
    cluster.submit(request(range(100), name="far"), decode_worker="decode-1")
    ask(cluster, range(100), decode_worker="decode-0")
    branch = [*range(41), 1, 2, 3]
    assert [previewed(cluster, branch, f"decode-{n}").cached_tokens for n in (0, 1)] == [32, 40]


def test_two_phase_prefill_takes_a_lone_prompt_whole_and_only_then():
    bench = Bench(model="toy-state", max_prefill_tokens=16, two_phase_prefill=True)
    bench.serve(1, 50)
    assert bench.step() == ([(1, 50)], 0)
    bench.serve(2, 50)
    assert bench.step() == ([(2, 16)], 1)


def test_a_prompt_that_ended_with_a_chunk_in_flight_leads_no_other():
    bench = Bench(model="toy-state", max_prefill_tokens=8)
    bench.serve(1, [7] * 30)
    bench.launch()
    bench.core.handle_command(Cancel(1), 0)
    bench.serve(2, [7] * 30)
    assert bench.launch().num_extends == 1
    check_blocks(bench.worker)


def test_a_lookup_that_drafts_nothing_evicts_no_checkpoint():
    cluster = cluster_of("toy-state", prefill=0, speculative="ngram", adaptive_drafts=False)
    prompts = [range(first, first + 24) for first in range(100, 900, 100)]
    for prompt in prompts:
        ask(cluster, prompt)
    for first in 1000, 2000, 3000:
        cluster.submit(request(range(first, first + 24), 10, str(first)))
    cluster.run()
    assert [previewed(cluster, prompt, "decode-0").cached_tokens for prompt in prompts] == [20] * 8


def test_a_running_prompt_counts_as_cached_only_until_it_passes_the_branch():
    cluster = cluster_of("toy-state", prefill=0, max_prefill_tokens=28)
    cluster.submit(request(range(400)))
    other, [worker] = [*range(41), 1, 2, 3], cluster.workers.values()
    assert previewed(cluster, other, "decode-0").cached_tokens == 40
    cluster.run(until=lambda: len(worker.steps) > 4 and not worker.reports)
    assert previewed(cluster, other, "decode-0").cached_tokens == 28


def test_a_checkpoint_on_disk_is_priced_there_though_its_blocks_are_resident():
    cluster = cluster_of("toy-state", prefill=0, state_slots=6, swap_disk_mib=999)
    for worker in cluster.workers.values():
        worker.device.copy = lambda job: set()  # The toy's disk would fail now and then.
    for first in range(0, 700, 100):
        ask(cluster, range(first, first + 42))
    seen = previewed(cluster, range(42), "decode-0")
    assert (seen.overlap_blocks, seen.host_blocks, seen.disk_blocks) == (0, 0, 10)


@pytest.mark.parametrize("pins", [{}, REMOTE], ids=["local", "remote"])
def test_an_urgent_prompt_preempts_for_state_slots(pins):
    """Each long prompt holds three slots, so they run out while the batch still has room."""
    cluster = cluster_of("toy-state", state_slots=12, kv_blocks=2000)
    if pins:  # Only the prefill worker is then short of slots.
        cluster.replace(cluster.kill("decode-0"), state_slots=64)
        cluster.run()
    long = [Request(str(n), [n] * 402, SamplingParams(max_tokens=1), priority=1) for n in range(4)]
    slow = [cluster.submit(each, **pins) for each in long]
    worker = cluster.workers["prefill-0" if pins else "decode-0"]
    cluster.run(until=lambda: len(worker.steps) > 3)
    assert worker.core.cache.states.free == 0
    urgent = cluster.submit(request([9] * 9), **pins)
    cluster.run(until=lambda: urgent.ended)
    assert not any(req.ended for req in slow) and worker.core.scheduler.stats().preemptions


class ToyDrafter(DraftModelProposer):
    """The real proposer over a toy draft model, which gets a fifth of its tokens wrong."""

    seconds = 0.0

    def __init__(self, rng, model):
        me = hello("decode-0", model=model, states=rng.choice([2, 4, 5, 16]))
        device = ToyDevice(me)

        def launch(step):
            device.launch(step)
            result = device.run_oldest()
            result.tokens = [token if rng.random() < 0.8 else 7 for token in result.tokens]
            return SimpleNamespace(result=lambda: result)

        sizes = {"pool": range(me.blocks), "states": range(me.endpoint.states), "max_context": 999}
        super().__init__(
            SimpleNamespace(launch=launch, format=me.format, limits=me.limits, **sizes)
        )

    run = DraftModelProposer.propose_while


@pytest.mark.parametrize("model", GROUPED)
def test_a_draft_model_may_have_windows_and_states_of_its_own(model, monkeypatch, caplog):
    accepted = 0
    for rng in map(random.Random, range(12)):
        monkeypatch.setattr(virtual, "Oracle", lambda rng=rng, **_: ToyDrafter(rng, model))
        cluster = cluster_of(model, prefill=0, speculative="draft", adaptive_drafts=False)
        reqs = [cluster.submit(random_request(rng, str(number))) for number in range(6)]
        assert cluster.run()
        for req in reqs:
            check_output(req, whole=True)
        accepted += cluster.view().workers[0].accepted
    assert accepted > 50 and "drafting failed" not in caplog.text
