"""Check this machine, and time a transfer on each link of a running cluster."""

import argparse
import json
from collections.abc import Iterator

from kvrelay import config, link_checks
from kvrelay.commands import connect
from kvrelay.machine_checks import Finding, check_machine, self_check_findings
from load_test.table import printable
from relay_protocol.client import Client
from relay_protocol.errors import KvRelayError, SettingsError, UnavailableError
from relay_protocol.views import ClusterView, WorkerView


def configure(parser: argparse.ArgumentParser) -> None:
    connect.add_flags(parser)
    config.add_flags(parser, ["device", "nixl_backend"])
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(args: argparse.Namespace) -> None:
    findings = []
    backend, device = getattr(args, "nixl_backend", "UCX"), getattr(args, "device", None)
    machine = check_machine(backend, config.convert("device", device))
    with connect.client(args) as client:
        for checks in (machine, check_cluster(client)):
            for finding in checks:
                findings.append(finding)
                if not args.json:
                    print(
                        printable(f"{finding.level:8}{finding.subject}: {finding.text}"), flush=True
                    )
    if args.json:
        print(json.dumps({"findings": [finding._asdict() for finding in findings]}))
    if errors := sum(finding.level == "error" for finding in findings):
        raise KvRelayError(f"{errors} of {len(findings)} checks failed")


def check_cluster(client: Client) -> Iterator[Finding]:
    try:
        view = client.cluster()
    except UnavailableError:
        yield Finding(
            "warning", "cluster", f"none answers at {client.address}, so no link is timed"
        )
        return
    kinds = {worker.machine.software: worker.id for worker in view.workers}
    if len(kinds) > 1:
        text = "; ".join(f"{name} has {software}" for software, name in kinds.items())
        yield Finding(
            "warning", "cluster", f"workers differ, so install one version on all: {text}"
        )
    else:
        yield Finding(
            "ok", "cluster", f"{len(view.workers)} workers agree on versions and KV format"
        )
    for worker in view.workers:
        machine = worker.machine
        text = f"{worker.state} on {worker.device} at {machine.address}, with {machine.net_devices}"
        yield Finding("ok" if worker.state == "ready" else "warning", worker.id, text)
        yield from self_check_findings(worker.id, worker.self_check)
    if view.in_flight:
        yield Finding(
            "warning", "cluster", "it is serving, so a link's figure includes other links'"
        )
    for sender in view.workers:  # Links that only prefixes take are checked too, but not timed.
        for link in sender.links:
            if fault := link_checks.fault_of(sender, link.peer):
                yield Finding("error", f"{sender.id} to {link.peer}", f"it {fault}")
    for sender, receiver in link_checks.pairs(view):
        if not link_checks.fault_of(sender, receiver.id):
            yield _check_link(client, view, sender, receiver)


def _check_link(
    client: Client, view: ClusterView, sender: WorkerView, receiver: WorkerView
) -> Finding:
    subject = f"{sender.id} to {receiver.id}"
    try:
        timed = link_checks.time_link(client, sender, receiver, view.max_context)
    except SettingsError as error:
        return Finding("warning", subject, str(error))
    except KvRelayError as error:
        return Finding("error", subject, str(error))
    speed = f"{timed.size / 1e6:.3g} MB at {timed.bytes_per_second / 1e9:.3g} GB/s"
    text = f"{timed.transport or 'unknown'}, {speed}"
    if advice := link_checks.advice(sender, receiver, timed):
        return Finding("warning", subject, f"{text}. {advice}")
    return Finding("ok", subject, text)
