"""Runs the checks on fixed synthetic inputs, and records which implementation each part uses."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

import torch
from msgspec import structs
from torch import Tensor

from kv_cache.state_table import RowState
from model_engine.batch import BlockTables, ForwardBatch
from model_engine.config import EngineConfig
from model_engine.layers.collective import Collective
from model_engine.quantization.kv import encode, is_quantized
from model_engine.quantization.matrix import ZERO_LEVELS, Matrix
from model_engine.quantization.quantize import quantize
from model_engine.quantization.schemes import NVFP4, WeightFormat
from model_engine.spec import MlpSpec
from model_engine.step import Row, Step
from relay_protocol.errors import SettingsError
from relay_protocol.requests import SamplingParams
from relay_protocol.views import SelfCheck

log = logging.getLogger(__name__)

# A tolerance is several times the error that rounding to its type causes in one layer.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
# Where two sums round to different sides, 8-bit KV differs by a whole step.
_KV_TOLERANCES = {torch.int8: 5e-2, torch.float8_e4m3fn: 1e-1}
_KV_SCALE = 1 / 32
_GREEDY = SamplingParams(max_tokens=1)
T = TypeVar("T")
PLAIN = "torch"  # the name of the reference path
# A large model's MLP is cut short, because its weights take seconds to fill. It shrinks by a
# multiple of the step, so that its last tile keeps its real width.
_MAX_WEIGHTS, _MLP_STEP = 2**24, 256


def shortened(mlp: MlpSpec, hidden_size: int, copies: int = 1) -> MlpSpec:
    excess = max(0, mlp.size - _MAX_WEIGHTS // (hidden_size * copies))
    return structs.replace(mlp, size=mlp.size - excess // _MLP_STEP * _MLP_STEP)


def kv_tolerance(config: EngineConfig) -> float:
    """For stored KV, and for what is computed from KV that each side has stored itself."""
    return _KV_TOLERANCES.get(config.kv_dtype, TOLERANCES[config.dtype])


def optional_parts(config: EngineConfig) -> list[str]:
    """The parts of an engine that only some models have."""
    model, quantized = config.model, config.weight_formats
    has = {"linear": quantized, "experts": model.moes, "recurrence": model.recurrence}
    return [part for part, spec in has.items() if spec] + ["paging"] * config.may_page


class RandomInputs:
    """Makes seeded random tensors on the engine's device."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._generator = torch.Generator(config.device).manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Standard normal values, in the served type unless another is given."""
        values = torch.randn(shape, generator=self._generator, device=self._config.device)
        return values.to(dtype or self._config.dtype)

    def kv(self, *shape: int) -> Tensor:
        """Values of the pool's type. In an 8-bit one, they suit `kv_scales`."""
        scale = torch.tensor(_KV_SCALE, device=self._config.device)
        return encode(self.normal(*shape), scale, self._config.kv_dtype)

    def kv_scales(self) -> Tensor:
        heads, _, parts, _, dim = self._config.block_shape
        return _KV_SCALE * self.normal(parts, heads, dim, dtype=torch.float32).div(4).exp()

    def matrix(self, form: WeightFormat | None, *shape: int) -> Matrix:
        """Its rows are overlapping windows on one random vector, which is quick to make."""
        *rows, width = shape
        values = self.normal(math.prod(rows) + width - 1) * (2 / width**0.5)
        weights = torch.unflatten(values.unfold(0, width, 1), 0, rows).contiguous()
        if form is None:
            return weights
        matrix = quantize(weights, form._replace(asymmetric=False))
        if form.asymmetric:
            zeros = ZERO_LEVELS[form.kind] - 2 + self.integers(5, *matrix.scales.shape)
            matrix = structs.replace(matrix, zeros=zeros.to(torch.uint8))
        if form == NVFP4:
            matrix = structs.replace(matrix, row_scales=self.gains(math.prod(rows)).view(*rows, 1))
        return matrix

    def gains(self, size: int) -> Tensor:
        return 1 + self.normal(size, dtype=torch.float32) / 4

    def integers(self, limit: int, *shape: int) -> Tensor:
        device, generator = self._config.device, self._generator
        return torch.randint(limit, shape, generator=generator, device=device, dtype=torch.int32)

    def shuffled(self, count: int) -> list[int]:
        return torch.randperm(count, generator=self._generator, device=self._config.device).tolist()


def row(tokens: list[int], start: int, stop: int, blocks: list[int]) -> Row:
    """A row that wants the hidden state of each of its tokens. Any state is in the first slot."""
    state = RowState(0 if start else None, [(stop, 0)])
    return Row(tokens, start, stop, blocks, len(tokens), _GREEDY, (0,), scored=True, state=state)


def batch_of(
    config: EngineConfig, rows: list[Row], num_extends: int, groups: int = 1
) -> ForwardBatch:
    context = max(each.stop for each in rows)
    tables = BlockTables(len(rows), context, config.block_size, config.device, groups)
    return ForwardBatch.of(Step(rows, num_extends), tables, torch.empty(0, device=config.device))


def widened(pool: Tensor) -> Tensor:
    """A copy of the pool for the reference, which is float32 unless the pool is an 8-bit one."""
    return pool.clone() if is_quantized(pool) else pool.to(torch.float32, copy=True)


