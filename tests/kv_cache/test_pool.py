import random
import struct

import pytest
import xxhash

from kv_cache.hashes import chain_hashes, root_hash
from kv_cache.manager import CacheManager
from kv_cache.pool import BlockPool
from kv_cache.table import BlockTable
from relay_protocol.messages import KEEP_FOR_RETURN, Cleared, Keep, KvFormat, Removed, Stored


def cache_of(blocks, block_size):
    return CacheManager(KvFormat("", "", block_size, "", 1), blocks, 0, chunk=64)


def opened(cache, tokens, room=0, reuse=True):
    table = BlockTable(cache, cache.hashes_of(tokens))
    return table, table.open(table.plan_compute(room, len(tokens) * reuse))


def computed(cache, tokens):
    table, cached = opened(cache, tokens)
    if cached is not None:
        table.publish(len(tokens))
    return table, cached


def test_hashes_chain_whole_blocks_of_little_endian_u32():
    first = xxhash.xxh3_64_intdigest(struct.pack("<2I", 1, 70000), 9)
    second = xxhash.xxh3_64_intdigest(struct.pack("<2I", 3, 4), first)
    assert chain_hashes([1, 70000, 3, 4, 5], 2, 9) == [first, second]


def test_model_and_salt_both_seed_the_chain():
    pairs = [("a", ""), ("b", ""), ("a", "x"), ("ax", ""), ("", "a")]
    assert len({root_hash(*pair) for pair in pairs}) == len(pairs)


def test_allocation_is_all_or_nothing():
    pool = (cache := cache_of(4, 2)).blocks
    pool.release(computed(cache, [1, 2, 3, 4])[0].detach())
    assert computed(cache, [1, 2] + [9] * 7)[1] is None
    assert (pool.free, pool.idle) == (4, 2)
    assert pool.take(3, spare=2) is None


def test_a_chain_is_evicted_from_its_tail():
    pool, tokens = (cache := cache_of(3, 2)).blocks, [1, 2, 3, 4, 5, 6]
    hashes = chain_hashes(tokens, 2, root_hash("", ""))
    pool.release(computed(cache, tokens)[0].detach())
    pool.take(2)
    assert cache.take_events() == [Stored(hashes), Removed([hashes[2], hashes[1]])]
    cache.snapshot()
    assert cache.take_events() == [Cleared(), Stored(hashes[:1])]


def test_a_fully_cached_prompt_recomputes_its_last_token_in_a_private_block():
    cache, tokens = cache_of(3, 2), [1, 2, 3, 4]
    first, _ = computed(cache, tokens)
    second, cached = opened(cache, tokens, room=1)
    assert cached == 3
    assert second.blocks[0] == first.blocks[0]
    assert second.blocks[1] != first.blocks[1]
    assert second.take_copies() == [(first.blocks[1], second.blocks[1])]


def cache_prompt(cache, tokens, keep=None, reply=()):
    table, _ = opened(cache, tokens, room=len(reply))
    table.keep = keep or Keep()
    table.hashes.tokens += reply
    table.publish(len(table.hashes.tokens))
    hashes = list(table.hashes.blocks)
    cache.release(table.detach())
    return hashes


def eviction_order(cache):
    cache.take_events()
    cache.blocks.take(cache.blocks.total)
    return cache.take_events()[0].hashes


def test_a_kept_prompt_outlives_later_ones_for_that_long_and_its_reply_does_not():
    cache = cache_of(9, 1)
    kept = cache_prompt(cache, [1, 2], Keep(10, 0), reply=[3])
    cache.advance_to(9)
    sooner = cache_prompt(cache, [4])
    cache.advance_to(11)
    later = cache_prompt(cache, [5])
    assert eviction_order(cache) == [kept[2], *sooner, kept[1], kept[0], *later]


def test_blocks_that_are_about_to_be_needed_outrank_every_kept_one():
    cache = cache_of(9, 1)
    kept, needed = cache_prompt(cache, [1], Keep(30, 30)), cache_prompt(cache, [2], KEEP_FOR_RETURN)
    unhinted = cache_prompt(cache, [3])
    assert eviction_order(cache) == [*unhinted, *kept, *needed]


def test_a_kept_prompt_keeps_the_window_that_its_reply_has_left_behind():
    cache = CacheManager(KvFormat("", "", 1, "", 1, windows=(0, 3)), 60, 0, chunk=64)
    table, _ = opened(cache, list(range(6)))
    table.keep = Keep(30, 0)
    for token in range(6, 20):
        table.publish(token)
        table.hashes.tokens.append(token)
        assert table.grow_to(token + 1)
    cache.release(table.detach())
    cache_prompt(cache, [99] * 10)
    cache.release(cache.blocks.take(45))
    assert opened(cache, [*range(6), 77])[1] == 6


def test_a_duplicate_goes_first_with_its_short_branches_but_not_a_start_that_others_share():
    cache, start = cache_of(40, 1), [1, 2]
    other = cache_prompt(cache, start + [9] * 8)
    branch = cache_prompt(cache, [*start, 3, 3, 3, 8])
    duplicate = cache_prompt(cache, start + [3] * 6, Keep(99, 99))
    cache.blocks.demote_prefix(duplicate)
    first = [*duplicate[:4:-1], branch[-1], *duplicate[4:1:-1]]
    assert eviction_order(cache) == [*first, *other[::-1]]


def test_a_double_release_is_an_error():
    pool = BlockPool(2)
    blocks = pool.take(1)
    pool.release(blocks)
    with pytest.raises(RuntimeError, match="released more often"):
        pool.release(blocks)


@pytest.mark.parametrize("seed", range(5))
def test_cached_hashes_are_always_unbroken_prefixes(seed):
    rng, pool = random.Random(seed), (cache := cache_of(14, 1)).blocks
    parents, cached, tables = {}, set(), []
    for _ in range(3000):
        if rng.random() < 0.5:
            tokens = [rng.randrange(2) for _ in range(rng.randint(1, 5))]
            hashes = chain_hashes(tokens, 1, root_hash("", ""))
            parents |= zip(hashes[1:], hashes, strict=False)
            table, reused = opened(cache, tokens, reuse=rng.random() < 0.5)
            if reused is not None:
                table.publish(rng.randint(0, len(tokens)))
                table.keep = Keep(
                    *sorted(rng.choices([0, 0, 5, 50, float("inf")], k=2), reverse=True)
                )
                tables.append(table)
            if rng.random() < 0.3:
                pool.demote_prefix(chain_hashes(rng.choices([0, 1], k=5), 1, root_hash("", "")))
            pool.now += rng.choice([0, 1])
        elif tables:
            pool.release(tables.pop(rng.randrange(len(tables))).detach())
        for event in cache.take_events():
            cached = cached | {*event.hashes} if type(event) is Stored else cached - {*event.hashes}
        assert all(parents[block] in cached for block in cached & parents.keys())
    for table in tables:
        pool.release(table.detach())
    assert (pool.free, pool.idle) == (14, len(cached))
