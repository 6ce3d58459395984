"""A prompt of four times the KV pool, beside the same prompt in a pool that holds it.

python -m benchmarks.worker.paging [MODEL] [--rounds 3]
"""

import argparse
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from typing import NamedTuple

from benchmarks import servers
from benchmarks.figures import print_header, print_row, spread
from kvrelay import Client

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
POOL, OUTPUT = 120, 48  # blocks, and tokens
PROMPT = 4 * POOL * 16
FLAGS = {
    "large pool": ["--kv-blocks", str(5 * POOL)],
    "host memory": ["--kv-blocks", str(POOL), "--swap-host-mib", "512"],
    "disk": ["--kv-blocks", str(POOL), "--swap-disk-mib", "512"],
}


class Reply(NamedTuple):
    tokens: list[int]
    first_token: float
    tokens_per_second: float


def timed_reply(client: Client, seed: int) -> Reply:
    prompt, began = random.Random(seed).choices(range(1000, 9000), k=PROMPT), time.monotonic()
    stream = client.stream(prompt, max_tokens=OUTPUT, temperature=0, ignore_eos=True)
    arrivals = [(token, time.monotonic()) for delta in stream for token in delta.token_ids]
    first, last = arrivals[0][1], arrivals[-1][1]
    return Reply([token for token, _ in arrivals], first - began, (OUTPUT - 1) / (last - first))


def bystander_gaps(client: Client, seed: int) -> list[float]:
    """The token gaps of short streams, one at a time, while a long prompt is served."""
    gaps = []
    with ThreadPoolExecutor(1) as thread:
        long = thread.submit(timed_reply, client, seed)
        while not long.done():
            stream = client.stream([1000], max_tokens=400, temperature=1, ignore_eos=True)
            arrivals = [time.monotonic() for _ in stream]
            gaps += [later - earlier for earlier, later in pairwise(arrivals)]
    long.result()
    return sorted(gaps)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    replies: dict[str, list[Reply]] = {name: [] for name in FLAGS}
    gaps = {}
    with ExitStack() as stack:
        running = {}
        for name, flags in FLAGS.items():
            port = str(servers.free_port())
            serve = servers.kvrelay(args.model, "--prefill", "0", "--grpc-port", port, *flags)
            running[name] = stack.enter_context(serve), f"{servers.HOST}:{port}"
            running[name][0].pause()
        for seed in range(args.rounds + 1):
            for name, (server, address) in running.items():
                server.resume()
                with Client(address) as client:
                    if seed < args.rounds:
                        replies[name].append(timed_reply(client, seed))
                    else:
                        gaps[name] = bystander_gaps(client, seed)
                server.pause()
    titles = "first token, s", "tokens/s", "ratio", "same tokens", "other gaps: p99, worst, ms"
    print_header("the KV is in", *titles)
    for name, own in replies.items():
        pairs = list(zip(own, replies["large pool"], strict=True))
        print_row(
            name,
            spread((each.first_token for each in own), ".1f"),
            spread((each.tokens_per_second for each in own), ".1f"),
            spread((a.tokens_per_second / b.tokens_per_second for a, b in pairs), ".2f"),
            all(a.tokens == b.tokens for a, b in pairs),
            f"{1000 * gaps[name][len(gaps[name]) * 99 // 100]:.0f}, {1000 * gaps[name][-1]:.0f}",
        )
    return int(len({repr([each.tokens for each in own]) for own in replies.values()}) > 1)


if __name__ == "__main__":
    sys.exit(main())
