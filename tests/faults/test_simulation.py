"""A few hundred of the fault simulator's seeds, and proof that it notices missing safeguards."""

import logging
from collections import Counter

import pytest
from msgspec import structs

from kv_cache.groups import CacheGroup
from kv_cache.paged_table import PagedTable
from kv_cache.state_table import RowState, StateTable
from kv_cache.table import BlockTable
from kv_transfer.data_plane import DataPlane
from kv_transfer.quarantine import Quarantine
from kv_transfer.receiver import Receiver
from kv_transfer.sender import Sender
from router.requests.attempts import TRANSITIONS, Attempt
from tests.faults.simulation import FAULTS, Simulation

stopped, scheduled, first_needed = Quarantine.record_stop, StateTable.schedule, CacheGroup.first


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, "router")


@pytest.mark.slow
def test_three_hundred_seeds_pass_and_reach_every_kind_of_recovery_and_transition(monkeypatch):
    """An attempt also ignores a message that has no transition, such as a repeated one."""
    seen, taken, ignored, advance = Counter(), set(), Counter(), Attempt.advance

    def recorded(attempt, message):
        before = attempt.phase
        if moved := advance(attempt, message):
            taken.add((before, type(message)))
        else:
            assert attempt.phase is before
            ignored[type(message)] += 1
        return moved

    monkeypatch.setattr(Attempt, "advance", recorded)
    for seed in range(300):
        print("python -m tests.faults", seed)  # the last line replays a failure
        seen += Simulation(seed).run()
    recoveries = (
        *("remote_prefill_failed", "remote_prefill_retried", "decode_worker_lost"),
        *("decode_step_failed", "worker_drained", "new agents", "waited for a heartbeat"),
    )
    assert min(seen[each] for each in (*FAULTS, *recoveries)) >= 20, seen
    assert min(seen["handed over"], seen["queued_prompt_repriced"]) >= 5, seen
    assert taken == set(TRANSITIONS)
    assert ignored


@pytest.mark.parametrize("seed", range(300, 320))
def test_a_seed_passes(seed):
    assert Simulation(seed).run()


def test_a_seed_replays_exactly():
    first, second = [], []
    assert Simulation(7, first.append).run() == Simulation(7, second.append).run()
    assert first == second


def believe_anyone(quarantine, word):
    if held := quarantine._held.get(word.attempt):
        stopped(quarantine, structs.replace(word, sender=held.sender))


def believe_a_death(quarantine, word):
    stopped(quarantine, structs.replace(word, clean=True))


def overwrite_with_drafts(states, start, stop, is_draft):
    source, [*_, (_, slot)] = state = scheduled(states, start, stop, is_draft)
    return RowState(source, [(stop, source), (stop, slot)]) if is_draft else state


def free_a_block_early(group, boundary):
    return first_needed(group, boundary + (group.name != "state"))


REMOVALS = {
    "the quarantine": (Quarantine, "add", lambda *_: None),
    "the incarnation check": (Quarantine, "record_stop", believe_anyone),
    "the block count": (Receiver, "is_complete", lambda *_: True),
    "the new agent": (Quarantine, "record_stop", believe_a_death),
    "the fence": (Sender, "_fenced", property(lambda _: True, lambda *_: None)),
    "the wait for a swap copy": (BlockTable, "is_ready", True),
    "the checksum": (DataPlane, "_verify_checksum", lambda _, notice: notice),
    "a window's last block": (CacheGroup, "first", free_a_block_early),
    "a slot for each draft": (StateTable, "schedule", overwrite_with_drafts),
    "the wait for a paged prompt's writes": (PagedTable, "record_sent", lambda *_: None),
    "a checkpoint's own slot": (StateTable, "keeps", lambda states, at: at not in states.slots),
}
# Among all kinds of fault, these would take hundreds of seeds to show.
PROVOKING = {
    "the fence": ["break_write"],
    "the new agent": ["crash_in_write"],
    "the incarnation check": ["crash_in_write"],
    "the checksum": ["garble_write"],
    "the wait for a paged prompt's writes": ["hold_write"],
}


@pytest.mark.parametrize(
    "safeguard",
    [pytest.param(x, marks=pytest.mark.slow) if x in PROVOKING else x for x in REMOVALS],
)
def test_a_row_reads_a_wrong_block_or_state_without(monkeypatch, safeguard):
    monkeypatch.setattr(*REMOVALS[safeguard], raising=False)
    with pytest.raises(AssertionError, match=r"a row read a wrong (block|state)"):
        for seed in range(4, 5000, 5) if "paged" in safeguard else range(1000):
            simulation = Simulation(seed)
            simulation.kinds = PROVOKING.get(safeguard, simulation.kinds)
            simulation.run()
