"""What runs inside the workers' Ray actors. Late imports keep torch out of the other processes."""

import gc
import os
import signal
from collections.abc import Iterator
from concurrent import futures
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import ray
import uvloop
from msgspec import Struct, structs
from ray.exceptions import RayError

from kv_transfer.nixl.network import choose_devices
from kvrelay.controller.preflight import ModelSource
from kvrelay.diagnostics.software import software_versions, unusable_gpu_message
from kvrelay.pids import ProcessHandle
from kvrelay.ray_backend import store
from kvrelay.ray_backend.processes import own_address, own_node
from kvrelay.ray_backend.rendezvous import StoreRendezvous
from model_engine.loader.checkpoint import locate
from model_engine.loader.config import load_spec
from model_engine.loader.summary import ModelSummary
from model_engine.step import EncodeImage, Engine, RankResources
from relay_protocol import logs
from relay_protocol.errors import SettingsError
from relay_protocol.link import FIRST_POOL, LinkAddress
from relay_protocol.settings import Settings
from relay_protocol.shard import Shard, rank_ids, worker_of
from relay_protocol.views import Machine, Role
from worker_runtime.marks import mark

if TYPE_CHECKING:
    from engine_adapter.adapter import Adapter
    from engine_adapter.config import AdapterConfig
    from worker_runtime.link import FindRouter, RouterLink
    from worker_runtime.peer_ranks import PeerRanks
    from worker_runtime.scheduling.interface import Roles

NEVER_RAN = "the controller that started it ended before it could run"


class ReplicaSpec(Struct, frozen=True):
    """How to start a replica, such as decode-2. Each restart of it is a new incarnation."""

    name: str
    model: ModelSource
    settings: Settings
    resources: RankResources
    draft_model: ModelSource | None = None
    pool: str = FIRST_POOL
    secret: str = ""  # the cluster's

    @property
    def label(self) -> str:
        """Its name in the logs. Every pool has a decode-0."""
        return self.name if self.pool == FIRST_POOL else f"{self.pool}/{self.name}"

    @property
    def role(self) -> Role:
        return "prefill" if self.name.startswith("prefill") else "decode"

    @property
    def ranks(self) -> int:
        return self.settings.model.ranks(self.role)

    @property
    def tp(self) -> int:
        return self.settings.model.tp(self.role)

    @property
    def dp(self) -> int:
        return self.settings.model.dp(self.role)

    @property
    def url(self) -> str | None:
        """The address of the replica's server, if it is an attached one."""
        return self.settings.model.attached.get(self.name)


