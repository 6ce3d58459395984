"""Builds a CPU engine on the fastest C build that passes the self-check, or on plain torch."""

import ctypes
import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from model_engine.backends.cpu.kernels import NativeAttention, native_kernels
from model_engine.backends.cpu.library import (
    DTYPES,
    MAX_HEAD_DIM,
    STATE_DIM_MULTIPLE,
    NativeLibrary,
    builds,
)
from model_engine.backends.cpu.memory import WeightStore, huge_pages
from model_engine.backends.cpu.sharing import SharedWeightStore, claim_rank_row, unless_unshared
from model_engine.backends.cpu.whole_pass import WholePass, suits_whole_pass
from model_engine.backends.reference.kernels import TORCH_KERNELS
from model_engine.calibration import calibrate
from model_engine.config import EngineConfig
from model_engine.drafters.base import TrainedDrafter
from model_engine.drafters.load import load_drafter
from model_engine.layers.decoder import CausalLM, Decoder
from model_engine.layers.kernels import AttentionBackend, LayerKernels
from model_engine.runner import ModelRunner
from model_engine.sampling.penalties import penalize_sparsely
from model_engine.sampling.sampler import SampleKernel, SamplingKernels
from model_engine.self_check.checker import PLAIN, SelfChecker, optional_parts, require_collectives
from model_engine.self_check.forward import check_forward
from model_engine.self_check.kernels import (
    check_attention,
    check_experts,
    check_linear,
    check_penalties,
    check_sampling,
)
from model_engine.self_check.low_rank import check_low_rank
from model_engine.self_check.paging import check_tiles
from model_engine.self_check.recurrence import check_recurrence
from relay_protocol.errors import SettingsError


def cpu_engine(config: EngineConfig) -> ModelRunner:
    torch.set_num_threads(config.resources.threads)
    checker = SelfChecker(config)
    if config.model.impl == "transformers":
        engine = transformers_engine(config, checker)
    elif build := choose_build(config, checker):
        engine = native_engine(config, build)
    elif config.deterministic:
        raise SettingsError(
            f"--deterministic needs the C code, but {checker.report().fallbacks[-1]}"
        )
    else:
        engine = reference_engine(config)
    engine.self_check = checker.report()
    return engine


def reference_engine(config: EngineConfig) -> ModelRunner:
    """An engine in plain torch. It is slow, and the tuned backends are tested against it."""
    torch.set_num_threads(config.resources.threads)
    model = Decoder(config.weights, config.max_context, TORCH_KERNELS, config.collective)
    config, drafter = calibrate(config, model), load_drafter(config, model)
    return ModelRunner(config, model, config.allocate_pool(), SamplingKernels(), drafter=drafter)


def native_engine(config: EngineConfig, build: str) -> ModelRunner:
    """`build` is one of the files that `builds()` lists."""
    library = _open_library(build, config)
    decoder, drafter = _load_models(library, build, config)
    config = calibrate(config, decoder).computed_by(_instruction_sets(build))
    model = _fastest_form(library, suits_whole_pass(config), decoder, config.dtype)
    # `malloc` would otherwise keep what packing has freed, which can be half the weights' size.
    ctypes.CDLL(None).malloc_trim(0)
    torch.set_num_threads(1)  # Torch has little work left, and its idle threads spin.
    pool, states = map(_on_huge_pages, (config.allocate_pool(), config.allocate_states()))
    if config.resources.cluster:  # Otherwise new pages stall its steps until the pool has filled.
        pool.view(torch.uint8).zero_()
    sampling = SamplingKernels(library.gumbel_max, penalize_sparsely)
    engine = ModelRunner(config, model, pool, sampling, states, drafter)
    engine.take_core_multiple = library.take_core_multiple
    return engine


def _on_huge_pages(like: Tensor) -> Tensor:
    """`like` is never written. It only gives the size, and has shown that this fits."""
    return huge_pages(like.nbytes).view(like.dtype).view(like.shape) if like.nbytes else like


def _instruction_sets(build: str) -> str:
    """Torch computes logprobs and routes tokens to experts, so its own choice counts too."""
    name = Path(build).name.partition(".")[0].lstrip("_")
    return f"{name} with torch's {torch.backends.cpu.get_cpu_capability().lower()}"


def _open_library(build: str, config: EngineConfig) -> NativeLibrary:
    own = config.resources
    if own.cluster and own.max_threads:
        with unless_unshared("cores"):
            row = claim_rank_row(own.cluster, own.threads)
            most = min(own.max_threads, len(os.sched_getaffinity(0)))
            library = NativeLibrary(build, max(own.threads, most))
            library.join_neighbours(row)
            return library
    return NativeLibrary(build, own.threads)


