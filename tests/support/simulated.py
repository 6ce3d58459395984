"""Simulated GPUs whose step times are exactly linear, so a test can work out what to expect."""

from load_test.simulator.hardware import NO_OVERHEADS, Hardware
from relay_protocol.settings import StepLimits
from relay_protocol.step_time import StepTime
from relay_protocol.views import Profile


def linear_gpu(bandwidth=3000, peak=798, link=40):
    """An 8B model, by default at about an H100's speed."""
    read, flop = 1 / (0.75e9 * bandwidth), 1 / (0.65e12 * peak)
    return Profile(
        device="cuda",
        step=StepTime(15.01e9 * read, 15.01e9 * flop, 2**17 * read, 13.96e9 * flop, 2**19 * flop),
        link_bytes_per_second=1e9 * link,
        kv_bytes_per_token=2**17,
        kv_tokens=426_788,
        max_context=131_072,
        limits=StepLimits(256, 8192, 8448),
    )


def hardware_of(*profiles):
    """Its workers take the profiles in turn, and nothing outside them takes any time."""
    named = {str(number): profile for number, profile in enumerate(profiles)}
    return Hardware.measured(named)._replace(overheads=NO_OVERHEADS)


H100 = linear_gpu()
