"""Loads the C code in src/, which setup.py builds once for each instruction set.

It is called through ctypes, which releases the GIL, and it links to neither Python nor torch.
"""

import ctypes
import os
import weakref
from collections.abc import Callable
from ctypes import POINTER, Structure, c_bool, c_float, c_int, c_size_t, c_uint8, c_void_p
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from model_engine.backends.cpu.sharing import RankRow
from model_engine.batch import ForwardBatch
from model_engine.layers.kernels import Gains
from model_engine.sampling.gumbel import SamplingMetadata
from model_engine.spec import Activation, SoftmaxSpec
from relay_protocol.errors import SettingsError

BUILD_VARIABLE = "KVRELAY_CPU_BUILD"  # It names the widest build that may be used.
_BUILDS = "avx512", "avx2", "portable"
DTYPES = {torch.bfloat16: "bfloat16", torch.float32: "float32"}
MAX_HEAD_DIM = 576  # Attention works on its threads' stacks. This is the size of DeepSeek's latent.
STATE_DIM_MULTIPLE = 16  # the widest vector's lanes
EPILOGUES: dict[Activation | None, int] = {None: 0, "silu": 2, "gelu_tanh": 3, "clamped_swiglu": 4}
ELEMENTS, INT8, FP8, UINT8, NIBBLES, INT16 = range(6)  # `Coding`, in element.h
_KV_CODINGS = {torch.int8: INT8, torch.float8_e4m3fn: FP8}
_OUT_OF_RANGE, _OUT_OF_MEMORY = 1, 2


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _fields(kind: type, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class CMatrix(Structure):
    _fields_ = (
        *_fields(c_void_p, "weight bias scales zeros row_scales"),
        *_fields(c_int, "inputs outputs coding group span zero has_float_scales is_rotated"),
        ("levels", c_uint8 * 16),
    )


class CBatch(Structure):
    _fields_ = (
        *_fields(c_void_p, "tokens positions slots offsets lengths tables wanted"),
        *_fields(c_int, "token_count row_count wanted_count table_width"),
    )

    @classmethod
    def of(cls, batch: ForwardBatch) -> "CBatch":
        counts = batch.tokens.numel(), len(batch.spans), batch.wanted.numel()
        return cls(*map(Tensor.data_ptr, batch[:7]), *counts, batch.tables.shape[1])


class CKv(Structure):
    _fields_ = (
        *_fields(c_void_p, "data key_scales value_scales"),
        *_fields(c_size_t, "block_stride head_stride value_offset"),
        *_fields(c_int, "blocks heads block_size dim coding"),
    )

    @classmethod
    def of(cls, kv: Tensor, scales: Tensor | None = None) -> "CKv":
        """Given the whole pool, this describes its first layer."""
        blocks, heads, *_, parts, block_size, dim = kv.shape
        coding = _KV_CODINGS.get(kv.dtype, ELEMENTS)
        arrays = [kv, None, None] if scales is None or not coding else [kv, scales, scales[-1]]
        strides = (x * kv.itemsize for x in (*kv.stride()[:2], (parts - 1) * block_size * dim))
        return cls(*map(address, arrays), *strides, blocks, heads, block_size, dim, coding)


class CRope(Structure):
    _fields_ = (
        *_fields(c_void_p, "q_norm k_norm table"),
        *_fields(c_int, "context width"),
        ("eps", c_float),
    )

    @classmethod
    def of(cls, gains: Gains, table: Tensor, eps: float) -> "CRope":
        return cls(*map(address, gains), table.data_ptr(), *table.shape, eps)


class CSoftmax(Structure):
    _fields_ = (("sinks", c_void_p), *_fields(c_float, "scale soft_cap"), ("window", c_int))

    @classmethod
    def of(cls, spec: SoftmaxSpec, sinks: Tensor | None) -> "CSoftmax":
        return cls(address(sinks), spec.scale, spec.soft_cap or 0, spec.window or 2**31 - 1)


class CKeyTile(Structure):
    _fields_ = (("running", c_void_p), *_fields(c_int, "first stop"))


class CExperts(Structure):
    _fields_ = _fields(CMatrix, "gate_up down") + _fields(c_int, "activation count")


class CRouted(Structure):
    _fields_ = (
        *_fields(c_void_p, "input chosen weights out sorted gated results"),
        *_fields(c_int, "tokens top_k"),
    )


class CRecurrence(Structure):
    _fields_ = (
        *_fields(c_void_p, "conv bias rates step_bias skips"),
        *_fields(c_int, "heads key_heads key_dim value_dim taps channels input_width is_delta"),
        ("is_stepwise", c_int),
    )


class CScan(Structure):
    _fields_ = (
        *_fields(c_void_p, "input out states segments"),
        *_fields(c_size_t, "slot_stride head_stride"),
        *_fields(c_int, "slots segment_count"),
    )


class CLowRank(Structure):
    _fields_ = _fields(c_void_p, "a b") + _fields(c_int, "rank vectors first stride")


class CAdapter(Structure):
    _fields_ = (("parts", POINTER(CLowRank)), ("starts", POINTER(c_int)))


class CUpdates(Structure):
    _fields_ = (
        ("adapters", POINTER(CAdapter)),
        *_fields(c_void_p, "slots tiles gate_up"),
        ("count", c_int),
    )


class CLayer(Structure):
    _fields_ = (
        *_fields(c_void_p, "attention_norm mlp_norm key_scales value_scales"),
        ("rope", CRope),
        ("softmax", CSoftmax),
        *_fields(CMatrix, "qkv out gate_up down"),
        *_fields(c_int, "activation qkv_site out_site gate_up_site down_site"),
    )


class CModel(Structure):
    _fields_ = (
        ("layers", POINTER(CLayer)),
        ("final_norm", c_void_p),
        ("embedding", CMatrix),
        *_fields(c_int, "layer_count hidden_size heads vocab_size"),
        ("norm_eps", c_float),
    )


class CStep(Structure):
    _fields_ = (
        ("batch", CBatch),
        ("kv", CKv),
        *_fields(c_void_p, "residual qkv normed attended gated skipped"),
        ("updates", POINTER(CUpdates)),
    )


class CDraws(Structure):
    _fields_ = (
        *_fields(c_void_p, "thread_pool logits keys temperature top_p log_min_p top_k tokens"),
        *_fields(c_int, "count vocab"),
    )


# The arguments of each function in exports.h, after the thread pool.
_SIGNATURES: dict[str, list[Any]] = {
    "linear": [POINTER(CMatrix), c_void_p, c_int, c_int, c_void_p, POINTER(CUpdates), c_int],
    "head_linear": [POINTER(CMatrix), c_void_p, c_int, c_int, c_void_p],
    "embed": [POINTER(CMatrix), c_int, c_void_p, c_int, c_void_p],
    "sigmoid": [c_void_p, c_size_t, c_void_p],
    "recurrence": [POINTER(CRecurrence), POINTER(CScan)],
    "experts": [POINTER(CExperts), POINTER(CRouted)],
    "add_norm": [*[c_void_p] * 5, c_int, c_int, c_float],
    "rope_store": [POINTER(CRope), POINTER(CKv), *[c_void_p] * 4, c_int, c_int],
    "attention": [
        POINTER(CBatch),
        POINTER(CKv),
        POINTER(CSoftmax),
        c_void_p,
        c_void_p,
        c_int,
        POINTER(CKeyTile),
    ],
    "forward": [POINTER(CModel), POINTER(CStep)],
}


def builds() -> dict[str, str]:
    """The files of the builds that this CPU can run, by instruction set, fastest first."""
    widest = os.environ.get(BUILD_VARIABLE, "").lower() or _BUILDS[0]
    if widest not in _BUILDS:
        raise SettingsError(f"{BUILD_VARIABLE} cannot be {widest!r:.80}: use {', '.join(_BUILDS)}")
    specs = {name: find_spec(f"{__package__}._{name}") for name in _BUILDS[_BUILDS.index(widest) :]}
    files = {name: spec.origin for name, spec in specs.items() if spec and spec.origin}
    if "portable" not in files:
        return {}
    portable = ctypes.CDLL(files["portable"])

    def runs(name: str) -> bool:
        return name == "portable" or bool(ctypes.CFUNCTYPE(c_bool)((f"runs_{name}", portable))())

    return {name: file for name, file in files.items() if runs(name)}


class NativeLibrary:
    """One build of the C code, with its thread pool. Only one thread at a time may call it."""

    def __init__(self, file: str, threads: int) -> None:
        self.c = ctypes.CDLL(file)
        self.panel: int = self.c.panel_width()
        self.has_fixed_point: bool = ctypes.CFUNCTYPE(c_bool)(("has_fixed_point", self.c))()
        self.c.thread_pool_open.restype = c_void_p
        self.c.thread_pool_take_core_multiple.restype = ctypes.c_double
        self.thread_pool: int = self.c.thread_pool_open(max(1, threads))
        if not self.thread_pool:
            raise MemoryError
        # The pool is not closed at exit, when a daemon thread may still be inside a step.
        weakref.finalize(self, self.c.thread_pool_close, c_void_p(self.thread_pool)).atexit = False

    def join_neighbours(self, row: RankRow) -> None:
        """From now on, run only on this rank's cores and on those that others leave idle."""
        self._row = row  # The thread pool keeps the table's address.
        table = c_void_p(row.table.ctypes.data)
        self.c.thread_pool_join_neighbours(c_void_p(self.thread_pool), table, row.own)

    def take_core_multiple(self) -> float:
        """The cores that it has run on since the last call, as a multiple of this rank's own."""
        return float(self.c.thread_pool_take_core_multiple(c_void_p(self.thread_pool)))

    def operand_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type of the activations that products read. Most CPUs cannot multiply bfloat16."""
        return dtype if self.c[f"operand_bytes_{DTYPES[dtype]}"]() == 2 else torch.float32

    def function(self, name: str, dtype: torch.dtype) -> Callable[..., None]:
        """A function of exports.h, which runs on this thread pool and raises if it fails."""
        function = self.c[f"{name}_{DTYPES[dtype]}"]
        function.argtypes = [c_void_p, *_SIGNATURES[name]]

        def call(*arguments: object) -> None:
            status = function(self.thread_pool, *arguments)
            if status == _OUT_OF_RANGE:
                raise IndexError("a token id, a position or a block of this step is out of range")
            if status == _OUT_OF_MEMORY:
                raise MemoryError

        return call

    def gumbel_max(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
        """A `SampleKernel`, for contiguous float32 logits."""
        tokens = torch.empty(len(logits), dtype=torch.int64)
        arrays = logits, *metadata.tensors, tokens
        draws = CDraws(self.thread_pool, *(array.data_ptr() for array in arrays), *logits.shape)
        self.c.gumbel_max(ctypes.byref(draws))
        return tokens
