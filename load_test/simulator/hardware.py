"""A simulated worker's speed: loaded from a real worker's profile, or estimated from specs."""

import math
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from load_test.report.files import read_versioned
from model_engine.cache_layout import CacheLayout
from model_engine.spec import ModelSpec
from relay_protocol.errors import SettingsError
from relay_protocol.settings import Settings, StepLimits, WorkerSettings
from relay_protocol.step_time import StepTime
from relay_protocol.views import Profile

_VERSION = 1
_MAX_FILE_CHARS, _MAX_GROUPS = 2**22, 1024
# The shares of a GPU that an engine can use. These are assumed, and were not measured.
_BANDWIDTH_SHARE, _PEAK_SHARE, _MEMORY_SHARE = 0.75, 0.65, 0.9
_DTYPE_BYTES = 2  # in bfloat16
_WEIGHTS_OF_8B = 6_979_321_856
_TYPICAL_ROWS = 32  # Every step is taken to read the experts that this many tokens choose.
_TYPICAL_CONTEXT = 8192


class ModelDimensions(Struct, frozen=True):
    """The defaults describe Llama 3.1 8B."""

    hidden_size: int = 4096
    vocab_size: int = 128_256
    context: int = 131_072
    # The layers' weights. With experts, a step reads only some of them, and a token uses fewer.
    weights: float = _WEIGHTS_OF_8B
    step_weights: float = _WEIGHTS_OF_8B
    token_weights: float = _WEIGHTS_OF_8B
    windows: tuple[int, ...] = (0,)  # of the paged cache groups
    # The next two are for one group: what it caches of a token, and the width of its queries.
    kv_size: int = 32 * 2 * 8 * 128
    query_size: int = 32 * 32 * 128
    state_bytes: int = 0

    @classmethod
    def of(cls, spec: ModelSpec, settings: Settings) -> "ModelDimensions":
        layout = CacheLayout.of(spec)
        width = layout.block_layers * spec.head_dim
        return cls(
            hidden_size=spec.hidden_size,
            vocab_size=spec.vocab_size,
            context=spec.context(settings.worker),
            weights=spec.layer_weights(),
            step_weights=spec.layer_weights(_TYPICAL_ROWS),
            token_weights=spec.layer_weights(1),
            windows=layout.windows,
            kv_size=width * spec.kv_heads * (1 if spec.is_latent else 2),
            query_size=width * spec.heads,
            state_bytes=4 * math.prod(layout.state_shape(spec)),
        )


class GpuSpec(Struct, frozen=True):
    """The defaults describe an H100 with a 400 Gb/s link."""

    bandwidth: float = 3000.0  # GB/s
    peak: float = 798.0  # TFLOP/s
    memory: float = 80.0  # GB
    link: float = 40.0  # GB/s


def estimate_profile(model: ModelDimensions, gpu: GpuSpec) -> Profile:
    """A step reads its weights and its sequences' KV, and does two FLOPs per weight and token."""
    bandwidth, flops = 1e9 * gpu.bandwidth * _BANDWIDTH_SHARE, 1e12 * gpu.peak * _PEAK_SHARE
    head = model.vocab_size * model.hidden_size
    kv_bytes, limits = _DTYPE_BYTES * model.kv_size, StepLimits.of(WorkerSettings(), gpu=True)
    kv_room = 1e9 * gpu.memory * _MEMORY_SHARE - _DTYPE_BYTES * (model.weights + 2 * head)
    states = limits.state_slots(int(kv_room) // 2, model.state_bytes)
    kv_room -= states * model.state_bytes
    # A window counts for the share of a typical context that it covers.
    groups = sum(min(1, (x or _TYPICAL_CONTEXT) / _TYPICAL_CONTEXT) for x in model.windows)
    if kv_room < kv_bytes:
        raise SettingsError(f"the model's weights leave no room for KV in {gpu.memory:g} GB")
    return Profile(
        device="cuda",
        step=StepTime(
            base=_DTYPE_BYTES * (model.step_weights + head) / bandwidth,
            per_row=2 * (model.token_weights + head) / flops + 2 * model.state_bytes / bandwidth,
            per_context=groups * kv_bytes / bandwidth,
            per_token=2 * model.token_weights / flops,
            per_pair=4 * groups * model.query_size / flops,
        ),
        link_bytes_per_second=1e9 * gpu.link,
        kv_bytes_per_token=kv_bytes,
        kv_tokens=int(kv_room / kv_bytes),
        max_context=model.context,
        limits=limits,
        windows=model.windows,
        state_bytes=model.state_bytes,
        states=states,
    )


class _ProfileFile(Struct):
    version: int
    workers: dict[str, Profile]  # by replica name, which begins with the role


def save_profiles(path: Path, workers: dict[str, Profile]) -> None:
    if not workers:
        raise SettingsError("no worker has run a step yet: put the cluster under load first")
    encoded = msgspec.json.encode(_ProfileFile(_VERSION, workers))
    try:
        path.write_bytes(msgspec.json.format(encoded) + b"\n")
    except OSError as error:
        raise SettingsError(f"cannot save the profile: {error}") from None


def load_profiles(path: Path) -> dict[str, Profile]:
    try:
        workers = read_versioned(path, _ProfileFile, _VERSION, _MAX_FILE_CHARS).workers
        if not workers or not all(map(_is_valid, workers.values())):
            raise ValueError("it needs a worker, and no speed or size may be negative or nothing")
    except ValueError as error:
        raise SettingsError(f"cannot use {path} as a profile: {error}") from None
    return workers


def _is_valid(p: Profile) -> bool:
    terms = structs.astuple(p.step)
    sizes = p.link_bytes_per_second, p.kv_bytes_per_token, p.kv_tokens, p.max_context
    has_slots = p.states >= 2 if p.state_bytes > 0 else p.states == p.state_bytes == 0
    if not (has_slots and 0 < len(p.windows) <= _MAX_GROUPS and min(p.windows) >= 0):
        return False
    return min(terms) >= 0 and min(sum(terms), *sizes, *structs.astuple(p.limits)) > 0
