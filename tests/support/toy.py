"""A toy model whose KV is a hash chain, and whose next token depends on every entry it reads.

So a single wrong, stale or overwritten block changes the output.
"""

from collections import deque
from itertools import accumulate

from model_engine.step import StepResult
from relay_protocol.requests import Logprobs

VOCABULARY = 50


def kv_of(tokens, before=0):
    return list(accumulate(tokens, lambda kv, token: hash((kv, token)), initial=before))[1:]


def next_token(kv, seed, choice):
    return hash((tuple(kv), seed, choice)) % VOCABULARY


def expected_output(request, choice=0):
    kv, output, sampling = kv_of(request.prompt), [], request.sampling
    while not (output and sampling.finish_reason(output[-1], len(output))):
        output.append(next_token(kv, sampling.seed, choice))
        kv += kv_of(output[-1:], kv[-1])
    return output


class ToyDevice:
    """Like a GPU, it runs a step some time after its launch. It checks every block that is read."""

    def __init__(self, blocks, block_size):
        self.size = block_size
        self.memory = [[None] * block_size for _ in range(blocks)]
        self.queued = deque()
        self.drawn = []
        self._doomed = set()  # the token lists of rows whose last step failed

    def launch(self, step):
        inputs = [(row, row.tokens[: row.stop], list(row.blocks)) for row in step.rows]
        self.queued.append((step.copies, inputs))

    def fail_oldest(self):
        rows = [row for row, _, _ in self.queued.popleft()[1]]
        self._doomed, self.drawn = {id(row.tokens) for row in rows if self.queued}, []

    def run_oldest(self):
        copies, inputs = self.queued.popleft()
        for source, destination in copies:
            self.memory[destination] = list(self.memory[source])
        result = StepResult([])
        for index, (row, tokens, blocks) in enumerate(inputs):
            if id(row.tokens) in self._doomed:
                result.tokens += [-1] * len(row.choices)
                continue
            fed = tokens[row.start :] if row.feed is None else [self.drawn[row.feed]]
            kv = [entry for block in blocks for entry in self.memory[block]][: row.start]
            assert kv == kv_of(tokens[: row.start]), "a row read a wrong block"
            for at, entry in enumerate(kv_of(fed, kv[-1] if kv else 0), row.start):
                kv.append(entry)
                self.memory[blocks[at // self.size]][at % self.size] = entry
            result.tokens += [next_token(kv, row.sampling.seed, c) for c in row.choices]
            if row.scored:
                positions = range(row.start + 1, min(row.stop + 1, row.prompt_length))
                result.scores[index] = [Logprobs(-float(at), []) for at in positions]
        self.drawn, self._doomed = result.tokens, set()
        return result
