"""Copies a cached prefix from one worker to another, whatever their roles."""

from kv_cache.allocation import plan_receive
from kv_cache.group_table import NO_BLOCK
from kv_cache.manager import CacheManager
from kv_cache.table import BlockTable
from kv_transfer.batch_rows import BatchRows, Staged
from kv_transfer.events import StartSend
from kv_transfer.manifests import wants_no_state
from kv_transfer.receiver import Receiver
from relay_protocol.messages import Failed, FetchPrefix, Promoted, SendPrefix
from worker_runtime.scheduling.interface import Outbox

_NO_SLOT = -1  # A prefix is sent from the cache, and takes none of the prefill scheduler's slots.


class PrefixFetcher:
    """Both ends of a fetch. Neither waits for blocks, as a failure only costs a recompute."""

    def __init__(self, cache: CacheManager, receiver: Receiver, outbox: Outbox) -> None:
        self._cache, self._receiver, self._outbox = cache, receiver, outbox
        self.fetching: dict[int, BlockTable] = {}  # by attempt
        self.sending: dict[int, list[int]] = {}  # the ids that each attempt holds
        self._unopened: dict[int, str] = {}  # each attempt's sender

    def fetch(self, command: FetchPrefix, spare: int, now: float) -> None:
        cache, hashes = self._cache, self._cache.hashes_of([])
        hashes.blocks = command.hashes
        table = BlockTable(cache, hashes)
        plan = plan_receive(cache, hashes, self._length(table), 0, cache.is_cached)
        if table.open(plan, spare * len(table.groups)) is None:
            self._fail(command.attempt, "there is no room for the prefix")
            return
        self.fetching[command.attempt], self._unopened[command.attempt] = table, command.sender
        self.open_transfers(now)

    def open_transfers(self, now: float) -> None:
        """Send the manifest of each fetch whose new blocks the swap has finished copying out."""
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

    def send(self, command: SendPrefix) -> None:
        cache, attempt, boundary = self._cache, command.manifest.attempt, len(command.hashes)
        keys = {g: g.keys(command.hashes[g.first(boundary) :]) for g in cache.groups.all}
        if not all(cache.is_cached(key) for each in keys.values() for key in each):
            self._fail(attempt, "the prefix has been evicted")
            return
        held, tables = self.sending.setdefault(attempt, []), {}
        for group, wanted in keys.items():
            is_state = group is cache.groups.state
            held += (shared := (cache.states if is_state else cache.blocks).share(wanted))
            tables[group.name] = [
                shared if is_state else [NO_BLOCK] * group.first(boundary) + shared
            ]
        length, staged = boundary * cache.block_size, Staged()
        staged.stage(  # To the sender, this is a prompt that was entirely cached.
            BatchRows(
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
        )
        self._outbox.transfers += StartSend(command.manifest, length, _NO_SLOT), staged

    def finish_send(self, attempt: int) -> None:
        self._cache.release(self.sending.pop(attempt))

    def _length(self, table: BlockTable) -> int:
        return len(table.hashes.blocks) * self._cache.block_size

    def _fail(self, attempt: int, error: str) -> None:
        self._outbox.events.append(Failed(attempt, error, "none"))
