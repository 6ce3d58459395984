"""The highest rate that a cluster sustains."""

import math
from collections.abc import Callable

SHARE = 0.9  # of requests, that must meet both targets
_REACH = 1000  # times above or below its first guess, at most


def allowed_misses(requests: int) -> float:
    return (1 - SHARE) * requests + 1e-9


def highest_rate(
    holds: Callable[[float], bool], guess: float, precision: float = 0.02, stride: float = 1.3
) -> float:
    """A rate that holds, within `precision` of one that does not. 0 if none is found to hold.

    It strides away from `guess`, ever further, until the answer changes, and then bisects.
    """
    low, high, rate = 0.0, math.inf, guess
    while high > low * (1 + precision) and guess / _REACH <= rate <= guess * _REACH:
        if holds(rate):
            low = rate
        else:
            high = rate
        if low and high < math.inf:
            rate = math.sqrt(low * high)
        else:
            rate = low * stride if low else high / stride
            stride = min(stride**2, 4)
    return low
