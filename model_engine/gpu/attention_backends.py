"""The attention backends that a GPU can run."""

from torch import Tensor

from model_engine.attention import AttentionBackend
from model_engine.batch import Batch
from model_engine.gpu.attention import attention
from model_engine.gpu.card import Card
from model_engine.plan import Plan
from model_engine.step import padded_rows


class TritonAttention:
    capturable = True

    def __init__(self, plan: Plan, card: Card) -> None:
        self._max_rows = padded_rows(plan.limits.max_batch_size)
        self._processors = card.processors

    def __call__(self, q: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        return attention(q, kv, batch, self._max_rows, self._processors)


def attention_backends(plan: Plan, card: Card) -> dict[str, AttentionBackend]:
    """The backends to try, by name, in order. The first that passes the self-check serves."""
    return {"triton": TritonAttention(plan, card)}
