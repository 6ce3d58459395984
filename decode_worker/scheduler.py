"""The decode worker's tick: admit, continue prefills, promote, decode, all in one mixed step."""

from decode_worker.admission import Admission
from decode_worker.policy import POLICIES, Policy
from decode_worker.roster import Phase, Roster, Stream
from model_engine.step import Row, StepResult, padded_rows
from relay_protocol.messages import Cancel, Prefilled, Receive, Serve
from relay_protocol.requests import Token
from relay_protocol.step_time import Work
from worker_runtime.core import Census
from worker_runtime.plan import Plan
from worker_runtime.state import WorkerState
from worker_runtime.waves import budget_prefix, waves


class DecodeScheduler:
    def __init__(self, state: WorkerState) -> None:
        self._state = state
        self._block_size = state.pool.block_size
        self._roster = Roster()
        self._admission = Admission(state, self._roster)
        self._policy: Policy = POLICIES[state.settings.scheduler](state)

    def handle(self, message: object, now: float) -> None:
        new_table = self._state.new_table
        match message:
            case Serve(job, request, resume) if resume:
                for choice, output in resume.items():
                    stream = Stream(job, request, new_table(request), moved=True)
                    stream.choices, stream.tokens = (choice,), stream.tokens + output
                    self._roster.add(stream)
            case Serve(job, request, _, moved):
                self._roster.add(Stream(job, request, new_table(request), moved=moved))
            case Receive(job, request, sender, moved):
                self._roster.add(Stream(job, request, new_table(request), sender, moved))
            case Prefilled(job, _, first):
                for stream in self._roster.of_job(job):
                    stream.first = first
                self._state.receiver.expect_soon(job, now)
            case Cancel(job, choice):
                for stream in self._roster.of_job(job):
                    stream.choices = tuple(kept for kept in stream.choices if kept != choice)
                    # A transfer under way is left to finish: its blocks are worth caching.
                    if not stream.choices and stream.sender is None:
                        self._admission.end(stream)
            case _:
                raise TypeError(f"a decode worker cannot handle {type(message).__name__}")

    def plan(self, now: float) -> Plan[Stream]:
        self._admission.promote_arrivals(now)
        decodes = self._ready_to_decode()
        self._admission.admit()
        plan: Plan[Stream] = Plan()
        plan.work = Work(len(decodes), sum([stream.planned for stream in decodes]))
        self._plan_chunks(plan, decodes, now)
        self._plan_decodes(plan, decodes)
        return plan

    def absorb(self, plan: Plan[Stream], result: StepResult, now: float) -> None:
        self._absorb_chunks(plan, result, now)
        self._absorb_decodes(plan, result, now)

    def drop(self, job: int) -> None:
        for stream in self._roster.of_job(job):
            self._admission.end(stream)

    def jobs(self) -> list[int]:
        return self._roster.jobs()

    def census(self) -> Census:
        roster = self._roster
        return Census(
            len(roster.waiting),
            len(roster.prefilling),
            len(roster.decoding),
            preemptions=self._admission.preemptions,
        )

    def _ready_to_decode(self) -> list[Stream]:
        """The running streams that have a token to feed and a block to put it in."""
        size, admission = self._block_size, self._admission
        due = [s for s in self._roster.decoding if s.planned < s.last_position]
        preemptions, all_grew = admission.preemptions, True
        for s in due:
            # The first test spares most streams a look at their table, which is a cache miss.
            if s.planned % size == 0 and s.planned == len(s.table.blocks) * size:
                all_grew &= s.phase is Phase.DECODING and admission.grow(s)
        if all_grew and admission.preemptions == preemptions:
            return due
        return [s for s in due if s.planned < len(s.table.blocks) * size]

    def _plan_chunks(self, plan: Plan[Stream], decodes: list[Stream], now: float) -> None:
        streams = [stream for stream in self._roster.prefilling if stream.unplanned]
        if not streams:
            return
        for stream in streams:
            stream.catch_up()
        streams = self._policy.order(streams)
        limits = self._state.limits
        budget = min(limits.max_prefill_tokens, limits.max_batch_tokens - padded_rows(len(decodes)))
        if decodes:
            self._plan_slice(plan, streams, budget, now - min([s.last_token_at for s in decodes]))
            return
        lengths = [stream.chunk_length(budget, self._block_size) for stream in streams]
        for index in next(waves(lengths, budget)):
            plan.extend(streams[index], lengths[index])

    def _plan_slice(self, plan: Plan[Stream], streams: list[Stream], most: int, gap: float) -> None:
        most = min(most, self._state.settings.mixed_slice_tokens or most)
        budget = self._policy.slice(most, gap, plan.work, streams[0].planned)
        if budget <= 0:
            return
        lengths = [stream.chunk_length(budget, self._block_size) for stream in streams]
        plan.extend(streams[0], lengths[0])
        for index in range(1, budget_prefix(lengths, budget)):
            # The slice was sized for the first prompt, and a token deep in another costs more.
            stream, length = streams[index], lengths[index]
            if not self._policy.allows(plan.work.with_chunk(stream.planned, length), gap):
                return
            plan.extend(stream, length)

    def _plan_decodes(self, plan: Plan[Stream], decodes: list[Stream]) -> None:
        rows = plan.step.rows
        for draw, s in enumerate(decodes, plan.draws):
            if s.table.source is not None:
                plan.copy_for(s)
            at = s.planned
            feed = s.draw if at == len(s.tokens) else None
            rows.append(
                Row(
                    s.tokens,
                    at,
                    at + 1,
                    s.table.blocks,
                    s.prompt_length,
                    s.sampling,
                    s.choices,
                    feed,
                )
            )
            s.planned, s.draw = at + 1, draw
        plan.sequences += decodes

    def _absorb_chunks(self, plan: Plan[Stream], result: StepResult, now: float) -> None:
        for stream, row, scored, drawn in plan.chunks(result):
            if _has_ended(stream):
                continue
            stream.table.publish(stream.tokens, row.stop)
            if scored:
                self._state.events.append(scored)
            if not drawn:
                continue
            if stream.is_prompt:
                self._state.events.append(Prefilled(stream.job, stream.cached, drawn))
            else:
                self._state.tokens += drawn
            self._admission.promote(stream, drawn, now)

    def _absorb_decodes(self, plan: Plan[Stream], result: StepResult, now: float) -> None:
        for draw, stream in enumerate(plan.sequences[plan.step.num_extends :], plan.draws):
            if _has_ended(stream):
                continue
            tokens, token = stream.tokens, result.tokens[draw]
            if len(tokens) % self._block_size == 0:
                stream.table.publish(tokens, len(tokens))
            tokens.append(token)
            stream.last_token_at = now
            finish = stream.sampling.finish_reason(token, len(tokens) - stream.prompt_length)
            self._state.tokens.append(
                Token(stream.job, stream.choices[0], token, finish, result.logprobs.get(draw))
            )
            if finish is not None:
                self._admission.end(stream)


def _has_ended(stream: Stream) -> bool:
    """A stream can end while a step that has a row of it is in flight. That row is discarded."""
    return stream.phase is Phase.ENDED
