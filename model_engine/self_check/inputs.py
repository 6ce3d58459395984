"""Made-up inputs for the checks. They are the same at every start."""

import torch
from torch import Tensor

from model_engine.batch import Batch
from model_engine.block_tables import BlockTables
from model_engine.plan import Plan
from model_engine.step import Row, Step
from relay_protocol.requests import Sampling

_GREEDY = Sampling(max_tokens=1)


class RandomInputs:
    """Tensors on the plan's device."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._generator = torch.Generator(plan.device).manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Standard normal values, in the served type unless another is given."""
        values = torch.randn(shape, generator=self._generator, device=self._plan.device)
        return values.to(dtype or self._plan.dtype)

    def gains(self, size: int) -> Tensor:
        return 1 + self.normal(size) / 4

    def integers(self, limit: int, *shape: int) -> Tensor:
        device, generator = self._plan.device, self._generator
        return torch.randint(limit, shape, generator=generator, device=device, dtype=torch.int32)

    def shuffled(self, count: int) -> list[int]:
        return torch.randperm(count, generator=self._generator, device=self._plan.device).tolist()


def row(tokens: list[int], start: int, stop: int, blocks: list[int]) -> Row:
    """A row that wants the hidden state of each of its tokens."""
    return Row(tokens, start, stop, blocks, len(tokens), _GREEDY, (0,), scored=True)


def batch_of(plan: Plan, rows: list[Row], num_extends: int) -> Batch:
    context = max(each.stop for each in rows)
    tables = BlockTables(len(rows), context, plan.block_size, plan.device)
    return Batch.of(Step(rows, num_extends), tables, torch.empty(0, device=plan.device))
