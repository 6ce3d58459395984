"""Eviction and placement by expected reuse."""

import math
import random

import pytest

from relay_protocol.messages import Keep
from router.scheduling.reuse import ReusePredictor
from tests.router.scheduling.test_auto import Run, call
from tests.support.simulated import linear_gpu


def converse(predictor, rng, chances, whole=True, wait=30.0, users=3000):
    """Each user returns with the chance for that turn. Gives the last prediction for each turn."""
    arrivals = []
    for user in range(users):
        at, hashes = float(user), []
        for turn, chance in enumerate(chances):
            hashes = hashes[: None if whole else -1] + [
                rng.getrandbits(64) for _ in range(20 - 8 * turn)
            ]
            arrivals.append((at, turn, hashes))
            if rng.random() > chance:
                break
            at += rng.expovariate(1 / wait)
    last = {}
    for at, turn, hashes in sorted(x for x in arrivals if x[0] < users):
        predictor.observe(hashes, at)
        last[turn] = predictor.predict(hashes)[0]
    return last


@pytest.mark.parametrize("wait", [3.0, 30.0])
@pytest.mark.parametrize("chances", [(0.25, 0.75, 0), (0.75, 0.25, 0)])
def test_it_learns_which_turns_continue_and_how_soon(chances, wait):
    keep = converse(ReusePredictor(), random.Random(0), chances, wait=wait)
    odds = [chance / (1 - chance) for chance in chances[:2]]
    wanted = wait * math.log(odds[1] / odds[0])
    assert keep[1].prompt - keep[0].prompt == pytest.approx(wanted, rel=0.25)
    assert keep[0].reply == keep[0].prompt and keep[2].prompt < min(keep[0].prompt, keep[1].prompt)


def test_replies_go_first_if_no_prompt_quotes_them():
    keep = converse(ReusePredictor(), random.Random(0), (0.5, 0.5, 0), whole=False)
    assert keep[0].prompt > 0 == keep[0].reply


def test_it_keeps_nothing_until_a_prompt_has_returned():
    predictor = ReusePredictor()
    for hashes in [], [1], [2, 3, 4, 5]:
        predictor.observe(hashes, 0)
        assert predictor.predict(hashes)[0] == Keep()


def test_a_conversation_that_goes_on_outlives_newer_prompts_that_will_not():
    """Each round's one-off prompts alone fill the pool, so recency would keep nothing."""
    calls = []
    for turn in range(30):
        history = [(-1, 2000), *((-2 - n, 64) for n in range(turn))]
        calls += [call(20 * turn, *history, output=2)]
        calls += [call(20 * turn + 1 + n, (100 * turn + n, 2000), output=2) for n in range(8)]
    hits = [
        Run(kv_blocks=200, routing=routing).receipts(calls)[-9].cached_tokens
        for routing in ("auto", "kv")
    ]
    assert hits == [(2000 + 28 * 64) // 64 * 64, 0]


def test_a_prefix_that_another_worker_has_fetched_goes_first():
    run = Run(prefill=0, decode=2, kv_blocks=1000, ttft_target=1000)
    older, fetched = (1, 12_800), (2, 12_800)
    calls = [call(0, older), call(5, fetched), call(10, fetched), call(15, (3, 44_000))]
    pins = iter(["decode-0", "decode-0", "decode-1", "decode-0", "decode-0"])
    submit = run.router.submit
    run.router.submit = lambda x, free, now: submit(x, type(free)(None, next(pins)), now)
    *_, mover, _, again = run.receipts([*calls, call(25, older)])
    assert mover.prefix_source == "decode-0" and again.cached_tokens == 12_799


@pytest.mark.parametrize("tier", ["swap_host_mib", "swap_disk_mib"])
def test_a_prefix_is_fetched_from_another_workers_swap(tier):
    slow = linear_gpu(peak=50)
    run = Run([slow], prefill=0, decode=2, kv_blocks=200, **{tier: 4096})
    pins = iter(["decode-0", "decode-0", "decode-1"])
    submit = run.router.submit
    run.router.submit = lambda x, free, now: submit(x, type(free)(None, next(pins)), now)
    *_, last = run.receipts(
        [call(0, (1, 6400)), call(20, (2, 12_500)), call(60, (1, 6400), (3, 9))]
    )
    assert (last.prefix_source, last.blocks_fetched, last.cached_tokens) == ("decode-0", 100, 6400)
    assert run.router.view(run.clock.now).workers[0].restored == 100
