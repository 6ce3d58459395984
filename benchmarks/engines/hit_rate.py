"""The prefix cache's hit rate on `multi-turn`, with each router in front of real vLLM engines.

    python -m benchmarks.engines.hit_rate --python PYTHON_WITH_VLLM --vllm-router PATH

Every engine has the same pool, and the hit rate is the engines' own count. Each run has new words.
"""

import argparse
import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import zmq
from zmq.devices import ThreadProxy

from benchmarks import servers
from benchmarks.figures import print_header, print_row, spread
from engine_adapter.vllm import command
from kvrelay.config import make_settings
from model_engine.step import RankResources

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASELINE = "round-robin"
PEER_POLICIES = ["--policy cache_aware", "--policy kv_aware"]
ENGINES = 3
VLLM_BLOCK_SIZE = 32  # on a CPU
ENGINE_SETTINGS = {"engine": "vllm", "dtype": "float32", "device": "cpu", "enforce_eager": True}
# 110 requests keep 11 conversations open. With a multiple of 3, round-robin would never move one.
TRAFFIC = "--workload multi-turn --requests 110 --length-scale 0.15 --concurrency 6"


def settings_flags(kv_blocks: int) -> list[str]:
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in ENGINE_SETTINGS.items()]
    return [each.removesuffix("=True") for each in flags] + [f"--kv-blocks={kv_blocks}"]


def over_tcp(endpoint: str) -> str:
    """vllm-router reads KV events only over TCP, and vLLM would listen on every interface."""
    proxy, address = ThreadProxy(zmq.XSUB, zmq.XPUB), f"tcp://{servers.HOST}:{servers.free_port()}"
    proxy.connect_in(endpoint)
    proxy.bind_out(address)
    proxy.start()
    return address


@contextlib.contextmanager
def stock_engines(python: str, kv_blocks: int) -> Iterator[dict[str, str]]:
    """Start the engines as kvrelay would, and yield each URL with its KV events' endpoint."""
    settings = make_settings({"model": MODEL, "kv_blocks": kv_blocks} | ENGINE_SETTINGS).worker
    with contextlib.ExitStack() as stack:
        folder, engines = stack.enter_context(tempfile.TemporaryDirectory()), {}
        for _ in range(ENGINES):
            port, resources = servers.free_port(), RankResources(threads=1)
            addresses = command.VllmAddresses(port, f"ipc://{folder}/{port}", servers.HOST, 0)
            flags = command.serve_flags(settings, resources, 1, None, addresses)
            flags.append("--enable-scale-out")  # `kv_aware` gets a prompt's tokens from its routes.
            serve = [python, "-m", "vllm.entrypoints.cli.main", "serve", MODEL, *flags]
            environment = os.environ | command.environment(resources, 1, None, addresses)
            server = stack.enter_context(servers.serving(serve, port, environment))
            engines[server.url] = over_tcp(addresses.events)
        yield engines


def vllm_router(
    program: str, engines: dict[str, str], flags: str
) -> AbstractContextManager[servers.Server]:
    port, metrics = servers.free_port(), servers.free_port()
    address = f"--host {servers.HOST} --port {port}"
    address += f" --prometheus-host {servers.HOST} --prometheus-port {metrics}"
    words = [program, *shlex.split(f"{address} {flags}")]
    if "kv_aware" in words:
        words += [f"--kv-event-source={url}={events}" for url, events in engines.items()]
        words += [f"--kv-event-block-size={VLLM_BLOCK_SIZE}"]
        words += [f"--kv-event-model={command.SERVED_NAME}"]
    return servers.serving([*words, "--worker-urls", *engines], port)


def run_traffic(router: AbstractContextManager[servers.Server], seeds: list[int]) -> list[Any]:
    reports = []
    with router as server:
        for seed in seeds:
            bench = [sys.executable, "-m", "kvrelay", "bench", "--url", server.url, "--json"]
            bench += [*TRAFFIC.split(), f"--seed={seed}", "--ttft-target=60000"]
            report = json.loads(subprocess.check_output(bench, stderr=subprocess.DEVNULL))
            if report["errors"]:
                raise RuntimeError(f"requests failed: {report['errors']}")
            reports.append(report)
    return reports


def main(args: argparse.Namespace) -> None:
    runs: dict[str, list[Any]] = {}

    def measure(name: str, router: AbstractContextManager[servers.Server]) -> None:
        runs[name] = reports = run_traffic(router, args.seeds)
        pairs = zip(reports, runs[BASELINE], strict=True)
        print_row(
            name,
            spread((report["cache_hit_rate"] for report in reports), ".1%"),
            spread((a["cache_hit_rate"] / b["cache_hit_rate"] for a, b in pairs), ".2f"),
            spread((report["ttft_ms"]["mean"] / 1000 for report in reports), ".2f"),
            spread((report["output_tokens_per_second"] for report in reports), ".1f"),
        )

    print_header("Router", "Hit rate", f"Over {BASELINE}", "Mean first token, s", "Output tokens/s")
    with stock_engines(args.python, args.kv_blocks) as engines:
        measure(BASELINE, vllm_router(args.vllm_router, engines, "--policy round_robin"))
        measure("kvrelay --attach", servers.kvrelay(MODEL, "--attach", ",".join(engines)))
        for flags in args.router_flags:
            measure(f"vllm-router {flags}", vllm_router(args.vllm_router, engines, flags))
    workers = f"--prefill=0 --decode={ENGINES} --threads=1".split()
    flags = "--engine-python", args.python, *workers, *settings_flags(args.kv_blocks)
    measure("kvrelay --engine vllm", servers.kvrelay(MODEL, *flags))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python", required=True, help="one that has vLLM")
    parser.add_argument("--vllm-router", required=True, help="that program's path")
    parser.add_argument("--router-flags", nargs="+", default=PEER_POLICIES)
    parser.add_argument("--kv-blocks", type=int, default=128, help="of 16 tokens, in each engine")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    main(parser.parse_args())
