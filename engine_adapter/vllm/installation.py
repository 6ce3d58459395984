"""Finds the Python that has vLLM, and checks which vLLM that is."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from relay_protocol.errors import SettingsError

OLDEST_VERSION = (0, 33)

_TIMEOUT_S = 60
# Importing vLLM takes seconds, so this only looks at what is installed.
_QUERY = """\
from importlib import metadata, util
print(metadata.version("vllm"), util.find_spec("nixl") is not None)
"""


class VllmInstallation(NamedTuple):
    python: str
    version: str
    has_nixl: bool

    @classmethod
    def find(cls, engine_python: str | None) -> "VllmInstallation":
        python = _given_python(engine_python) if engine_python else _python_on_path()
        try:
            command = [python, "-c", _QUERY]
            answer = subprocess.run(command, capture_output=True, cwd="/", timeout=_TIMEOUT_S)
            version, has_nixl = answer.stdout.decode(errors="replace").split()[-2:]
            release = Version(version).release
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SettingsError(f"{python} cannot be run: {error}") from None
        except (ValueError, InvalidVersion):
            said = answer.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise SettingsError(
                f"{python} has no vLLM. Install it there, or give another --engine-python."
                f" It said: {said or 'nothing'}"
            ) from None
        if release < OLDEST_VERSION:
            oldest = ".".join(map(str, OLDEST_VERSION))
            raise SettingsError(
                f"{python} has vLLM {version}, and --engine vllm needs {oldest} or later."
                " --attach can use an older one"
            )
        return cls(python, version, has_nixl == "True")


def _given_python(name: str) -> str:
    """Links are not followed, since a virtual environment's Python is one."""
    if python := shutil.which(name) or shutil.which(Path(name, "bin", "python")):
        return os.path.abspath(python)  # noqa: PTH100
    raise SettingsError(f"--engine-python {name} is not a program on this machine")


def _python_on_path() -> str:
    """The Python that the `vllm` script names in its first line, or else the one beside it."""
    if (found := shutil.which("vllm")) is None:
        raise SettingsError(
            "--engine vllm found no `vllm` on the PATH. Install vLLM in an environment of its own,"
            " and give that environment's Python as --engine-python"
        )
    script = Path(found).resolve()
    with script.open(errors="replace") as file:
        named = file.readline(4096).removeprefix("#!").strip()
    is_python = Path(named).name.startswith("python") and shutil.which(named)
    return named if is_python else str(script.with_name("python"))