def _load_models(
    library: NativeLibrary, build: str, config: EngineConfig
) -> tuple[Decoder, TrainedDrafter | None]:
    def load(store: WeightStore) -> tuple[Decoder, TrainedDrafter | None]:
        kernels = native_kernels(library, config.dtype, config.deterministic, store)
        decoder = Decoder(config.weights, config.max_context, kernels, config.collective)
        return decoder, load_drafter(config, decoder)

    if not config.resources.cluster:
        return load(WeightStore())
    shard, experts = config.collective.shard, config.collective.experts
    weights = config.revision, config.format.drafter
    packed = weights, config.dtype, shard, experts and experts.shard, build
    name = f"{config.resources.cluster}-{xxhash.xxh3_64_hexdigest(repr(packed).encode())}"
    with closing(SharedWeightStore(name)) as store:
        return load(store)


def _fastest_form(
    library: NativeLibrary, whole_pass: bool, decoder: Decoder, dtype: torch.dtype
) -> CausalLM:
    return WholePass(decoder, library, dtype) if whole_pass else decoder


def transformers_engine(config: EngineConfig, checker: SelfChecker) -> ModelRunner:
    """Torch runs the model's own code, and the C code runs attention and sampling."""
    from model_engine.transformers_impl.model import TransformersModel  # This is slow to import.

    model, files = TransformersModel(config), builds()
    checker.use("forward", "transformers")
    if reason := _why_no_c(config):
        checker.fall_back(f"plain torch serves, because {reason}")
        files = {}
    libraries = {
        name: NativeLibrary(file, config.resources.threads) for name, file in files.items()
    }
    attentions: dict[str, AttentionBackend] = {
        name: NativeAttention(library, config.dtype) for name, library in libraries.items()
    }
    picks: dict[str, SampleKernel] = {name: each.gumbel_max for name, each in libraries.items()}
    model.attention = checker.choose(
        "attention", attentions, model.attention, check_attention, model.config
    )
    plain_pick, penalize = SamplingKernels()
    sampling = SamplingKernels(
        checker.choose("sampling", picks, plain_pick, check_sampling), penalize
    )
    return ModelRunner(model.config, model, model.config.allocate_pool(), sampling)


def choose_build(config: EngineConfig, checker: SelfChecker) -> str | None:
    """The file of the fastest build that passes every check, or None if no build does."""
    require_collectives(config, checker)
    parts = ["forward", *optional_parts(config), "sampling", "penalties"]
    if reason := _why_no_c(config):
        checker.fall_back(f"plain torch serves, because {reason}")
    else:
        for name, file in builds().items():
            library = NativeLibrary(file, config.resources.threads)
            kernels = native_kernels(library, config.dtype, config.deterministic)
            build_model = partial(_fastest_form, library, suits_whole_pass(config))
            checks = {
                "forward": partial(_check_model, config, kernels, build_model),
                "linear": partial(check_linear, config, kernels),
                "experts": partial(check_experts, config, kernels.experts),
                "recurrence": partial(check_recurrence, config, kernels.recurrence),
                "paging": partial(check_tiles, config, kernels.attend_to_tile),
                "sampling": partial(check_sampling, config, library.gumbel_max),
                "penalties": partial(check_penalties, config, penalize_sparsely),
            }
            if all(checker.passes(part, name, checks[part]) for part in parts):
                return file
    for part in parts:
        checker.use(part, PLAIN)
    return None


def _check_model(
    config: EngineConfig, kernels: LayerKernels, build: Callable[[Decoder, torch.dtype], CausalLM]
) -> None:
    """An adapter may be loaded at any time, so every worker checks that it could apply one."""
    check_forward(config, kernels, build)
    check_low_rank(config, kernels)


def _why_no_c(config: EngineConfig) -> str | None:
    if not builds():
        return "kvrelay was installed without its C code; reinstall it with a C compiler present"
    if config.dtype not in DTYPES:
        return f"the tuned CPU path takes bfloat16 or float32, not {config.dtype}"
    if config.model.head_dim > MAX_HEAD_DIM:
        return f"the tuned CPU path takes a head_dim of at most {MAX_HEAD_DIM}"
    state = config.model.recurrence
    sides = (state.key_dim, state.value_dim) if state else ()
    if any(side % STATE_DIM_MULTIPLE or side > MAX_HEAD_DIM for side in sides):
        sizes = f"multiples of {STATE_DIM_MULTIPLE}, up to {MAX_HEAD_DIM}"
        return f"the tuned CPU path takes states whose sides are {sizes}"
    return None
