"""The sending end of transfers: which blocks to write, and when the last write has ended."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from kv_cache.groups import STATE, groups_of
from kv_cache.hashes import blocks_for
from kv_transfer.batch_rows import BatchRows, Staged
from kv_transfer.events import (
    BlocksSent,
    SenderCommand,
    SendFinished,
    StartSend,
    TransferEvent,
    Write,
    WriteComplete,
)
from kv_transfer.manifests import manifest_error, parts_of
from relay_protocol.messages import (
    AgentClosed,
    Disconnected,
    Failed,
    Hello,
    Manifest,
    PeerLost,
    SendingStopped,
    SendMore,
    StopSending,
)


class _Run(NamedTuple):
    """Consecutive blocks of one group, which are computed and not yet posted."""

    entry: int  # the first one's index in the manifest
    sources: list[int]
    position: int | None = None  # and in the prompt, if the receiver's limit applies to the group


@dataclass(slots=True)
class _OutgoingTransfer:
    manifest: Manifest
    slot: int
    next_block: int  # the first of the prompt's blocks that has not been staged
    limit: int | None  # as in `Manifest`
    reports_progress: bool
    unsent: list[_Run] = field(default_factory=list)
    handoff: tuple[list[int], list[int]] = ([], [])  # the first tokens and the drafts, once known
    posting: bool = True  # This is False after the last chunk, a failure or a stop.
    writes: int = 0  # posted and not yet finished
    stop: StopSending | None = None


class Sender:
    """Every transfer ends in one `SendFinished`, and only when none of its writes is pending.

    Nothing cancels a posted write. So `StopSending` is answered only after the last write. If one
    broke in flight, the agent that posted it is destroyed first, and the answer is not clean.
    """

    def __init__(self, me: Hello) -> None:
        self._incarnation = me.incarnation
        self._format, self._groups = me.format, groups_of(me.format)
        self.peers: dict[str, Hello] = {}  # by agent
        self._outgoing: dict[int, _OutgoingTransfer] = {}
        self._newest_broken = 0  # the highest id with a broken write; lower ids count as broken
        self._fenced = True  # The agent has been replaced since that write.
        self.needs_fence = False
        self._events: list[TransferEvent] = []

    def handle(self, command: SenderCommand) -> list[Write]:
        """Returns the writes to post."""
        match command:
            case Staged():
                return self.writes_for(command.take())
            case StartSend():
                self.open(command)
            case SendMore(attempt, limit) if out := self._outgoing.get(attempt):
                out.limit = max(out.limit or 0, limit)
                return self._take_writes(out)
            case StopSending():
                self.stop(command)
            case Hello():
                self.add_peer(command)
            case AgentClosed():
                self.peers.pop(command.agent, None)
            case PeerLost(lost):
                self.peers = {a: peer for a, peer in self.peers.items() if peer.incarnation != lost}
            case Disconnected():
                self.peers = {} if command.is_total else self.peers
                for attempt in list(filter(command.ends, self._outgoing)):
                    self.stop(StopSending(attempt, None))
        return []

    def add_peer(self, peer: Hello) -> None:
        self.peers[peer.endpoint.agent] = peer

    def open(self, send: StartSend) -> None:
        manifest = send.manifest
        first = send.staged // self._format.block_size
        self._outgoing[manifest.attempt] = _OutgoingTransfer(
            manifest, send.slot, first, manifest.limit, send.reports_progress
        )
        peer = self.peers.get(manifest.agent)
        if fault := manifest_error(manifest, send.prompt_length, self._format, peer):
            self._fail(manifest.attempt, f"the manifest was refused: {fault}")

    def writes_for(self, rows: BatchRows) -> list[Write]:
        """The writes for the blocks that this step completed and the receiver lacks."""
        writes = []
        for row, attempt in enumerate(rows.request_ids[: rows.num_extends]):
            out = self._outgoing.get(attempt)
            if out is None or not out.posting:
                continue
            if rows.request_pool_indices[row] != out.slot:  # Its blocks would be the wrong ones.
                raise RuntimeError(f"attempt {attempt} has a row from another admission")
            out.handoff = rows.decode_input_ids[row], rows.spec_candidate_ids[row]
            out.unsent += self._advance(out, rows, row)
            writes += self._take_writes(out)
        return writes

    def record_finished(self, write: Write) -> None:
        self._outgoing[write.notice.attempt].writes -= 1
        self._finish_if_done(write.notice.attempt)

    def record_failed(self, write: Write, error: str, posted: bool) -> None:
        attempt = write.notice.attempt
        self._outgoing[attempt].writes -= 1
        if posted:
            self._newest_broken, self._fenced = max(self._newest_broken, attempt), False
        self._fail(attempt, f"a KV write failed: {error}")

    def is_wanted(self, write: Write) -> bool:
        """False if the write's receiver is lost, or has abandoned the transfer."""
        stop = self._outgoing[write.notice.attempt].stop
        return write.agent in self.peers and (stop is None or stop.receiver is None)

    def record_fenced(self, pending: Iterable[Write] = ()) -> None:
        """The agent that posted every write so far is gone. The `pending` ones broke with it."""
        self._fenced, self.needs_fence = True, False
        for write in pending:
            attempt = write.notice.attempt
            self._outgoing[attempt].writes -= 1
            self._newest_broken = max(self._newest_broken, attempt)
            self._fail(attempt, f"a KV write to {write.agent} was given up")

    def stop(self, stop: StopSending) -> None:
        if out := self._outgoing.get(stop.attempt):
            out.posting, out.unsent, out.stop = False, [], stop
            self._finish_if_done(stop.attempt)
        else:
            self._acknowledge(stop)

    def take_events(self) -> list[TransferEvent]:
        events, self._events = self._events, []
        return events

    def _take_writes(self, out: _OutgoingTransfer) -> list[Write]:
        """Post as much as the receiver has room for."""
        manifest, writes, runs, out.unsent = out.manifest, [], out.unsent, []
        for entry, sources, position in runs:
            count = len(sources)
            if position is not None and out.limit is not None and position + count > out.limit:
                count = max(0, out.limit - position)
                out.unsent.append(_Run(entry + count, sources[count:], position + count))
            if count:
                destinations = manifest.blocks[entry : entry + count]
                notice = WriteComplete(manifest.attempt, entry, count, None, *out.handoff)
                writes.append(Write(manifest.agent, sources[:count], destinations, notice))
        out.writes += len(writes)
        self._finish_if_done(manifest.attempt)
        return writes

    def _advance(self, out: _OutgoingTransfer, rows: BatchRows, row: int) -> list[_Run]:
        """Each group's blocks that this row has completed."""
        size, length = self._format.block_size, rows.prefill_lengths[row]
        computed = rows.extend_prefix_lens[row] + rows.input_lengths[row]
        out.posting = computed < length
        complete = computed // size if out.posting else blocks_for(computed, size)
        ready = []
        for part in parts_of(out.manifest, length, self._groups):
            table, start = rows.tables[part.group.name][row], max(part.start, out.next_block)
            if part.group.name == STATE:
                if not (out.posting or rows.state_prefix_cached[row]):
                    ready.append(_Run(part.offset, table))
            elif start < complete:
                position = None if part.group.reach else start
                ready.append(
                    _Run(part.offset + start - part.start, table[start:complete], position)
                )
        out.next_block = max(out.next_block, complete)
        return ready

    def _fail(self, attempt: int, error: str) -> None:
        self._outgoing[attempt].posting, self._outgoing[attempt].unsent = False, []
        self._events.append(Failed(attempt, error, "link"))
        self._finish_if_done(attempt)

    def _finish_if_done(self, attempt: int) -> None:
        out = self._outgoing[attempt]
        if out.writes:
            return
        if out.posting or out.unsent:
            if out.reports_progress:
                waiting = (run.position for run in out.unsent if run.position is not None)
                self._events.append(BlocksSent(attempt, min(waiting, default=out.next_block)))
            return
        del self._outgoing[attempt]
        self._events.append(SendFinished(attempt))
        if out.stop is not None:
            self._acknowledge(out.stop)

    def _acknowledge(self, stop: StopSending) -> None:
        if stop.receiver is None:
            return
        clean = stop.attempt > self._newest_broken
        if clean or self._fenced:
            self._events.append(
                SendingStopped(stop.attempt, self._incarnation, stop.receiver, clean)
            )
        else:
            self.needs_fence = True  # The receiver will ask again.
