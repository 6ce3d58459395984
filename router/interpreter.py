"""Settings of the Python interpreter that keep the pauses of the router's event loop short."""

import asyncio
import gc
import sys

from router.relay import Relay

# After each system call, the loop waits this long to get the GIL back from a thread that is
# tokenizing. Python's own 5 ms would be paid several times for every token.
_SWITCH_SECONDS = 0.0002

_CHECK_SECONDS = 0.5
_NEVER = 2**31 - 1
_QUIET_BYTES, _QUIET_REQUESTS = 2**21, 64
_MOST_ENDED_BYTES = 2**28  # that calls may end with between two full collections


async def keep_pauses_short(relay: Relay) -> None:
    """This changes the whole process, so it is only for one that is a router and nothing else."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # Full collections then skip every imported module.
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    collected_at = relay.memory.ended_bytes
    while True:
        await asyncio.sleep(_CHECK_SECONDS)
        if gc.get_count()[2] >= old and is_time_to_collect(relay, collected_at):
            gc.collect()
            collected_at = relay.memory.ended_bytes


def is_time_to_collect(relay: Relay, collected_at: int) -> bool:
    """A full collection visits every object of every open call, which can take 100 ms or more.

    Only calls that have ended leave garbage. So it waits for a quiet moment, unless they were
    many or large.
    """
    is_quiet = relay.memory.used < _QUIET_BYTES and len(relay.core.flights) < _QUIET_REQUESTS
    return is_quiet or relay.memory.ended_bytes - collected_at >= _MOST_ENDED_BYTES
