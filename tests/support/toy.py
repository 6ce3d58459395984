"""A toy model whose KV is a hash chain, and whose next token depends on every entry it reads.

So a single wrong, stale or overwritten block changes the output. Some versions of it also have
sliding windows and a recurrent state, which are cached apart and are checked in the same way.
"""

import copy
import random
from collections import deque
from itertools import accumulate, count

import numpy as np

from guided_decoding.backend import GrammarBackend
from guided_decoding.state import GuidedDecodingState
from model_engine.step import StepResult
from relay_protocol.requests import Logprobs
from worker_runtime.spec_decode.proposer import Draft, Proposer

VOCABULARY, STAGES = 50, 3
# By model name: the window of each paged group, where 0 is full attention, and if it has a state.
TOYS = {
    "toy": ((0,), False),
    "toy-windows": ((0, 0, 5, 8), False),
    "toy-sliding": ((9,), False),
    "toy-state": ((0,), True),
    "toy-hybrid": ((0, 6), True),
}
GRAMMAR_BACKEND = GrammarBackend([bytes([byte]) for byte in range(255)])


def kv_of(tokens, before=0):
    return list(accumulate(tokens, lambda kv, token: hash((kv, token)), initial=before))[1:]


def inputs_of(tokens, images):
    """An image's key stands for its features, which take the place of its tokens."""
    inputs = list(tokens)
    for image in images:
        for start, stop in image.runs:
            inputs[start:stop] = [image.key] * len(inputs[start:stop])
    return inputs


def encode_image(data):
    return np.frombuffer(data, np.uint8)


def next_token(kv, seed, choice, constraint=None):
    noise = hash((tuple(kv), seed, choice))
    if constraint is None:
        return noise % VOCABULARY
    mask = int.from_bytes(constraint.allowed or b"\xff" * 8, "little")
    allowed = [token for token in range(VOCABULARY) if mask >> token & 1]
    return allowed[(noise + round(100 * constraint.temperature)) % len(allowed)]


def entropy_of(kv):
    return float(kv[-1] % 13 == 0)


def expected_output(request, choice=0):
    kv = kv_of(inputs_of(request.prompt, request.images), request.adapter_key)
    output, sampling = [], request.sampling
    state, finish = GuidedDecodingState(request, GRAMMAR_BACKEND), None
    while not finish:
        constraint = state.constraint() if request.guidance else None
        output.append(next_token(kv, sampling.seed, choice, constraint))
        finish = state.accept(output[-1], entropy_of(kv))
        kv += kv_of(output[-1:], kv[-1])
    return output


class Oracle(Proposer):
    """Lookups find little in the toy's output. This knows it, and gets a fifth of it wrong."""

    def __init__(self):
        self.random = random.Random(0)
        self.outputs = {}
        self.pass_seconds = self.seconds = 0.0

    def propose(self, widths):
        raise AssertionError("the core ran a draft model itself")

    def run(self, widths, choose_longer=list):
        drafts = {}
        for sequence, width in widths.items():
            if sequence not in self.outputs:
                self.outputs[sequence] = expected_output(sequence.request, sequence.choices[0])
            ahead = self.outputs[sequence][len(sequence.tokens) - sequence.prompt_length :]
            tokens = [token if self.random.random() < 0.8 else 7 for token in [*ahead, 8, 9]]
            drafts[sequence] = Draft(tokens[:width])
        return drafts

    def forget(self, sequence):
        self.outputs.pop(sequence, None)


class TrainedOracle(Oracle):
    """It is confident of exactly the tokens that it gets right."""

    is_trained = True

    def __init__(self, block_size=0):
        super().__init__()
        self.block_size, self.passes = block_size, 0

    def run(self, widths, choose_longer=list):
        whole, drafts, going = super().run(widths), {}, list(widths)
        depths = count(self.block_size or 1)
        while going and (depth := next(depths)):
            self.passes += 1
            for sequence in going:
                tokens = whole[sequence].tokens[:depth]
                drafts[sequence] = Draft(tokens, 0, tuple(0.05 if t == 7 else 0.95 for t in tokens))
            short = {each: drafts[each] for each in going if depth < len(whole[each].tokens)}
            going = short and choose_longer(short)
        return drafts


