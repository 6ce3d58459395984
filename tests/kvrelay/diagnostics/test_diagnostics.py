"""`kvrelay doctor --benchmark`, and its parts."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest

from kvrelay.diagnostics import stages
from kvrelay.diagnostics.cases import CaseTiming, Roofline, TimingCase, workload_for
from kvrelay.diagnostics.machine_checks import Finding
from kvrelay.diagnostics.report import RooflineTable, StageResults

H100 = Roofline("H100", bandwidth=3e12, peak=8e14)
FEWER_LAYERS = """
import runpy
from kvrelay.diagnostics.cases import workload_for
workload_for(None).config["num_hidden_layers"] = 4
runpy.run_module("kvrelay", run_name="__main__")
"""


def test_the_table_sets_each_time_against_its_floor_and_says_what_is_missing(tmp_path):
    workload = workload_for(80 * 2**30)
    (tmp_path / "config.json").write_text(json.dumps(workload.config))
    decode, _, prefill, _ = (case.name for case in workload.cases)
    timings = {decode: CaseTiming(0.01, 1024), prefill: CaseTiming(0.05, 2048)}
    StageResults(timings=timings).save(tmp_path, "worker")
    assert "| 10.00 ms | not measured |" in RooflineTable.load(tmp_path, workload).markdown()

    StageResults(machine=H100).save(tmp_path, "machine")
    text = RooflineTable.load(tmp_path, workload).markdown()
    # A step reads 15.0 GB of weights and 0.13 GB of KV. The prompt takes 29.7 TFLOP.
    assert (
        f"| {decode} | 10.00 ms, 50% of the floor's speed | not measured | not measured |" in text
    )
    assert f"| {prefill} | 50.00 ms, 74% of the floor's speed |" in text
    assert "H100: 3,000 GB/s" in text


def test_a_decode_is_timed_only_while_every_stream_runs():
    early, late = [0, 5, 6, 7, 8, 9], [5, 6, 7, 8, 9, 20]
    assert CaseTiming.of(TimingCase(2, 100, 6), [early, late]) == (1, 103)
    with pytest.raises(RuntimeError, match="tokens are missing"):
        CaseTiming.of(TimingCase(2, 100, 6), [early, late[1:]])


def test_a_stage_that_fails_is_reported_with_its_error_and_the_next_still_runs(
    tmp_path, monkeypatch
):
    def run_python(commands, _deadline, real=stages.run_python):
        [log] = commands
        StageResults([Finding("ok", log.stem, "began")]).save(tmp_path, log.stem)
        return real({log: ["-c", "raise MemoryError('no room')"]}, time.monotonic() + 60)

    monkeypatch.setattr(stages, "run_python", run_python)
    findings = list(stages.run_stages(tmp_path, workload_for(None), 60))
    assert [finding.subject for finding in findings[::2]] == list(stages.STAGES)
    assert [finding.level for finding in findings[1::2]] == ["error"] * 4 + ["warning"]
    assert all(finding.text.endswith("MemoryError: no room") for finding in findings[1::2])


def test_a_stage_that_overruns_is_ended_with_its_children(tmp_path):
    script = (
        "import subprocess as s; child = s.Popen(['sleep', '60']); print(child.pid); child.wait()"
    )
    failure = stages.run_python({tmp_path / "log": ["-c", script]}, time.monotonic() + 3)
    child = int((tmp_path / "log").read_text())
    assert failure == f"it ran out of time\n{child}"
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
@pytest.mark.timeout(1000)
def test_the_whole_report_needs_no_checkout_and_no_download(tmp_path):
    command = [
        sys.executable,
        "-c",
        FEWER_LAYERS,
        "doctor",
        "--benchmark",
        "--device=cpu",
        "--json",
    ]
    environment = os.environ | {"HF_HOME": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"}
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    report = json.loads(run.stdout)
    levels = {
        finding["subject"].partition(",")[0]: finding["level"] for finding in report["findings"]
    }
    checks = ["local prefill", "remote prefill", "sampling", "replacement", "self-check"]
    assert report["version"] == 1 and [levels[check] for check in checks] == ["ok"] * 5
    figures = report["benchmark"]["figures"]
    assert len(figures) == 9 and all(figure["share_of_floor"] > 0 for figure in figures)


def test_a_findings_further_lines_are_indented():
    rendered = Finding("error", "worker", "it failed\nMemoryError").render()
    assert rendered == "error   worker: it failed\n        MemoryError"
