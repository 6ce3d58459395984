"""A link's self-check, over real NIXL."""

import multiprocessing
import os
import signal
import time

import pytest
import torch

from kv_transfer.events import SendFinished, WriteError, WriteTimed
from kv_transfer.nixl import agent as agent_module
from kv_transfer.nixl.agent import NixlAgent
from relay_protocol.messages import (
    Failed,
    LinkFailed,
    LinkPassed,
    SendingStopped,
    StopSending,
)
from tests.kv_transfer.plane import Plane, peer_at
from tests.support import bad_links
from tests.support.waiting import wait_for


@pytest.fixture(params=["sm,tcp", "tcp"])
def transport(request, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("UCX_TLS", request.param)


def verdict_of(sender):
    while (verdict := sender.poll_check()) is None:
        time.sleep(0.0001)
    return verdict


def check(sender, receiver):
    sender.connect(receiver.endpoint)
    sender.start_check(receiver.endpoint.agent)
    return verdict_of(sender)


def agents(*names):
    return [NixlAgent(name, torch.ones(4, 1024)) for name in names]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (bad_links.flip_a_byte, "1 of the pattern's 262144 bytes came back wrong, from byte 1001"),
        (bad_links.drop_the_write, "262144 of the pattern's 262144 bytes never arrived"),
        (bad_links.truncate_the_write, "bytes never arrived, from byte 131072"),
    ],
)
def test_a_planted_fault_is_named_though_an_earlier_check_left_its_pattern(transport, fault, cause):
    sender, receiver = agents("sender", "receiver")
    planted = []
    bad_links.plant(sender, fault, on=lambda _: planted)
    assert check(sender, receiver).outcome == "passed"
    planted.append(True)
    verdict = check(sender, receiver)
    assert verdict.outcome == "failed" and cause in verdict.cause
    assert sender._pool.eq(1).all() and receiver._pool.eq(1).all()


def test_another_senders_check_is_not_taken_for_damage(transport):
    sender, rival, receiver = agents("sender", "rival", "receiver")

    def let_the_rival_in(agent, post, routes):
        handle = post(routes, [agent_module._OUTGOING], [agent_module._INCOMING], b"")
        wait_for(lambda: agent.poll(handle))
        assert check(rival, receiver).outcome == "passed"
        return post([], [], [], b"")

    bad_links.plant(sender, let_the_rival_in)
    assert check(sender, receiver).outcome == "undecided"


def test_an_abandoned_checks_late_read_is_not_taken_for_damage(transport):
    sender, receiver = agents("sender", "receiver")
    read_back, readings = sender._read_back, []

    def overwritten_once(route):
        readings.append((yield from read_back(route)))
        return readings[0] if len(readings) == 2 else readings[-1]

    sender._read_back = overwritten_once
    assert check(sender, receiver).outcome == "passed"


def test_blocks_wait_for_the_check_and_never_take_a_link_that_fails_it(transport):
    sender, pools = Plane(), torch.zeros(2, 4, 1024)
    ends = NixlAgent("good", pools[0]), NixlAgent("bad", pools[1])
    good, bad = (peer_at(f"decode-{n}", end.endpoint) for n, end in enumerate(ends))
    bad_links.plant(sender.agent, bad_links.flip_a_byte, lambda route: "bad" in route.agent)
    sender.order(good, bad)
    sender.send(1, good)
    sender.send(2, bad)
    assert not pools.any()
    sender.run_until(SendFinished, 2)
    renewed = peer_at("decode-1", ends[1].open_inbound())
    sender.order(renewed)
    sender.send(3, renewed)
    assert [failed.attempt for failed in sender.run_until(Failed, 2)] == [2, 3]
    assert all("failed its self-check" in failed.error for failed in sender.heard(Failed))
    assert [news.receiver for news in sender.heard(LinkFailed)] == [bad.incarnation]
    assert [news.receiver for news in sender.heard(LinkPassed)] == [good.incarnation]
    assert pools.mean(dim=2).tolist() == [[0, 1, 0, 0], [0, 0, 0, 0]]


def test_a_preempted_prompts_held_blocks_are_still_sent(transport):
    sender, receiver = Plane(), NixlAgent("receiver", pool := torch.zeros(4, 1024))
    sender.order(peer := peer_at("decode-0", receiver.endpoint))
    sender.send(1, peer)
    sender.order(StopSending(1, None))
    sender.run_until(SendFinished)
    assert pool.mean(dim=1).tolist() == [0, 1, 0, 0]


def test_a_broken_check_does_not_count_its_held_writes_as_posted(transport):
    def break_in_flight(*_):
        raise WriteError("broken", posted=True)

    sender, [receiver] = Plane(), agents("receiver")
    bad_links.plant(sender.agent, break_in_flight)
    sender.order(peer := peer_at("decode-0", receiver.endpoint))
    sender.send(1, peer)
    sender.run_until(Failed)
    sender.order(StopSending(1, peer.incarnation))
    assert [stopped.clean for stopped in sender.heard(SendingStopped)] == [True]


def test_many_senders_that_check_one_receiver_at_once_all_pass(transport):
    [receiver], senders = agents("receiver"), [Plane(f"prefill-{n}") for n in range(4)]
    for sender in senders:
        sender.order(peer_at("decode-0", receiver.endpoint))
    wait_for(lambda: all([sender.heard(LinkPassed | LinkFailed) for sender in senders]))  # noqa: C419
    assert not any(sender.heard(LinkFailed) for sender in senders)


def receive(endpoints):
    agent = NixlAgent("far", torch.zeros(4, 1024))
    endpoints.put(agent.endpoint)
    time.sleep(600)


@pytest.mark.slow
@pytest.mark.parametrize("end", [signal.SIGCONT, signal.SIGKILL])
def test_a_frozen_peer_holds_up_no_other_link_and_is_not_called_corrupt(
    transport, monkeypatch, end
):
    monkeypatch.setattr(agent_module, "_PROBE_TIMEOUT_S", 0.5)
    spawn = multiprocessing.get_context("spawn")
    child = spawn.Process(target=receive, args=(endpoints := spawn.Queue(),))
    child.start()
    try:
        frozen, sender, [other] = peer_at("decode-0", endpoints.get()), Plane(), agents("near")
        sender.order(near := peer_at("decode-1", other.endpoint))
        sender.run_until(LinkPassed)
        os.kill(child.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, child.pid, os.WSTOPPED)
        sender.order(frozen)
        sender.send(1, frozen)
        sender.send(2, frozen)
        sender.order(StopSending(2, frozen.incarnation))
        assert sender.run_until(SendingStopped)[0].clean
        sender.send(3, near)
        assert sender.run_until(WriteTimed)[0].receiver == near.incarnation
        assert sender.plane._checker.checking == frozen.endpoint.agent
        wait_for(lambda: sender.heard(LinkFailed) or sender.plane._checker._logged)
        os.kill(child.pid, end)
        if end == signal.SIGCONT:
            sender.run_until(WriteTimed, 2)
        else:
            assert sender.run_until(Failed)[0].attempt == 1
        assert not sender.heard(LinkFailed)
    finally:
        child.kill()
        child.join()
