"""The sending end of transfers: which blocks to write, and when no write is left."""

from dataclasses import dataclass

from kv_cache.hashes import blocks_for
from kv_cache.table import FULL_ATTENTION
from kv_transfer.batch_rows import BatchRows, Staged
from kv_transfer.writes import Landed, PlaneNews, Released, Send, Write
from relay_protocol.messages import Failed, Hello, Manifest, PeerLost, Stop, Stopped


@dataclass(slots=True)
class _Outgoing:
    manifest: Manifest
    next_block: int  # of the prompt
    posting: bool = True  # False after the last chunk, a failure or a stop
    writes: int = 0  # posted and not yet finished
    stop: Stop | None = None


class Sender:
    """Every transfer ends in one `Released`, and only when none of its writes is pending.

    Nothing cancels a posted write. So a `Stop` is answered only when every write has finished,
    and never if one broke in flight: its bytes may still be in some buffer on the way.
    """

    def __init__(self, me: Hello) -> None:
        self._incarnation = me.incarnation
        self._format = me.format
        self._peers: dict[str, Hello] = {}
        self._outgoing: dict[int, _Outgoing] = {}
        self._unprovable: dict[int, str] = {}  # job -> receiver
        self._news: list[PlaneNews] = []

    def obey(self, order: Hello | PeerLost | Send | Staged | Stop) -> list[Write]:
        """The writes to post for an order."""
        match order:
            case Staged():
                return self.feed(order.take())
            case Send():
                self.open(order)
            case Stop():
                self.stop(order)
            case Hello():
                self.meet(order)
            case PeerLost():
                self.forget(order.incarnation)
        return []

    def meet(self, peer: Hello) -> None:
        self._peers[peer.incarnation] = peer

    def forget(self, incarnation: str) -> None:
        self._unprovable = {job: to for job, to in self._unprovable.items() if to != incarnation}
        self._peers.pop(incarnation, None)

    def open(self, send: Send) -> None:
        manifest = send.manifest
        self._outgoing[manifest.job] = _Outgoing(
            manifest, manifest.prefix // self._format.block_size
        )
        if fault := self._fault_in(send):
            self._fail(manifest.job, f"the manifest was refused: {fault}")

    def feed(self, rows: BatchRows) -> list[Write]:
        """The writes for the blocks that this step completed and the receiver lacks."""
        size = self._format.block_size
        writes = []
        for row, job in enumerate(rows.request_ids[: rows.num_extends]):
            out = self._outgoing.get(job)
            if out is None or not out.posting:
                continue
            computed = rows.extend_prefix_lens[row] + rows.input_lengths[row]
            out.posting = computed < rows.prefill_lengths[row]
            complete = computed // size if out.posting else blocks_for(computed, size)
            if sources := rows.tables[FULL_ATTENTION][row][out.next_block : complete]:
                first = out.next_block - out.manifest.prefix // size
                destinations = out.manifest.blocks[first : first + len(sources)]
                notice = Landed(job, first, len(sources))
                writes.append(Write(out.manifest.agent, sources, destinations, notice))
                out.next_block = complete
                out.writes += 1
            self._settle(job)
        return writes

    def finished(self, write: Write) -> None:
        self._outgoing[write.notice.job].writes -= 1
        self._settle(write.notice.job)

    def failed(self, write: Write, error: str, posted: bool) -> None:
        job = write.notice.job
        out = self._outgoing[job]
        out.writes -= 1
        if posted and out.manifest.incarnation in self._peers:
            self._unprovable[job] = out.manifest.incarnation
        self._fail(job, f"a KV write failed: {error}")

    def stop(self, stop: Stop) -> None:
        if out := self._outgoing.get(stop.job):
            out.posting, out.stop = False, stop
            self._settle(stop.job)
        else:
            self._acknowledge(stop)

    def take_news(self) -> list[PlaneNews]:
        news, self._news = self._news, []
        return news

    def _fail(self, job: int, error: str) -> None:
        self._outgoing[job].posting = False
        self._news.append(Failed(job, error))
        self._settle(job)

    def _settle(self, job: int) -> None:
        out = self._outgoing[job]
        if out.posting or out.writes:
            return
        del self._outgoing[job]
        self._news.append(Released(job))
        if out.stop is not None:
            self._acknowledge(out.stop)

    def _acknowledge(self, stop: Stop) -> None:
        if stop.job not in self._unprovable and stop.receiver in self._peers:
            self._news.append(Stopped(stop.job, self._incarnation, stop.receiver))

    def _fault_in(self, send: Send) -> str | None:
        manifest, size = send.manifest, self._format.block_size
        peer = self._peers.get(manifest.incarnation)
        if peer is None or peer.endpoint.agent != manifest.agent:
            return f"agent {manifest.agent} is not a known peer"
        if mismatch := self._format.mismatch(peer.format):
            return mismatch
        if manifest.prefix % size or not 0 <= manifest.prefix <= send.prompt_length:
            return f"prefix {manifest.prefix} is not a block boundary of the prompt"
        needed = blocks_for(send.prompt_length, size) - manifest.prefix // size
        if not needed == len(manifest.blocks) == len(set(manifest.blocks)):
            return f"it should name {needed} distinct blocks"
        if not all(0 <= block < peer.endpoint.blocks for block in manifest.blocks):
            return f"it names a block outside the pool of {peer.endpoint.blocks}"
        return None
