"""What an engine keeps on its device between steps, against working it all out afresh."""

import random

import pytest
import torch
from msgspec.structs import replace

from model_engine import batch
from model_engine.batch import BlockTables
from model_engine.list_tracker import ListTracker
from model_engine.sampling import penalties, sampler
from model_engine.sampling.penalties import TokenCounts
from model_engine.step import Step
from tests.model_engine.tiny import GREEDY, load, random_tokens, row, run

CPU, VOCAB = torch.device("cpu"), 9


def test_a_list_keeps_its_index_until_it_is_the_longest_unused():
    tracker, (a, b, c, d) = ListTracker(3), ([1], [1], [2], [3])
    first = tracker.assign([a, b, c, a])
    assert first[0] == first[3] and len(set(first)) == 3
    tracker.assign([a, c])
    assert tracker.assign([d, a, c]) == [first[1], first[0], first[2]]
    with pytest.raises(ValueError, match="4 sequences, and room for 3"):
        tracker.assign([a, b, c, d])


def test_only_what_a_list_has_gained_is_copied():
    tracker, items = ListTracker(2), [4, 5]
    [index], deltas = tracker.follow([items])
    assert deltas == [(index, 0, [4, 5])] and tracker.follow([items])[1] == []
    items.append(6)
    assert tracker.follow([items, items])[1] == [(index, 2, [6])]


@pytest.mark.parametrize("seed", range(5))
def test_tables_are_right_as_sequences_come_grow_and_go(seed):
    rng, tables = random.Random(seed), BlockTables(4, 40, 4, CPU)
    lists = [[index] for index in range(6)]
    for _ in range(200):
        rng.choice(lists).extend(rng.choices(range(99), k=rng.randrange(4)))
        if rng.random() < 0.2:
            lists[rng.randrange(6)] = [rng.randrange(99)]
        chosen = rng.choices(lists, k=rng.randint(1, 4))
        indices = tables.update([row([0], blocks=blocks) for blocks in chosen])
        for table, blocks in zip(
            tables.gather(torch.tensor(indices))[0].tolist(), chosen, strict=True
        ):
            assert table[: len(blocks)] == blocks[:10]


def counted_afresh(tokens, prompt_length):
    prompt, output = tokens[:prompt_length], tokens[prompt_length:]
    return [(token in prompt) + 2 * output.count(token) for token in range(VOCAB)]


@pytest.mark.parametrize("seed", range(5))
def test_counts_are_right_through_drafts_unread_draws_and_evictions(seed):
    rng, counts = random.Random(seed), TokenCounts(3, VOCAB, CPU)

    def some(low, high):
        return rng.choices(range(VOCAB), k=rng.randint(low, high))

    sequences = [(tokens, len(tokens)) for tokens in (some(1, 5) for _ in range(5))]
    for _ in range(200):
        previous, rows, expected = some(4, 4), [], []
        for tokens, prompt in rng.sample(sequences, rng.randint(1, 3)):
            tokens += some(0, 2)
            at, given = len(tokens), {"prompt_length": prompt}
            if rng.random() < 0.3:
                feed = rng.randrange(4)
                rows.append(row(tokens, at, at + 1, feed=feed, **given))
                expected.append(counted_afresh([*tokens, previous[feed]], prompt))
                continue
            guessed = tokens + some(0, 3)
            if with_own_row := rng.random() < 0.7:  # A drafter's later passes have none.
                rows.append(row(tokens, at - 1, **given))
            rows += [
                row(guessed, p, p + 1, own_tokens=tokens, **given) for p in range(at, len(guessed))
            ]
            stops = range(at + 1 - with_own_row, len(guessed) + 1)
            expected += [counted_afresh(guessed[:stop], prompt) for stop in stops]
        assert counts.of(rows, torch.tensor(previous)).tolist() == expected


@pytest.mark.parametrize("module", [batch, penalties])
def test_an_upload_that_fails_is_made_again(llama, monkeypatch, module):
    """A drafting pass can fail, and its sequences then go on."""
    sampling = replace(GREEDY, frequency_penalty=-50, logprobs=0)

    def second_draw(fails):
        engine, tokens, blocks = load(llama[0]), random_tokens(16), [5]
        run(engine, row(tokens, blocks=blocks, sampling=sampling))
        tokens.append(7)
        blocks.append(6)
        second = row(tokens, 16, blocks=blocks, sampling=sampling, prompt_length=16)
        if fails:
            with monkeypatch.context() as patch, pytest.raises(TypeError):
                patch.setattr(module, "upload_ints", None)
                run(engine, second)
        return run(engine, second)

    after_failing = second_draw(fails=True)
    assert after_failing == second_draw(fails=False) and after_failing.tokens == [7]


def test_a_deferred_draw_that_fails_is_not_made_again_on_the_logits_it_changed(llama, monkeypatch):
    engine = load(llama[0])
    launched = engine.launch(Step([row([1, 2, 3])], 1, defers_draws=True))
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(sampler, "_mask", None)
        run(engine, row([4]))
    with pytest.raises(RuntimeError, match="draws failed"):
        launched.result()