class RankPlace(NamedTuple):
    """Where one process is among its worker's ranks."""

    tp: Shard
    dp: Shard
    name: str  # This and `incarnation` are those of its data-parallel rank.
    incarnation: str

    @classmethod
    def of(cls, spec: ReplicaSpec, incarnation: str, rank: int) -> "RankPlace":
        dp = Shard(rank // spec.tp, spec.dp)
        ids = (rank_ids(each, dp.ranks)[dp.rank] for each in (spec.name, incarnation))
        return cls(Shard(rank % spec.tp, spec.tp), dp, *ids)


class LocatableActor:
    def locate(self) -> tuple[str, ProcessHandle]:
        return own_node(), ProcessHandle.own()


class DrainableActor(LocatableActor):
    """SIGTERM drains a worker that has begun to serve, and ends any other at once."""

    def __init__(self) -> None:
        self.link: RouterLink | None = None
        self._outcome: Future[None] | None = None  # from when it starts to run
        self._superseded = Future[None]()
        signal.signal(signal.SIGTERM, self._on_sigterm)

    def wait(self) -> str | None:
        """Return or raise as the worker's `run` call does, for a controller that has adopted it."""
        earlier, own = self._superseded, Future[None]()
        self._superseded = own
        earlier.set_result(None)  # This frees the thread of an earlier controller's call.
        if self._outcome is None:
            return NEVER_RAN
        futures.wait([self._outcome, own], return_when=futures.FIRST_COMPLETED)
        return self._outcome.result() if self._outcome.done() else None

    @contextmanager
    def _running(self) -> Iterator[None]:
        self._outcome = outcome = Future[None]()
        try:
            yield
        except Exception as error:
            outcome.set_exception(error)
            raise
        outcome.set_result(None)

    def _on_sigterm(self, *_: object) -> None:
        if self.link is None:
            os._exit(0)
        self.link.leave()


class AdapterActor(DrainableActor):
    """A worker whose engine is another program. Each `run` returns when the worker is finished."""

    def run_vllm(self, spec: ReplicaSpec, incarnation: str, _location: object) -> None:
        from engine_adapter.vllm.startup import start_vllm

        with self._running():
            config = _adapter_config(spec, incarnation, _join_network(spec, 0))
            self._serve(start_vllm(config, *spec.model, spec.resources), spec)

    def run_attached(
        self,
        spec: ReplicaSpec,
        incarnation: str,
        _location: object,
        api_key: str | None,
        has_served: bool,
    ) -> None:
        """A server that has served before is waited for. Otherwise its URL may well be wrong."""
        from engine_adapter.attached import attach

        assert spec.url is not None
        with self._running():
            config = _adapter_config(spec, incarnation, Machine(own_address()))
            self._serve(attach(config, spec.url, api_key, waits=has_served), spec)

    def _serve(self, starting: AbstractAsyncContextManager["Adapter"], spec: ReplicaSpec) -> None:
        async def serve() -> None:  # As a method, it would make Ray run the actor on its own loop.
            async with starting as adapter:
                self.link = adapter.link
                gc.freeze()
                await adapter.serve(*_routers(spec))

        uvloop.run(serve())


class RankActor(DrainableActor):
    def run_rank(self, spec: ReplicaSpec, incarnation: str, _location: object, rank: int) -> None:
        """Return only when this worker is finished."""
        with self._running():
            place = RankPlace.of(spec, incarnation, rank)
            label = rank_ids(spec.label, spec.dp)[place.dp.rank]
            logs.configure(spec.settings, label if place.tp.leads else f"{label}/{place.tp.rank}")
            _check_gpu(spec.resources)
            machine = _join_network(spec, rank)
            if place.tp.leads:
                self._lead(spec, place, machine)
            else:
                self._follow(spec, place)

    def _lead(self, spec: ReplicaSpec, place: RankPlace, machine: Machine) -> None:
        """Load the model, and join the routers."""
        from decode_worker.scheduler import DecodeScheduler
        from guided_decoding.backend import load_grammar_backend
        from prefill_worker.scheduler import PrefillScheduler
        from worker_runtime.ranks import FollowerGroup
        from worker_runtime.worker import Worker, WorkerIdentity

        mark(place.incarnation)
        identity = WorkerIdentity(place.name, place.incarnation, spec.role, machine)
        followers = FollowerGroup(place.incarnation, spec.tp, spec.secret) if spec.tp > 1 else None
        peers = _join_peers(spec, place) if spec.dp > 1 else None
        model, settings = spec.model.find(spec.settings), spec.settings.worker
        grammars = load_grammar_backend(model, ModelSummary.load(model).vocab_size)
        draft, encoder = _load_draft_engine(spec), _load_encoder(spec)
        engine = _load_engine(spec, place, followers.meeting if followers else None)
        roles: Roles = {"prefill": PrefillScheduler, "decode": DecodeScheduler}
        parts = followers, grammars, draft, encoder, peers
        self.worker = Worker(identity, roles, engine, settings, *parts)
        self.link = self.worker.link
        gc.freeze()
        self.worker.serve(*_routers(spec))

    def _follow(self, spec: ReplicaSpec, place: RankPlace) -> None:
        """Load this rank's shard of the model, and run the steps that the first rank sends."""
        from worker_runtime.ranks import FollowerRank
        from worker_runtime.worker import open_agent

        settings = spec.settings.worker
        follower = FollowerRank(place.incarnation, place.tp.rank, spec.secret)
        engine = _load_engine(spec, place, follower.meeting)
        gc.freeze()
        follower.serve(engine, open_agent(place.incarnation, engine, place.tp, settings), settings)


def router_key(index: int) -> str:
    """Where in the store a router keeps the address of its link server."""
    return f"routers/{index}/"


def _routers(spec: ReplicaSpec) -> list["FindRouter"]:
    """Ray's head knows where each router is now. Without the head, the last address is tried."""
    known: dict[int, LinkAddress] = {}

    def find(index: int) -> LinkAddress | None:
        with suppress(RayError):
            if target := store.read(router_key(index)):
                known[index] = LinkAddress(target.decode(), spec.secret, spec.pool)
        return known.get(index)

    return [partial(find, index) for index in range(spec.settings.server.routers)]


def _adapter_config(spec: ReplicaSpec, incarnation: str, machine: Machine) -> "AdapterConfig":
    from engine_adapter.config import AdapterConfig

    logs.configure(spec.settings, spec.label)
    mark(incarnation)
    folder = locate(spec.model.model, weights=False, commit=spec.model.revision).resolve()
    machine = structs.replace(machine, software=software_versions())
    return AdapterConfig(spec.name, incarnation, spec.role, machine, spec.settings, folder)


def _join_network(spec: ReplicaSpec, rank: int) -> Machine:
    """Choose network devices for this process's GPUs. Call this before NIXL starts."""
    gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
    slots = [int(gpu) for gpu in gpus if gpu.isdigit()] or [rank]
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


def _join_peers(spec: ReplicaSpec, place: RankPlace) -> "PeerRanks":
    from worker_runtime.peer_ranks import PeerRanks

    settings, rendezvous = spec.settings, StoreRendezvous(worker_of(place.incarnation))
    model = load_spec(spec.model.find(settings), settings.worker.model_impl)
    in_lockstep, timeout = model.shares_experts(settings.model), settings.worker.worker_timeout
    return PeerRanks(place.dp, in_lockstep, rendezvous, spec.secret, timeout)


def _load_engine(spec: ReplicaSpec, place: RankPlace, meeting: str | None) -> Engine:
    from model_engine.engine import load_engine
    from model_engine.simulated import SimulatedEngine
    from worker_runtime.collectives import join_collectives

    model, settings = spec.model.find(spec.settings), spec.settings.worker
    if settings.engine == "simulated":
        return SimulatedEngine(model, settings)
    if spec.draft_model and settings.trained_drafter == "dflash":
        settings = structs.replace(settings, draft_model=str(spec.draft_model.find(spec.settings)))
    shares_experts = load_spec(model, settings.model_impl).shares_experts(spec.settings.model)
    rendezvous = StoreRendezvous(worker_of(place.incarnation))
    collective = join_collectives(
        settings, place.tp, place.dp, shares_experts, spec.resources.gpu, meeting, rendezvous
    )
    return load_engine(model, settings, spec.resources, collective, partial(_agree, spec.pool))


def _agree(pool: str, key: str, offered: bytes) -> bytes:
    """The first value that any of the pool's workers offered."""
    store.write_if_new(key := f"{pool}/{key}", offered)
    return store.read(key) or offered


def _load_draft_engine(spec: ReplicaSpec) -> Engine | None:
    """Only the first rank drafts. A prefill worker has a draft model if it could change role."""
    from model_engine.engine import load_draft_engine

    settings = spec.settings
    if spec.draft_model is None or spec.tp != settings.model.decode_tp:
        return None
    if settings.worker.trained_drafter == "dflash":  # That one is part of the served engine.
        return None
    return load_draft_engine(spec.draft_model.find(settings), settings.worker, spec.resources)


def _load_encoder(spec: ReplicaSpec) -> EncodeImage:
    """Only the first rank has the vision tower."""
    from model_engine.engine import load_encoder
    from model_engine.simulated import encode_nothing

    if spec.settings.worker.engine == "simulated":
        return encode_nothing
    return load_encoder(spec.model.find(spec.settings), spec.settings.worker, spec.resources)


def _check_gpu(resources: RankResources) -> None:
    """Refuse a GPU that torch cannot use. On the CPU, a model meant for it would take hours."""
    import torch

    if resources.gpu is not None and not torch.cuda.is_available():
        raise SettingsError(f"on {own_address()}, {unusable_gpu_message()}")
