"""Show the settings that can change while a cluster serves, or change them."""

import argparse

import msgspec

from kvrelay import config
from kvrelay.commands import connect
from relay_protocol.settings import Levers


def configure(parser: argparse.ArgumentParser) -> None:
    config.add_flags(parser, Levers.__struct_fields__, with_defaults=False)
    connect.add_flags(parser)
    parser.add_argument("--json", action="store_true", help="print them as JSON")


def run(args: argparse.Namespace) -> None:
    given = config.given_flags(args).items()
    changes = {k: config.convert(k, value) for k, value in given if k in Levers.__struct_fields__}
    with connect.client(args) as client:
        levers = client.levers(**changes)
    if args.json:
        print(msgspec.json.encode(levers).decode())
        return
    for key, value in msgspec.structs.asdict(levers).items():
        print(f"{key.replace('_', '-')}: {str(value).lower()}")
