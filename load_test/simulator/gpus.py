"""The cards that `--gpu` names."""

from msgspec import Struct


class GpuSpec(Struct, frozen=True):
    """A card as its maker specifies it. A link's speed is for one GPU, in one direction."""

    memory: float  # GB
    bandwidth: float  # of that memory, in GB/s
    peak: float  # dense bfloat16 TFLOP/s
    has_fp8: bool  # It multiplies FP8 at twice that rate.
    link: float  # to the other GPUs of its machine, in GB/s
    network: float  # to other machines, in GB/s. This is only what such machines usually have.
    per_machine: int = 8


GPUS = {
    "h100": GpuSpec(80, 3350, 989, True, 450, 50),
    "h200": GpuSpec(141, 4800, 989, True, 450, 50),
    "h800": GpuSpec(80, 3350, 989, True, 200, 50),
    "b200": GpuSpec(180, 7700, 2250, True, 900, 50),
    "a100": GpuSpec(80, 2039, 312, False, 300, 25),
    "rtx-pro-6000": GpuSpec(96, 1597, 468, True, 64, 25),
    "l40s": GpuSpec(48, 864, 362, True, 32, 12.5),
    "a10g": GpuSpec(24, 600, 70, False, 32, 3, per_machine=4),
    "l4": GpuSpec(24, 300, 121, True, 32, 3),
    "rtx-4090": GpuSpec(24, 1008, 165, True, 32, 1.25, per_machine=4),
}
DEFAULT_GPU = "h100"
