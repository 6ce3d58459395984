"""How to split N GPUs between prefill and decode, by simulating the ways."""

from collections.abc import Mapping

from msgspec import structs

from load_test.search import highest_rate
from load_test.simulator import Simulation
from load_test.traffic import Call, at_rate
from relay_protocol.settings import Settings
from relay_protocol.views import Profile

_MOST_SPLITS = 8
_PRECISION = 0.03


def prefill_counts(gpus: int) -> list[int]:
    """All that leave a decode worker, or in a large cluster some, evenly spaced. 0 is no split."""
    return sorted({gpus * step // _MOST_SPLITS for step in range(_MOST_SPLITS)})


def split(settings: Settings, gpus: int, prefill: int) -> Settings:
    return structs.replace(settings, prefill=prefill, decode=gpus - prefill)


def sustains(
    settings: Settings, profiles: Mapping[str, Profile], calls: list[Call], seed: int, rate: float
) -> bool:
    return Simulation(settings, profiles, seed).sustains(at_rate(calls, rate))


def sustainable_rate(
    settings: Settings, profiles: Mapping[str, Profile], calls: list[Call], seed: int
) -> float:
    guess = rough_rate(next(iter(profiles.values())), calls, settings.prefill + settings.decode)
    return highest_rate(
        lambda rate: sustains(settings, profiles, calls, seed, rate), guess, _PRECISION
    )


def rough_rate(profile: Profile, calls: list[Call], gpus: int) -> float:
    """Where to begin a search: GPUs half busy with the calls' own work, and nothing cached."""
    step = profile.step
    seconds = sum(
        step.arithmetic(0, call.prompt_tokens)
        + call.output_tokens * (step.per_row + step.per_context * call.prompt_tokens)
        for call in calls
    )
    return gpus * len(calls) / max(2 * seconds, step.base)
