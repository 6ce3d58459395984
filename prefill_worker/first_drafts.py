"""The drafts that a prefill worker sends with a prompt, for decode's first step to verify."""

from collections.abc import Mapping

from relay_protocol.requests import Token
from relay_protocol.settings import TRAINED_DRAFTERS, WorkerSettings
from worker_runtime.scheduling.sequence import Sequence
from worker_runtime.spec_decode.lookup import FIRST_WINDOW, as_text, copy_ahead
from worker_runtime.spec_decode.proposer import LOOKUP_WIDTH, Proposer

_LOOKUPS = "ngram", "prompt-lookup"


class FirstDrafts:
    """Only a lookup or a trained drafter is cheap enough. The one that is listed first is tried."""

    def __init__(self, settings: WorkerSettings, drafters: Mapping[str, Proposer]) -> None:
        names = [name for name in settings.proposers if name in (*_LOOKUPS, *TRAINED_DRAFTERS)]
        self._looks_up = bool(names) and names[0] in _LOOKUPS
        self.drafter = drafters[name] if (name := settings.trained_drafter) else None
        self._chain_width = min(settings.num_drafts, FIRST_WINDOW)

    def looked_up(self, seq: Sequence, first: list[Token]) -> list[int]:
        if not (first and self._looks_up) or first[0].finish:
            return []
        draft = copy_ahead(as_text([*seq.tokens, first[0].id]), FIRST_WINDOW)
        return draft.tokens if draft else []

    def prepare(self, seq: Sequence, first: Token) -> int:
        """Give the sequence its first token, and room for the drafter's KV. Returns a width."""
        if self.drafter is None or first.finish or seq.pages or not self.drafter.can_draft(seq):
            return 0
        block, table = self.drafter.block_size, seq.table
        width = min(block - 1, LOOKUP_WIDTH) if block else self._chain_width
        width = min(width, seq.sampling.max_tokens - 2)
        seq.tokens.append(first.id)
        table.grow_to(seq.scheduled + (block or width + 1))
        return max(0, min(width, table.capacity - seq.scheduled - 1)) if table.is_ready else 0
