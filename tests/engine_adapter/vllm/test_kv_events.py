import random

import msgspec
import pytest

from engine_adapter.vllm.kv_events import AllBlocksCleared, BlockRemoved, BlockStored, CacheMirror
from kv_cache.hashes import chain_hashes, root_hash
from relay_protocol.messages import Cleared, KvFormat, Stored

OUR_SIZE, THEIR_SIZE = 2, 4


class ToyVllm:
    """A prefix cache with hashes of its own, and the router's copy of what the mirror reports."""

    def __init__(self):
        self.mirror = CacheMirror(KvFormat("revision", "toy", OUR_SIZE, "toy", 1))
        self.blocks, self.index, self.sequence = (
            [],
            set(),
            0,
        )  # A block is (salt, its whole prefix).

    def publish(self, *events):
        self.mirror.apply(self.sequence, msgspec.msgpack.encode([0.0, events]))
        self.sequence += 1
        for event in self.mirror.take_events():
            if isinstance(event, Cleared):
                self.index.clear()
            elif isinstance(event, Stored):
                assert self.index.isdisjoint(event.hashes)
                self.index.update(event.hashes)
            else:
                assert self.index.issuperset(event.hashes)
                self.index.difference_update(event.hashes)

    def stored(self, tokens, salt="", start=0, **fields):
        ends = range(start + THEIR_SIZE, len(tokens) + 1, THEIR_SIZE)
        blocks = [(salt, tuple(tokens[:end])) for end in ends]
        self.blocks += blocks
        parent = hash((salt, tuple(tokens[:start]))) if start else None
        keys = [None if start else [self.mirror.salt_for(salt)]] + [None] * (len(blocks) - 1)
        hashes = list(map(hash, blocks))
        return BlockStored(hashes, tokens[start : ends[-1]], parent, extra_keys=keys, **fields)

    def expected(self):
        chains = (chain_hashes(t, OUR_SIZE, root_hash("revision", s)) for s, t in self.blocks)
        return {value for chain in chains for value in chain[-THEIR_SIZE // OUR_SIZE :]}


@pytest.mark.parametrize("seed", range(20))
def test_the_router_learns_exactly_our_hashes_of_what_vllm_holds(seed):
    rng, vllm = random.Random(seed), ToyVllm()
    for _ in range(200):
        roll, tokens = rng.random(), rng.choices([1, 2], [5, 1], k=rng.randrange(4, 14))
        if not vllm.blocks or roll < 0.2:
            vllm.publish(vllm.stored(tokens, rng.choice(["", "tenant-1"])))
        elif roll < 0.35:
            salt, prefix = rng.choice(vllm.blocks)
            vllm.publish(vllm.stored([*prefix, *tokens], salt, len(prefix)))
        elif roll < 0.99:
            vllm.publish(BlockRemoved([hash(vllm.blocks.pop(rng.randrange(len(vllm.blocks))))]))
        else:
            vllm.blocks.clear()
            vllm.publish(AllBlocksCleared())
        assert vllm.index == vllm.expected() and len(vllm.mirror) == len(vllm.index)


@pytest.mark.parametrize(("length", "cached"), [(4, 0), (5, 4), (8, 4), (9, 8), (20, 8)])
def test_a_hit_is_whole_blocks_of_vllms_and_leaves_the_last_token(length, cached):
    vllm = ToyVllm()
    vllm.publish(vllm.stored([1] * 8))
    assert vllm.mirror.cached_tokens([1] * length, "", THEIR_SIZE) == cached
    assert vllm.mirror.cached_tokens([1] * length, "another", THEIR_SIZE) == 0


def test_offloaded_blocks_are_left_out():
    vllm = ToyVllm()
    vllm.publish(vllm.stored([1] * 8, medium="CPU"))
    assert not vllm.index


@pytest.mark.parametrize("is_hybrid", [False, True])
def test_a_windows_blocks_count_only_if_no_group_keeps_every_token(is_hybrid):
    vllm = ToyVllm()
    window = vllm.stored([1] * 8, group_idx=0, kv_cache_spec_kind="sliding_window")
    full = vllm.stored([1] * 8, group_idx=1, kv_cache_spec_kind="full_attention")
    vllm.publish(window, *[full] * is_hybrid)
    assert vllm.index == vllm.expected()
    vllm.publish(BlockRemoved(window.block_hashes, group_idx=int(is_hybrid)))
    assert not vllm.index


def test_a_lost_batch_empties_the_index_because_it_may_have_removed_blocks():
    vllm = ToyVllm()
    vllm.publish(vllm.stored([1] * 8))
    vllm.sequence += 1
    vllm.blocks.clear()
    vllm.publish(vllm.stored([2] * 4))
    assert vllm.index == vllm.expected()


def test_a_new_epoch_hides_earlier_blocks_even_if_their_events_come_late():
    vllm = ToyVllm()
    vllm.publish(vllm.stored([1] * 4))
    late, salt = [vllm.stored([1] * 8, start=4), vllm.stored([2] * 4)], vllm.mirror.salt_for("")
    vllm.mirror.begin_epoch()
    vllm.publish(*late)
    assert not vllm.index and vllm.mirror.salt_for("") != salt
