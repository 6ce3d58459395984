"""What a shell lends a worker's core, for work that takes a thread, a tokenizer or a device."""

from collections.abc import Callable
from typing import NamedTuple

from kv_cache.swap import Swap
from steering.guide import Guide
from steering.lexicon import Lexicon
from worker_runtime.drafts.proposer import Proposer

Guides = dict[int, Guide]  # by choice
Later = Callable[[Callable[[], None]], None]


def at_once(work: Callable[[], None]) -> None:
    work()


class Aids(NamedTuple):
    lexicon: Lexicon | None = None
    later: Later = at_once  # it must wake the step loop when the work is done
    drafters: dict[str, Proposer] = {}  # noqa: RUF012
    swap: Swap | None = None
