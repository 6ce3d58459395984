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


def wait_until_clean(get_view):
    """No block, transfer or booking is left, by the cluster's own account."""
    wait_for(lambda: get_view().clean, lambda: f"a clean cluster: {get_view()}")
