import msgspec
import pytest

from relay_protocol.messages import DrainRequest, Promoted, PromptLogprobs, Report
from relay_protocol.requests import Logprobs, Token
from relay_protocol.views import WorkerLoad
from tests.support.virtual import VirtualCluster
from worker_runtime.packing import MESSAGE_BYTES, packed

decode = msgspec.msgpack.Decoder(list[Report | DrainRequest]).decode


def through_the_link(news):
    messages = list(packed(news))
    assert max(map(len, messages)) < MESSAGE_BYTES + 8
    return [each for message in messages for each in decode(message)]


def report(events=(), tokens=()):
    return Report("i", WorkerLoad(), list(events), list(tokens), [], 0)


@pytest.mark.parametrize("news", [[], [report(), report(), DrainRequest()]])
def test_little_news_is_one_message(news):
    assert list(map(decode, packed(news))) == [news]


def test_a_backlog_leaves_in_order_in_messages_that_are_nearly_full():
    news = [
        report(tokens=[Token(attempt, 0, step) for attempt in range(256)]) for step in range(400)
    ]
    assert through_the_link(news) == news
    assert len(list(packed(news))) == len(msgspec.msgpack.encode(news)) // MESSAGE_BYTES + 1


def test_prompt_logprobs_are_split_and_still_come_before_the_tokens():
    logprobs = [Logprobs(-at, [(token, -1.5) for token in range(20)]) for at in range(1, 4001)]
    tokens = [Token(1, choice, 5, logprobs=logprobs[0]) for choice in range(2000)]
    parts = through_the_link([report([PromptLogprobs(1, 1, logprobs), Promoted(1)], tokens)])
    said = [each for part in parts for each in (*part.events, *part.tokens)]
    scores, rest = said[:-2001], said[-2001:]
    assert rest == [Promoted(1), *tokens]
    placed = [entry for each in scores for entry in enumerate(each.logprobs, each.start)]
    assert placed == list(enumerate(logprobs, 1))


def test_a_large_snapshot_is_split_and_the_router_finds_no_gap_in_it():
    cluster = VirtualCluster(prefill=0, kv_blocks=70_000, block_size=1)
    core, router = cluster.workers["decode-0"].core, cluster.router
    for block in core.cache.blocks.take(70_000):
        core.cache.blocks.publish(block, 2**63 + block)
    core.cache.snapshot()
    parts = through_the_link([core.take_actions().report])
    for part in parts:
        router.handle_report(part, 0)
    assert len(parts) > 2 and not router.take_actions(0).commands
    assert len(router.kv_index.caches[router.registry.by_name["decode-0"]].stored) == 70_000
