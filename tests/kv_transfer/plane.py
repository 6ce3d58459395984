import time

import torch
from msgspec import structs

from kv_cache.groups import FULL_ATTENTION
from kv_transfer.batch_rows import BatchRows, Staged
from kv_transfer.data_plane import DataPlane
from kv_transfer.events import StartSend
from kv_transfer.nixl.agent import NixlAgent
from kv_transfer.nixl.agents import AgentGroup
from relay_protocol.messages import Manifest
from tests.support.virtual import hello


class Plane:
    """A sender's data plane, which the test turns by hand."""

    def __init__(self, name="prefill-0", group=None):
        group = group or AgentGroup(NixlAgent(name, torch.ones(4, 1024)))
        self.agent, self.news = group.own, []
        self.plane = DataPlane(group, hello(name), self.news.append)

    def order(self, *orders):
        for order in orders:
            self.plane.execute(order, time.monotonic())

    def send(self, attempt, peer):
        staged = Staged()
        staged.stage(
            BatchRows(
                request_ids=[attempt],
                request_pool_indices=[0],
                input_lengths=[4],
                prefill_lengths=[4],
                extend_prefix_lens=[0],
                decode_input_ids=[[]],
                spec_candidate_ids=[[]],
                num_extends=1,
                tables={FULL_ATTENTION: [[0]]},
                state_prefix_cached=[False],
            )
        )
        self.order(
            StartSend(Manifest(attempt, peer.incarnation, peer.endpoint.agent, 0, [attempt]), 4, 0),
            staged,
        )

    def heard(self, kind):
        self.plane.poll(time.monotonic)
        return [news for news in self.news if isinstance(news, kind)]

    def run_until(self, kind, count=1):
        deadline = time.monotonic() + 60
        while len(heard := self.heard(kind)) < count:
            assert time.monotonic() < deadline, self.news
            time.sleep(0.0001)
        return heard


def peer_at(name, endpoint):
    return structs.replace(hello(name), endpoint=endpoint)
