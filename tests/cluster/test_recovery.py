"""Killing, freezing, draining and restarting the processes of a real cluster."""

import contextlib
import itertools
import os
import signal
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import ray

from kvrelay import Client, UnavailableError
from kvrelay.cli.main import main
from kvrelay.client.outputs import joined
from tests.cluster import tampering
from tests.cluster.rig import REMOTE, rigged, tokens, wait_for_start
from tests.support.waiting import wait_for

EVERYTHING = {"temperature": 1, "seed": 5, "n": 3, "logprobs": 2, "prompt_logprobs": 1}
EVERYTHING |= {"presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.3}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def running(tiny_model):
    settings = {"model": tiny_model, "decode": 2, "kv_blocks": 128, "disagg": "always"}
    with rigged("tcp", **settings, worker_timeout=3, verify_transfers=True) as rig:
        yield rig


@pytest.fixture
def rig(running):
    yield running
    running.settle()


def paused_in_mid_reply(rig, prompt, **options):
    rig.inside("decode-0", partial(tampering.pause_steps, after=10))
    stream = rig.stream(prompt, 40, decode_worker="decode-0", **options)
    first = next(stream)
    rig.inside("decode-0", tampering.wait_until_holding)
    return itertools.chain([first], stream)


def numbers(output):
    entries = output.prompt_logprobs + [e for choice in output.choices for e in choice.logprobs]
    return [x for entry in entries for x in (entry.logprob, *itertools.chain(*entry.top))]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_reply_goes_on_elsewhere_with_nothing_repeated_or_lost(rig, number):
    wanted = rig.generate(tokens(50), 40, **EVERYTHING)
    stream = paused_in_mid_reply(rig, tokens(50), **EVERYTHING)
    old = rig.signal("decode-0", number)
    output = joined(list(stream))
    assert [(c.token_ids, c.text) for c in output.choices] == [
        (c.token_ids, c.text) for c in wanted.choices
    ]
    assert numbers(output) == pytest.approx(numbers(wanted), abs=1e-3)
    assert (output.usage.prompt_tokens, output.usage.generated_tokens) == (50, 120)
    assert (output.receipt.decode_worker, output.receipt.migrations) == ("decode-1", 1)
    rig.wait_for_replacement(old)
    assert not psutil.pid_exists(old.pid)


def test_a_worker_that_thaws_in_time_comes_back_with_its_cache_and_without_its_requests(rig):
    options = {"cache_salt": uuid.uuid4().hex, "decode_worker": "decode-0"}
    wanted = rig.generate(tokens(50), 40, **options).token_ids
    stream = paused_in_mid_reply(rig, tokens(50))
    old = rig.signal("decode-0", signal.SIGSTOP)
    wait_for(lambda: rig.decode().state == "lost")
    os.kill(old.pid, signal.SIGCONT)
    rig.inside("decode-0", tampering.resume_steps)
    assert joined(list(stream)).token_ids == wanted
    rig.settle()
    assert rig.decode().incarnation == old.incarnation
    wait_for(lambda: rig.client.preview_route(tokens(50), **options).candidates[0].cached_tokens)


def test_with_every_decode_worker_dead_requests_wait_for_a_replacement_or_their_deadline(rig):
    with rig.load() as outputs:
        old = [rig.signal(name, signal.SIGKILL) for name in ("decode-0", "decode-1")]
        wait_for(lambda: not rig.client.cluster().ready)
        with pytest.raises(UnavailableError, match="no decode worker came back in time"):
            rig.generate(tokens(5), 5, timeout=0.05)
        served = len(outputs)
        for worker in old:
            rig.wait_for_replacement(worker)
        wait_for(lambda: len(outputs) > served + 8)


def test_when_prefill_dies_after_decode_was_told_to_wait_the_prompt_is_computed_locally(rig):
    wanted = rig.generate(tokens(100), 12).token_ids
    rig.inside("prefill-0", partial(tampering.pause_steps, after=1))
    with ThreadPoolExecutor(1) as threads:
        asked = threads.submit(rig.generate, tokens(100), 12)
        rig.inside("prefill-0", tampering.wait_until_holding)
        rig.signal("prefill-0", signal.SIGKILL)
        output = asked.result(10)
    assert (output.token_ids, output.receipt.reason) == (wanted, "remote_prefill_failed")


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("victim", ["decode-0", "prefill-0"])
def test_restarts_under_load_fail_nothing_and_the_other_side_frees_its_old_peers(
    rig, victim, request
):
    other = rig.worker("prefill-0" if victim == "decode-0" else "decode-0")
    handles = []
    with rig.load() as outputs:
        for _ in range(request.config.getoption("--restarts")):
            rig.wait_for_replacement(rig.signal(victim, signal.SIGKILL))
            served = len(outputs)
            wait_for(lambda: len(outputs) > served + 20)  # noqa: B023
            handles.append(psutil.Process(other.pid).num_fds())
    rig.settle()
    assert rig.worker(other.id).incarnation == other.incarnation
    assert outputs[-1].receipt.path == "remote"
    assert handles[-1] <= handles[0] + 8, handles
    inbound = {
        a for name in ("decode-0", "decode-1") for a in rig.inside(name, tampering.agents)[0]
    }
    wait_for(lambda: set(rig.inside("prefill-0", tampering.agents)[1]) == inbound)
    assert len(inbound) == 2


def test_a_corrupted_write_is_recomputed_and_counted(rig):
    wanted = rig.generate(tokens(32), 12).token_ids
    rig.inside("prefill-0", tampering.corrupt_next_write)
    output = rig.generate(tokens(32), 12)
    assert (output.token_ids, output.receipt.migrations) == (wanted, 1)
    assert sum(worker.mismatches for worker in rig.client.cluster().workers) == 1


def test_abandoned_reservations_expire_behind_a_live_one(rig):
    live = rig.client.reserve_route(tokens(40), ttl=60, **REMOTE)
    for topic in range(1, 5):
        rig.client.reserve_route(tokens(40, topic), ttl=topic / 10, **REMOTE)
    wait_for(lambda: rig.worker("prefill-0").requests == 1)
    assert len(rig.generate(tokens(40), 4, cache_salt="", reservation=live.id).token_ids) == 4


def test_the_drain_command_restarts_workers_under_load_and_moves_nothing(rig):
    old = rig.decode(), rig.worker("prefill-0")
    port = rig.deployment.grpc_address.rpartition(":")[2]
    assert main(["drain", "decode-0", "decode-9", "--grpc-port", port]) == 1
    assert rig.decode().state == "ready"
    with rig.load(
        paced=False
    ) as outputs:  # The second drain begins the moment that a worker joins.
        assert main(["drain", "decode-0", "prefill-0", "--grpc-port", port]) == 0
    assert all(rig.worker(each.id).incarnation != each.incarnation for each in old)
    assert outputs and not any(output.receipt.migrations for output in outputs)


def index_matches_workers(rig):
    with contextlib.suppress(UnavailableError), Client(rig.deployment.grpc_address) as client:
        if [worker.state for worker in client.cluster().workers] != ["ready"] * 3:
            return False
        return all(
            set(batch.events[1].hashes)
            == rig.inside(batch.worker, tampering.cached_hashes)
            != set()
            for batch in itertools.islice(client.watch_kv_events(), 3)
        )
    return False


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_the_index_converges_after_lost_events_and_after_the_router_restarts(rig, fault):
    rig.inside("decode-0", tampering.drop_next_kv_events)
    for name in ("decode-0", "decode-1"):
        wanted = rig.generate(tokens(50), 40, decode_worker=name).token_ids
    wait_for(lambda: index_matches_workers(rig))

    before = [worker.incarnation for worker in rig.client.cluster().workers]
    orphan, decode = paused_in_mid_reply(rig, tokens(50)), rig.actor("decode-0")
    os.kill(rig.client.cluster().routers[0].pid, fault)
    with pytest.raises(UnavailableError):
        list(orphan)
    ray.get(decode.__ray_call__.remote(tampering.resume_steps))
    time.sleep(0.5)
    wait_for_start(lambda: index_matches_workers(rig))
    with Client(rig.deployment.grpc_address) as client:
        assert [worker.incarnation for worker in client.cluster().workers] == before
        assert client.generate(tokens(50), max_tokens=40, temperature=0).token_ids == wanted
    wait_for(lambda: answers(rig.client))


def answers(client):
    with contextlib.suppress(UnavailableError):
        return client.cluster()
