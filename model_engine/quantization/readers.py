"""Turns the tensors of each kind of quantized checkpoint into a `QuantizedMatrix`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from model_engine.quantization.matrix import (
    MIN_GROUP,
    ZERO_LEVELS,
    QuantizedMatrix,
    pack,
    pad_columns,
    unpack,
)
from model_engine.quantization.schemes import Kind, Scheme
from relay_protocol.errors import SettingsError

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of eight outputs lies


class StoredModule(NamedTuple):
    """One matrix's tensors in a checkpoint."""

    scheme: Scheme
    find: Callable[[str], Tensor | None]  # by what follows the module's name, as ".weight" does
    shape: tuple[int, ...]  # as the config gives it
    dtype: torch.dtype

    def need(self, *suffixes: str) -> Tensor:
        """The first of these tensors that there is."""
        for suffix in suffixes:
            if (tensor := self.find(suffix)) is not None:
                return tensor
        raise SettingsError(f"it lacks {suffixes[0].lstrip('._')}")


def read_matrix(module: StoredModule) -> QuantizedMatrix:
    """Scales of activations and of KV are left unread, because the engine finds its own."""
    if (qweight := module.find(".qweight")) is not None:
        return (_awq if module.scheme.method == "awq" else _gptq)(module, qweight)
    if (blocks := module.find("_blocks")) is not None:
        return _matrix(module, "fp4", blocks.flatten(-2), module.need("_scales"))
    return _sorted_by_group(module, _by_type(module), module.find(".weight_g_idx"))


def _by_type(module: StoredModule) -> QuantizedMatrix:
    codes = module.need(".weight_packed", ".weight")
    scales = module.need(".weight_scale", ".weight_scale_inv")
    match codes.dtype:
        case torch.float8_e4m3fn:
            return _matrix(module, "fp8", codes.view(torch.uint8), scales)
        case torch.int8:
            stored = module.find(".weight_zero_point")
            zeros = None if stored is None else _unsigned(stored)
            return _matrix(module, "int8", _unsigned(codes), scales, zeros)
        case torch.int32:
            return _packed_integers(module, codes, scales)
        case torch.uint8:
            return _fp4(module, codes, scales)
    raise SettingsError(f"{codes.dtype} weights are not supported")


def _awq(module: StoredModule, qweight: Tensor) -> QuantizedMatrix:
    """Inputs come first in each tensor, and outputs are packed out of order."""

    def by_output(packed: Tensor) -> Tensor:
        return torch.unflatten(unpack(packed, 4), -1, (-1, 8))[..., _AWQ_PLACES].flatten(-2).T

    scales, zeros = module.need(".scales").T, by_output(module.need(".qzeros"))
    return _matrix(module, "int4", pack(by_output(qweight), 4), scales, zeros)


def _gptq(module: StoredModule, qweight: Tensor) -> QuantizedMatrix:
    kind = module.scheme.formats[0].kind
    bits, zeros = 4 if kind == "int4" else 8, module.need(".qzeros")
    if module.scheme.method == "gptq":  # Its writers take 1 from every field, as one subtraction.
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
    zeros = unpack(zeros, bits)[:, : module.shape[0]].T
    matrix = _matrix(module, kind, unpack(qweight.T, 8), module.need(".scales").T, zeros)
    return _sorted_by_group(module, matrix, module.find(".g_idx"))


def _packed_integers(module: StoredModule, packed: Tensor, scales: Tensor) -> QuantizedMatrix:
    """Codes are packed along the inputs, and zeros along the outputs."""
    outputs, inputs = module.shape
    bits, zeros = 8 if 4 * packed.shape[-1] >= inputs else 4, module.find(".weight_zero_point")
    if zeros is not None and zeros.dtype != torch.int32:
        zeros = (zeros + (1 << bits - 1)).to(torch.uint8)
    elif zeros is not None:
        zeros = unpack(zeros.T, bits)[:, :outputs].T
    return _matrix(module, "int8" if bits == 8 else "int4", unpack(packed, 8), scales, zeros)


