"""Emptying a worker, or the whole cluster, within `--drain-timeout`."""

import asyncio
import logging
import time

from relay_protocol.errors import NotFoundError, UnavailableError
from router.member import Member
from router.relay import Relay

log = logging.getLogger(__name__)

_POLL_S = 0.05


async def drain(relay: Relay, worker: str | None) -> None:
    """Return once that worker has left, or with none named, once every request has ended."""
    if worker is None:
        drain_cluster(relay)
        while relay.unclosed:
            await asyncio.sleep(_POLL_S)
        return
    members = {each.hello.worker: each for each in relay.core.fleet.by_incarnation.values()}
    if worker not in members:
        known = ", ".join(members) or "none"
        raise NotFoundError(f"no live worker is named {worker[:80]!r} (there are: {known})")
    drain_worker(relay, members[worker])
    while members[worker].state != "lost":
        await asyncio.sleep(_POLL_S)


def drain_worker(relay: Relay, member: Member) -> None:
    """What has not finished in time moves to other workers."""

    def evacuate() -> None:
        relay.core.evacuate(member, time.monotonic())
        relay.flush()

    if member.state == "ready":
        log.warning("%s is draining", member.hello.worker)
        relay.core.drain(member)
        relay.flush()
        asyncio.get_running_loop().call_later(relay.core.settings.drain_timeout, evacuate)


def drain_cluster(relay: Relay) -> None:
    """What has not finished in time gets an error."""
    if not relay.core.closing:
        relay.core.closing, seconds = True, relay.core.settings.drain_timeout
        log.warning("the cluster is draining")
        error = UnavailableError(f"the server is shutting down, and waited {seconds:g} s for this")
        asyncio.get_running_loop().call_later(seconds, relay.shut_down, error)
