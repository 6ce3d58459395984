"""Writes over real TCP to a receiver that has gone silent, as one without power does."""

import contextlib
import threading
import time
from multiprocessing import Pipe

import pytest
import torch

from kv_transfer import data_plane
from kv_transfer.events import SendFinished, WriteComplete
from kv_transfer.nixl.agent import NixlAgent
from kv_transfer.nixl.agents import AgentGroup, serve_follower
from relay_protocol import messages as m
from relay_protocol.shard import Shard
from tests.kv_transfer.plane import Plane, peer_at
from tests.support.waiting import wait_for

BLOCK = 2**22  # floats. A block is more than a socket's buffers hold.
LOSSES = {
    "lost": lambda peer: m.PeerLost(peer.incarnation),
    "closed": lambda peer: m.AgentClosed(peer.incarnation, peer.endpoint.agent),
    "disconnected": lambda peer: m.Disconnected(),
}


class Receiver(NixlAgent):
    """It has no progress thread, so it reads its sockets only while `listening`."""

    def __init__(self, name):
        self.pool, self.landed = torch.zeros(4, BLOCK), []
        super().__init__(name, self.pool, kv_heads=2)
        self.hello = peer_at(name, self.endpoint)

    def _open(self, name, progress_thread):
        return super()._open(name, progress_thread=False)

    @contextlib.contextmanager
    def listening(self):
        def listen():
            while not stop.wait(0.0001):
                self.landed += self.notices()

        stop = threading.Event()
        (thread := threading.Thread(target=listen)).start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


@pytest.fixture(autouse=True)
def tcp(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setattr(data_plane, "_GRACE_S", 0.05)


@pytest.fixture
def sender(request):
    count = getattr(request, "param", 1)
    own, *others = (
        NixlAgent("prefill-0", torch.ones(4, BLOCK // count), Shard(rank, count), kv_heads=2)
        for rank in range(count)
    )

    def follow(agent, leader):
        with contextlib.suppress(EOFError):
            serve_follower(agent, leader)

    pipes = [Pipe() for _ in others]
    threads = [
        threading.Thread(target=follow, args=(agent, far))
        for agent, (_, far) in zip(others, pipes, strict=True)
    ]
    for thread in threads:
        thread.start()
    yield Plane(group=AgentGroup(own, [near for near, _ in pipes]))
    for thread, (near, _) in zip(threads, pipes, strict=True):
        near.close()
        thread.join()


def introduce(sender, name):
    receiver, passes = Receiver(name), len(sender.heard(m.LinkPassed))
    with receiver.listening():
        sender.order(receiver.hello)
        sender.run_until(m.LinkPassed, passes + 1)
    return receiver


def outlast_the_grace(sender):
    end = time.monotonic() + 2 * data_plane._GRACE_S
    wait_for(lambda: sender.heard(SendFinished) or time.monotonic() > end)
    return sender.heard(SendFinished)


@pytest.mark.parametrize(
    ("sender", "loss"), [*((1, loss) for loss in LOSSES), (2, "lost")], indirect=["sender"]
)
def test_the_write_ends_unclean_and_unannounced_and_the_link_works_again(sender, loss):
    silent = introduce(sender, "decode-0")
    sender.send(1, silent.hello)
    assert not outlast_the_grace(sender)
    sender.order(LOSSES[loss](silent.hello))
    assert sender.run_until(SendFinished) == [SendFinished(1)]
    assert [failed.attempt for failed in sender.heard(m.Failed)] == [1]
    sender.order(m.StopSending(1, silent.hello.incarnation))
    assert [stopped.clean for stopped in sender.heard(m.SendingStopped)] == [False]

    sender.agent._pool[0] = 2  # The block is free, so another prompt takes it.
    with silent.listening():
        sender.order(silent.hello)
        sender.send(2, silent.hello)
        sender.run_until(SendFinished, 2)
        wait_for(lambda: silent.landed)
    assert silent.landed == [WriteComplete(2, 0, 1)]
    assert silent.pool[2].min() >= 1 and silent.pool[1].max() <= 1


def test_other_transfers_finish_whether_they_began_before_the_loss_or_after(sender):
    silent, healthy = introduce(sender, "decode-0"), introduce(sender, "decode-1")
    sender.send(1, silent.hello)
    sender.send(2, healthy.hello)
    sender.order(m.PeerLost(silent.hello.incarnation))
    assert not outlast_the_grace(sender)
    sender.send(3, healthy.hello)
    with healthy.listening():
        finished = sender.run_until(SendFinished, 3)
        wait_for(lambda: len(healthy.landed) == 2)
    # The third waits for the new agent. Otherwise steady traffic could put that off for ever.
    assert [each.attempt for each in finished] == [2, 1, 3]
    assert [failed.attempt for failed in sender.heard(m.Failed)] == [1]
    assert healthy.pool.mean(dim=1).tolist() == [0, 0, 1, 1]


def test_a_stuck_write_to_another_peer_is_waited_for_only_until_its_transfer_is_abandoned(sender):
    lost, cut_off = introduce(sender, "decode-0"), introduce(sender, "decode-1")
    sender.send(1, lost.hello)
    sender.send(2, cut_off.hello)
    sender.order(m.PeerLost(lost.hello.incarnation), m.StopSending(2, None))  # a preemption
    assert not outlast_the_grace(sender)
    sender.order(m.StopSending(2, cut_off.hello.incarnation))
    assert len(sender.heard(SendFinished)) == 2
    assert [(each.attempt, each.clean) for each in sender.heard(m.SendingStopped)] == [(2, False)]


def test_a_write_goes_on_if_its_receiver_rejoins_in_time(sender):
    paused = introduce(sender, "decode-0")
    sender.send(1, paused.hello)
    sender.order(m.PeerLost(paused.hello.incarnation), paused.hello)
    assert not outlast_the_grace(sender)
    with paused.listening():
        sender.run_until(SendFinished)
    sender.order(m.StopSending(1, paused.hello.incarnation))
    assert [stopped.clean for stopped in sender.heard(m.SendingStopped)] == [True]
    assert paused.pool[1].eq(1).all()
