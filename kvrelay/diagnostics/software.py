"""This machine's package versions and NVIDIA driver, and why torch cannot use its GPU."""

import contextlib
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

from relay_protocol.errors import SettingsError
from relay_protocol.settings import Settings

_DEVICES = Path("/dev")
_MIN_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version


def software_versions() -> str:
    return ", ".join(f"{name} {version(name)}" for name in ("kvrelay", "ray", "nixl", "torch"))


def has_gpu() -> bool:
    """Whether this process is meant to have a GPU, even if torch cannot use it."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    # These values leave CUDA no device, although Ray would take "-1" for a GPU's name.
    if visible is not None and visible.partition(",")[0].strip() in ("", "-1", "NoDevFiles"):
        return False
    return any(_DEVICES.glob("nvidia[0-9]*")) or driver_version() is not None


def driver_version() -> str | None:
    """The version that NVML reports, if it finds a GPU. Ray counts GPUs in the same way."""
    from ray._private.thirdparty import pynvml

    nvml: Any = pynvml  # it has no annotations
    with contextlib.suppress(nvml.NVMLError):
        nvml.nvmlInit()
        try:
            return str(nvml.nvmlSystemGetDriverVersion()) if nvml.nvmlDeviceGetCount() else None
        finally:
            nvml.nvmlShutdown()
    return None


def require_gpu_driver(settings: Settings) -> None:
    """Refuse a GPU with no working driver. Ray would not count it, and the CPU would serve."""
    runs_model = settings.worker.engine != "simulated" and settings.model.decode
    wants_gpus = runs_model and settings.worker.device != "cpu"
    if wants_gpus and settings.server.address == "local" and has_gpu() and driver_version() is None:
        raise SettingsError(unusable_gpu_message())


def unusable_gpu_message() -> str:
    """Call this when there is a GPU, and `torch.cuda.is_available()` is false."""
    import torch

    return (
        f"torch {torch.__version__} cannot use the GPU: {_cause(torch.version.cuda)}."
        " To serve on the CPU instead, pass --device cpu"
    )


def _cause(cuda: str | None) -> str:
    driver = driver_version()
    found = f"this machine has driver {driver}" if driver else "no NVIDIA driver answers"
    if cuda is None:
        return f"it is built without CUDA, and {found}. Install a CUDA build of torch"
    oldest = _MIN_DRIVER.get(cuda.partition(".")[0])
    needed = f"NVIDIA driver {oldest} or later" if oldest else "a driver that supports that version"
    facts = f"it is built for CUDA {cuda}, which needs {needed}, and {found}"
    if driver is None:
        return f"{facts}. Install the driver, or put its libraries on LD_LIBRARY_PATH"
    if oldest and int(driver.partition(".")[0]) < oldest:
        return f"{facts}. Upgrade the driver, or install a torch that is built for an older CUDA"
    return f"{facts}, but CUDA did not start{_cuda_error()}"


def _cuda_error() -> str:
    import torch

    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        return f" ({' '.join(str(error).split())})"
    return ""
