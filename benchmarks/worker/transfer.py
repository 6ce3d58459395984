"""What moving a prompt's KV costs: beside a bare NIXL WRITE, and inside a real cluster.

    python -m benchmarks.worker.transfer [MODEL]

Both run once over cross-memory attach, as within a host, and once over TCP, as between hosts.
"""

import argparse
import multiprocessing
import os
import queue
import random
import statistics
import threading
import time
from itertools import pairwise
from multiprocessing.connection import Connection

import numpy as np
import torch
from nixl import _bindings as nixl

from benchmarks.figures import print_header, print_row, spread
from kv_cache.groups import FULL_ATTENTION
from kv_transfer.batch_rows import BatchRows, Staged
from kv_transfer.data_plane import DataPlane
from kv_transfer.events import ExpectWrites, SendFinished, StartSend, TransferEvent, WriteComplete
from kv_transfer.nixl.agent import NixlAgent
from kv_transfer.nixl.agents import AgentGroup
from kvrelay import Cluster
from model_engine.backends.cpu.memory import huge_pages
from model_engine.loader.checkpoint import locate
from model_engine.loader.config import load_spec
from model_engine.spec import ModelSpec
from relay_protocol.messages import Endpoint, Failed, Hello, KvFormat, Manifest
from relay_protocol.settings import StepLimits
from relay_protocol.views import Role

TRANSPORTS = {"cma": "all", "tcp": "tcp"}  # as UCX_TLS
BLOCK, POOL_BLOCKS, PROMPT_TOKENS = 16, 1024, 2048
PATIENCE = 60  # seconds


class End:
    """A worker's pool and data plane, with nothing else of the worker."""

    def __init__(self, role: Role, block_bytes: int) -> None:
        self.pool = huge_pages(POOL_BLOCKS * block_bytes).view(POOL_BLOCKS, block_bytes)
        self.pool.view(torch.int64).random_()
        agent = AgentGroup(NixlAgent(role, self.pool))
        self.hello = Hello(
            worker=role,
            incarnation=role,
            role=role,
            pid=os.getpid(),
            device="cpu",
            blocks=POOL_BLOCKS,
            max_context=POOL_BLOCKS * BLOCK,
            limits=StepLimits(1, PROMPT_TOKENS, PROMPT_TOKENS),
            format=KvFormat("none", "bfloat16", BLOCK, "none", block_bytes),
            endpoint=agent.endpoint,
        )
        self._news: queue.Queue[TransferEvent] = queue.Queue()
        self.plane = DataPlane(agent, self.hello, self._news.put)
        self._thread = threading.Thread(target=self.plane.run)

    def __enter__(self) -> "End":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.plane.close()
        self._thread.join()

    def hear(self, kind: type[TransferEvent]) -> None:
        while not isinstance(news := self._news.get(timeout=PATIENCE), kind):
            if isinstance(news, Failed):
                raise RuntimeError(news.error)

    def checksums(self, blocks: list[int]) -> list[int]:
        return [int(self.pool[block].view(torch.int64).sum()) for block in blocks]


class BareWriter:
    """NIXL with nothing around it: no thread, no notification, and a spinning wait."""

    def __init__(self, pool: torch.Tensor, peer: Endpoint) -> None:
        self._agent = agent = nixl.nixlAgent("bare", nixl.nixlAgentConfig())
        agent.createBackend("UCX", {})
        agent.registerMem(nixl.nixlRegDList(nixl.DRAM_SEG, [(pool.data_ptr(), pool.nbytes, 0, "")]))
        agent.loadRemoteMD(peer.ranks[0].metadata)
        size = pool[0].nbytes

        def prepare(name: str, address: int) -> int:
            blocks = [(address + size * block, size, 0) for block in range(len(pool))]
            return int(agent.prepXferDlist(name, nixl.nixlXferDList(nixl.DRAM_SEG, blocks)))

        self._local = prepare(nixl.NIXL_INIT_AGENT, pool.data_ptr())
        self._remote = prepare(f"{peer.agent}/0", peer.ranks[0].address)

    def write(self, sources: list[int], destinations: list[int]) -> None:
        here, there = np.array(sources, np.int32), np.array(destinations, np.int32)
        handle = self._agent.makeXferReq(nixl.NIXL_WRITE, self._local, here, self._remote, there)
        status = self._agent.postXferReq(handle)
        while status == nixl.NIXL_IN_PROG:
            status = self._agent.getXferStatus(handle)
        self._agent.releaseXferReq(handle)


def receive(pipe: Connection, block_bytes: int) -> None:
    """The other process. It answers "listen" with a time of arrival, and blocks with checksums."""
    with End("decode", block_bytes) as end:
        pipe.send(end.hello)
        while order := pipe.recv():
            if order == "listen":
                end.plane.submit(ExpectWrites(True))
                pipe.send(None)
                end.hear(WriteComplete)
                pipe.send(time.monotonic())  # one clock serves every process of a host
                end.plane.submit(ExpectWrites(False))
            else:
                pipe.send(end.checksums(order))


