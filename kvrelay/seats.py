"""Sharing a machine's cores and GPUs among workers."""

import math

from model_engine.step import Seat
from relay_protocol.errors import SettingsError
from relay_protocol.settings import Settings


def seat_for(settings: Settings, cores: int, gpus: int) -> Seat:
    """Every worker's share. Ray shows each its own GPU as device 0."""
    workers = settings.prefill + settings.decode
    threads = max(1, cores // workers)
    if settings.device == "cuda" and not gpus:
        raise SettingsError("--device is cuda, but this machine has no GPU that Ray can see")
    if settings.device == "cpu" or settings.engine == "simulated" or not gpus:
        return Seat(threads=threads)
    sharing = math.ceil(workers / gpus)
    # Rounded down to Ray's precision, so that the shares still fit one device.
    return Seat(gpu=0, gpu_share=10_000 // sharing / 10_000, threads=threads)
