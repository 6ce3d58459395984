"""How close a fast path must come to plain torch."""

import torch
from torch import Tensor

# A tolerance is several times the error that rounding to its type causes in one layer.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


class MismatchError(Exception):
    """A fast path gave another result than the reference."""


def require_close(what: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Each vector along the last dimension is judged alone, so one wrong head or slot shows."""
    if actual.shape != expected.shape:
        raise MismatchError(f"{what} has shape {list(actual.shape)}, not {list(expected.shape)}")
    actual, expected = actual.float(), expected.float()
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)
    if not (worst := float(errors.max())) <= tolerance:  # NaN fails too
        raise MismatchError(f"{what} has a relative error of {worst:.2g}; {tolerance:g} is allowed")
