"""Serve a model until Ctrl-C, or until it is drained."""

import argparse
import json
import shlex
import sys
import time
from pathlib import Path

from kvrelay import config
from kvrelay.signals import Terminated, ignore_ending, interrupt_once
from relay_protocol import logs
from relay_protocol.settings import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="YAML or TOML with these keys; flags win"
    )
    config.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    began = time.monotonic()
    interrupt_once()
    from_file = config.read_config(args.config) if args.config else {}
    settings = config.make_settings(
        config.from_environment() | from_file | config.given_flags(args)
    )
    logs.configure(settings, "serve")

    from kvrelay.deployment import deploy  # only this command needs Ray, which is slow to import

    def progress(step: str) -> None:
        print(f"[{time.monotonic() - began:5.1f} s] {step}", file=sys.stderr, flush=True)

    with deploy(settings, progress) as deployment:
        progress("Ready")
        print(_welcome(settings, deployment.http_url, deployment.grpc_address), flush=True)
        try:
            deployment.wait()
        except Terminated:
            interrupt_once()
            progress("Draining; another signal stops it at once")
            deployment.drain()
            deployment.wait()
        ignore_ending()


def _welcome(settings: Settings, http_url: str, grpc_address: str) -> str:
    body = {
        "model": settings.model_name,
        "messages": [{"role": "user", "content": "Why is the sky blue?"}],
        "max_tokens": 64,
    }
    key = f' -H "Authorization: Bearer ${config.API_KEY_VARIABLE}"' if settings.api_key else ""
    return f"""
Serving {settings.model_name}
  OpenAI API  {http_url}/v1
  gRPC        {grpc_address}
  Dashboard   {http_url}/dashboard

Try it:
  curl {http_url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\
    -d {shlex.quote(json.dumps(body))}

Ctrl-C stops it."""
