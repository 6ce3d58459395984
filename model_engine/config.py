"""An engine's configuration, resolved from the settings before anything large is loaded."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from model_engine.cache_layout import CacheLayout
from model_engine.drafters.spec import DrafterSpec, load_drafter_spec
from model_engine.layers.collective import SINGLE_RANK, Collective
from model_engine.loader.checkpoint import loads_weights, locate, revision
from model_engine.loader.config import load_spec
from model_engine.loader.weights import Checkpoint, WeightLoader, random_source
from model_engine.lora.peft import adaptable_modules
from model_engine.paging.tiles import TILE_BYTES
from model_engine.quantization.kv import KV_DTYPES
from model_engine.quantization.schemes import LOAD_TIME_FORMATS, WeightFormat
from model_engine.spec import ModelSpec
from model_engine.step import RankResources
from model_engine.vision.support import image_support
from relay_protocol.errors import SettingsError
from relay_protocol.messages import KvFormat
from relay_protocol.settings import StepLimits, WorkerSettings

LAYOUT = "block,head,layer,kv,token,dim"
DEFAULT_POOL_BYTES, DEFAULT_STATE_BYTES = 512 * 2**20, 2**30
_MAX_SKEW = 4  # A rank's experts have room for this many times an even share of a full step.
_ENCODER_BYTES = 2 * 2**30  # an estimate of a vision tower's activations for its largest image

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

# This offers a value for a key, and returns the first value that any worker has offered for it.
Agree = Callable[[str, bytes], bytes]


def agree_alone(key: str, value: bytes) -> bytes:
    return value


class DrafterConfig(NamedTuple):
    spec: DrafterSpec
    checkpoint: Checkpoint | None  # if it has one of its own
    identity: str  # as in `KvFormat`

    @classmethod
    def of(cls, model: ModelSpec, settings: WorkerSettings) -> "DrafterConfig | None":
        folder, has_weights = None, loads_weights(settings)
        if settings.trained_drafter == "dflash" and settings.draft_model:
            folder = locate(settings.draft_model, has_weights)
        if (spec := load_drafter_spec(model, settings, folder)) is None:
            return None
        if folder and has_weights:
            return cls(spec, Checkpoint(folder), f"{spec.name}-{revision(folder)}")
        return cls(spec, None, spec.name)


class EngineConfig(Struct, frozen=True, kw_only=True):
    model: ModelSpec  # this rank's shard of the model
    path: Path
    load_format: str
    weights: WeightLoader
    revision: str
    resources: RankResources
    collective: Collective
    device: torch.device
    dtype: torch.dtype
    kv_dtype: torch.dtype
    deterministic: bool
    limits: StepLimits
    max_context: int
    block_size: int
    kv_blocks: int | None  # for each paged group. None lets the backend size the pool.
    state_slots: int | None
    gpu_memory_utilization: float
    enforce_eager: bool
    attention_backend: str
    agree: Agree
    spare_bytes: int = 0  # GPU memory that the pool leaves for adapters, images, pages and experts
    drafter: DrafterConfig | None = None
    has_swap: bool = False
    # The backend fills in these two, as in `KvFormat`.
    kv_scales: str = ""
    numerics: str = ""

    @classmethod
    def of(
        cls,
        path: Path,
        settings: WorkerSettings,
        resources: RankResources,
        collective: Collective = SINGLE_RANK,
        agree: Agree = agree_alone,
    ) -> "EngineConfig":
        model = load_spec(path, settings.model_impl)
        model.check_options(settings)
        gpu = resources.gpu
        device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        dtype = _auto_dtype(model, device) if settings.dtype == "auto" else _DTYPES[settings.dtype]
        if dtype == torch.float16 and model.overflows_float16:
            raise SettingsError("this model overflows in float16: use --dtype bfloat16 or float32")
        at_load = None if model.quantization else settings.quantization
        form = LOAD_TIME_FORMATS[at_load] if at_load else None
        weights = WeightLoader(model, random_source(device), dtype, device, collective.shard)
        if settings.load_format == "dummy":
            identity = f"dummy-{device.type}-{xxhash.xxh3_64_hexdigest(repr(model).encode())}"
            if model.quantization:
                form = model.quantization.formats[0]._replace(asymmetric=False)
        else:
            checkpoint, identity = Checkpoint(path), revision(path)
            weights = weights._replace(source=checkpoint.read, stored=checkpoint)
        own = model.of(collective.shard, whole_experts=collective.experts is not None)
        skew = _skew_bytes(own, settings, dtype, collective)
        return cls(
            model=own,
            path=path,
            load_format=settings.load_format,
            weights=weights._replace(quantize_to=form),
            revision=f"{identity}-{at_load}" if at_load else identity,
            resources=resources,
            collective=collective,
            device=device,
            dtype=dtype,
            kv_dtype=KV_DTYPES.get(settings.kv_cache_dtype, dtype),
            deterministic=settings.deterministic,
            limits=StepLimits.of(settings, gpu=gpu is not None),
            max_context=model.context(settings),
            block_size=settings.block_size,
            kv_blocks=settings.kv_blocks,
            state_slots=settings.state_slots,
            gpu_memory_utilization=settings.gpu_memory_utilization,
            enforce_eager=settings.enforce_eager or collective.experts is not None,
            attention_backend=settings.attention_backend,
            agree=agree,
            has_swap=settings.has_swap,
            spare_bytes=_spare_bytes(own, settings, dtype, path) + skew,
            drafter=DrafterConfig.of(model, settings),
        )

    @property
    def weight_formats(self) -> tuple[WeightFormat, ...]:
        """The formats of the quantized matrices, if there are any."""
        if self.weights.quantize_to:
            return (self.weights.quantize_to,)
        return self.model.quantization.formats if self.model.quantization else ()

    @property
    def gpu_fraction(self) -> float:
        """The part of the GPU's whole memory that this rank's process may use."""
        return self.resources.gpu_share * self.gpu_memory_utilization

    @property
    def layout(self) -> CacheLayout:
        return CacheLayout.of(self.model)

    @property
    def may_page(self) -> bool:
        return self.has_swap and self.model.impl == "native" and 0 in self.layout.windows

    @property
    def groups(self) -> int:
        """The number of paged cache groups."""
        return len(self.layout.windows)

    @property
    def block_shape(self) -> tuple[int, ...]:
        c, keys_and_values = self.model, 1 if self.model.is_latent else 2
        layer, layers = (keys_and_values, self.block_size, c.head_dim), self.layout.block_layers
        if self.drafter:  # It gets as many more layers as its own KV fills.
            size = math.prod(self.drafter.spec.kv_shape(self.weights.model, self.block_size))
            layers += -(-size * self.dtype.itemsize // (math.prod(layer) * self.kv_dtype.itemsize))
        return c.kv_heads, layers, *layer

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.layout.state_shape(self.model)

    @property
    def state_bytes(self) -> int:
        return math.prod(self.state_shape) * torch.float32.itemsize

    @property
    def block_bytes(self) -> int:
        return math.prod(self.block_shape) * self.kv_dtype.itemsize

    @property
    def format(self) -> KvFormat:
        """The KV format. Its sizes in bytes count the heads of all ranks together."""
        size = self.block_bytes // self.model.kv_heads * self.weights.model.kv_heads
        dtype = str(self.dtype).removeprefix("torch.")
        groups = self.layout.windows, self.state_bytes * self.collective.shard.ranks
        kv_dtype = next((name for name in KV_DTYPES if KV_DTYPES[name] == self.kv_dtype), "")
        numbers = (
            kv_dtype,
            self.kv_scales,
            self.numerics,
            self.drafter.identity if self.drafter else "",
        )
        return KvFormat(self.revision, dtype, self.block_size, LAYOUT, size, *groups, *numbers)

    def computed_by(self, hardware: str) -> "EngineConfig":
        """Under --deterministic, workers serve together only if they would give the same bits."""
        numerics = f"{hardware} at tensor-parallel size {self.collective.shard.ranks}"
        numerics += " with expert parallelism" if self.collective.experts else ""
        return replace(self, numerics=numerics) if self.deterministic else self

    def pool_blocks(self, budget: int = DEFAULT_POOL_BYTES) -> int:
        """`kv_blocks` for each group, or else as many as fit `budget` bytes."""
        groups = self.groups
        return groups * (self.kv_blocks or max(1, budget // (groups * self.block_bytes)))

    def state_count(self, budget: int = DEFAULT_STATE_BYTES) -> int:
        """`state_slots`, or else as many as fit `budget` bytes and a full batch can use."""
        fitting = self.limits.state_slots(budget, self.state_bytes)
        return fitting and (self.state_slots or fitting)

    def allocate_pool(self, budget: int = DEFAULT_POOL_BYTES) -> Tensor:
        shape = self.pool_blocks(budget), *self.block_shape
        return self._allocate(shape, self.kv_dtype, "KV blocks", "kv_blocks")

    def allocate_states(self, budget: int = DEFAULT_STATE_BYTES) -> Tensor:
        shape = self.state_count(budget), *self.state_shape
        return self._allocate(shape, torch.float32, "states", "state_slots")

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype, what: str, key: str) -> Tensor:
        """The memory is not initialized."""
        try:
            return torch.empty(shape, dtype=dtype, device=self.device)
        except RuntimeError as error:
            size = math.prod(shape) * dtype.itemsize / 2**30
            raise SettingsError(
                f"{shape[0]} {what} need {size:.1f} GiB, more than {self.device} has: lower {key}"
            ) from error


def _spare_bytes(model: ModelSpec, settings: WorkerSettings, dtype: torch.dtype, path: Path) -> int:
    sides = sum(map(sum, adaptable_modules(model).values())) if settings.enable_lora else 0
    spare = settings.max_loras * settings.max_lora_rank * sides * dtype.itemsize
    if settings.has_swap:  # A paged chunk has its running softmax, and two tiles at once.
        tokens = StepLimits.of(settings, gpu=True).max_prefill_tokens
        spare += tokens * model.heads * (model.head_dim + 2) * 4 + 2 * TILE_BYTES
    return spare + (0 if image_support(path, settings).refusal else _ENCODER_BYTES)


def _skew_bytes(
    model: ModelSpec, settings: WorkerSettings, dtype: torch.dtype, collective: Collective
) -> int:
    """Room for more tokens than the even share that reaches this rank's experts in a profile."""
    if collective.experts is None:
        return 0
    tokens = StepLimits.of(settings, gpu=True).max_batch_tokens // collective.shard.ranks
    widest = max(moe.top_k * 3 * (model.hidden_size + moe.expert.size) for moe in model.moes)
    return (min(_MAX_SKEW, collective.experts.shard.ranks) - 1) * tokens * widest * dtype.itemsize


def _auto_dtype(model: ModelSpec, device: torch.device) -> torch.dtype:
    dtype = _DTYPES.get(model.dtype, torch.float32)
    on_cpu = device.type == "cpu"
    if dtype == torch.bfloat16 and not on_cpu and torch.cuda.get_device_capability(device) < (8, 0):
        dtype = torch.float16
    if dtype == torch.float16 and on_cpu and model.quantization:
        return torch.bfloat16  # Its weights lose nothing by that, and it has the integer products.
    avoids_float16 = on_cpu or model.overflows_float16
    return torch.float32 if dtype == torch.float16 and avoids_float16 else dtype
