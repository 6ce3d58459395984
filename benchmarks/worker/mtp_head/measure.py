"""Decode rates with a fitted next-token layer, over those of a cluster that never loaded it.

    python -m benchmarks.worker.mtp_head.measure FITTED [--streams N] [--rounds N] [--temperature T]

The two clusters have the default settings, and take turns. The one without the layer also runs
prompt lookup, whose gain shows how much of the text merely repeats itself.
"""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import kvrelay
from benchmarks.figures import print_header, print_row, spread

TOKENS = 128
REPEAT_LENGTH = 6
# The layer was fitted to prompts that the model made up, so it has seen none of these.
PROMPTS = [
    "Why does the moon cause two tides a day?",
    "My bread comes out dense. What am I doing wrong?",
    "Draft a polite email that asks a landlord to repair a heater.",
    "Summarize the causes of the French Revolution.",
    "In Python, how would I count the words in a text file?",
    "Plan a weekend in Lisbon for a family with two children.",
    "Which is better for a beginner, the guitar or the piano?",
    "Tell a bedtime story about a lighthouse keeper and a whale.",
    "Teach me how vaccines train the immune system.",
    "Should a small shop borrow money in order to grow?",
    "Help me prepare for a job interview as a nurse.",
    "Where do glaciers come from, and how do they shape valleys?",
    "Introduce the rules of chess to a child.",
    "Is it a good idea to run every day?",
    "When should a program use a hash table instead of a list?",
    "Argue that cities should plant more trees.",
]


class Side(NamedTuple):
    client: kvrelay.Client
    speculative: str


class Run(NamedTuple):
    rate: float  # tokens a second, from the first token to the last
    replies: list[list[int]]
    drafted: int
    accepted: int


def run(client: kvrelay.Client, prompts: list[str], temperature: float) -> Run:
    def ask(prompt: str) -> list[tuple[int, float]]:
        stream = client.stream(chat(prompt), max_tokens=TOKENS, temperature=temperature, seed=0)
        return [(token, time.monotonic()) for output in stream for token in output.token_ids]

    client.generate_batch(list(map(chat, prompts)), max_tokens=1)  # This caches the prompts.
    before = drafts(client)
    with ThreadPoolExecutor(len(prompts)) as threads:
        arrivals = list(threads.map(ask, prompts))
    replies = [[token for token, _ in each] for each in arrivals]
    seconds = max(each[-1][1] for each in arrivals) - min(each[0][1] for each in arrivals)
    counts = (now - then for now, then in zip(drafts(client), before, strict=True))
    return Run(sum(len(reply) - 1 for reply in replies) / seconds, replies, *counts)


def chat(prompt: str) -> kvrelay.Chat:
    return kvrelay.Chat([{"role": "user", "content": prompt}])


def drafts(client: kvrelay.Client) -> tuple[int, int]:
    workers = client.cluster().workers
    return sum(each.drafted for each in workers), sum(each.accepted for each in workers)


def repeated_share(replies: list[list[int]]) -> float:
    """Of all runs of `REPEAT_LENGTH` tokens, the share that the same reply has had before."""
    runs = [list(zip(*(x[at:] for at in range(REPEAT_LENGTH)), strict=False)) for x in replies]
    return 1 - sum(len(set(each)) for each in runs) / sum(map(len, runs))


def compare(sides: dict[str, Side], streams: int, rounds: int, temperature: float) -> None:
    """Each side's runs are compared with the first side's."""
    runs: dict[str, list[Run]] = {name: [] for name in sides}
    for number in range(rounds):
        prompts = [PROMPTS[(number + stream) % len(PROMPTS)] for stream in range(streams)]
        for name in random.Random(number).sample(list(sides), len(sides)):
            client, speculative = sides[name]
            client.levers(speculative=speculative)
            runs[name].append(run(client, prompts, temperature))
    for name, own in runs.items():
        pairs = list(zip(own, next(iter(runs.values())), strict=True))
        print_row(
            name,
            streams,
            f"{statistics.median(each.rate for each in own):.0f}",
            spread((ours.rate / plain.rate for ours, plain in pairs), ".2f"),
            f"{sum(each.accepted for each in own)} of {sum(each.drafted for each in own)}",
            all(ours.replies == plain.replies for ours, plain in pairs),
            f"{repeated_share([reply for each in own for reply in each.replies]):.1%}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fitted", help="the folder that `fit` wrote")
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=32)
    parser.add_argument("--temperature", type=float, default=0)
    args = parser.parse_args()
    with (
        kvrelay.Cluster(args.fitted) as without,
        kvrelay.Cluster(args.fitted, speculative="mtp") as loaded,
        without.client() as plain,
        loaded.client() as drafting,
    ):
        sides = {
            "none": Side(plain, "off"),
            "prompt-lookup": Side(plain, "prompt-lookup"),
            "mtp, turned off": Side(drafting, "off"),
            "mtp": Side(drafting, "mtp"),
        }
        print_header(
            "proposer", "streams", "tokens/s", "ratio", "accepted", "same replies", "repeated"
        )  # fmt: skip
        compare(sides, args.streams, args.rounds, args.temperature)


if __name__ == "__main__":
    main()
