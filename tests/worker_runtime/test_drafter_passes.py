"""A trained drafter's passes at the limits of a batch, and on ranks that must stay in step."""

from concurrent.futures import ThreadPoolExecutor

from model_engine.step import Row, Step
from relay_protocol.requests import SamplingParams
from tests.model_engine.tiny import random_tokens
from tests.support.drafters import DFlashReference, MtpReference
from tests.worker_runtime.test_live_paging import HOST, OPTIONS, PATHS, PROMPT, SHAPE, serving


def row(tokens, start, blocks):
    return Row(tokens, start, len(tokens), blocks, 2, SamplingParams(max_tokens=9), (0,))


def test_a_follower_keeps_step_through_deferred_draws_and_steps_that_the_drafter_skips(tmp_path):
    settings = MtpReference(tmp_path, "llama", **SHAPE).settings
    with (
        ThreadPoolExecutor(1) as thread,
        serving(tmp_path, prefill=0, decode_tp=2, max_batch_size=4, **settings) as cluster,
    ):
        engine, tables = cluster.workers["decode-0"].loop.engine, [[n] for n in range(4)]
        deferred = engine.launch(Step([row([1], 0, [1])], 0, defers_draws=True))
        too_big_for_a_socket = Step([row([1], 0, [1] * 400_000)], 0)
        thread.submit(engine.launch, too_big_for_a_socket).result(timeout=30).result()
        assert len(deferred.result().tokens) == 1

        engine.launch(Step([row([1, 2], 0, table) for table in tables], 4)).result()
        engine.launch(Step([row([1], 0, [5])], 0, shallow=True)).result()
        drafting = Step([row([1, 2, 3], 2, table) for table in tables], 0, drafter_pass=1)
        assert len(engine.launch(drafting).result().tokens) == 4


def test_prefill_drafts_no_more_rows_than_a_batch_has_and_none_for_a_paged_prompt(tmp_path):
    settings = DFlashReference(tmp_path, "llama", **SHAPE).settings | HOST
    with serving(tmp_path, max_batch_size=4, **settings) as cluster, cluster.client() as client:
        engine, steps = cluster.workers["prefill-0"].loop.engine, []
        launch, options = engine.launch, OPTIONS | PATHS["remote"] | {"max_tokens": 8}
        engine.launch = lambda step: steps.append(step) or launch(step)
        client.generate(random_tokens(PROMPT), **options)
        assert not any(step.drafter_pass for step in steps)
        client.generate_batch([random_tokens(5, topic) for topic in range(8)], **options)
        assert max(len(step.rows) for step in steps if step.drafter_pass) == 4
