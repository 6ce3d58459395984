"""What it costs when a first token comes later."""

from collections.abc import Sequence

from router.scheduling.backlog import Deadline

_MISS_COST = 4.0
_RISKY, _MISSED = 0.6, 1.1  # Between these shares of its target, a wait takes on that cost.


def lateness(share: float) -> float:
    """The cost of a wait that is this share of its target, in units of the target.

    Predictions err, so the price of a miss is phased in. It then stays flat: a request that is
    going to miss anyway should not take what would keep another on time.
    """
    return share + _MISS_COST * min(1.0, max(0.0, (share - _RISKY) / (_MISSED - _RISKY)))


def overtaking(overtaken: Sequence[tuple[float, Deadline]], seconds: float, now: float) -> float:
    """The cost of delaying some queued prompts by `seconds`."""
    cost = 0.0
    for end, deadline in overtaken:
        share = 1 + (now + end - deadline.at) / deadline.allowed
        cost += lateness(share + seconds / deadline.allowed) - lateness(share)
    return cost
