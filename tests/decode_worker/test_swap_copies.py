"""The core only plans swap copies. Steps go on without the blocks that a copy is using."""

import threading

from kv_cache.swap import SwapDone
from model_engine.offload import OffloadStore
from relay_protocol.messages import Cancel, FetchPrefix, Manifest, Prefilled, Receive
from relay_protocol.requests import Request, SamplingParams
from tests.faults.checks import check_blocks
from tests.support.stepped import Bench
from tests.support.threaded import ThreadedCluster
from tests.support.waiting import wait_for


def finish_copies(bench, failed=frozenset()):
    for job in bench.core.cache.take_swap_jobs():
        bench.core.handle(SwapDone(bench.device.copy(job) | failed, job.pool), bench.now)


def with_a_swapped_prompt():
    """The four full blocks of `[1] * 17` are in the swap, and the pool is full of cache."""
    bench = Bench(kv_blocks=12, swap_host_mib=64)
    for attempt, length in (1, 17), (2, 47):
        bench.serve(attempt, length, max_tokens=1)
        while not (step := bench.worker.schedule(0)):
            finish_copies(bench)
        bench.device.launch(step)
        bench.read()
    assert bench.core.cache.blocks.swap.count("host") == 4
    bench.outbox.events.clear()
    return bench


def events(bench, kind):
    return [event for event in bench.outbox.events if isinstance(event, kind)]


def test_other_sequences_decode_while_a_prompt_waits_for_its_restore():
    bench = with_a_swapped_prompt()
    bench.serve(3, 1)
    bench.step()
    bench.serve(4, [1] * 17)
    assert [bench.step(), bench.step()] == [([], 1)] * 2
    finish_copies(bench)
    assert bench.step() == ([(1, 1)], 1)
    assert events(bench, Prefilled)[-1].cached_tokens == 16


def test_a_burst_on_a_swapped_prefix_waits_for_one_restore():
    bench = with_a_swapped_prompt()
    for attempt in 3, 4:
        bench.serve(attempt, [1] * 17, max_tokens=1)
    assert bench.worker.schedule(0) is None
    for _ in range(2):  # The second takes its last block only now, which evicts another.
        finish_copies(bench)
        assert bench.step() == ([(1, 1)], 0)
    assert bench.core.cache.blocks.restored == 4


def test_prompts_that_share_a_swapped_prefix_both_get_their_own_history_back():
    bench, prompts = Bench(kv_blocks=24, swap_host_mib=64), [[1] * 8 + [t] * 33 for t in (2, 3)]

    def run(attempts):
        for attempt, prompt in attempts:
            bench.serve(attempt, prompt, max_tokens=1)
        while bench.core.scheduler.attempts():
            if step := bench.worker.schedule(0):
                bench.device.launch(step)
                bench.read()
            finish_copies(bench)

    run([(1, prompts[0]), (2, prompts[1])])
    run([(3, 95)])
    run([(4, prompts[0]), (5, prompts[1])])
    assert [event.cached_tokens for event in events(bench, Prefilled)[-2:]] == [40, 40]


def test_a_restore_is_kept_up_to_its_first_bad_block():
    bench = with_a_swapped_prompt()
    bench.serve(3, [1] * 17)
    bench.worker.schedule(0)
    finish_copies(bench, failed={2})
    assert bench.step() == ([(1, 9)], 0)


def test_a_restore_outlives_a_cancelled_request_and_fills_the_cache():
    bench = with_a_swapped_prompt()
    bench.serve(3, [1] * 17)
    bench.worker.schedule(0)
    bench.core.handle_command(Cancel(3), 0)
    check_blocks(bench.worker)
    finish_copies(bench)
    assert (bench.core.cache.blocks.free, bench.core.cache.blocks.restored) == (12, 4)


def test_no_manifest_names_a_block_before_the_swap_has_finished_with_it():
    bench = with_a_swapped_prompt()
    bench.core.handle_command(
        Receive(3, Request("", [1] * 17, SamplingParams(max_tokens=9)), "p"), 0
    )
    bench.core.handle_command(FetchPrefix(4, [7, 8], "p"), 0)
    bench.worker.schedule(0)
    assert not events(bench, Manifest)
    finish_copies(bench)
    bench.worker.schedule(0)
    manifests = {each.attempt: (each.prefix, len(each.blocks)) for each in events(bench, Manifest)}
    assert manifests == {3: (16, 1), 4: (0, 2)}


def test_a_pool_with_a_swap_evicts_ahead_so_that_growing_waits_for_no_copy():
    bench = Bench(kv_blocks=64, swap_host_mib=64)
    bench.serve(1, 255, max_tokens=1)
    bench.step(), bench.step()
    bench.serve(2, 3, max_tokens=40)
    bench.step()
    for _ in range(39):
        finish_copies(bench)
        assert bench.step() == ([], 1)
    assert bench.core.cache.blocks.swap.count("host") >= 10


def test_a_worker_whose_swap_hangs_gives_up_its_requests(monkeypatch):
    released, copy = threading.Event(), OffloadStore.copy
    monkeypatch.setattr(OffloadStore, "copy", lambda *given: released.wait(60) and copy(*given))
    settings = {"prefill": 0, "kv_blocks": 8, "swap_host_mib": 64, "step_timeout": 1}
    with ThreadedCluster(**settings) as cluster, cluster.client() as client:
        client.generate([1] * 100, max_tokens=1)
        waiting = threading.Thread(
            target=client.generate, args=([2] * 100,), kwargs={"max_tokens": 1}
        )
        waiting.start()
        try:
            wait_for(lambda: cluster.view().workers[0].state == "lost")
        finally:
            released.set()
            waiting.join()
        cluster.wait_until_clean()