def staged(attempt: int, blocks: list[int]) -> Staged:
    """A step that computed a whole prompt."""
    slot = Staged()
    slot.stage(
        BatchRows(
            request_ids=[attempt],
            request_pool_indices=[0],
            input_lengths=[len(blocks) * BLOCK],
            prefill_lengths=[len(blocks) * BLOCK],
            extend_prefix_lens=[0],
            decode_input_ids=[[0]],
            spec_candidate_ids=[[]],
            num_extends=1,
            tables={FULL_ATTENTION: [blocks]},
            state_prefix_cached=[False],
        )
    )
    return slot


def send(pipe: Connection, block_bytes: int, transport: str, pairs: int) -> None:
    peer: Hello = pipe.recv()
    rng = random.Random(0)

    def bare(attempt: int, sources: list[int], destinations: list[int]) -> float:
        began = time.monotonic()
        writer.write(sources, destinations)
        return time.monotonic() - began

    def plane(attempt: int, sources: list[int], destinations: list[int]) -> float:
        """From staging a step until the receiver knows that it has the blocks."""
        manifest = Manifest(attempt, peer.incarnation, peer.endpoint.agent, 0, destinations)
        end.plane.submit(StartSend(manifest, len(sources) * BLOCK, slot=0))
        pipe.send("listen")
        pipe.recv()
        began = time.monotonic()
        end.plane.submit(staged(attempt, sources))
        end.hear(SendFinished)
        return float(pipe.recv() - began)

    with End("prefill", block_bytes) as end:
        end.plane.submit(peer)
        writer = BareWriter(end.pool, peer.endpoint)
        for tokens in (512, PROMPT_TOKENS):
            size = tokens // BLOCK * block_bytes
            rates: dict[object, list[float]] = {bare: [], plane: []}
            for attempt in range(pairs + 1):  # the first pair connects, and is not counted
                for way in (bare, plane) if attempt % 2 else (plane, bare):
                    here, there = (rng.sample(range(POOL_BLOCKS), tokens // BLOCK) for _ in "ab")
                    rates[way].append(size / 1e9 / way(attempt, here, there))
                    pipe.send(there)
                    if pipe.recv() != end.checksums(here):
                        raise RuntimeError("the blocks did not arrive")
            theirs, ours = rates[bare][1:], rates[plane][1:]
            shares = spread(np.divide(ours, theirs), ".0%")
            cells = f"{size / 1e6:.0f}", spread(theirs, ".2f"), spread(ours, ".2f"), shares
            print_row(transport, tokens, *cells)
    pipe.send(None)


def compare_writes(config: ModelSpec, transport: str, pairs: int) -> None:
    """In two new processes, because UCX reads its settings once."""
    block_bytes = config.kv_heads * len(config.layers) * 2 * BLOCK * config.head_dim * 2
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    with near, far:  # once closed here, either process's end is the other's too
        ends = [
            context.Process(target=send, args=(near, block_bytes, transport, pairs)),
            context.Process(target=receive, args=(far, block_bytes)),
        ]
        for process in ends:
            process.start()
    for process in ends:
        process.join()
    if any(process.exitcode for process in ends):
        raise SystemExit(f"the {transport} transfer failed")


def time_handoffs(model: str, config: ModelSpec, transport: str, rounds: int) -> None:
    """Prefill's token leaves as prefill ends, and decode's first one step after decode starts.

    So the handoff is the first gap between tokens, less an ordinary gap.
    """
    rng = random.Random(0)
    prefills, handoffs = [], []
    with Cluster(model, dtype="bfloat16", disagg="always") as cluster, cluster.client() as client:
        for _ in range(rounds + 1):  # the first connects, and is not counted
            prompt = rng.choices(range(config.vocab_size), k=PROMPT_TOKENS)
            times = [time.monotonic()]
            for output in client.stream(prompt, max_tokens=16, temperature=0, ignore_eos=True):
                times += [time.monotonic() for choice in output.choices for _ in choice.token_ids]
            if not output.receipt or output.receipt.blocks_transferred != PROMPT_TOKENS // BLOCK:
                raise RuntimeError(f"the prompt was not transferred: {output.receipt}")
            prefill, first_gap, *gaps = (1e3 * (b - a) for a, b in pairwise(times))
            prefills.append(prefill)
            handoffs.append(first_gap - statistics.median(gaps))
    shares = spread(np.divide(handoffs, prefills)[1:], ".2%")
    print_row(transport, spread(prefills[1:], ".0f"), spread(handoffs[1:], ".1f"), shares)


def main(model: str, pairs: int, rounds: int) -> None:
    config = load_spec(locate(model))
    os.environ["UCX_NET_DEVICES"] = "lo"
    print_header("Transport", "Tokens", "MB", "Bare, GB/s", "kvrelay, GB/s", "Share of bare")
    for transport, allowed in TRANSPORTS.items():
        os.environ["UCX_TLS"] = allowed
        compare_writes(config, transport, pairs)
    if not rounds:
        return
    print_header("Transport", "Prefill, ms", "Handoff, ms", "Share of prefill")
    for transport, allowed in TRANSPORTS.items():
        os.environ["UCX_TLS"] = allowed
        time_handoffs(model, config, transport, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=25, help="of writes")
    parser.add_argument("--rounds", type=int, default=5, help="of handoffs")
    arguments = parser.parse_args()
    main(arguments.model, arguments.pairs, arguments.rounds)
