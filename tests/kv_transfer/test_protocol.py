import pytest
from msgspec import structs

from kv_cache.groups import FULL_ATTENTION
from kv_cache.manager import CacheManager
from kv_transfer.batch_rows import BatchRows, Staged
from kv_transfer.events import CloseAgent, OpenAgent, SendFinished, StartSend, WriteComplete
from kv_transfer.quarantine import Quarantine
from kv_transfer.receiver import Receiver
from kv_transfer.sender import Sender
from relay_protocol.messages import Failed, Manifest, SendingStopped, StopSending
from tests.support.virtual import hello

PREFILL, DECODE = "prefill-0-i", "decode-0-i"
STOP, STOPPED = StopSending(1, DECODE), SendingStopped(1, PREFILL, DECODE)


def manifest(prefix=4, blocks=(20, 21, 22), agent=f"{DECODE}/0"):
    return Manifest(1, DECODE, agent, prefix, list(blocks))


def cache_of(blocks):
    return CacheManager(hello("decode-0").format, blocks, 0, chunk=64)


def chunk(start, stop, prompt=14):
    return BatchRows(
        request_ids=[1],
        request_pool_indices=[0],
        input_lengths=[stop - start],
        prefill_lengths=[prompt],
        extend_prefix_lens=[start],
        decode_input_ids=[[]],
        spec_candidate_ids=[[]],
        num_extends=1,
        tables={FULL_ATTENTION: [[10, 11, 12, 13]]},
        state_prefix_cached=[False],
    )


def sending(offer=None, prompt=14, peer=None):
    sender = Sender(hello("prefill-0"))
    sender.add_peer(peer or hello("decode-0"))
    sender.open(StartSend(offer or manifest(), prompt, slot=0))
    return sender


def test_staged_holds_one_batch_at_a_time():
    staged = Staged()
    with pytest.raises(RuntimeError, match="no rows"):
        staged.take()
    staged.stage(chunk(0, 4))
    assert staged.is_pending()
    with pytest.raises(RuntimeError, match="already"):
        staged.stage(chunk(4, 8))
    assert staged.take() == chunk(0, 4)
    assert not staged.is_pending()


def test_each_chunk_sends_its_whole_blocks_and_the_last_adds_the_partial_one():
    sender = sending()
    assert sender.writes_for(chunk(0, 4)) == []  # decode has that one
    [middle], [last] = sender.writes_for(chunk(4, 10)), sender.writes_for(chunk(10, 14))
    assert (middle.sources, middle.destinations, middle.notice) == (
        [11],
        [20],
        WriteComplete(1, 0, 1),
    )
    assert (last.sources, last.destinations, last.notice) == (
        [12, 13],
        [21, 22],
        WriteComplete(1, 1, 2),
    )
    sender.record_finished(last)
    assert sender.take_events() == []
    sender.record_finished(middle)
    assert sender.take_events() == [SendFinished(1)]


def test_blocks_that_only_prefill_had_cached_leave_with_the_first_chunk():
    [write] = sending().writes_for(chunk(12, 14))
    assert write.sources == [11, 12, 13]


def test_a_prompt_that_decode_holds_whole_needs_no_write():
    sender = sending(manifest(16, []), prompt=16)
    assert sender.writes_for(chunk(0, 16, prompt=16)) == []
    assert sender.take_events() == [SendFinished(1)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"offer": manifest(prefix=3)}, "block boundary"),
        ({"offer": manifest(prefix=16, blocks=[])}, "block boundary"),
        ({"offer": manifest(blocks=[20, 21])}, "3 distinct"),
        ({"offer": manifest(blocks=[20, 21, 21])}, "3 distinct"),
        ({"offer": manifest(blocks=[20, 21, 64])}, "outside the pool"),
        ({"offer": manifest(blocks=[20, 21, -1])}, "outside the pool"),
        ({"offer": manifest(agent=f"{DECODE}/1")}, "not a known peer"),
        ({"peer": hello("decode-0", dtype="other")}, "dtype differs"),
    ],
)
def test_a_bad_manifest_is_refused_before_any_write(arguments, cause):
    sender = sending(**arguments)
    assert sender.writes_for(chunk(0, 14)) == []
    failed, released = sender.take_events()
    assert cause in failed.error
    assert released == SendFinished(1)


