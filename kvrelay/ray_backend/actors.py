"""What runs inside the Ray actors. Late imports keep torch out of the other processes."""

import gc
import os
import signal
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import ray
import uvloop
from msgspec import Struct, structs
from ray.experimental import internal_kv

from kv_transfer.nixl.network import choose_devices
from kvrelay.controller.preflight import ModelFiles
from kvrelay.diagnostics.software import software_versions, unusable_gpu_message
from kvrelay.pids import ProcessHandle
from kvrelay.ray_backend.processes import own_address, own_node
from model_engine.loader.checkpoint import loads_weights, locate
from model_engine.loader.summary import ModelSummary
from model_engine.step import Engine, RankResources
from relay_protocol import logs
from relay_protocol.errors import SettingsError
from relay_protocol.link import ControllerUpdate, LinkAddress, RouterStatus
from relay_protocol.settings import Settings
from relay_protocol.shard import Shard
from relay_protocol.views import ClusterView, Machine, Role
from worker_runtime.marks import mark

if TYPE_CHECKING:
    from engine_adapter.adapter import Adapter
    from engine_adapter.config import AdapterConfig
    from router.server import Ports
    from worker_runtime.link import RouterLink
    from worker_runtime.scheduling.interface import Roles


class ModelSource(NamedTuple):
    """A folder, or a name and a commit for each machine to look up in its own cache."""

    model: str
    revision: str | None = None

    def find(self, settings: Settings) -> Path:
        return locate(self.model, loads_weights(settings.worker), self.revision).resolve()


class ReplicaSpec(Struct, frozen=True):
    """How to start a replica, such as decode-2. Each restart of it is a new incarnation."""

    name: str
    model: ModelSource
    settings: Settings
    resources: RankResources
    draft_model: ModelSource | None = None

    @property
    def role(self) -> Role:
        return "prefill" if self.name.startswith("prefill") else "decode"

    @property
    def ranks(self) -> int:
        return self.settings.model.ranks(self.role)

    @property
    def url(self) -> str | None:
        """The address of the replica's server, if it is an attached one."""
        return self.settings.model.attached.get(self.name)


class LocatableActor:
    def locate(self) -> tuple[str, ProcessHandle]:
        return own_node(), ProcessHandle.own()


class RouterActor(LocatableActor):
    def __init__(self, settings: Settings, predecessor: LinkAddress | None) -> None:
        from router.server import RouterServer

        logs.configure(settings, "router")
        self.server = RouterServer(settings, predecessor, own_address())

    def link_address(self) -> LinkAddress:
        return self.server.link_address()

    def open(self, files: ModelFiles) -> "Ports":
        ports = self.server.open(files.model, files.check_unchanged)
        self.server.start_process_upkeep()
        return ports

    def cluster(self) -> ClusterView:
        return self.server.cluster()

    def poll(self, update: ControllerUpdate) -> RouterStatus | None:
        return self.server.poll(update)

    def close(self) -> None:
        self.server.close()


class DrainableActor(LocatableActor):
    """SIGTERM drains a worker that has begun to serve, and ends any other at once."""

    def __init__(self) -> None:
        self.link: RouterLink | None = None
        signal.signal(signal.SIGTERM, self._on_sigterm)

    def _on_sigterm(self, *_: object) -> None:
        if self.link is None:
            os._exit(0)
        self.link.leave()


class AdapterActor(DrainableActor):
    """A worker whose engine is another program. Each `run` returns when the worker is finished."""

    def run_vllm(
        self, spec: ReplicaSpec, incarnation: str, router: LinkAddress, _location: object
    ) -> None:
        from engine_adapter.vllm.startup import start_vllm

        config = _adapter_config(spec, incarnation, _join_network(spec, Shard(0, spec.ranks)))
        self._serve(start_vllm(config, *spec.model, spec.resources), router)

    def run_attached(
        self,
        spec: ReplicaSpec,
        incarnation: str,
        router: LinkAddress,
        _location: object,
        api_key: str | None,
        has_served: bool,
    ) -> None:
        """A server that has served before is waited for. Otherwise its URL may well be wrong."""
        from engine_adapter.attached import attach

        assert spec.url is not None
        config = _adapter_config(spec, incarnation, Machine(own_address()))
        self._serve(attach(config, spec.url, api_key, waits=has_served), router)

    def _serve(self, starting: AbstractAsyncContextManager["Adapter"], router: LinkAddress) -> None:
        async def serve() -> None:  # As a method, it would make Ray run the actor on its own loop.
            async with starting as adapter:
                self.link = adapter.link
                gc.freeze()
                await adapter.serve(router)

        uvloop.run(serve())


