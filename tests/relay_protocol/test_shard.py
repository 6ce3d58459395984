from collections import Counter

import pytest

from relay_protocol.shard import Shard

SIZES = 1, 2, 4, 8, 16


@pytest.mark.parametrize(("kv_heads", "sizes"), [(1, SIZES), (4, SIZES), (6, (1, 2, 3, 6, 12))])
def test_each_receiver_gets_each_of_its_heads_once_from_a_rank_that_has_it(kv_heads, sizes):
    for senders in sizes:
        for receivers in sizes:
            written = Counter()
            for sender in (Shard(rank, senders) for rank in range(senders)):
                for receiver, heads in sender.sends(kv_heads, receivers):
                    assert set(heads) <= set(sender.part(kv_heads))
                    written.update((receiver.rank, head) for head in heads)
            wanted = [(r, h) for r in range(receivers) for h in Shard(r, receivers).part(kv_heads)]
            assert written == Counter(wanted)
            assert next(Shard(0, senders).sends(kv_heads, receivers))[0].leads  # for the notice