def _fp4(module: StoredModule, codes: Tensor, scales: Tensor) -> QuantizedMatrix:
    """NVFP4 has a second scale for the whole matrix, and MXFP4 has none."""
    matrix = _matrix(module, "fp4", codes, scales)
    if scales.dtype != torch.float8_e4m3fn:
        return matrix
    divisor = module.find(".weight_global_scale")
    factor = module.need(".weight_scale_2") if divisor is None else 1 / divisor
    return replace(matrix, row_scales=factor.float().reshape(1, 1).repeat(len(codes), 1))


def _unsigned(signed: Tensor) -> Tensor:
    return signed.to(torch.int8).view(torch.uint8) ^ 128


def _matrix(
    module: StoredModule, kind: Kind, codes: Tensor, scales: Tensor, zeros: Tensor | None = None
) -> QuantizedMatrix:
    """Give every row its own scales, for groups of one size."""
    *rows, inputs = module.shape
    if scales.dtype in (torch.uint8, torch.float8_e8m0fnu):  # These are exponents.
        scales = scales.view(torch.float8_e8m0fnu)
    scales = scales.bfloat16() if scales.element_size() == 1 else scales
    if zeros is not None and (zeros.eq(ZERO_LEVELS[kind]).all()):
        zeros = None
    if zeros is not None and zeros.numel() != scales.numel():
        raise SettingsError("it does not have a zero point for each scale")
    matrix = QuantizedMatrix(kind, codes, scales, inputs, module.dtype)
    if (*codes.shape[:-1], matrix.columns) != module.shape:
        found = (*codes.shape[:-1], matrix.columns)
        raise SettingsError(f"it has shape {found}; the config says {module.shape}")

    def by_row(x: Tensor) -> Tensor:
        x = x.reshape(-1, 1) if x.dim() < 2 else x
        step = rows[-1] if x.shape[-2] == 1 else module.scheme.block_rows
        if x.shape[:-1] == tuple(rows):
            return x.contiguous()
        if x.shape[:-1] != (math.ceil(rows[-1] / step),):
            raise SettingsError(f"its scales' shape, {tuple(x.shape)}, does not suit its rows")
        return x.repeat_interleave(step, dim=0)[: rows[-1]]

    matrix = replace(
        matrix,
        codes=pad_columns(codes, MIN_GROUP // matrix.codes_per_byte).contiguous(),
        scales=by_row(scales / 2 if kind == "fp4" else scales),
        zeros=None if zeros is None else by_row(zeros.reshape(scales.shape)),
    )
    return _with_equal_groups(matrix, module.scheme)


def _with_equal_groups(matrix: QuantizedMatrix, scheme: Scheme) -> QuantizedMatrix:
    """If the last group is cut short, all of them are divided into smaller ones."""
    count, columns = matrix.scales.shape[-1], matrix.columns
    sizes = [each.group for each in scheme.formats if each.group]
    if count == 1:
        return matrix
    if not (size := next((x for x in sizes if math.ceil(matrix.inputs / x) == count), 0)):
        raise SettingsError(f"{count} scales for {matrix.inputs} inputs do not suit its config")
    starts = torch.arange(0, columns, math.gcd(size, columns), device=matrix.device)
    return matrix.with_groups(starts // size)


def _sorted_by_group(
    module: StoredModule, matrix: QuantizedMatrix, groups: Tensor | None
) -> QuantizedMatrix:
    """Under activation order, a group's inputs lie anywhere. `groups` has each one's group."""
    if groups is None or bool(groups.diff().ge(0).all()):
        return matrix
    in_order, order = groups.long().sort(stable=True)
    expected = torch.arange(matrix.columns, device=matrix.device) // matrix.group
    if not (module.scheme.reorders_inputs and torch.equal(in_order, expected)):
        raise SettingsError("its g_idx does not suit its config")
    bits = 8 // matrix.codes_per_byte
    return replace(matrix, codes=pack(unpack(matrix.codes, bits)[:, order], bits), order=order)
