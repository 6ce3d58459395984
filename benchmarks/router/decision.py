"""How long the router takes to hash an 8,192-token prompt and decide on it, and then to book it.

    python -m benchmarks.router.decision

A quarter of the workers prefill. Each has measured itself, holds a system prompt that all share and
a few conversations, and has requests booked. Every other prompt continues a conversation.
"""

import random
import time

from benchmarks.figures import print_header, print_row, spread
from load_test.simulator.gpus import GPUS
from load_test.simulator.hardware import LLAMA_8B
from load_test.simulator.roofline import Parallelism, Roofline
from load_test.simulator.virtual_worker import hello_of
from relay_protocol.messages import Report, Stored
from relay_protocol.requests import FinishReason, Placement, Request, SamplingParams
from relay_protocol.settings import Settings, WorkerSettings
from relay_protocol.step_time import MeasuredSpeeds
from relay_protocol.views import Blocks, WorkerLoad
from router.core import RouterCore
from router.scheduling.prefix_index import HashedPrompt

PROMPT_TOKENS, DECISIONS = 8192, 400
PROFILE = Roofline(LLAMA_8B, GPUS["h100"], Parallelism(), WorkerSettings()).profile


def tokens(count: int) -> list[int]:
    return random.choices(range(128_000), k=count)


def request(prompt: list[int]) -> Request:
    return Request(str(random.random()), prompt, SamplingParams(max_tokens=256))


def busy_router(settings: Settings, system: list[int]) -> tuple[RouterCore, list[list[int]]]:
    router, conversations = RouterCore(settings), []
    timing = MeasuredSpeeds(PROFILE.step, PROFILE.link_bytes_per_second)
    for number in range(settings.model.prefill + settings.model.decode):
        name = f"worker-{number}"
        role = "prefill" if number < settings.model.prefill else "decode"
        router.add_worker(hello := hello_of(name, name, role, PROFILE, settings), 0)
        own = [system + tokens(random.randrange(1024, 6144)) for _ in range(3)]
        hashes = {
            block
            for each in own
            for block in HashedPrompt.of(request(each), router.registry.format).hashes
        }
        load = WorkerLoad(Blocks(hello.blocks))
        router.handle_report(Report(name, load, [], [], [Stored(list(hashes))], 0, timing), 0)
        conversations += own
    for conversation in conversations:
        router.submit(request(conversation + tokens(500)), Placement(), 0)
    return router, conversations


def main() -> None:
    print_header("workers", "routing", "decision, ms: median (range)", "with its booking")
    for workers, routing in [(64, "auto"), (640, "auto"), (64, "kv"), (640, "kv")]:
        counts = {"prefill": workers // 4, "decode": workers - workers // 4}
        system = tokens(512)
        router, conversations = busy_router(
            Settings.from_flat(model="", routing=routing, **counts), system
        )
        decided, booked = [], []
        for number in range(2 * DECISIONS):
            start = random.choice(conversations) if number % 4 < 2 else system
            asked = request(start + tokens(PROMPT_TOKENS - len(start)))
            began = time.perf_counter()
            if number % 2:
                router.preview(asked, Placement(), 0)
                decided.append(1000 * (time.perf_counter() - began))
            else:
                req = router.submit(asked, Placement(), 0)
                booked.append(1000 * (time.perf_counter() - began))
                router.abort(req, FinishReason.CANCELLED, 0)
                router.take_actions(0)
        print_row(workers, routing, spread(decided, ".2f"), spread(booked, ".2f"))


if __name__ == "__main__":
    main()
