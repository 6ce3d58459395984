"""Faults planted in a real agent's writes of the self-check's pattern."""

import torch

from kv_transfer.nixl import agent as real
from kv_transfer.nixl.pattern import PATTERN_BYTES


def flip_a_byte(agent, post, routes):
    agent._scratch[real._OUTGOING].view(torch.uint8)[1001] ^= 1
    return post(routes, [real._OUTGOING], [real._INCOMING], b"")


def drop_the_write(agent, post, routes):
    return post([], [], [], b"")


def truncate_the_write(agent, post, routes):
    """NIXL really writes only the first half."""
    [route], nixl = routes, agent._agent

    def half(scratch, area):
        start = scratch + (area - real._TRIAL) * PATTERN_BYTES
        return real.nixl.nixlXferDList(real.nixl.DRAM_SEG, [(start, PATTERN_BYTES // 2, 0)])

    here = half(agent._scratch.data_ptr(), real._OUTGOING)
    there = half(agent.scratch_of[route.agent], real._INCOMING)
    made = nixl.createXferReq(real.nixl.NIXL_WRITE, here, there, route.agent, "")
    nixl.postXferReq(made)
    agent._posted[handle := next(agent._handles)] = [made]
    return handle


def plant(agent, fault, on=lambda route: True):
    """It spoils the pattern on the routes that `on` picks. Plant it before the agent connects."""
    post, prepare, agent.scratch_of = agent._post, agent._prepare, {}

    def noting_prepare(name, worker, pool, *rest):
        agent.scratch_of[name] = pool.scratch
        return prepare(name, worker, pool, *rest)

    def faulty_post(routes, local, *rest):
        if local == [real._OUTGOING] and on(routes[0]):
            return fault(agent, post, routes)
        return post(routes, local, *rest)

    agent._prepare, agent._post = noting_prepare, faulty_post
