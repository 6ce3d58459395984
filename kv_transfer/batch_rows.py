"""A step's batch as a transfer reads it, and the slot that carries it between threads."""

import threading

from msgspec import Struct


class BatchRows(Struct, frozen=True, kw_only=True):
    """Parallel lists, one entry for each row, extend rows first."""

    request_ids: list[int]  # attempt ids
    request_pool_indices: list[int]  # the prefill scheduler's slots
    input_lengths: list[int]  # tokens fed this step
    prefill_lengths: list[int]  # whole prompts
    extend_prefix_lens: list[int]  # tokens cached ahead of the chunk
    decode_input_ids: list[list[int]]  # each choice's first token; empty before the last chunk
    spec_candidate_ids: list[list[int]]  # drafts; empty for none
    num_extends: int
    # A block table a row, for each cache group. A state's table is its one slot.
    tables: dict[str, list[list[int]]]
    state_prefix_cached: list[bool]  # The receiver needs no state: it has the prompt's checkpoint.


class Staged:
    """One step's slot. The forward thread stages, and the data plane takes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rows: BatchRows | None = None

    def stage(self, rows: BatchRows) -> None:
        with self._lock:
            if self._rows is not None:
                raise RuntimeError("rows are already staged here")
            self._rows = rows

    def take(self) -> BatchRows:
        with self._lock:
            rows, self._rows = self._rows, None
        if rows is None:
            raise RuntimeError("no rows are staged here")
        return rows

    def is_pending(self) -> bool:
        with self._lock:
            return self._rows is not None
