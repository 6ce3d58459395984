"""Who holds a decode worker's blocks: admission, promotion, preemption and the end."""

from decode_worker.roster import Phase, Roster, Stream
from kv_cache.hashes import blocks_for
from relay_protocol.messages import Manifest, Promoted
from relay_protocol.requests import Token
from worker_runtime.state import WorkerState


class Admission:
    def __init__(self, state: WorkerState, roster: Roster) -> None:
        self._state = state
        self._roster = roster
        self.preemptions = 0

    def admit(self) -> None:
        """Seat waiting streams in order, leaving each running one a block to grow into."""
        roster = self._roster
        while self._has_seat() and (stream := roster.next_waiting()):
            spare = len(roster.decoding)
            if stream.sender is not None:
                if not self._reserve(stream, stream.sender, spare):
                    return
            elif stream.open(room=1, spare=spare):
                roster.move(stream, Phase.PREFILLING)
            else:
                return

    def promote_arrivals(self, now: float) -> None:
        """Start decoding each remote prompt that has all its blocks and its first tokens."""
        receiver = self._state.receiver
        for stream in list(self._roster.incoming):
            if stream.first is not None and receiver.is_complete(stream.job):
                receiver.close(stream.job)
                stream.sender, stream.planned = None, stream.prompt_length
                stream.table.publish(stream.tokens, stream.planned)
                self._state.events.append(Promoted(stream.job))
                self.promote(stream, stream.first, now)

    def promote(self, stream: Stream, drawn: list[Token], now: float) -> None:
        """Give each choice that goes on a stream of its own, and start them decoding."""
        going_on = [t for t in drawn if t.finish is None and t.choice in stream.choices]
        if not going_on:
            self.end(stream)
            return
        for token in going_on[1:]:
            fork = Stream(stream.job, stream.request, self._state.new_table(stream.request))
            self._roster.add(fork)
            _continue_with(fork, token, now)
            # Without a seat or a block it waits, as if preempted.
            if self._has_seat() and fork.table.open_as_fork(stream.table, stream.planned):
                fork.planned = stream.planned
                self._roster.move(fork, Phase.DECODING)
        _continue_with(stream, going_on[0], now)
        self._roster.move(stream, Phase.DECODING)

    def grow(self, stream: Stream) -> bool:
        """Find a running stream one more block, preempting the newest streams if need be."""
        while not stream.table.grow():
            if self._state.in_flight:
                return False  # a victim's blocks would not be free until that step is read
            holders = (*self._roster.prefilling, *self._roster.decoding)
            victim = max(holders, key=lambda held: held.rank)
            self._preempt(victim)
            if victim is stream:
                return False
        return True

    def end(self, stream: Stream) -> None:
        if stream.sender is not None and stream.phase is Phase.INCOMING:
            self._state.receiver.close(stream.job)
        self._roster.move(stream, Phase.ENDED)
        self._state.retire(stream.table)

    def _has_seat(self) -> bool:
        return self._roster.seated < self._state.limits.max_batch_size

    def _reserve(self, stream: Stream, sender: str, spare: int) -> bool:
        prefix = stream.table.open_to_receive(stream.tokens, spare)
        if prefix is None:
            return False
        hello, size = self._state.hello, self._state.pool.block_size
        lacking = stream.table.blocks[prefix // size : blocks_for(stream.prompt_length, size)]
        manifest = Manifest(stream.job, hello.incarnation, hello.endpoint.agent, prefix, lacking)
        self._state.receiver.expect(manifest, sender)
        self._state.events.append(manifest)
        self._roster.move(stream, Phase.INCOMING)
        return True

    def _preempt(self, stream: Stream) -> None:
        """Its whole blocks stay cached, so it recomputes only what is evicted meanwhile."""
        self.preemptions += 1
        self._state.retire(stream.table)
        stream.rewind()
        self._roster.move(stream, Phase.WAITING)


def _continue_with(stream: Stream, token: Token, now: float) -> None:
    stream.choices = (token.choice,)
    stream.tokens.append(token.id)
    stream.last_token_at = now
