import random

import pytest

from kv_cache.groups import groups_of
from relay_protocol.messages import KvFormat


def groups(windows, has_state=False, block_size=4):
    return groups_of(KvFormat("", "", block_size, "", 100, windows, 1000 * has_state))


def test_a_window_holds_and_sends_itself_and_one_block():
    gemma = groups((0, 16, 16))
    assert [gemma.held(blocks) for blocks in (1, 5, 40)] == [3, 15, 40 + 2 * 5]
    assert gemma.transfer_bytes(40) == 5000
    assert groups((0,), has_state=True).transfer_bytes(3) == 1300


def test_windows_let_a_pool_hold_a_longer_sequence():
    assert groups((0,)).longest_sequence(pool=30, chunk=8, limit=999) == 120
    assert groups((0, 16)).longest_sequence(pool=60, chunk=8, limit=999) == (60 - 4 - 3) * 4
    assert groups((16,)).longest_sequence(pool=7, chunk=8, limit=999) == 999
    assert groups((16,)).longest_sequence(pool=6, chunk=8, limit=999) == 24


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("windows", [(0,), (0, 0, 5, 8), (9,)])
def test_each_cache_resumes_at_the_furthest_boundary_that_all_its_groups_allow(windows, has_state):
    rng, model, hashes = random.Random(0), groups(windows, has_state), [*range(100, 124, 2)]

    def can_resume(cache, boundary):
        return all(set(g.keys(hashes[g.first(boundary) : boundary])) <= cache for g in model.all)

    for _ in range(200):
        caches = [
            {key for group in model.all for key in group.keys(hashes) if rng.random() < 0.85}
            for _ in range(3)
        ]
        limits = {}
        for bit, cache in enumerate(caches):
            has_all = (n for n in range(13) if windows[0] or set(hashes[:n]) <= cache)
            limit = max(has_all)
            limits[limit] = limits.get(limit, 0) | 1 << bit

        def holders(key, caches=caches):
            return sum(1 << bit for bit, cache in enumerate(caches) if key in cache)

        points = list(model.resume_points(hashes, limits, holders))
        for bit, cache in enumerate(caches):
            wanted = max(n for n in range(13) if can_resume(cache, n))
            assert [n for n, mask in points if mask >> bit & 1] == [wanted] * bool(wanted)