def test_a_stop_is_answered_only_when_no_write_is_left():
    sender = sending()
    [write] = sender.writes_for(chunk(0, 8))
    sender.stop(STOP)
    assert sender.writes_for(chunk(8, 14)) == []
    assert sender.take_events() == []
    sender.record_finished(write)
    assert sender.take_events() == [SendFinished(1), STOPPED]
    sender.stop(STOP)
    assert sender.take_events() == [STOPPED]


@pytest.mark.parametrize("posted", [False, True])
def test_a_write_that_broke_in_flight_is_never_vouched_for_as_clean(posted):
    sender = sending()
    [write] = sender.writes_for(chunk(0, 8))
    sender.record_failed(write, "reset", posted)
    assert sender.take_events() == [Failed(1, "a KV write failed: reset", "link"), SendFinished(1)]
    sender.stop(STOP)
    assert (sender.take_events(), sender.needs_fence) == ([] if posted else [STOPPED], posted)
    sender.record_fenced()
    sender.stop(STOP)
    assert sender.take_events() == [SendingStopped(1, PREFILL, DECODE, clean=not posted)]


def test_blocks_are_counted_whatever_the_order_of_notifications():
    receiver = Receiver(cache_of(32), hello("decode-0"), timeout=5)
    receiver.open(1, PREFILL, 14, [manifest().blocks])
    for notice in (WriteComplete(1, 1, 2), WriteComplete(1, 1, 2), WriteComplete(2, 0, 1)):
        receiver.record_write(notice)
        assert not receiver.is_complete(1)
    receiver.record_write(WriteComplete(1, 0, 1))
    assert receiver.is_complete(1)


def quarantined():
    pool = (cache := cache_of(3)).blocks
    quarantine, blocks = Quarantine(cache, "old"), pool.take(3)
    quarantine.add(1, PREFILL, "old", blocks)
    pool.release(blocks)
    return pool, quarantine


def test_only_the_senders_own_word_ends_a_quarantine():
    pool, quarantine = quarantined()
    quarantine.record_stop(SendingStopped(1, "prefill-0-restarted", DECODE))
    assert (pool.free, quarantine.blocks) == (0, 3)
    quarantine.record_stop(STOPPED)
    quarantine.record_stop(STOPPED)
    assert (pool.free, quarantine.blocks) == (3, 0)


def test_after_a_death_blocks_wait_for_their_agent_to_go_and_that_for_its_other_transfers():
    pool, quarantine = quarantined()
    assert list(quarantine.agent_commands(set())) == []
    quarantine.record_stop(SendingStopped(1, PREFILL, DECODE, clean=False))
    assert [*quarantine.agent_commands({"old"}), *quarantine.agent_commands({"old"})] == [
        OpenAgent()
    ]
    quarantine.record_new_agent("new")
    assert list(quarantine.agent_commands({"old"})) == []
    assert [*quarantine.agent_commands({"new"}), *quarantine.agent_commands({"new"})] == [
        CloseAgent("old")
    ]
    assert pool.free == 0
    quarantine.record_closed_agent("old")
    assert pool.free == 3


def test_the_last_write_hands_decode_the_drafts_that_follow_its_first_token():
    receiver = Receiver(cache_of(32), hello("decode-0"), timeout=5)
    receiver.open(1, PREFILL, 14, [manifest().blocks])
    last = structs.replace(chunk(0, 14), decode_input_ids=[[5]], spec_candidate_ids=[[6, 7]])
    [write] = sending().writes_for(last)
    receiver.record_write(write.notice)
    assert (receiver.drafts_after(1, [5]), receiver.drafts_after(1, [9])) == ([6, 7], [])


def test_a_row_from_another_slot_is_never_written():
    with pytest.raises(RuntimeError, match="another admission"):
        sending().writes_for(structs.replace(chunk(0, 14), request_pool_indices=[1]))
