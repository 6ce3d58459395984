"""Joins a rank to its worker's collectives: one for its tensor-parallel group, one for experts."""

import socket
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from kv_transfer.nixl.network import choose_devices
from model_engine.layers.collective import SINGLE_RANK, Collective, DistributedCollective
from relay_protocol.settings import WorkerSettings
from relay_protocol.shard import Shard
from worker_runtime.peer_ranks import Rendezvous

_STORE = "experts"


def join_collectives(
    settings: WorkerSettings,
    tp: Shard,
    dp: Shard,
    shares_experts: bool,
    gpu: int | None,
    meeting: str | None,
    rendezvous: Rendezvous,
) -> Collective:
    """Tensor-parallel ranks share a machine, and find each other through the file `meeting`."""
    timeout, own = settings.joining_timeout, Collective()
    may_span_machines = shares_experts and dp.ranks > 1
    # NCCL keeps the first interface that a process names, so both groups must name the same one.
    interface = choose_devices(None, 0, rendezvous.host)[-1].name if may_span_machines else "lo"
    if meeting:
        own = DistributedCollective(tp, meeting, gpu, timeout, settings.deterministic, interface)
    if may_span_machines:
        shard = Shard(dp.rank * tp.ranks + tp.rank, dp.ranks * tp.ranks)
        store = _open_store(shard, rendezvous, timedelta(seconds=timeout))
        own.experts = DistributedCollective(shard, store, gpu, timeout, interface=interface)
    elif shares_experts and meeting:
        own.experts = own
    elif shares_experts and settings.deterministic:
        own.experts = SINGLE_RANK  # A lone rank must round as the other role's ranks do.
    return own


def _open_store(shard: Shard, rendezvous: Rendezvous, timeout: timedelta) -> object:
    c10d: Any = dist  # Torch's stubs lack most of this class.
    if not shard.leads:
        return c10d.TCPStore(*rendezvous.find(_STORE), shard.ranks, False, timeout)
    # Torch's own socket would listen on every interface.
    listener = socket.create_server((rendezvous.host, 0), backlog=shard.ranks)
    address = listener.getsockname()
    with rendezvous.announcing(_STORE, address[1]):
        descriptor = listener.detach()
        return c10d.TCPStore(*address, shard.ranks, True, timeout, master_listen_fd=descriptor)
