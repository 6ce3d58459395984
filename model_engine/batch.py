"""A step's rows, flattened into the arrays that kernels read."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from model_engine.step import Row, Step


class Batch(NamedTuple):
    """Int32 tensors on the engine's device, in the order of the step's rows."""

    tokens: Tensor  # [token]
    positions: Tensor  # [token]
    slots: Tensor  # [token]: where its KV goes, as block * block_size + offset
    offsets: Tensor  # [row + 1]: row r is tokens[offsets[r] : offsets[r + 1]]
    lengths: Tensor  # [row]: its context, this step's tokens included
    tables: Tensor  # [row, block], padded with zeros
    wanted: Tensor  # the tokens whose hidden states are returned, ascending
    spans: list[tuple[int, int]]  # each row's (start, stop), for the host
    num_extends: int
    shallow: bool = False

    @classmethod
    def of(cls, step: Step, block_size: int, drawn: Tensor) -> "Batch":
        """`drawn` holds the draws of the step before, on the device, for rows that feed on one."""
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        wanted: list[int] = []
        fed_at: list[int] = []
        fed_from: list[int] = []
        offsets = [0]
        width = -(-max(row.stop for row in step.rows) // block_size)
        tables = np.zeros((len(step.rows), width), np.int32)
        for table, row in zip(tables, step.rows, strict=True):
            if row.feed is None:
                tokens += row.tokens[row.start : row.stop]
            else:
                fed_at.append(len(tokens))
                fed_from.append(row.feed)
                tokens.append(0)
            span, blocks = range(row.start, row.stop), row.blocks
            positions += span
            slots += [blocks[p // block_size] * block_size + p % block_size for p in span]
            used = -(-row.stop // block_size)
            table[:used] = blocks[:used]
            offsets.append(len(tokens))
            wanted += range(len(tokens) - states_wanted(row), len(tokens))
        if len(tokens) != len(positions):
            raise ValueError("a row's span does not match its tokens")

        lengths = [row.stop for row in step.rows]
        arrays = tokens, positions, slots, offsets, lengths, tables.ravel(), wanted
        *tensors, at, source = upload_ints(drawn.device, *arrays, fed_at, fed_from)
        if fed_at:
            tensors[0][at] = drawn[source].int()
        tensors[5] = tensors[5].view(tables.shape)
        spans = [(row.start, row.stop) for row in step.rows]
        return cls._make([*tensors, spans, step.num_extends, step.shallow])


def states_wanted(row: Row) -> int:
    """How many of a row's final hidden states, counted from its end, go on to logits."""
    return row.stop - row.start if row.scored else min(len(row.choices), 1)


def upload(device: torch.device, array: npt.NDArray[np.generic]) -> Tensor:
    """Copy to the device without waiting for it."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def upload_ints(
    device: torch.device, *arrays: Sequence[int] | npt.NDArray[np.int32]
) -> list[Tensor]:
    """Several int32 arrays in one copy. Each starts on a 16-byte boundary, as Triton prefers."""
    starts = [0, *accumulate(-(-len(array) // 4) * 4 for array in arrays)]
    places = [slice(s, s + len(array)) for s, array in zip(starts, arrays, strict=False)]
    packed = np.zeros(starts[-1], np.int32)
    for place, array in zip(places, arrays, strict=True):
        packed[place] = array
    whole = upload(device, packed)
    return [whole[place] for place in places]
