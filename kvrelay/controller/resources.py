"""Divides cores and GPUs among ranks, and explains why Ray has no room for a worker."""

import math
from collections.abc import Sequence

import psutil
import ray

from kvrelay.ray_backend.actors import ReplicaSpec
from kvrelay.ray_backend.processes import free_on_each_node, largest_node
from model_engine.step import RankResources
from relay_protocol.errors import SettingsError, UnavailableError
from relay_protocol.settings import ModelSettings, Settings

# A placement group must claim something, and in a small container Ray counts no CPU.
_MINIMAL_BUNDLE: dict[str, float] = {"memory": 2**20}
_RANKS_ALWAYS_ALLOWED = 8  # on the CPU, however few cores the machine has
_USUAL_PLACEMENT_S = 20  # If Ray has room for a worker, it starts the worker sooner than this.


def aggregates_on_one_gpu(settings: Settings, gpus: int) -> bool:
    """Whether to drop the default prefill worker, which would load the model on a GPU twice.

    On a joined Ray it is kept, because workers there never share a GPU and more GPUs may come.
    """
    one_gpu = gpus == 1 and settings.server.address == "local" and _uses_gpus(settings, gpus)
    return one_gpu and settings.model.prefill > 0 and not settings.model.asks_for_split


def cores_and_gpus() -> tuple[int, int]:
    totals = ray.cluster_resources()
    cores = min(int(totals.get("CPU", 1)), psutil.cpu_count(logical=False) or 1)
    return cores, int(totals.get("GPU", 0))


def rank_resources(
    settings: Settings, cores: int, gpus: int, others: Sequence[Settings] = ()
) -> RankResources:
    """The share that each rank gets, beside other models. Ray shows each its GPU as device 0."""
    if not (ranks := _planned_ranks(settings.model)):  # Every worker is an attached server.
        return RankResources()
    alike = (each for each in others if _uses_gpus(each, gpus) == _uses_gpus(settings, gpus))
    ranks += sum(_planned_ranks(each.model) for each in alike)
    threads = settings.worker.threads or max(1, cores // ranks)
    private = settings.server.address == "local"
    if settings.worker.device == "cuda" and not gpus and private:
        raise SettingsError("--device is cuda, but this machine has no GPU that Ray can see")
    if not _uses_gpus(settings, gpus):
        borrows = settings.worker.threads is None
        return RankResources(threads=threads, max_threads=cores if borrows else 0)
    ranks_per_gpu = math.ceil(ranks / gpus) if private else 1  # A joined Ray may get more GPUs.
    if ranks_per_gpu > 1 and (parallelism := _needs_nccl(settings.model)):
        advice = ". --prefill 0 starts no prefill worker" if settings.model.prefill else ""
        raise SettingsError(
            f"with {parallelism} each rank needs its own GPU: there are {gpus} for {ranks}" + advice
        )
    # The share is rounded down to Ray's precision, so that all the shares still fit one device.
    return RankResources(gpu=0, gpu_share=10_000 // ranks_per_gpu / 10_000, threads=threads)


def ray_bundle(resources: RankResources, settings: Settings) -> dict[str, float]:
    """What a rank asks of Ray. On a private Ray it claims no cores, so ranks may outnumber them."""
    if resources.gpu is not None:
        return {"GPU": resources.gpu_share}
    if settings.server.address == "local" or settings.worker.engine == "simulated":
        return _MINIMAL_BUNDLE
    return {"CPU": resources.threads}


def max_ranks(
    settings: Settings,
    resources: RankResources,
    cores: int,
    gpus: int,
    others: Sequence[Settings] = (),
) -> float:
    """How many ranks the cluster may scale to. A private Ray never gets a second machine."""
    if settings.server.address != "local" or settings.worker.engine == "simulated":
        return math.inf
    if resources.gpu is not None:
        return gpus * int(1 / resources.gpu_share)
    models = [each.model for each in (settings, *others)]
    asked_for = sum(max(_planned_ranks(x), (x.max_workers or 0) * x.most_ranks) for x in models)
    return max(asked_for, cores, _RANKS_ALWAYS_ALLOWED)


def spare_ranks(settings: Settings, resources: RankResources) -> float:
    """How many more of a model's ranks Ray could start now, in whole workers."""
    [(kind, per_rank)] = (bundle := ray_bundle(resources, settings)).items()
    if bundle is _MINIMAL_BUNDLE:
        return math.inf
    model = settings.model
    tp = max(model.prefill_tp, model.decode_tp)
    ranks = tp * sum(int(free / (per_rank * tp) + 1e-6) for free in free_on_each_node(kind))
    return ranks - ranks % model.most_ranks


def explain_placement_wait(spec: ReplicaSpec, waited_s: float) -> str | None:
    """Why Ray has not started a worker, or None if the wait is not yet unusually long.

    An autoscaler may still add a machine that is large enough. If there is no such machine after
    the time that a worker has to join, this raises.
    """
    if waited_s < _USUAL_PLACEMENT_S:
        return None
    if spec.url:
        return f"{spec.label} is waiting for Ray to start it"
    [(kind, per_rank)] = ray_bundle(spec.resources, spec.settings).items()
    needed, largest = f"{per_rank * spec.tp:g} {kind}", largest_node(kind)
    if per_rank * spec.tp <= largest:
        each = f" for each of its {spec.dp} data-parallel ranks" if spec.dp > 1 else ""
        return f"{spec.label} is waiting for Ray to start it, on a machine with {needed} free{each}"
    cause = f"it needs {needed} on one machine, and the most that any has is {largest:g}"
    remedy = "Add such a machine" + (f", or lower --{spec.role}-tp" if spec.tp > 1 else "")
    limit = spec.settings.worker.joining_timeout
    if waited_s < limit:
        return f"{spec.label} is waiting up to {limit:g} s for a machine: {cause}. {remedy}"
    raise UnavailableError(f"{spec.label} found no machine in {limit:g} s: {cause}. {remedy}")


def _uses_gpus(settings: Settings, gpus: int) -> bool:
    wanted = settings.worker.device == "cuda" or (settings.worker.device == "auto" and gpus > 0)
    return wanted and settings.worker.engine != "simulated"


def _planned_ranks(model: ModelSettings) -> int:
    """How many ranks a machine is divided among.

    Ranks that use NCCL cannot share a GPU, so for them `--max-workers` sets no room aside.
    """
    at_start = model.ranks_of((model.prefill, model.decode))
    if _needs_nccl(model) or not model.max_workers:
        return at_start
    return model.max_workers * model.most_ranks


def _needs_nccl(model: ModelSettings) -> str | None:
    """The kind of parallelism for which a worker's ranks need collectives, if they do."""
    if max(model.prefill_tp, model.decode_tp) > 1:
        return "tensor parallelism"
    return "expert parallelism" if model.enable_expert_parallel and model.most_ranks > 1 else None
