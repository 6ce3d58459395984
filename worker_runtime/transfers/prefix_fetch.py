"""Copies a cached prefix from one worker to another, whatever their roles."""

from itertools import islice

from kv_cache.allocation import plan_receive
from kv_cache.group_table import NO_BLOCK
from kv_cache.groups import CacheGroup
from kv_cache.manager import CacheManager
from kv_cache.table import BlockTable
from kv_transfer.batch_rows import BatchRows, Staged
from kv_transfer.events import StartSend
from kv_transfer.manifests import wants_no_state
from kv_transfer.receiver import Receiver
from relay_protocol.messages import Failed, FetchPrefix, Keep, Promoted, SendPrefix, StopSending
from worker_runtime.scheduling.interface import Outbox

_NO_SLOT = -1  # A prefix is sent from the cache, and takes none of the prefill scheduler's slots.


class PrefixFetcher:
    """Both ends of a fetch. Neither waits for blocks, as a failure only costs a recompute."""

    def __init__(self, cache: CacheManager, receiver: Receiver, outbox: Outbox) -> None:
        self._cache, self._receiver, self._outbox = cache, receiver, outbox
        self.fetching: dict[int, BlockTable] = {}  # by attempt
        self.sending: dict[int, list[int]] = {}  # the ids that each attempt holds
        self._unopened: dict[int, str] = {}  # each attempt's sender
        self._unstaged: dict[int, BatchRows] = {}  # Some of their blocks are being restored.

    def fetch(self, command: FetchPrefix, spare: int, now: float) -> None:
        cache, hashes = self._cache, self._cache.hashes_of([])
        hashes.blocks = command.hashes
        table = BlockTable(cache, hashes)
        table.keep = Keep(command.keep.prompt, command.keep.prompt)  # It has no tokens to tell by.
        plan = plan_receive(cache, hashes, self._length(table), 0, cache.is_cached)
        if table.open(plan, spare * len(table.groups)) is None:
            self._fail(command.attempt, "there is no room for the prefix")
            return
        self.fetching[command.attempt], self._unopened[command.attempt] = table, command.sender
        self.resume(now)

    def resume(self, now: float) -> None:
        """Go on with each fetch and each send whose blocks the swap has finished copying."""
        for attempt in list(self._unstaged):
            self._stage_if_ready(attempt)
        for attempt, sender in list(self._unopened.items()):
            if (table := self.fetching[attempt]).is_ready:
                del self._unopened[attempt]
                length = self._length(table)
                manifest = self._receiver.open(attempt, sender, length, table.missing(length))
                self._receiver.start_timer(attempt, now)
                self._outbox.events += [manifest] if manifest.blocks else []
                self.finish_if_complete(attempt)

    def finish_if_complete(self, attempt: int) -> None:
        if (table := self.fetching.get(attempt)) and self._receiver.is_complete(attempt):
            table.publish(self._length(table))
            self._outbox.events.append(Promoted(attempt))
            self.close(attempt)

    def close(self, attempt: int) -> None:
        if table := self.fetching.pop(attempt, None):
            self._unopened.pop(attempt, None)
            self._receiver.close(attempt)
            self._cache.release(table.detach())

    def send(self, command: SendPrefix, spare: int) -> None:
        """The transfer opens at once, so that it can be stopped while the swap restores blocks."""
        cache, attempt, boundary = self._cache, command.manifest.attempt, len(command.hashes)
        keys = {g: g.keys(command.hashes[g.first(boundary) :]) for g in cache.groups.all}
        if (held := self._hold(keys, spare)) is None:
            self._fail(attempt, "the prefix has been evicted, or there is no room to restore it")
            return
        self.sending[attempt], blocks, tables = held, iter(held), {}
        for group, wanted in keys.items():
            before = 0 if group is cache.groups.state else group.first(boundary)
            tables[group.name] = [[NO_BLOCK] * before + list(islice(blocks, len(wanted)))]
        length = boundary * cache.block_size
        self._outbox.transfers.append(StartSend(command.manifest, length, _NO_SLOT))
        self._unstaged[attempt] = BatchRows(  # To the sender, this is an entirely cached prompt.
            request_ids=[attempt],
            request_pool_indices=[_NO_SLOT],
            input_lengths=[0],
            prefill_lengths=[length],
            extend_prefix_lens=[length],
            decode_input_ids=[[]],
            spec_candidate_ids=[[]],
            num_extends=1,
            tables=tables,
            state_prefix_cached=[wants_no_state(command.manifest, cache.groups)],
        )
        self._stage_if_ready(attempt)

    def finish_send(self, attempt: int) -> None:
        self._unstaged.pop(attempt, None)
        self._cache.release(self.sending.pop(attempt))

    def demote(self, hashes: list[int]) -> None:
        if self._cache.groups.is_plain:
            self._cache.blocks.demote_prefix(hashes)

    def _hold(self, keys: dict[CacheGroup, list[int]], spare: int) -> list[int] | None:
        """Hold each key's block or state, or nothing. A restore must leave `spare` blocks free."""
        cache = self._cache
        state_keys = keys[cache.groups.state] if cache.groups.state else []
        block_keys = [key for group in cache.groups.paged for key in keys[group]]
        if all(map(cache.is_cached, block_keys + state_keys)):
            return cache.blocks.share(block_keys) + cache.states.share(state_keys)
        is_available = all(map(cache.is_available, block_keys + state_keys))
        if not (is_available and cache.states.can_take(0, state_keys)):
            return None
        blocks = cache.blocks.take(0, block_keys, spare * len(cache.groups.paged))
        return None if blocks is None else blocks + (cache.states.take(0, state_keys) or [])

    def _stage_if_ready(self, attempt: int) -> None:
        cache = self._cache
        unpublished = [each for each in self.sending[attempt] if not cache.is_published(each)]
        if any(each in cache.copying for each in unpublished):
            return
        rows = self._unstaged.pop(attempt)
        if unpublished:
            self._fail(attempt, "the prefix came back damaged from the swap")
            self._outbox.transfers.append(StopSending(attempt, None))
        else:
            self._outbox.transfers.append(staged := Staged())
            staged.stage(rows)

    def _length(self, table: BlockTable) -> int:
        return len(table.hashes.blocks) * self._cache.block_size

    def _fail(self, attempt: int, error: str) -> None:
        self._outbox.events.append(Failed(attempt, error, "none"))
