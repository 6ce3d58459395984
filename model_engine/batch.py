"""A step's rows as the flat tensors that kernels read, and the block tables behind them."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kv_cache.hashes import blocks_for
from model_engine.list_tracker import ListDelta, ListTracker
from model_engine.step import Row, Step
from model_engine.upload import upload_ints
from model_engine.vision.inputs import ImageBatch, rotary_positions


class BlockTables:
    """The sequences' block tables, kept on the device from step to step."""

    def __init__(
        self,
        sequences: int,
        max_context: int,
        block_size: int,
        device: torch.device,
        groups: int = 1,
    ) -> None:
        self.block_size, self.groups = block_size, groups
        self.tracker = ListTracker(sequences)
        width = blocks_for(max_context, block_size)
        self.resident = torch.zeros(groups, sequences, width, dtype=torch.int32, device=device)

    def update(self, rows: list[Row]) -> list[int]:
        """Upload the blocks that these rows' tables have gained. Returns each table's index."""
        indices, deltas = self.tracker.follow([row.blocks for row in rows])
        if deltas:
            self._upload(deltas)
        return indices

    def gather(self, indices: Tensor, context: int | None = None) -> list[Tensor]:
        """Each group's [row, block], wide enough for `context`."""
        width = None if context is None else blocks_for(context, self.block_size)
        return [group[:, :width].index_select(0, indices) for group in self.resident]

    def _upload(self, deltas: list[ListDelta]) -> None:
        indices: list[int] = []
        entries: list[int] = []
        blocks: list[int] = []
        limit = self.groups * self.resident.shape[2]  # A table may have spare room past this.
        for index, start, added in deltas:
            added = added[: max(0, limit - start)]
            indices += [index] * len(added)
            entries += range(start, start + len(added))
            blocks += added
        places, groups = np.divmod(entries, self.groups)
        *at, values = upload_ints(self.resident.device, groups, indices, places, blocks)
        self.resident[tuple(at)] = values


class Segment(NamedTuple):
    """A run of tokens that takes a recurrent state from one slot to another."""

    first: int
    tokens: int
    source: int  # -1 starts from zeros.
    destination: int
    next: int = -1  # the segment that starts from this one's result, if any
    follows: int = 0  # 1 if it is another's `next`, so that a kernel must not start with it


def segments_of(rows: list[Row]) -> list[Segment]:
    """Cut the rows where they store a checkpoint, and link the pieces that must run in order."""
    segments: list[Segment] = []
    writers: dict[int, int] = {}  # by slot: the last segment to write it
    first = 0
    for row in rows:
        assert row.state is not None
        start, source = row.start, -1 if row.state.source is None else row.state.source
        for stop, slot in row.state.writes:
            if (before := writers.pop(source, None)) is not None:
                segments[before] = segments[before]._replace(next=len(segments))
            writers[slot] = len(segments)
            segments.append(Segment(first, stop - start, source, slot, -1, before is not None))
            first, start, source = first + stop - start, stop, slot
    return segments


_UPLOADED = "tokens", "positions", "offsets", "lengths", "wanted"


