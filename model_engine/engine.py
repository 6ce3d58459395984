"""Builds the engine that suits a worker's device."""

import logging
from pathlib import Path

import torch
from msgspec import structs

from model_engine.collective import ALONE, Collective
from model_engine.cpu.library import builds
from model_engine.cpu.native import DTYPES, MAX_HEAD_DIM, native_engine
from model_engine.gpu.card import Card
from model_engine.gpu.engine import gpu_engine
from model_engine.kernels import Kernels
from model_engine.model import Transformer
from model_engine.plan import DEFAULT_POOL_BYTES, Plan
from model_engine.runner import Runner
from model_engine.sampler import SamplingKernels
from model_engine.step import Engine, Seat
from relay_protocol.errors import SettingsError
from relay_protocol.settings import Settings

log = logging.getLogger(__name__)

_DRAFT_POOL_SHARE = 0.05  # of a worker's GPU memory


def load_engine(path: Path, settings: Settings, seat: Seat, ranks: Collective = ALONE) -> Engine:
    """Load the model in the folder `path`, and allocate its KV pool."""
    return _build(Plan.of(path, settings, seat, ranks))


def load_draft_engine(path: Path, settings: Settings, seat: Seat) -> Engine:
    """Load it before the served model, which on a GPU takes all the memory that is left."""
    plan = Plan.of(path, structs.replace(settings, kv_blocks=None, max_model_len=None), seat)
    budget = DEFAULT_POOL_BYTES
    if seat.gpu is not None:
        budget = int(_DRAFT_POOL_SHARE * plan.gpu_fraction * Card(plan.device).capacity)
    try:
        return _build(structs.replace(plan, kv_blocks=max(1, budget // plan.block_bytes)))
    except SettingsError as error:
        raise SettingsError(f"--draft-model did not load: {error}") from error


def _build(plan: Plan) -> Engine:
    return cpu_engine(plan) if plan.seat.gpu is None else gpu_engine(plan, Card(plan.device))


def cpu_engine(plan: Plan) -> Runner:
    files = list(builds().values())
    if not files:
        reason = "kvrelay was installed without its C code; reinstall it with a C compiler present"
    elif plan.ranks.shard.ranks > 1:
        reason = "the tuned CPU path has no tensor parallelism"
    elif plan.dtype not in DTYPES:
        reason = f"the tuned CPU path takes bfloat16 or float32, not {plan.dtype}"
    elif plan.config.head_dim > MAX_HEAD_DIM:
        reason = f"the tuned CPU path takes a head_dim of at most {MAX_HEAD_DIM}"
    else:
        return native_engine(plan, files[0])
    if plan.ranks.shard.leads:
        log.warning("Serving with plain torch, which is several times slower: %s", reason)
    return reference_engine(plan)


def reference_engine(plan: Plan) -> Runner:
    """Plain torch: slow, and the standard that the tuned backends are tested against."""
    torch.set_num_threads(plan.seat.threads)
    model = Transformer(plan.weights, plan.max_context, Kernels(), plan.ranks)
    return Runner(plan, model, plan.allocate_pool(), SamplingKernels())
