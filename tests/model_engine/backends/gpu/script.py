"""Steps that between them take every branch of a GPU engine."""

from msgspec.structs import replace

from kv_cache.state_table import RowState
from model_engine.step import Step
from tests.model_engine.tiny import GREEDY, config_of, random_tokens, row

SMALL = {"block_size": 4, "kv_blocks": 48, "max_batch_size": 6, "max_prefill_tokens": 16}

HOT = replace(GREEDY, temperature=2.0, seed=1, logprobs=2)
SAMPLINGS = [
    replace(GREEDY, logprobs=1, prompt_logprobs=2),
    replace(HOT, top_k=20, logit_bias={5: 3.0}),
    replace(HOT, top_p=0.8, repetition_penalty=1.5, frequency_penalty=0.5),
    replace(GREEDY, min_tokens=50, eos_token_ids=frozenset(range(100))),
    replace(HOT, min_p=0.1, logprobs=0),
]


def config_on(device, folder, share=1.0, **options):
    config = config_of(folder, **SMALL | options)
    weights = config.weights._replace(device=device)
    return replace(
        config, device=device, weights=weights, resources=replace(config.resources, gpu_share=share)
    )


def steps(groups):
    """A row that feeds on a draw never reads its token, so the lists need not hold real outputs."""
    lengths = [21, 7, 4, 1, 10]
    tokens = [random_tokens(32, seed) for seed in range(5)]
    tables = [list(range(40 - sequence, 0, -5)) for sequence in range(5)]  # none has block 0
    done = [0] * 5

    def in_groups(blocks):
        return [block * groups + group for block in blocks for group in range(groups)]

    def copies(source, destination):
        return list(zip(in_groups([source]), in_groups([destination]), strict=True))

    forked = [*tables[4][:3], 45]
    tables = list(map(in_groups, tables))

    def advance(sequence, count=1, blocks=None, **options):
        start, done[sequence] = done[sequence], done[sequence] + count
        options |= {"sampling": SAMPLINGS[sequence], "prompt_length": lengths[sequence]}
        options["state"] = RowState(sequence if start else None, [(done[sequence], sequence)])
        return row(tokens[sequence], start, done[sequence], blocks or tables[sequence], **options)

    yield Step([advance(0, 12, choices=(), scored=True)], 1)
    yield Step([advance(0, 9, scored=True), advance(1, 7, choices=tuple(range(8)))], 2)
    yield Step([advance(1, feed=7), advance(0, feed=0)], 0)
    yield Step([advance(2, 4), advance(3), advance(4, 10), advance(0, feed=1), advance(1)], 3)
    yield Step([advance(s, feed=f) for s, f in enumerate([3, None, 0, 1, 2])], 0)  # padded to 8
    yield Step([advance(s, feed=s) for s in (4, 2, 0)], 0)  # padded to 4, where rows were before
    yield Step(
        [advance(4, blocks=in_groups(forked), feed=0)], 0
    )  # the same column, with another table
    yield Step([], 0, copies(45, 46))
    yield Step([advance(4, blocks=in_groups([*forked[:3], 47]))], 0, copies(46, 47))


def overlapped(engine):
    """Each step's result, read only after the next step is launched."""
    unread = None
    for step in steps(engine.config.groups):
        launched = engine.launch(step)
        if unread:
            yield unread.result()
        unread = launched
    yield unread.result()
