"""Starts a GPU engine: chooses kernels, captures graphs, and gives the KV pool the memory left."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kv_cache.state_table import RowState
from model_engine.backends.gpu.device import CudaDevice, GpuMemory
from model_engine.backends.gpu.graphs import MAX_GRAPH_TOKENS, DecodeGraphs, PiecewiseGraphs
from model_engine.backends.gpu.runner import GpuRunner
from model_engine.backends.reference import kernels as plain
from model_engine.backends.reference.low_rank import TorchLowRank
from model_engine.calibration import calibrate
from model_engine.config import EngineConfig
from model_engine.drafters.base import TrainedDrafter
from model_engine.drafters.load import load_drafter
from model_engine.layers.decoder import CausalLM, Decoder
from model_engine.layers.kernels import AttentionBackend, LayerKernels
from model_engine.sampling.sampler import SamplingKernels
from model_engine.self_check import kernels as checks
from model_engine.self_check.checker import (
    PLAIN,
    MismatchError,
    SelfChecker,
    optional_parts,
    require_collectives,
)
from model_engine.self_check.forward import check_decode_replay, check_mixed_replay
from model_engine.self_check.paging import check_tiles
from model_engine.self_check.recurrence import check_recurrence
from model_engine.step import Row, Step
from relay_protocol.errors import SettingsError
from relay_protocol.requests import SamplingParams

GIB = 2**30
# Memory outside torch's allocator that is not measured. About half is the CUDA context, which
# exists before the first reading, and the rest is for NIXL, which starts after the last.
OUTSIDE_ALLOCATOR = 5 * GIB // 4
# Left unused within the allocator, for fragmentation.
SLACK = GIB // 2

_GREEDY = SamplingParams(max_tokens=1)
_WORST_CASE = SamplingParams(
    max_tokens=1, temperature=1, top_p=0.9, repetition_penalty=2, logprobs=20, prompt_logprobs=20
)
# Attention's tiles for a wider head or latent would not fit in shared memory.
MAX_HEAD_DIM, MAX_LATENT_DIM = 256, 576
_PARTS = "norm", "activation", "rope", "attention", "sampling", "penalties"
_PLAIN_SAMPLING = SamplingKernels()


def gpu_engine(config: EngineConfig, gpu: CudaDevice) -> GpuRunner:
    """A warmed-up engine: its kernels are all compiled, and its largest step has already run."""
    torch.set_num_threads(config.resources.threads)
    # The limit is a share of the whole GPU, not of what is free, so other workers do not affect it.
    allowed = max(int(gpu.capacity * config.gpu_fraction) - OUTSIDE_ALLOCATOR, 0)
    gpu.limit_memory(allowed)
    try:
        return _start(config, gpu, allowed)
    except torch.OutOfMemoryError as error:
        raise _out_of_memory(config, gpu, 0) from error


def _start(config: EngineConfig, gpu: CudaDevice, allowed: int) -> GpuRunner:
    before, checker = gpu.memory(), SelfChecker(config)
    require_collectives(config, checker)
    config, model, attention, sampling = _load_model(config, gpu, checker)
    drafter = _load_drafter(config, model) if isinstance(model, Decoder) else None

    def warm_runner(pool: Tensor, states: Tensor) -> GpuRunner:
        runner = GpuRunner(config, gpu, model, pool, sampling, states, drafter)
        if isinstance(model, Decoder):
            capture_graphs(runner, model, checker)
        runner.self_check = checker.report()
        gpu.empty_cache()  # the peak then counts the graphs and the largest step together
        _profile_run(runner)
        return runner

    # A graph holds its pool's address, so graphs are captured twice: first to measure them.
    trial = warm_runner(
        torch.zeros(
            config.groups, *config.block_shape, dtype=config.kv_dtype, device=config.device
        ),
        torch.zeros(int(config.state_bytes > 0), *config.state_shape, device=config.device),
    )
    after = gpu.memory()
    del trial
    gpu.release_graphs()
    budget = config.collective.all_reduce_min(max(_pool_budget(config, allowed, before, after), 0))
    if isinstance(attention, plain.TorchAttention) and config.kv_blocks is None:
        budget //= 2  # Torch attention's temporaries grow with the context, far past the profile's.
    for_states = config.state_count(budget // 2) * config.state_bytes
    if budget - for_states < config.pool_blocks(0) * config.block_bytes:
        raise _out_of_memory(config, gpu, max(0, budget - for_states))
    gpu.empty_cache()
    pool = config.allocate_pool(budget - for_states)
    if any(config.layout.windows):
        pool.zero_()  # A library's tile may reach behind a window, and zero times NaN is NaN.
    return warm_runner(pool, config.allocate_states(for_states))


def _load_model(
    config: EngineConfig, gpu: CudaDevice, checker: SelfChecker
) -> tuple[EngineConfig, CausalLM, AttentionBackend, SamplingKernels]:
    """This returns the config too, because calibration and transformers' code refine it."""
    if config.model.impl == "native":
        kernels, sampling = choose_kernels(config, gpu, checker)
        decoder = Decoder(config.weights, config.max_context, kernels, config.collective)
        config = calibrate(config, decoder).computed_by(gpu.name)
        return config, decoder, kernels.attention, sampling

    from model_engine.transformers_impl.model import TransformersModel  # This is slow to import.

    model, sampling = TransformersModel(config), _PLAIN_SAMPLING
    checker.use("forward", "transformers")
    if _has_triton(config, gpu, checker, ["attention", "sampling", "penalties"]):
        model.attention = _choose_attention(model.config, gpu, checker)
        sampling = _choose_sampling(checker)
    return model.config, model, model.attention, sampling


