"""Copies from the host to the device that do not wait for it."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor


def upload(device: torch.device, array: npt.NDArray[np.generic]) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def upload_ints(
    device: torch.device, *arrays: Sequence[int] | npt.NDArray[np.int64]
) -> list[Tensor]:
    """Several int32 arrays in one copy. Each starts on a 16-byte boundary, as Triton prefers."""
    starts = [0, *accumulate(-(-len(array) // 4) * 4 for array in arrays)]
    places = [slice(s, s + len(array)) for s, array in zip(starts, arrays, strict=False)]
    packed = np.zeros(starts[-1], np.int32)
    for place, array in zip(places, arrays, strict=True):
        packed[place] = array
    whole = upload(device, packed)
    return [whole[place] for place in places]