class ToyDevice:
    """Like a GPU, it runs a step some time after its launch. It checks every block that is read."""

    def __init__(self, hello, host_pages=0):
        self.size, self.windows = hello.format.block_size, hello.format.windows
        self.blocks, self.has_states = hello.blocks, hello.endpoint.states > 0
        self.memory = [[None] * self.size for _ in range(hello.blocks + hello.endpoint.states)]
        self.swapped = {}  # by pool, tier and slot
        self.host_pages = host_pages
        self.is_disk_failing = not hello.paging  # No paged sequence would survive that for long.
        self._pass = None  # the paged row whose pass is under way, and its next stage
        self.queued = deque()
        self.drawn = []
        self.adapters = set()
        self._doomed = set()  # the token lists of rows whose last step failed
        self._seen = {}  # by identity: each list that a row has named, and what it then held

    def copy(self, job):
        """One copy in eight to or from a failing disk fails, and so does reading what that left."""
        failed = set()
        for index, ((tier, slot), (to_tier, to_slot)) in enumerate(job.moves):
            store, place = self._locate(job.pool, tier, slot)
            block = store[place]
            is_unlucky = self.is_disk_failing and hash((block[-1] or 0, slot)) % 8 == 0
            if "disk" in (tier, to_tier) and (is_unlucky or block == [0] * self.size):
                failed.add(index)
            store, place = self._locate(job.pool, to_tier, to_slot)
            store[place] = [0] * self.size if index in failed else list(block)
        return failed

    def scribble(self, sequence, count):
        """A trained drafter writes in the places of the tokens that it guesses."""
        table = sequence.table.groups[0].blocks
        for at in range(sequence.scheduled, sequence.scheduled + count):
            self.memory[table[at // self.size]][at % self.size] = "a guess"

    def load_adapter(self, adapter, evicted):
        self.adapters = self.adapters - {evicted} | {adapter.key}

    def expert_load(self):
        return None

    def launch(self, step):
        for row in step.rows:
            assert not row.adapter or row.adapter in self.adapters, "an adapter is not loaded"
            _check_images(row)
            assert row.own_tokens is None or row.own_tokens == row.tokens[: len(row.own_tokens)]
            for items in (row.own_tokens or row.tokens, row.blocks):
                _, before = self._seen.get(id(items), (items, []))
                assert items[: len(before)] == before, "a list that an engine follows was changed"
                self._seen[id(items)] = items, list(items)
        rows = step.rows if step.defers_draws else map(copy.copy, step.rows)
        inputs = [(row, row.tokens[: row.stop], list(row.blocks)) for row in rows]
        self.queued.append((step, inputs))

    def fail_oldest(self):
        rows = [row for row, _, _ in self.queued.popleft()[1]]
        self._doomed, self.drawn = {id(row.tokens) for row in rows if self.queued}, []

    def run_oldest(self):
        step, inputs = self.queued.popleft()
        for source, destination in step.copies:
            self.memory[destination] = list(self.memory[source])
        result = StepResult([])
        for index, (row, tokens, blocks) in enumerate(inputs):
            if id(row.tokens) in self._doomed:
                result.tokens += [-1] * len(row.choices)
                continue
            fed = tokens[row.start :] if row.feed is None else [self.drawn[row.feed]]
            kv = kv_of(inputs_of(tokens[: row.start] + fed, row.images), row.adapter)
            if (stages := step.paging) and self._has_damage(row, stages):
                return StepResult([], read_damaged_page=True)
            for group in range(len(self.windows)):
                self._attend(row, kv, group, blocks[group :: len(self.windows)], stages)
            if self.has_states and not (stages and stages.start):
                self._recur(row, kv)
            if stages and stages.stop < STAGES:
                break
            for choice in row.choices:
                if row.constraint and row.constraint.wants_entropy:
                    result.entropies[len(result.tokens)] = entropy_of(kv)
                result.tokens.append(next_token(kv, row.sampling.seed, choice, row.constraint))
            if row.scored:
                positions = range(row.start + 1, min(row.stop + 1, row.prompt_length))
                result.scores[index] = [Logprobs(-float(at), []) for at in positions]
        self.drawn, self._doomed = result.tokens, set()
        return result

    def _has_damage(self, row, stages):
        assert not stages.start or self._pass == (row, stages.start), "a pass was broken"
        self._pass = row, stages.stop
        return any(self._page(page) == [0] * self.size for page in stages.pages)

    def _page(self, page):
        on_disk = page - self.host_pages
        return self.swapped[(0, "host", page) if on_disk < 0 else (0, "disk", on_disk)]

    def _attend(self, row, kv, group, table, stages):
        """As a real layer does, this stores the whole row before it reads."""
        first = max(0, row.start + 1 - (self.windows[group] or row.stop))
        for at in range(row.start, row.stop):
            self.memory[table[at // self.size]][at % self.size] = kv[at] + group
        blocks = [self.memory[x] for x in table[first // self.size : -(-row.stop // self.size)]]
        if stages and not self.windows[group]:
            pages = list(map(self._page, stages.pages[group :: self.windows.count(0)]))
            is_same = pages[stages.resident :] == blocks[stages.resident : len(pages)]
            assert is_same, "a row read a wrong block"
            blocks[: len(pages)] = pages
        read = [entry for block in blocks for entry in block][first % self.size :]
        wanted = [entry + group for entry in kv[first:]]
        assert read[: len(wanted)] == wanted, "a row read a wrong block"

    def _recur(self, row, kv):
        source, writes = row.state
        read = None if source is None else self.memory[self.blocks + source]
        assert read == (self._state(kv, row.start) if row.start else None), (
            "a row read a wrong state"
        )
        assert writes[-1][0] == row.stop
        for position, slot in writes:
            self.memory[self.blocks + slot] = self._state(kv, position)

    def _state(self, kv, position):
        return [-kv[position - 1]] * self.size

    def _locate(self, pool, tier, slot):
        if tier == "pool":
            return self.memory, pool * self.blocks + slot
        return self.swapped, (pool, tier, slot)


def _check_images(row):
    for image in row.images:
        for start, stop in image.runs:
            if max(start, row.start) < min(stop, row.stop):
                assert row.features[image.key][0] == image.key, "a row has the wrong features"
                assert stop <= row.stop or not image.is_bidirectional, "a chunk splits an image"
