"""A step's rows, flattened into the arrays that kernels read."""

from typing import NamedTuple

from torch import Tensor

from model_engine.block_tables import BlockTables
from model_engine.step import Row, Step
from model_engine.upload import upload_ints


class Batch(NamedTuple):
    """Int32 tensors on the engine's device, in the order of the step's rows."""

    tokens: Tensor  # [token]
    positions: Tensor  # [token]
    slots: Tensor  # [token]: where its KV goes, as block * block_size + offset
    offsets: Tensor  # [row + 1]: row r is tokens[offsets[r] : offsets[r + 1]]
    lengths: Tensor  # [row]: its context, this step's tokens included
    tables: Tensor  # [row, block]; past a row's own blocks are stale ones
    wanted: Tensor  # the tokens whose hidden states are returned, ascending
    spans: list[tuple[int, int]]  # each row's (start, stop), for the host
    num_extends: int
    shallow: bool = False

    @classmethod
    def of(cls, step: Step, tables: BlockTables, drawn: Tensor) -> "Batch":
        """`drawn` holds the draws of the step before, on the device, for rows that feed on one."""
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        wanted: list[int] = []
        fed_at: list[int] = []
        fed_from: list[int] = []
        offsets, block_size = [0], tables.block_size
        for row in step.rows:
            if row.feed is None:
                tokens += row.tokens[row.start : row.stop]
            else:
                fed_at.append(len(tokens))
                fed_from.append(row.feed)
                tokens.append(0)
            span, blocks = range(row.start, row.stop), row.blocks
            positions += span
            slots += [blocks[p // block_size] * block_size + p % block_size for p in span]
            offsets.append(len(tokens))
            wanted += range(len(tokens) - states_wanted(row), len(tokens))
        if len(tokens) != len(positions):
            raise ValueError("a row's span does not match its tokens")

        lengths = [row.stop for row in step.rows]
        arrays = tokens, positions, slots, offsets, lengths, tables.update(step.rows), wanted
        *tensors, at, source = upload_ints(drawn.device, *arrays, fed_at, fed_from)
        if fed_at:
            tensors[0][at] = drawn[source].int()
        tensors[5] = tables.gather(tensors[5], max(lengths))
        spans = [(row.start, row.stop) for row in step.rows]
        return cls._make([*tensors, spans, step.num_extends, step.shallow])


def states_wanted(row: Row) -> int:
    """How many of a row's final hidden states, counted from its end, go on to logits."""
    return row.stop - row.start if row.scored else min(len(row.choices), 1)
