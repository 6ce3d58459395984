"""Builds the engine's C code, once for each instruction set. The rest is in pyproject.toml."""

import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path("model_engine/backends/cpu/src")
FLAGS = ["-O3", "-g0", "-std=gnu11", "-pthread", "-fvisibility=hidden", "-fno-strict-aliasing"]
FLAGS += ["-ffp-contract=fast", "-fno-math-errno"]
TARGETS = {"portable": []}
if platform.machine() == "x86_64":
    TARGETS["avx2"] = ["-mavx2", "-mfma"]
    PARTS = "f", "bw", "dq", "vl", "bf16", "vnni"
    TARGETS["avx512"] = [*(f"-mavx512{part}" for part in PARTS), "-mfma"]


class SerialBuildExt(build_ext):
    """Builds one extension at a time, because all of them use the same object file names."""

    def build_extensions(self) -> None:
        self.parallel = None
        super().build_extensions()


if __name__ == "__main__":
    setup(
        cmdclass={"build_ext": SerialBuildExt},
        ext_modules=[
            Extension(
                f"model_engine.backends.cpu._{name}",
                sources=sorted(map(str, SOURCE.glob("*.c"))),
                depends=sorted(map(str, SOURCE.rglob("*.h"))),
                extra_compile_args=FLAGS + flags,
                extra_link_args=["-pthread"],
                libraries=["m"],
                py_limited_api=True,
                optional=True,  # without a compiler the package still installs, and torch serves
            )
            for name, flags in TARGETS.items()
        ],
    )
