"""Choosing a request's workers and path. A preview changes nothing; admitting it books it."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from relay_protocol.requests import Placement
from relay_protocol.settings import Settings
from relay_protocol.views import Candidate, Role, Route
from router import disagg
from router.booking import Booking
from router.fleet import Fleet, Member, Prompt


class Pick(NamedTuple):
    member: Member
    chosen: Candidate
    candidates: list[Candidate]


@dataclass(frozen=True, slots=True)
class Preview:
    prompt: Prompt
    reason: disagg.Reason
    decode: Pick
    prefill: Pick | None  # on the remote path

    def route(self) -> Route:
        prefill = self.prefill
        return Route(
            path="remote" if prefill else "local",
            reason=self.reason.value,
            prompt_tokens=self.prompt.length,
            prefill_worker=prefill.chosen.worker if prefill else None,
            decode_worker=self.decode.chosen.worker,
            candidates=self.decode.candidates + (prefill.candidates if prefill else []),
        )


@dataclass(frozen=True, slots=True)
class Admitted:
    route: Route
    decode: Booking
    prefill: Booking | None

    def release(self) -> None:
        self.decode.release()
        if self.prefill:
            self.prefill.release()


class Routing:
    def __init__(self, settings: Settings, fleet: Fleet, seed: int) -> None:
        self._settings = settings
        self._fleet = fleet
        self._seed = seed
        self._turns: dict[Role, int] = {"prefill": 0, "decode": 0}  # admissions so far

    def preview(
        self, prompt: Prompt, placement: Placement, reason: disagg.Reason | None = None
    ) -> Preview:
        """With a `reason`, the path is already decided."""
        fleet, settings = self._fleet, self._settings
        if placement.prefill_worker is not None:
            fleet.named(placement.prefill_worker, "prefill")  # a bad pin is an error on any path
        cached = fleet.cached.overlaps(prompt.hashes)
        decode = self._pick("decode", placement.decode_worker, prompt, cached)
        prefill = cache(lambda: self._pick("prefill", placement.prefill_worker, prompt, cached))

        def prefill_busy() -> bool | None:
            if settings.prefill_busy_threshold is None:
                return None
            member = prefill().member
            budget = member.hello.max_prefill_tokens
            return member.booked_tokens > settings.prefill_busy_threshold * budget

        reason = (
            reason
            or disagg.forced(
                settings, bool(fleet.live["prefill"]), placement.prefill_worker is not None
            )
            or disagg.decide(settings, prompt.length, decode.chosen, prefill_busy)
        )
        return Preview(prompt, reason, decode, prefill() if reason in disagg.REMOTE else None)

    def admit(self, preview: Preview) -> Admitted:
        def book(pick: Pick, computes: bool) -> Booking:
            self._turns[pick.chosen.role] += 1
            tokens = preview.prompt.length - pick.chosen.cached_tokens if computes else 0
            return Booking(self._fleet, pick.member, preview.prompt, tokens)

        return Admitted(
            preview.route(),
            book(preview.decode, computes=preview.prefill is None),
            book(preview.prefill, computes=True) if preview.prefill else None,
        )

    def _pick(self, role: Role, pin: str | None, prompt: Prompt, cached: dict[int, int]) -> Pick:
        fleet, turn = self._fleet, self._turns[role]
        members = fleet.live[role] if pin is None else [fleet.named(pin, role)]
        active = fleet.active.overlaps(prompt.hashes)
        candidates = [
            self._candidate(
                member, prompt, cached.get(member.number, 0), active.get(member.number, 0)
            )
            for member in members
        ]
        if self._settings.routing == "round-robin":
            index = turn % len(members)
        else:
            lowest = min(candidate.cost for candidate in candidates)
            tied = [i for i, candidate in enumerate(candidates) if candidate.cost == lowest]
            # Random, but keyed by the turn, so that a preview leaves no trace and comes true.
            index = tied[xxh3_64_intdigest(turn.to_bytes(8), self._seed) % len(tied)]
        return Pick(members[index], candidates[index], candidates)

    def _candidate(self, member: Member, prompt: Prompt, cached: int, shared: int) -> Candidate:
        size, role = self._fleet.block_size, member.hello.role
        # Bookings know of prompts on their way; the worker knows how far outputs have grown.
        held = max(
            self._fleet.booked_blocks(member), member.load.blocks.in_use if member.load else 0
        )
        active = held + prompt.blocks - shared
        to_compute = (member.booked_tokens + prompt.length) / size - cached
        return Candidate(
            worker=member.hello.worker,
            role=role,
            cached_tokens=cached * size,
            overlap_blocks=cached,
            active_blocks=active,
            capacity_blocks=member.load.blocks.total if member.load else 0,
            cost=max(0.0, to_compute) + (active if role == "decode" else 0),
        )