def _load_drafter(config: EngineConfig, model: Decoder) -> TrainedDrafter | None:
    """It runs without graphs, but the layers that it reads from may be in one."""
    drafter = load_drafter(config, model)
    if model.taps:
        width = config.model.hidden_size
        model.taps.use_buffers(MAX_GRAPH_TOKENS, width, config.dtype, config.device)
    return drafter


def _profile_run(runner: GpuRunner) -> None:
    """Run the step that needs the most memory, then the commonest. All their KV goes to block 0."""
    rows = runner.limits.max_batch_size
    length = min(-(-runner.limits.max_batch_tokens // rows), runner.max_context)
    # Equal tokens would all go to the same few experts.
    draw, vocabulary = random.Random(0).choices, range(runner.config.model.vocab_size)
    prompts = [draw(vocabulary, k=length) for _ in range(rows)]
    tokens, blocks = prompts[0], [0] * length * runner.config.groups
    largest = [Row(each, 0, length, blocks, length, _WORST_CASE, (0,)) for each in prompts]
    largest[0].scored, largest[0].choices = True, (0, 1)
    for row in largest:
        row.state = RowState(None, [(length, 0)])
    runner.launch(Step(largest, rows)).result()
    feed = 0 if runner.config.collective.shard.leads else None
    decode = Row(tokens, 0, 1, blocks, 1, _GREEDY, (0,), feed, state=RowState(None, [(1, 0)]))
    runner.launch(Step([decode], 0)).result()
    if runner.drafter and runner.max_context > 2:
        blocks += [0] * 2 * runner.config.groups
        runner.launch(
            Step([Row([0, 0], 1, 2, blocks, 1, _GREEDY, (0,))], 0, drafter_pass=1)
        ).result()


def _pool_budget(config: EngineConfig, allowed: int, before: GpuMemory, after: GpuMemory) -> int:
    """The bytes left for the pool, within both this worker's share and the GPU's free memory.

    `before` was read before the model was loaded, and `after` with the graphs still alive.
    """
    reachable = after.held + after.free
    # NCCL's buffers, and the driver's memory for graphs and kernels, show only as a fall in what
    # the allocator can reach. On a shared GPU that fall may be another worker's, so is ignored.
    if config.resources.gpu_share == 1:
        allowed -= max(before.held + before.free - reachable, 0)
    return (
        min(allowed, reachable - OUTSIDE_ALLOCATOR // 2) - after.peak - SLACK - config.spare_bytes
    )


def _out_of_memory(config: EngineConfig, gpu: CudaDevice, left: int) -> SettingsError:
    share = (
        f"this worker's {config.gpu_fraction:.0%} of a {gpu.capacity / GIB:.1f} GiB GPU "
        f"({gpu.memory().free / GIB:.1f} GiB of which is free)"
    )
    if blocks := left // (config.groups * config.block_bytes):
        return SettingsError(f"kv_blocks is {config.kv_blocks}, but {share} has room for {blocks}")
    remedies = []
    if config.resources.gpu_share < 1:
        remedies.append(
            "run fewer workers, as each loads its own copy of the model"
            " (--prefill 0 --decode 1, with no --max-workers, loads it once)"
        )
    else:
        remedies.append("spread it over more GPUs with --prefill-tp and --decode-tp")
    if config.model.moes and config.resources.gpu_share == 1:
        remedies.append("spread its experts with --enable-expert-parallel and --decode-dp")
    if config.gpu_memory_utilization < 1:
        remedies.append("raise --gpu-memory-utilization")
    if config.state_slots and config.state_bytes:
        remedies.append("lower --state-slots")
    if config.spare_bytes:
        remedies.append(
            f"free the {config.spare_bytes / GIB:.1f} GiB that is kept for images,"
            " adapters and paging (--language-model-only, or a lower --max-loras or"
            " --max-lora-rank)"
        )
    remedies.append("lower --max-prefill-tokens and --max-batch-size")
    return SettingsError(
        f"the model and its largest step do not fit in {share}: {', or '.join(remedies)}"
    )


def choose_kernels(
    config: EngineConfig, gpu: CudaDevice, checker: SelfChecker
) -> tuple[LayerKernels, SamplingKernels]:
    parts = [*_PARTS, *optional_parts(config)]
    kernels, sampling = plain.TORCH_KERNELS, _PLAIN_SAMPLING
    if _has_triton(config, gpu, checker, parts):
        kernels = _choose_layer_kernels(config, gpu, checker, parts)
        sampling = _choose_sampling(checker)
    report = checker.report()
    in_torch = [part for part, path in report.paths.items() if path == PLAIN]
    if config.deterministic and in_torch:
        raise SettingsError(
            f"--deterministic needs the Triton kernels for {', '.join(in_torch)}, but "
            + "; ".join(report.fallbacks)
        )
    return kernels, sampling


def _choose_layer_kernels(
    config: EngineConfig, gpu: CudaDevice, checker: SelfChecker, parts: list[str]
) -> LayerKernels:
    from model_engine.backends.gpu.attention.backends import TritonAttention
    from model_engine.backends.gpu.kernels import pointwise
    from model_engine.backends.gpu.kernels.experts import TritonExperts
    from model_engine.backends.gpu.kernels.recurrence import recurrence

    choose, deterministic = checker.choose, config.deterministic
    activate = choose(
        "activation", {"triton": pointwise.act_and_mul}, plain.act_and_mul, checks.check_activation
    )
    experts = partial(TritonExperts, deterministic=deterministic)
    # Each of these parts is a field of `LayerKernels`, with its Triton kernel and its check.
    fast: dict[str, tuple[str, Any, Any]] = {
        "experts": ("experts", experts, checks.check_experts),
        "recurrence": (
            "recurrence",
            partial(recurrence, deterministic=deterministic),
            check_recurrence,
        ),
        "norm": ("add_norm", pointwise.add_norm, checks.check_add_norm),
        "rope": ("rope_store", pointwise.rope_store, checks.check_rope_store),
    }
    if config.model.is_latent:  # Plain torch rotates a latent's few dims, and a kernel stores it.
        fast["rope"] = "store_latent", pointwise.store_latent, checks.check_store_latent
    chosen = {
        field: choose(part, {"triton": kernel}, getattr(plain.TORCH_KERNELS, field), check)
        for part, (field, kernel, check) in fast.items()
        if part in parts
    }
    kernels = plain.TORCH_KERNELS._replace(
        gated_linear=partial(plain.gated_linear, activate=activate),
        attention=_choose_attention(config, gpu, checker),
        low_rank=TorchLowRank(activate),
        **chosen,
    )
    if "paging" in parts:
        tiles = {"triton": TritonAttention(config, gpu)}
        attend = choose("paging", tiles, kernels.attend_to_tile, check_tiles)
        kernels = kernels._replace(attend_to_tile=attend)
    return _choose_products(config, gpu, checker, kernels, activate)


def _choose_products(
    config: EngineConfig,
    gpu: CudaDevice,
    checker: SelfChecker,
    kernels: LayerKernels,
    activate: plain.ActAndMul,
) -> LayerKernels:
    """`kernels` multiply by cuBLAS. This replaces the products that need another path."""
    from model_engine.backends.gpu.kernels import linear, scaled_mm

    if config.deterministic:
        fast = {"triton": linear.for_determinism(kernels)}
        return checker.choose("linear", fast, kernels, checks.check_deterministic_products)
    if config.weight_formats:
        fast = {"triton": linear.for_quantized_weights(kernels)}
        kernels = checker.choose("linear", fast, kernels, checks.check_linear)
    # This path comes last, because it leaves the matrices that do not fit to the one before.
    if scaled_mm.suits_scaled_mm(config, gpu.capability):
        in_fp8 = scaled_mm.with_scaled_mm(kernels, activate)
        if checker.passes("linear", "scaled_mm", partial(checks.check_linear, config, in_fp8)):
            return in_fp8
    return kernels


def _has_triton(
    config: EngineConfig, gpu: CudaDevice, checker: SelfChecker, parts: list[str]
) -> bool:
    """The kernels may be imported only if this is true. Otherwise torch serves these parts."""
    reason = _why_no_triton(config, gpu)
    if config.collective.all_reduce_min(int(reason is None)):
        return True
    checker.fall_back(f"plain torch serves, because {reason or 'another rank lacks Triton'}")
    for part in parts:
        checker.use(part, PLAIN)
    return False


def _choose_attention(
    config: EngineConfig, gpu: CudaDevice, checker: SelfChecker
) -> AttentionBackend:
    from model_engine.backends.gpu.attention.backends import attention_backends

    fast, slow = attention_backends(config, gpu), plain.TORCH_KERNELS.attention
    return checker.choose("attention", fast, slow, checks.check_attention, config)


def _choose_sampling(checker: SelfChecker) -> SamplingKernels:
    from model_engine.backends.gpu.kernels import gumbel, penalties

    choose, (pick, penalize) = checker.choose, _PLAIN_SAMPLING
    return SamplingKernels(
        choose("sampling", {"triton": gumbel.gumbel_max}, pick, checks.check_sampling),
        choose("penalties", {"triton": penalties.penalize}, penalize, checks.check_penalties),
    )


def capture_graphs(runner: GpuRunner, model: Decoder, checker: SelfChecker) -> None:
    """Give the runner each kind of graph that its kernels allow, and that replays correctly."""
    config, gpu, kernels = runner.config, runner.gpu, model.kernels
    # Plain torch would store the KV of a graph's padding, and would read the routing on the host.
    use_graphs = not (
        config.enforce_eager
        or (kernels.rope_store is plain.rope_store and kernels.store_latent is plain.store_latent)
        or (config.model.moes and kernels.experts is plain.TorchExperts)
    )
    reads_on_host = config.model.recurrence and kernels.recurrence is plain.TORCH_KERNELS.recurrence

    def replays(part: str, path: str, check: Callable[[], None]) -> bool:
        return checker.passes(part, path, _fatal_on_error(part)(check))

    checker.use("mixed steps", "eager")
    if use_graphs:
        with _fatal_on_error("mixed steps"):
            piecewise = PiecewiseGraphs(runner, gpu, model)
        check = partial(check_mixed_replay, runner, piecewise.run)
        runner.piecewise = piecewise if replays("mixed steps", "piecewise graphs", check) else None

    checker.use("decode steps", "piecewise graphs" if runner.piecewise else "eager")
    if use_graphs and kernels.attention.capturable and not reads_on_host:
        with _fatal_on_error("decode steps"):
            graphs = DecodeGraphs(runner, gpu)
        check = partial(check_decode_replay, runner, graphs.run)
        runner.graphs = graphs if replays("decode steps", "full graphs", check) else None


@contextmanager
def _fatal_on_error(part: str) -> Iterator[None]:
    """Stop the worker on an error: it leaves CUDA's state unknown, and ranks in a collective."""
    try:
        yield
    except (MismatchError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise SettingsError(
            f"the CUDA graphs for {part} failed ({error!r}). --enforce-eager serves without graphs"
        ) from error


def _why_no_triton(config: EngineConfig, gpu: CudaDevice) -> str | None:
    if gpu.capability < (8, 0):
        return "the Triton kernels need a GPU of compute capability 8.0 (Ampere) or later"
    limit = MAX_LATENT_DIM if config.model.is_latent else MAX_HEAD_DIM
    if config.model.head_dim > limit:
        return f"the Triton kernels take a head_dim of at most {limit}"
    try:
        gpu.start_triton()
    except Exception as error:  # what Triton raises depends on which part is missing
        return f"Triton, which needs a C compiler and Python's headers, did not start: {error!r}"
    return None
