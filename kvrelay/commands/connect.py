"""The flags by which a command finds a running cluster."""

import argparse
from pathlib import Path

from kvrelay import config
from relay_protocol.client import Client
from relay_protocol.errors import SettingsError


def add_flags(parser: argparse.ArgumentParser) -> None:
    config.add_flags(parser, ("host", "grpc_port", "api_key"))
    parser.add_argument(
        "--tls",
        nargs="?",
        const=True,
        default=False,
        type=Path,
        metavar="FILE",
        help="use TLS, trusting this PEM certificate or else the usual authorities",
    )


def client(args: argparse.Namespace) -> Client:
    defaults = config.from_environment() | {"model": "any"}
    settings = config.make_settings(defaults | config.given_flags(args))
    try:
        return Client(
            config.join_host(settings.host, settings.grpc_port), settings.api_key, tls=args.tls
        )
    except OSError as error:
        raise SettingsError(f"--tls: {error}") from None