class MismatchError(Exception):
    """A fast path gave another result than the reference."""


def require_close(what: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Compare each vector of the last dimension alone, so that one wrong head or slot shows."""
    if actual.shape != expected.shape:
        raise MismatchError(f"{what} has shape {list(actual.shape)}, not {list(expected.shape)}")
    actual, expected = actual.float(), expected.float()
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)
    if not (worst := float(errors.max())) <= tolerance:  # NaN fails too
        raise MismatchError(f"{what} has a relative error of {worst:.2g}; {tolerance:g} is allowed")


class SelfChecker:
    """Picks a path (an implementation) for each part of an engine, such as attention.

    All ranks of a worker must make the same calls. A path that fails on one fails on all.
    """

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._paths: dict[str, str] = {}
        self._fallbacks: list[str] = []
        self._failed: set[tuple[str, str]] = set()
        self._seconds = 0.0

    def report(self) -> SelfCheck:
        return SelfCheck(dict(self._paths), list(self._fallbacks), self._seconds)

    def choose(
        self,
        part: str,
        fast: Mapping[str, T],
        plain: T,
        check: Callable[[EngineConfig, T], None],
        config: EngineConfig | None = None,
    ) -> T:
        """The first of the `fast` implementations to pass `check`, or else the `plain` one.

        `check` gets `config`, which by default is the engine's.
        """
        for path, candidate in fast.items():
            if self.passes(part, path, partial(check, config or self._config, candidate)):
                return candidate
        self.use(part, PLAIN)
        return plain

    def passes(self, part: str, path: str, check: Callable[[], None]) -> bool:
        """Use this path for the part if `check` passes. A path that has failed is not retried."""
        if (part, path) in self._failed:
            return False
        fault = self._run(check)
        if fault and not self._is_device_alive():
            raise SettingsError(f"{_failure(part, path, fault)}, and left the device unusable")
        if self._config.collective.all_reduce_min(int(fault is None)):
            self.use(part, path)
            return True
        if fault and not self._config.collective.shard.leads:
            log.warning("On this rank, %s", _failure(part, path, fault))
        self._failed.add((part, path))
        self.fall_back(_failure(part, path, fault or "it was wrong on another rank"))
        return False

    def require(self, part: str, path: str, check: Callable[[], None]) -> None:
        """Check a part that has no other path. The worker does not start if it fails."""
        if fault := self._run(check):
            raise SettingsError(_failure(part, path, fault))
        self.use(part, path)

    def use(self, part: str, path: str) -> None:
        self._paths[part] = path

    def fall_back(self, reason: str) -> None:
        self._fallbacks.append(reason)
        if self._config.collective.shard.leads:
            log.warning("Falling back to a slower path: %s", reason)

    def _run(self, check: Callable[[], None]) -> str | None:
        """Run a check, and return what went wrong, or None if it passed."""
        began = time.monotonic()
        try:
            check()
        except (SettingsError, torch.OutOfMemoryError):
            raise
        except MismatchError as error:
            return str(error)
        except Exception as error:  # Compilers, drivers and libraries each raise their own kinds.
            first_line = str(error).strip().partition("\n")[0]
            return f"it raised {type(error).__name__}: {first_line}"
        finally:
            self._seconds += time.monotonic() - began
        return None

    def _is_device_alive(self) -> bool:
        """After some errors, such as an illegal address, CUDA fails every later call."""
        try:
            return bool(torch.ones(1, device=self._config.device))
        except RuntimeError:
            return False


def _failure(part: str, path: str, fault: str) -> str:
    return f"{part} ({path}) failed the self-check: {fault}"


def require_collectives(config: EngineConfig, checker: SelfChecker) -> None:
    """Check the collectives. Call this first, because other checks agree by an all-reduce."""
    path = "nccl" if config.device.type == "cuda" else "gloo"
    if config.collective.shard.ranks > 1:
        checker.require("collectives", path, partial(_check_collectives, config))
    if experts := config.collective.experts:
        checker.require("all-to-all", path, partial(_check_all_to_all, config, experts))


def _check_all_to_all(config: EngineConfig, group: Collective) -> None:
    """Each rank sends rank r a run of r rows, so the sizes differ and some are 0."""
    rank, ranks = group.shard
    rows = RandomInputs(config).normal(ranks, ranks, config.model.hidden_size)
    sent = torch.cat([rows[rank, :receiver] for receiver in range(ranks)])
    arrived = group.all_to_all(sent, list(range(ranks)), [rank] * ranks)
    if not torch.equal(arrived, rows[:, :rank].flatten(0, 1)):
        raise MismatchError("an all-to-all delivered other rows than were sent")


def _check_collectives(config: EngineConfig) -> None:
    (rank, ranks), inputs = config.collective.shard, RandomInputs(config)
    for tokens in (1, 512):  # NCCL picks its protocol by the size.
        parts = inputs.normal(ranks, tokens, config.model.hidden_size)
        total = config.collective.all_reduce(parts[rank].clone())
        gathered = config.collective.all_gather(parts[rank])
        require_close("an all-reduce", total, parts.float().sum(0), TOLERANCES[config.dtype])
        require_close("an all-gather", gathered, torch.cat(parts.unbind(), dim=1), 0)
