"""Cancels, evictions, broken writes and deaths in mid-transfer, on both transports."""

import itertools
import random
import signal
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.client.outputs import joined
from tests.cluster import tampering
from tests.cluster.rig import REMOTE, rigged, tokens
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

BLOCKS = 24


@pytest.fixture(scope="module", params=["tcp", "cma"])
def running(request, tiny_model):
    overlap = request.param == "cma"
    with rigged(request.param, model=tiny_model, kv_blocks=BLOCKS, overlap=overlap) as rig:
        yield rig


@pytest.fixture
def rig(running):
    yield running
    running.settle()


def hold_a_transfer(rig, prompt):
    """A stream whose prompt is computed, and whose one write has not left."""
    rig.inside("prefill-0", tampering.hold_next_write)
    stream = rig.stream(prompt, 12, **REMOTE)
    first = next(stream)
    rig.inside("prefill-0", tampering.wait_until_holding)
    return itertools.chain([first], stream)


def test_a_thousand_cancels_leave_room_for_a_request_the_size_of_the_pool(rig):
    def cancel(number):
        rng = random.Random(number)
        pins = REMOTE if number % 3 else {}
        deadline = rng.random() / 50 + 1e-4 if number % 2 else None  # often before any token
        stream = rig.stream(tokens(rng.randrange(1, 120), number), 30, timeout=deadline, **pins)
        list(itertools.islice(stream, rng.randrange(1, 4)))
        stream.close()

    whole = tokens(16 * BLOCKS - 4)
    wanted = rig.generate(whole, 4).token_ids
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(cancel, range(1000)))
    rig.settle()
    assert rig.generate(whole, 4, **REMOTE).token_ids == wanted


def test_completions_that_are_repeated_or_race_a_cancel_are_ignored(rig):
    rig.inside("prefill-0", tampering.repeat_completions)
    with rig.load(**REMOTE) as outputs:
        for topic in range(40):
            stream = rig.stream(tokens(40, topic), 30, **REMOTE)
            next(stream)
            stream.close()
    rig.inside("prefill-0", tampering.speak_plainly)
    assert outputs and not any(output.receipt.migrations for output in outputs)


def test_when_decode_refuses_a_computed_prompt_prefill_is_clean_at_once(rig):
    wanted = rig.generate(tokens(70), 12).token_ids
    rig.inside("decode-0", tampering.refuse_next_prompt)
    output = rig.generate(tokens(70), 12, **REMOTE)
    assert (output.token_ids, output.receipt.migrations) == (wanted, 1)
    wait_for(lambda: rig.worker("prefill-0").blocks.in_use == 0, timeout=4)


def test_a_write_that_breaks_is_recomputed_and_its_blocks_come_back_with_new_agents(rig):
    wanted, salt = rig.generate(tokens(150), 12).token_ids, uuid.uuid4().hex
    before, _ = rig.inside("decode-0", tampering.agents)
    rig.inside("prefill-0", tampering.break_second_write)
    broken = rig.generate(tokens(150), 12, cache_salt=salt, **REMOTE)
    rig.settle()
    warm = rig.generate(tokens(150), 12, cache_salt=salt)
    cold = rig.generate(tokens(150), 12, **REMOTE)
    assert broken.token_ids == warm.token_ids == cold.token_ids == wanted
    assert (broken.receipt.migrations, warm.receipt.cached_tokens) == (1, 144)
    assert (cold.receipt.migrations, cold.receipt.blocks_transferred) == (0, 10)
    after, _ = rig.inside("decode-0", tampering.agents)
    assert len(after) == 1 and after != before


def test_blocks_that_wait_to_be_sent_survive_hard_eviction(rig):
    wanted = rig.generate(tokens(32), 12).token_ids
    held = hold_a_transfer(rig, tokens(32))
    for topic in range(1, 4):
        rig.generate(tokens(16 * (BLOCKS - 4), topic), 2, **REMOTE)
    rig.inside("prefill-0", tampering.release_write)
    output = joined(list(held))
    assert (output.token_ids, output.receipt.migrations) == (wanted, 0)


def test_transfers_that_ask_for_ten_pools_all_finish(rig):
    prompts = [tokens(16 * BLOCKS // 2, topic) for topic in range(20)]
    wanted = [rig.generate(prompt, 20).token_ids for prompt in prompts]
    options = {"max_tokens": 20, "temperature": 0, "cache_salt": uuid.uuid4().hex}
    outputs = rig.client.generate_batch(prompts, **options, **REMOTE)
    assert [output.token_ids for output in outputs] == wanted
    assert {output.receipt.path for output in outputs} == {"remote"}


def test_a_write_that_never_leaves_is_given_up_and_lands_harmlessly_later(rig):
    wanted = rig.generate(tokens(32), 12).token_ids
    output = joined(list(hold_a_transfer(rig, tokens(32))))
    assert (output.token_ids, output.receipt.reason) == (wanted, "remote_prefill_failed")
    with rig.load():
        assert rig.decode().blocks.quarantined == 2
        rig.inside("prefill-0", tampering.release_write)
        wait_for(lambda: rig.decode().blocks.quarantined == 0)


def test_sigterm_to_prefill_in_mid_transfer_lets_the_transfer_finish(rig):
    wanted = rig.generate(tokens(32), 12).token_ids
    held = hold_a_transfer(rig, tokens(32))
    old = rig.signal("prefill-0", signal.SIGTERM)
    wait_for(lambda: rig.worker("prefill-0").state == "draining")
    rig.inside("prefill-0", tampering.release_write)
    output = joined(list(held))
    assert (output.token_ids, output.receipt.path, output.receipt.migrations) == (
        wanted,
        "remote",
        0,
    )
    rig.wait_for_replacement(old)


def test_a_sender_is_killed_with_its_write_on_the_way_to_a_frozen_receiver(rig):
    wanted = rig.generate(tokens(32), 12, **REMOTE).token_ids
    before, _ = rig.inside("decode-0", tampering.agents)
    held = hold_a_transfer(rig, tokens(32))
    if rig.transport == "tcp":
        # The write waits in a socket, and could be counted whole before decode hears of the death.
        rig.inside("decode-0", tampering.overlook_open_transfers)
    decode = rig.signal("decode-0", signal.SIGSTOP)
    rig.inside("prefill-0", tampering.release_write)
    time.sleep(0.3)
    old = rig.signal("prefill-0", signal.SIGKILL)
    wait_for(lambda: rig.worker("prefill-0").state == "lost")
    rig.signal("decode-0", signal.SIGCONT)
    with rig.load():
        assert joined(list(held)).token_ids == wanted
        rig.wait_for_replacement(old)
    rig.settle()
    assert rig.generate(tokens(32), 12, **REMOTE).token_ids == wanted
    assert rig.decode().incarnation == decode.incarnation
    after, _ = rig.inside("decode-0", tampering.agents)
    assert len(after) == 1 and (after != before or rig.transport == "cma")  # there it had finished
