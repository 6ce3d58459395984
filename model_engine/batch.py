"""A step's rows, flattened into the arrays that kernels read."""

from typing import NamedTuple

import torch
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
        offsets, size = [0], tables.block_size
        for row in step.rows[: step.num_extends]:
            span, blocks = range(row.start, row.stop), row.blocks
            tokens += row.tokens[row.start : row.stop]
            positions += span
            slots += [blocks[p // size] * size + p % size for p in span]
            offsets.append(len(tokens))
            wanted += range(len(tokens) - states_wanted(row), len(tokens))
        if len(tokens) != len(positions):
            raise ValueError("a row's span does not match its tokens")

        first, rows = len(tokens), step.rows[step.num_extends :]
        decodes = Decodes.of(rows, size)
        tokens += decodes.tokens
        positions += decodes.positions
        slots += decodes.slots
        offsets += range(first + 1, len(tokens) + 1)
        wanted += [at for at, row in enumerate(rows, first) if row.choices]

        lengths = [row.stop for row in step.rows]
        arrays = tokens, positions, slots, offsets, lengths, tables.update(step.rows), wanted
        *tensors, feeds = upload_ints(drawn.device, *arrays, decodes.feeds)
        if decodes.are_fed:
            feed(tensors[0][first:], feeds, drawn)
        tensors[5] = tables.gather(tensors[5], max(lengths))
        spans = [(row.start, row.stop) for row in step.rows]
        return cls._make([*tensors, spans, step.num_extends, step.shallow])


class Decodes(NamedTuple):
    """Rows of one token each, as columns."""

    tokens: list[int]  # 0 where the token is still in flight
    feeds: list[int]  # which draw of the last step that token is, or else -1
    positions: list[int]
    slots: list[int]

    @classmethod
    def of(cls, rows: list[Row], size: int) -> "Decodes":
        """`size` is that of a block."""
        return cls(
            [row.tokens[row.start] if row.feed is None else 0 for row in rows],
            [-1 if row.feed is None else row.feed for row in rows],
            [row.start for row in rows],
            [row.blocks[row.start // size] * size + row.start % size for row in rows],
        )

    @property
    def are_fed(self) -> bool:
        return max(self.feeds, default=-1) >= 0


def feed(tokens: Tensor, feeds: Tensor, drawn: Tensor) -> None:
    """Fill in the tokens that are in flight, on the device."""
    tokens.copy_(torch.where(feeds < 0, tokens, drawn[feeds]))


def states_wanted(row: Row) -> int:
    """How many of a row's final hidden states, counted from its end, go on to logits."""
    return row.stop - row.start if row.scored else min(len(row.choices), 1)