class RankActor(DrainableActor):
    def run_first_rank(
        self, spec: ReplicaSpec, incarnation: str, router: LinkAddress, _location: object
    ) -> None:
        """Load the model, join the router, and return only when this worker is finished."""
        from decode_worker.scheduler import DecodeScheduler
        from guided_decoding.backend import load_grammar_backend
        from prefill_worker.scheduler import PrefillScheduler
        from worker_runtime.ranks import FollowerGroup
        from worker_runtime.worker import Worker, WorkerIdentity

        logs.configure(spec.settings, spec.name)
        mark(incarnation)
        _check_gpu(spec.resources)
        shard, settings = Shard(0, spec.ranks), spec.settings.worker
        identity = WorkerIdentity(spec.name, incarnation, spec.role, _join_network(spec, shard))
        followers = (
            FollowerGroup(incarnation, shard.ranks, router.secret) if shard.ranks > 1 else None
        )
        model = spec.model.find(spec.settings)
        grammars = load_grammar_backend(model, ModelSummary.load(model).vocab_size)
        draft = _load_draft_engine(spec)
        engine = _load_engine(spec, shard, followers.meeting if followers else None)
        roles: Roles = {"prefill": PrefillScheduler, "decode": DecodeScheduler}
        self.worker = Worker(identity, roles, engine, settings, followers, grammars, draft)
        self.link = self.worker.link
        gc.freeze()
        self.worker.serve(router)

    def run_other_rank(
        self, spec: ReplicaSpec, incarnation: str, router: LinkAddress, _location: object, rank: int
    ) -> None:
        """Load this rank's shard of the model, and run the steps that the first rank sends."""
        from worker_runtime.ranks import FollowerRank
        from worker_runtime.worker import open_agent

        logs.configure(spec.settings, f"{spec.name}/{rank}")
        _check_gpu(spec.resources)
        shard, settings = Shard(rank, spec.ranks), spec.settings.worker
        _join_network(spec, shard)
        follower = FollowerRank(incarnation, rank, router.secret)
        engine = _load_engine(spec, shard, follower.meeting)
        gc.freeze()
        follower.serve(engine, open_agent(incarnation, engine, shard, settings), settings)


def _adapter_config(spec: ReplicaSpec, incarnation: str, machine: Machine) -> "AdapterConfig":
    from engine_adapter.config import AdapterConfig

    logs.configure(spec.settings, spec.name)
    mark(incarnation)
    folder = locate(spec.model.model, weights=False, commit=spec.model.revision).resolve()
    machine = structs.replace(machine, software=software_versions())
    return AdapterConfig(spec.name, incarnation, spec.role, machine, spec.settings, folder)


def _join_network(spec: ReplicaSpec, shard: Shard) -> Machine:
    """Choose network devices for this process's GPUs. Call this before NIXL starts."""
    gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
    slots = [int(gpu) for gpu in gpus if gpu.isdigit()] or [shard.rank]
    address, asked_for = own_address(), spec.settings.worker.net_devices
    devices = dict.fromkeys(d for slot in slots for d in choose_devices(asked_for, slot, address))
    if asked_for or "UCX_NET_DEVICES" not in os.environ:  # Only the flag overrides the variable.
        os.environ["UCX_NET_DEVICES"] = ",".join(device.name for device in devices)
    return Machine(
        address=address,
        software=software_versions(),
        net_devices=os.environ["UCX_NET_DEVICES"],
        rdma=any(device.rdma for device in devices),
        net_bytes_per_second=max(device.bytes_per_second for device in devices),
    )


def _load_engine(spec: ReplicaSpec, shard: Shard, meeting: str | None) -> Engine:
    from model_engine.engine import load_engine
    from model_engine.layers.collective import SINGLE_RANK, DistributedCollective
    from model_engine.simulated import SimulatedEngine

    model, settings = spec.model.find(spec.settings), spec.settings.worker
    if settings.engine == "simulated":
        return SimulatedEngine(model, settings)
    gpu = spec.resources.gpu
    collective = (
        DistributedCollective(shard, meeting, gpu, settings.joining_timeout, settings.deterministic)
        if meeting
        else SINGLE_RANK
    )
    return load_engine(model, settings, spec.resources, collective, _agree)


def _agree(key: str, offered: bytes) -> bytes:
    """The first value that any worker offered. Ray's head keeps it, so it outlives them all."""
    internal_kv._internal_kv_put(key, offered, overwrite=False, namespace="kvrelay")
    return bytes(internal_kv._internal_kv_get(key, namespace="kvrelay"))


def _load_draft_engine(spec: ReplicaSpec) -> Engine | None:
    """Only the first rank drafts. A prefill worker has a draft model if it could change role."""
    from model_engine.engine import load_draft_engine

    settings = spec.settings
    if spec.draft_model is None or spec.ranks != settings.model.decode_tp:
        return None
    return load_draft_engine(spec.draft_model.find(settings), settings.worker, spec.resources)


def _check_gpu(resources: RankResources) -> None:
    """Refuse a GPU that torch cannot use. On the CPU, a model meant for it would take hours."""
    import torch

    if resources.gpu is not None and not torch.cuda.is_available():
        raise SettingsError(f"on {own_address()}, {unusable_gpu_message()}")
