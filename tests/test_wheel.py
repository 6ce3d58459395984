import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_wheel_builds_with_no_compiler_and_has_every_file_that_the_packages_do(tmp_path):
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "*.so", "*.egg-info", "build", "dist")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=leftovers)
    packages = [init.parent for init in source.glob("*/__init__.py")]
    files = (path for package in packages for path in package.rglob("*") if path.is_file())
    wanted = {str(path.relative_to(source)) for path in files if path.suffix not in (".c", ".h")}
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    subprocess.run(build, cwd=source, env=os.environ | {"CC": "false"}, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert wanted - set(wheel.namelist()) == set()
    assert {"kvrelay/py.typed", "relay_protocol/py.typed"} < wanted
