"""Serve a model until Ctrl-C, or until it is drained; or leave it serving."""

import argparse
import json
import shlex
import sys
import time
from pathlib import Path

from kvrelay import config
from kvrelay.detach import detach, log_path
from kvrelay.signals import interrupt_once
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

    def progress(step: str) -> None:
        print(f"[{time.monotonic() - began:5.1f} s] {step}", file=sys.stderr, flush=True)

    if settings.detach:
        started = detach(settings, progress)
        progress("Ready")
        print(_welcome(settings, started.http_url, started.grpc_address))
        return

    from kvrelay.deployment import deploy  # only this command needs Ray, which is slow to import

    with deploy(settings, progress) as deployment:
        progress("Ready")
        print(_welcome(settings, deployment.http_url, deployment.grpc_address), flush=True)
        deployment.serve_until_drained(progress)


def _welcome(settings: Settings, http_url: str, grpc_address: str) -> str:
    body = {
        "model": settings.model_name,
        "messages": [{"role": "user", "content": "Why is the sky blue?"}],
        "max_tokens": 64,
    }
    key = f' -H "Authorization: Bearer ${config.API_KEY_VARIABLE}"' if settings.api_key else ""
    ending = f"It logs to {log_path()}. `kvrelay down`" if settings.detach else "Ctrl-C"
    return f"""
Serving {settings.model_name}
  OpenAI API  {http_url}/v1
  gRPC        {grpc_address}
  Dashboard   {http_url}/dashboard

Try it:
  curl {http_url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\
    -d {shlex.quote(json.dumps(body))}

{ending} stops it."""
