"""What the trained drafters share: their place in the KV pool, and the batches of their passes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from model_engine.batch import BlockTables, ForwardBatch
from model_engine.config import EngineConfig
from model_engine.layers.decoder import Decoder, LayerStack
from model_engine.layers.input_order import with_input_order
from model_engine.sampling.sampler import argmax
from model_engine.step import Row
from model_engine.upload import upload_ints

# A position in a sequence. An engine knows a sequence by the identity of its list of blocks.
Place = tuple[int, int]


class DrafterToken(NamedTuple):
    """One token of a drafter's pass."""

    row: Row  # any row of its sequence
    id: int
    position: int  # where its KV is stored
    end: int  # It attends to the positions before this one.


class Guess(NamedTuple):
    """The outcome of a drafter's pass.

    It may have NaNs, as a paged sequence leaves blocks that lack the drafter's KV. Even then, every
    method must give values that a scheduler and a step can take.
    """

    logits: Tensor  # float32 [row, candidate]
    candidates: Tensor | None = None  # their token ids, if they are not the whole vocabulary

    def confidences(self) -> Tensor:
        """As in `StepResult`."""
        return self.logits.softmax(1).amax(1).nan_to_num_()

    def likeliest(self) -> Tensor:
        best = argmax(self.logits)
        return best if self.candidates is None else self.candidates[best]

    def by_token(self, vocab_size: int) -> Tensor:
        """The sampler needs these logits, because its masks and its noise go by token id."""
        own = self.logits.nan_to_num(0, 0, 0)
        if self.candidates is None:
            return own
        logits = own.new_full((len(own), vocab_size), -math.inf)
        return logits.scatter_(1, self.candidates.expand_as(own), own)


class KeptStates:
    """Tensors that a later pass continues from. Each has one entry for each of the `places`."""

    def __init__(self, places: Sequence[tuple[Row, int]] = (), *tensors: Tensor) -> None:
        self._places, self._tensors = places, tensors  # The rows keep their lists' ids unique.
        self._indices: dict[Place, int] | None = None

    @property
    def indices(self) -> dict[Place, int]:
        if self._indices is None:  # Many steps are followed by no drafting.
            self._indices = {(id(row.blocks), at): i for i, (row, at) in enumerate(self._places)}
        return self._indices

    def before(self, rows: list[Row]) -> list[Tensor]:
        """Each tensor's entries for the positions at which these rows start."""
        indices = [self.indices[id(row.blocks), row.start] for row in rows]
        if indices == list(range(len(self._places))):
            return list(self._tensors)
        (uploaded,) = upload_ints(self._tensors[0].device, indices)
        return [tensor.index_select(0, uploaded) for tensor in self._tensors]


class TrainedDrafter(LayerStack, ABC):
    """A `Drafter`. Its KV lies in each block of the first cache group, after the model's layers.

    So whatever copies a block carries the drafter's state too. Its layers are divided among the
    tensor-parallel ranks, and take no adapters and no part in expert parallelism.
    """

    name: str
    block_size = 0

    def __init__(self, config: EngineConfig, served: Decoder) -> None:
        assert config.drafter is not None
        spec, kernels = config.drafter.spec, with_input_order(served.kernels)
        super().__init__(spec.model, config.max_context, kernels, config.collective)
        self.name, self._config, self._served = spec.name, config, served
        self._kv_shape = spec.kv_shape(config.weights.model, config.block_size)
        # Its KV keeps the served type even in an 8-bit pool, so no kernel reads these scales.
        self._no_scales = torch.ones(0, device=config.device)

    def attach(self, pool: Tensor, tables: BlockTables) -> None:
        self._tables = tables
        own = pool[:, :, self._served.layout.block_layers :].flatten(2).view(self._config.dtype)
        self._use_kv(torch.unflatten(own[:, :, : math.prod(self._kv_shape)], 2, self._kv_shape))

    def follow(self, rows: list[Row], hidden: Tensor, drawn: Tensor) -> None:
        """Store its KV for a step of the served model. `hidden` has all that step's tokens."""
        size, groups = self._config.block_size, self._tables.groups
        positions: list[int] = []
        slots: list[int] = []
        for row in rows:
            span = range(row.start, row.stop)
            positions += span
            slots += [row.blocks[at // size * groups] * size + at % size for at in span]
        self._store(rows, hidden, drawn, *upload_ints(hidden.device, positions, slots))
        if self.collective.shard.ranks > 1:  # A step's result must cover every rank's KV writes.
            self.collective.all_reduce(torch.zeros(1, device=hidden.device))

    @abstractmethod
    def can_draft(self, blocks: list[int], start: int) -> bool: ...

    @abstractmethod
    def guess(self, rows: list[Row], number: int) -> Guess:
        """Run the pass that `Step.drafter_pass` describes. Every rank must."""

    @abstractmethod
    def _use_kv(self, kv: Tensor) -> None:
        """`kv` is [block, served KV head], and then as `DrafterSpec.kv_shape`."""

    @abstractmethod
    def _store(
        self, rows: list[Row], hidden: Tensor, drawn: Tensor, positions: Tensor, slots: Tensor
    ) -> None: ...

    def _batch(self, tokens: list[DrafterToken]) -> ForwardBatch:
        """Each token is a decode row at its `end`, so a causal kernel can let it see ahead."""
        tables, size, count = self._tables, self._config.block_size, len(tokens)
        rows, ids, positions, ends = map(list, zip(*tokens, strict=True))
        slots = [
            row.blocks[at // size * tables.groups] * size + at % size for row, _, at, _ in tokens
        ]
        spans = [(end - 1, end) for end in ends]
        arrays = {
            "tokens": ids,
            "positions": [start for start, _ in spans],
            "rotary": positions,
            "slots": slots,
            "offsets": range(count + 1),
            "lengths": ends,
            "wanted": range(count),
        }
        indices, *uploaded = upload_ints(self._config.device, tables.update(rows), *arrays.values())
        fields: dict[str, Any] = dict(zip(arrays, uploaded, strict=True))
        own = tables.gather(indices, max(ends))[0]
        return ForwardBatch(**fields, tables=own, spans=spans, num_extends=0)

    def _normed(self, x: Tensor, gain: Tensor) -> Tensor:
        return self.kernels.add_norm(x.contiguous(), None, gain, self.spec.norm_eps)[0]
