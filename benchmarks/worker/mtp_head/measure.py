"""Decode rates with a fitted next-token layer, over those of a cluster that never loaded it.

    python -m benchmarks.worker.mtp_head.measure FITTED [--streams N ...] [--temperature T]

The two clusters have the default settings, and take turns. The one without the layer also runs
prompt lookup, whose gain shows how much of the text merely repeats itself.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import kvrelay
from benchmarks.figures import print_header, print_row, spread

TOKENS, PROMPTS_ALONE = 128, 4  # A run with one stream asks that many prompts, one after another.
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


class Run(NamedTuple):
    rate: float  # tokens a second, from each batch's first token to its last
    replies: list[list[int]]
    drafted: int
    accepted: int


def run(client: kvrelay.Client, batches: list[list[str]], temperature: float) -> Run:
    def ask(prompt: str) -> list[tuple[int, float]]:
        stream = client.stream(chat(prompt), max_tokens=TOKENS, temperature=temperature, seed=0)
        return [(token, time.monotonic()) for output in stream for token in output.token_ids]

    before, replies, seconds = drafts(client), [], 0.0
    for prompts in batches:
        client.generate_batch(list(map(chat, prompts)), max_tokens=1)  # This caches the prompts.
        with ThreadPoolExecutor(len(prompts)) as threads:
            arrivals = list(threads.map(ask, prompts))
        replies += [[token for token, _ in each] for each in arrivals]
        seconds += max(each[-1][1] for each in arrivals) - min(each[0][1] for each in arrivals)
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


def compare(
    clients: dict[str, kvrelay.Client], streams: int, rounds: int, temperature: float
) -> None:
    """`clients` has the cluster that runs each value of `speculative`."""
    runs: dict[str, list[Run]] = {name: [] for name in clients}
    for number in range(rounds):
        count = PROMPTS_ALONE if streams == 1 else streams
        prompts = [PROMPTS[(number * count + at) % len(PROMPTS)] for at in range(count)]
        batches = [prompts[at : at + streams] for at in range(0, count, streams)]
        for name in list(clients)[:: 1 if number % 2 else -1]:
            clients[name].levers(speculative=name)
            runs[name].append(run(clients[name], batches, temperature))
    for name, own in runs.items():
        pairs = list(zip(own, runs["off"], strict=True))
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
    parser.add_argument("--speculative", nargs="+", default=["prompt-lookup", "mtp"])
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--rounds", type=int, default=8)
    args = parser.parse_args()
    with (
        kvrelay.Cluster(args.fitted) as without,
        kvrelay.Cluster(args.fitted, speculative="mtp") as loaded,
        without.client() as plain,
        loaded.client() as drafting,
    ):
        clients = {x: drafting if "mtp" in x else plain for x in ("off", *args.speculative)}
        print_header(
            "proposers", "streams", "tokens/s", "ratio", "accepted", "same replies", "repeated"
        )  # fmt: skip
        for streams in args.streams:
            compare(clients, streams, args.rounds, args.temperature)


if __name__ == "__main__":
    main()
