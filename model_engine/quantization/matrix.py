"""The one form that every quantized matrix takes, whichever checkpoint it came from."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import torch
import torch.nn.functional as F
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from model_engine.quantization.schemes import Kind
from relay_protocol.errors import SettingsError

MIN_GROUP, ROTATION = 16, 64
_FP4 = 0, 1, 2, 3, 4, 6, 8, 12  # twice the values of E2M1, so its scales are halved
# The level of each 4-bit code. Levels are under 128, which AVX2's integer products need.
NIBBLE_LEVELS: dict[Kind, tuple[int, ...]] = {
    "int4": tuple(range(16)),
    "normal4": (0, 12, 22, 31, 39, 46, 53, 59, 64, 70, 76, 83, 90, 98, 108, 120),
    "fp4": (*(12 + x for x in _FP4), *(12 - x for x in _FP4)),
}
ZERO_LEVELS: dict[Kind, int] = {"int8": 128, "int4": 8, "normal4": 64, "fp4": 12, "fp8": 0}
_BY_ROW = "codes", "scales", "zeros", "row_scales"


class QuantizedMatrix(Struct, frozen=True, eq=False):
    """A weight is (its code's level - zero) * scale * row scale.

    An int8 code is its own level, and an FP8 code's level is the E4M3 number with those bits. The
    matrices of experts have one more dimension in front. Indexing takes rows, as a tensor's does.
    """

    kind: Kind
    codes: Tensor  # uint8 [output, column]. A byte has two 4-bit codes, with the first one low.
    scales: Tensor  # [output, group], in any float type of 16 or 32 bits
    inputs: int  # The stored columns may have padding after these.
    dtype: torch.dtype  # the served type
    zeros: Tensor | None = None  # uint8, like `scales`. Without it, `ZERO_LEVELS` has the zero.
    row_scales: Tensor | None = None  # float32 [output, 1]
    # Which input each column takes, if they are out of order. A padding column takes `inputs`.
    order: Tensor | None = None
    rotated: bool = False  # The codes are those of `rotate(weights)`.

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.inputs

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def codes_per_byte(self) -> int:
        return 2 if self.kind in NIBBLE_LEVELS else 1

    @property
    def columns(self) -> int:
        """The stored width, which is a multiple of `MIN_GROUP`."""
        return self.codes.shape[-1] * self.codes_per_byte

    @property
    def group(self) -> int:
        """The columns that share a scale. This is a multiple of `MIN_GROUP` too."""
        return self.columns // self.scales.shape[-1]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: slice | int | Tensor | tuple[slice, Tensor]) -> "QuantizedMatrix":
        return self.map(lambda tensor: tensor[index])

    def map(self, change: Callable[[Tensor], Tensor]) -> "QuantizedMatrix":
        """Apply a change of rows to each tensor that has rows. The result keeps no larger one."""
        tensors = {name: getattr(self, name) for name in _BY_ROW}
        layout = torch.contiguous_format
        changed = {
            name: change(x).clone(memory_format=layout)
            for name, x in tensors.items()
            if x is not None
        }
        return replace(self, **changed)

    def dequantize(self) -> Tensor:
        """The weights in float32."""
        if self.kind == "fp8":
            levels = self.codes.view(torch.float8_e4m3fn).float()
        elif self.kind == "int8":
            levels = self.codes.float()
        else:
            levels = _levels(self.kind, self.device)[unpack(self.codes, 4).int()]
        zeros = ZERO_LEVELS[self.kind] if self.zeros is None else self.zeros[..., None]
        scales = self.scales.float() * (1 if self.row_scales is None else self.row_scales)
        by_group = torch.unflatten(levels, -1, (-1, self.group))
        weights = ((by_group - zeros) * scales[..., None]).flatten(-2)
        if self.order is not None:
            unsorted = weights.new_empty(*self.shape[:-1], self.inputs + 1)
            weights = unsorted.index_copy_(-1, self.order, weights)
        return (rotate(weights) if self.rotated else weights)[..., : self.inputs].contiguous()

    def take_inputs(self, kept: slice) -> "QuantizedMatrix":
        """One rank's part. Where that cuts through groups, it has smaller ones."""
        start, stop, _ = kept.indices(self.inputs)
        if stop - start == self.inputs:
            return self
        if self.order is not None:
            return self._take_scattered_inputs(self.order, start, stop)
        size = math.gcd(self.group, start, stop)
        if size % MIN_GROUP:
            raise SettingsError(
                f"a rank's part of its {self.inputs} inputs is not a multiple of {MIN_GROUP},"
                " which quantized weights need. Use another tensor-parallel size"
            )
        step = size if self.group < self.columns else stop
        groups = torch.arange(start, stop, step, device=self.device) // self.group
        codes = self.codes[..., start // self.codes_per_byte : stop // self.codes_per_byte]
        return replace(self.with_groups(groups), codes=codes.clone(), inputs=stop - start)

    def with_groups(self, groups: Tensor) -> "QuantizedMatrix":
        zeros = None if self.zeros is None else self.zeros[..., groups]
        return replace(self, scales=self.scales[..., groups], zeros=zeros)

    def _take_scattered_inputs(self, order: Tensor, start: int, stop: int) -> "QuantizedMatrix":
        """Each group keeps the columns that take these inputs, padded to whole small groups."""
        is_kept = ((start <= order) & (order < stop)).view(-1, self.group)
        kept_first = (~is_kept).to(torch.uint8).argsort(dim=1, stable=True)
        kept_first += torch.arange(0, self.columns, self.group, device=self.device)[:, None]
        small = kept_first.view(-1, MIN_GROUP)
        small = small[is_kept.flatten()[small[:, 0]]]
        columns, bits = small.flatten(), 8 // self.codes_per_byte
        own = torch.where(is_kept.flatten()[columns], order[columns] - start, stop - start)
        codes = pack(unpack(self.codes, bits)[..., columns], bits)
        matrix = self.with_groups(small[:, 0] // self.group)
        return replace(matrix, codes=codes, inputs=stop - start, order=own)


Matrix = Tensor | QuantizedMatrix


def dense(matrix: Matrix) -> Tensor:
    """The weights in the served type."""
    return matrix if isinstance(matrix, Tensor) else matrix.dequantize().to(matrix.dtype)


def change_rows(matrix: Matrix, change: Callable[[Tensor], Tensor]) -> Matrix:
    return change(matrix) if isinstance(matrix, Tensor) else matrix.map(change)


def can_join(matrices: Sequence[Matrix]) -> bool:
    def storage(x: Matrix) -> object:
        if isinstance(x, Tensor):
            return None
        order = None if x.order is None else x.order.tolist()
        return x.kind, x.group, x.row_scales is None, order

    return all(storage(each) == storage(matrices[0]) for each in matrices[1:])


def join(matrices: Sequence[Matrix], how: Callable[[list[Tensor]], Tensor] = torch.cat) -> Matrix:
    """Make several matrices of one input into one. `how` joins the tensors that have their rows."""
    if not can_join(matrices):
        raise SettingsError("a layer's experts, or parts of one projection, differ in quantization")
    quantized = [each for each in matrices if isinstance(each, QuantizedMatrix)]
    if not quantized:
        return how(list(map(dense, matrices)))
    if any(each.zeros is not None for each in quantized):
        quantized = list(map(_with_zeros, quantized))
    parts = {name: [getattr(each, name) for each in quantized] for name in _BY_ROW}
    return replace(quantized[0], **{name: how(x) for name, x in parts.items() if x[0] is not None})


def _with_zeros(matrix: QuantizedMatrix) -> QuantizedMatrix:
    usual = torch.full_like(matrix.scales, ZERO_LEVELS[matrix.kind], dtype=torch.uint8)
    return replace(matrix, zeros=usual) if matrix.zeros is None else matrix


def unpack(packed: Tensor, bits: int) -> Tensor:
    """The 4-bit or 8-bit fields of any integer type, low ones first, along the last dimension."""
    whole = packed.contiguous().view(torch.uint8)
    return whole if bits == 8 else torch.stack([whole & 15, whole >> 4], -1).flatten(-2)


def pack(codes: Tensor, bits: int) -> Tensor:
    return (codes if bits == 8 else codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()


def pad_columns(x: Tensor, multiple: int) -> Tensor:
    missing = -x.shape[-1] % multiple
    return F.pad(x, (0, missing)) if missing else x


def rotate(x: Tensor) -> Tensor:
    """Multiply each run of `ROTATION` columns by a Hadamard matrix, which is its own inverse.

    Rotating both the weights and their input leaves a product as it was. It spreads the input's
    few large channels over their neighbours, and the input then loses less to 8 bits.
    """
    runs = torch.unflatten(x, -1, (-1, ROTATION)).double()  # Any CPU then gets the same sums.
    return (runs @ _hadamard(x.device)).flatten(-2).float()


@cache
def _hadamard(device: torch.device) -> Tensor:
    signs = [[(-1) ** (i & j).bit_count() for j in range(ROTATION)] for i in range(ROTATION)]
    return torch.tensor(signs, dtype=torch.float64, device=device) / math.sqrt(ROTATION)


@cache
def _levels(kind: Kind, device: torch.device) -> Tensor:
    return torch.tensor(NIBBLE_LEVELS[kind], dtype=torch.float32, device=device)
