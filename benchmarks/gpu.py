"""Every GPU test and benchmark, within a time limit, as one table.

    python -m benchmarks.gpu [--dry-run]

It downloads nothing. A stage that fails or overruns is reported, and the others still run.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import psutil
import torch

from benchmarks.gpu_cases import DRY_RUN, FULL, Machine, Timing, Workload, floor
from model_engine.config import ModelConfig

ROOT = Path(__file__).resolve().parents[1]
SYSTEMS = {
    "worker": "kvrelay worker",
    "cluster": "kvrelay over gRPC",
    "transformers": "transformers",
}


class Stage(NamedTuple):
    name: str
    due: float  # the share of the time limit by which it must end; what it saves goes to the next
    commands: list[list[str]]  # Python's arguments; they run side by side


def stages(folder: Path, dry_run: bool) -> list[Stage]:
    def tests(name: str, due: float, *selections: list[str]) -> Stage:
        commands = [
            ["-m", "pytest", "-v", f"--junitxml={folder / name}-{index}.xml", *selection]
            for index, selection in enumerate(selections)
        ]
        return Stage(name, due, commands)

    def measure(subject: str, due: float) -> Stage:
        command = ["-m", "benchmarks.gpu_measure", subject, str(folder), *["--dry-run"] * dry_run]
        return Stage(subject, due, [command])

    # Compiling is most of the kernel tests' time, and each process compiles on one core.
    files = sorted(ROOT.glob("tests/model_engine/gpu/test_*.py"))
    by_dtype = ["float32", "bfloat16", "not float32 and not bfloat16"]
    kernel_tests = [
        [str(file), "-k", names]
        for file in files
        for names in (by_dtype if file.stem == "test_kernels" else [""])
    ]
    return [
        tests("kernel-tests", 0.28, *kernel_tests),
        tests("card-and-cluster-tests", 0.53, ["tests/gpu"]),
        measure("machine", 0.57),
        measure("worker", 0.69),
        measure("cluster", 0.82),
        measure("transformers", 0.97),
    ]


def run(stage: Stage, deadline: float, folder: Path, environment: dict[str, str]) -> str:
    """How the stage ended. The end of a failed command's output is shown."""
    logs = [folder / f"{stage.name}-{index}.log" for index in range(len(stage.commands))]
    children = []
    try:
        for command, log in zip(stage.commands, logs, strict=True):
            with log.open("w") as output:
                python = [sys.executable, "-u", *command]
                children.append(
                    subprocess.Popen(
                        python, cwd=ROOT, env=environment, stdout=output, stderr=output
                    )
                )
        codes = [child.wait(deadline - time.monotonic()) for child in children]
        outcome = "FAILED" if any(codes) else "ok"
    except subprocess.TimeoutExpired:
        outcome = "OUT OF TIME"
    finally:
        for child in children:
            stop(child)
    for child, log in zip(children, logs, strict=True):
        if child.returncode:
            print(f"--- {log}\n{log.read_text(errors='replace')[-3000:]}", file=sys.stderr)
    return outcome


def stop(child: subprocess.Popen[bytes]) -> None:
    """With its descendants, or Ray's workers would keep the card's memory from the next stage."""
    if child.poll() is None:
        descendants = psutil.Process(child.pid).children(recursive=True)
        child.kill()
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        child.wait()
        psutil.wait_procs(descendants, timeout=3)


def count_tests(stage: Stage, folder: Path) -> str:
    reports = [ElementTree.parse(file) for file in folder.glob(f"{stage.name}-*.xml")]
    total, failures, errors, skipped = (
        sum(len(report.findall(f".//{tag}")) for report in reports)
        for tag in ("testcase", "failure", "error", "skipped")
    )
    failed = failures + errors
    return f": {total - failed - skipped} passed, {failed} failed, {skipped} skipped" * bool(total)


def figures(workload: Workload, folder: Path) -> list[list[str]]:
    def read(subject: str) -> Any:
        file = folder / f"{subject}.json"
        return json.loads(file.read_text()) if file.exists() else {}

    config, rows = ModelConfig.load(folder), []
    if machine := read("machine") and Machine(*read("machine")):
        rows.append([f"{machine.name}: bandwidth", f"{machine.bandwidth / 1e9:,.0f} GB/s"])
        rows.append([f"{machine.name}: bfloat16 peak", f"{machine.peak / 1e12:,.2f} TFLOP/s"])
    for case in workload.cases:
        rows.append([case.name])
        for system in SYSTEMS:
            cell = "not measured"
            if measured := read(system).get(case.name):
                seconds, context = Timing(*measured)
                cell = f"{1e3 * seconds:,.2f} ms"
                if machine:
                    share = floor(case, context, config, machine) / seconds
                    cell += f", {share:.0%} of {'peak' if case.is_prefill else 'bandwidth'}"
            rows[-1].append(cell)
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dry-run", action="store_true", help="a tiny model on the CPU")
    parser.add_argument("--minutes", type=float, help="the time limit: 8, or 30 for a dry run")
    parser.add_argument("--logs", help="the folder in which this run makes its own")
    arguments = parser.parse_args()
    began, workload = time.monotonic(), DRY_RUN if arguments.dry_run else FULL
    limit = 60 * (arguments.minutes or (30 if arguments.dry_run else 8))
    if not arguments.dry_run and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --dry-run checks this command on the CPU")

    folder = Path(tempfile.mkdtemp(prefix="kvrelay-gpu-", dir=arguments.logs)).resolve()
    (folder / "config.json").write_text(json.dumps(workload.config))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "HF_HUB_OFFLINE": "1",
        "KVRELAY_GPU_DRY_RUN": "1" * arguments.dry_run,
    }
    outcomes, rows = [], []
    for stage in stages(folder, arguments.dry_run):
        print(f"Running {stage.name}", file=sys.stderr, flush=True)
        start = time.monotonic()
        outcomes.append(run(stage, began + stage.due * limit, folder, environment))
        took = f"{outcomes[-1]} in {time.monotonic() - start:.0f} s"
        rows.append([f"Stage {stage.name}", took + count_tests(stage, folder)])

    title = "DRY RUN: not a measurement" if arguments.dry_run else "Llama-3-8B shape, bfloat16"
    header = [title, *SYSTEMS.values()]
    for row in [header, ["---"] * len(header), *figures(workload, folder), *rows]:
        print("|", " | ".join(row + [""] * (len(header) - len(row))), "|")
    print(f"Logs are in {folder}", file=sys.stderr)
    return int(set(outcomes) != {"ok"})


if __name__ == "__main__":
    sys.exit(main())
