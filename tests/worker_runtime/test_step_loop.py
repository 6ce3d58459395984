"""What a real worker does with messages that come while its engine computes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.threaded import ThreadedCluster
from tests.support.waiting import wait_for

PREFIX = list(range(3, 2003))
PRICED = {"routing": "auto", "simulated_time_scale": 1}  # so that a fetch beats a recompute


@pytest.mark.parametrize("overlap", [False, True])
def test_a_prefix_leaves_a_worker_that_is_in_the_middle_of_a_step(overlap):
    began, go_on = threading.Event(), threading.Event()
    with (
        ThreadedCluster(prefill=0, decode=2, overlap=overlap, **PRICED) as cluster,
        cluster.client() as client,
        ThreadPoolExecutor() as threads,
    ):
        client.generate(PREFIX, max_tokens=1, decode_worker="decode-0")
        wait_for(lambda: client.preview_route(PREFIX, decode_worker="decode-1").prefix_source)
        engine = cluster.workers["decode-0"].loop.engine

        def launch_when_told(step):
            del engine.launch
            began.set()
            go_on.wait(60)
            return engine.launch(step)

        engine.launch = launch_when_told
        held = threads.submit(client.generate, [1, 2], max_tokens=3, decode_worker="decode-0")
        assert began.wait(60)
        receipt = client.generate(PREFIX, max_tokens=1, decode_worker="decode-1").receipt
        was_held = not held.done()
        go_on.set()
        assert (receipt.prefix_source, receipt.blocks_fetched, was_held) == ("decode-0", 125, True)
        assert len(held.result().token_ids) == 3
        cluster.wait_until_clean()
