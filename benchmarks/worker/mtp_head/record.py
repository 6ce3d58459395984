"""Records chats that a model writes by itself, with the final hidden state of every token.

    python -m benchmarks.worker.mtp_head.record FOLDER [--model MODEL] [--tokens N] [--seed N]

The model is given the start of a user's turn, and writes the rest of that turn and then its reply.
So no data set is needed. Each run adds files to FOLDER, and needs a seed of its own.
"""

import argparse
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import torch
from torch import Tensor
from transformers import AutoTokenizer

from model_engine.backends.cpu.engine import cpu_engine
from model_engine.batch import ForwardBatch
from model_engine.config import EngineConfig
from model_engine.loader.checkpoint import locate
from model_engine.runner import ModelRunner
from model_engine.step import RankResources, Row, Step
from relay_protocol.requests import SamplingParams
from relay_protocol.settings import WorkerSettings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STREAMS, BLOCKS, BLOCK_SIZE = 96, 16, 16  # A chat is cut off when it has filled its blocks.
LONGEST_QUESTION = 48
CHATS_A_FILE = 128
OPENINGS = (
    "What is|What are|What|Why do|Why is|How do|How does|How can I|Who was|Explain|Explain how|"
    "Describe|Describe the|Write a|Write a short|Write an essay on|Write a story about|Write an|"
    "Write a Python function|Tell me about|Give me|List|Can you|I need|I'm|Compare|Suggest|Discuss"
)


@dataclass
class Chat:
    tokens: list[int]
    blocks: list[int]
    seed: int
    reply_start: int = 0  # 0 while the question is being written
    hidden: list[Tensor] = field(default_factory=list)
    computed: int = 0

    def next_row(self) -> Row:
        """Questions are sampled hot for their variety, and replies nearer to what is served."""
        temperature = 0.6 if self.reply_start else 1.0
        sampling = SamplingParams(max_tokens=1, temperature=temperature, seed=self.seed)
        stop = len(self.tokens)
        return Row(self.tokens, self.computed, stop, self.blocks, stop, sampling, (0,))


class Recorder(ModelRunner):
    """It keeps the hidden states of all a step's tokens, and not only of those that sample."""

    hidden: Tensor

    def forward(self, batch: ForwardBatch) -> Tensor:
        every = torch.arange(len(batch.tokens), dtype=torch.int32)
        self.hidden = super().forward(batch._replace(wanted=every)).to(torch.bfloat16, copy=True)
        return self.hidden[batch.wanted]


def chats(path: Path, seed: int, threads: int) -> Iterator[Chat]:
    settings = WorkerSettings(kv_blocks=STREAMS * BLOCKS, max_batch_size=STREAMS)
    engine = cpu_engine(EngineConfig.of(path, settings, RankResources(threads=threads)))
    recorder = Recorder(engine.config, engine.model, engine.pool, engine.kernels)
    tokenizer, rng = AutoTokenizer.from_pretrained(path), random.Random(seed)
    turn = [{"role": "user", "content": "\0"}]
    text = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    before, after = cast(str, text).split("\0")

    def start(blocks: list[int]) -> Chat:
        opening = tokenizer.encode(before + rng.choice(OPENINGS.split("|")))
        return Chat(opening, list(blocks), rng.getrandbits(31))

    live = [start(list(range(n * BLOCKS, (n + 1) * BLOCKS))) for n in range(STREAMS)]
    longest_prompt = len(tokenizer.encode(before)) + LONGEST_QUESTION
    while True:
        live.sort(key=lambda chat: len(chat.tokens) - chat.computed == 1)
        rows = [chat.next_row() for chat in live]
        lengths = [row.stop - row.start for row in rows]
        tokens = recorder.launch(Step(rows, sum(n > 1 for n in lengths))).result().tokens
        states = torch.split(recorder.hidden, lengths)
        for index, (chat, token, hidden) in enumerate(zip(live, tokens, states, strict=True)):
            chat.hidden.append(hidden)
            chat.computed, has_ended = len(chat.tokens), token == tokenizer.eos_token_id
            if chat.reply_start and (has_ended or chat.computed == BLOCKS * BLOCK_SIZE):
                yield chat
                live[index] = start(chat.blocks)
            elif not chat.reply_start and (has_ended or chat.computed >= longest_prompt):
                chat.tokens += tokenizer.encode(after)
                chat.reply_start = len(chat.tokens)
            else:
                chat.tokens.append(token)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=800_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    source, recorded = chats(locate(args.model), args.seed, args.threads), 0
    for number in itertools.count():
        done = list(itertools.islice(source, CHATS_A_FILE))
        saved = [(torch.tensor(c.tokens), torch.cat(c.hidden), c.reply_start) for c in done]
        torch.save(saved, args.folder / f"chats-{args.seed}-{number}.pt")
        recorded += sum(len(chat.tokens) for chat in done)
        print(f"{recorded} tokens", flush=True)
        if recorded >= args.tokens:
            return


if __name__ == "__main__":
    main()
