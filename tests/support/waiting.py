"""Waiting for other threads and processes, with a limit that only a hang can reach."""

import time


def wait_for(condition, what="the condition", timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, (
            f"gave up waiting for {what() if callable(what) else what}"
        )
        time.sleep(0.01)
    return value


def is_clean(view):
    return view.in_flight == 0 and not any(
        worker.blocks.in_use
        or worker.blocks.quarantined
        or worker.transfers
        or worker.requests
        or worker.booked_tokens
        or worker.booked_blocks
        for worker in view.workers
    )


def wait_until_clean(get_view):
    """No block, transfer or booking is left, by the cluster's own account."""
    wait_for(lambda: is_clean(get_view()), lambda: f"a clean cluster: {get_view()}")