class ForwardBatch(NamedTuple):
    """The inputs of one forward pass: int32 tensors on the device, in the order of the rows."""

    tokens: Tensor  # [token]
    positions: Tensor  # [token]
    slots: Tensor  # [token]: the KV slot, block * block_size + offset (vLLM's slot_mapping)
    offsets: Tensor  # [row + 1]: row r is tokens[offsets[r] : offsets[r + 1]]
    lengths: Tensor  # [row]: the context length, this step's tokens included
    tables: Tensor  # [row, block]: block tables. Entries that a row cannot see are stale.
    wanted: Tensor  # the tokens whose hidden states are returned, ascending (vLLM's logits_indices)
    spans: list[tuple[int, int]]  # each row's (start, stop), for the host
    num_extends: int
    shallow: bool = False
    later_groups: tuple[tuple[Tensor, Tensor], ...] = ()  # their `slots` and `tables`
    group: int = 0  # the paged group that `slots` and `tables` belong to
    segments: Tensor | None = None  # [segment, field of `Segment`], if the rows have states
    adapters: Sequence[int] = ()  # each row's, if any row has one
    images: ImageBatch | None = None
    rotary: Tensor | None = None  # the positions that RoPE takes, if they are not `positions`
    paged: Callable[..., Tensor] | None = None  # the attention to run, if the one row is paged

    @classmethod
    def of(
        cls, step: Step, tables: BlockTables, drawn: Tensor, wants_all: bool = False
    ) -> "ForwardBatch":
        """`drawn` holds the previous step's tokens, on the device, for rows that have a `feed`."""
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[list[int]] = [[] for _ in range(tables.groups)]
        wanted: list[int] = []
        offsets, size = [0], tables.block_size
        for row in step.rows[: step.num_extends]:
            span = range(row.start, row.stop)
            tokens += row.tokens[row.start : row.stop]
            positions += span
            for group, own in enumerate(slots):
                own += [row.blocks[p // size * len(slots) + group] * size + p % size for p in span]
            offsets.append(len(tokens))
            wanted += range(len(tokens) - states_wanted(row), len(tokens))
        if len(tokens) != len(positions):
            raise ValueError("a row's span does not match its tokens")

        first, rows = len(tokens), step.rows[step.num_extends :]
        decodes = DecodeColumns.of(rows, tables)
        tokens += decodes.tokens
        positions += decodes.positions
        slots = [own + more for own, more in zip(slots, decodes.slots, strict=True)]
        offsets += range(first + 1, len(tokens) + 1)
        wanted += [at for at, row in enumerate(rows, first) if row.choices]
        if wants_all:
            wanted = list(range(len(tokens)))

        lengths = [row.stop for row in step.rows]
        segments = list(chain(*segments_of(step.rows))) if step.rows[0].state else []
        arrays = tokens, positions, offsets, lengths, wanted, tables.update(step.rows)
        uploaded = iter(upload_ints(drawn.device, *arrays, decodes.feeds, segments, *slots))
        fields = dict(zip(_UPLOADED, uploaded, strict=False))
        indices, feeds, flat_segments = next(uploaded), next(uploaded), next(uploaded)
        if decodes.are_fed:
            feed(fields["tokens"][first:], feeds, drawn)
        groups = list(zip(uploaded, tables.gather(indices, max(lengths)), strict=True))
        fields["slots"], fields["tables"] = groups[0]
        adapters, images, rotary = [row.adapter for row in step.rows], None, None
        if any(row.images for row in step.rows):
            images = ImageBatch.of(step.rows[: step.num_extends], drawn.device)
            rotary = rotary_positions(step.rows, drawn.device, images is not None)
        return cls(
            **fields,
            adapters=adapters if any(adapters) else (),
            images=images,
            rotary=rotary,
            paged=None,
            spans=[(row.start, row.stop) for row in step.rows],
            num_extends=step.num_extends,
            shallow=step.shallow,
            later_groups=tuple(groups[1:]),
            group=0,
            segments=flat_segments.view(-1, len(Segment._fields)) if segments else None,
        )

    @property
    def rotary_positions(self) -> Tensor:
        return self.positions if self.rotary is None else self.rotary

    def by_group(self) -> list["ForwardBatch"]:
        """The batch as each paged group's layers see it."""
        later = enumerate(self.later_groups, 1)
        return [self, *(self._replace(slots=s, tables=t, group=group) for group, (s, t) in later)]


class DecodeColumns(NamedTuple):
    """The inputs of a step's decode rows, as one list for each field."""

    tokens: list[int]  # 0 where the token is still in flight
    feeds: list[int]  # that token's index among the previous step's draws, or else -1
    positions: list[int]
    slots: list[list[int]]  # by group

    @classmethod
    def of(cls, rows: list[Row], tables: BlockTables) -> "DecodeColumns":
        size, groups = tables.block_size, tables.groups
        return cls(
            [row.tokens[row.start] if row.feed is None else 0 for row in rows],
            [-1 if row.feed is None else row.feed for row in rows],
            [row.start for row in rows],
            [
                [r.blocks[r.start // size * groups + group] * size + r.start % size for r in rows]
                for group in range(groups)
            ],
        )

    @property
    def are_fed(self) -> bool:
        return max(self.feeds, default=-1) >= 0


def feed(tokens: Tensor, feeds: Tensor, drawn: Tensor) -> None:
    """Fill in the tokens that the previous step drew and the host has not read yet."""
    tokens.copy_(torch.where(feeds < 0, tokens, drawn[feeds]))


def states_wanted(row: Row) -> int:
    """How many of a row's last hidden states are turned into logits."""
    return row.stop - row.start if row.scored else min(len(row.choices), 1)
