"""Whatever a release offered or saved still works. A release wrote every file in released/.

Those files are never edited. To hold a new name or format too, add to them.
"""

import json
import signal
import subprocess
from pathlib import Path

import msgspec
import pytest
import yaml

from kvrelay import Cluster
from kvrelay.cli.main import main
from kvrelay.config import make_settings, read_config
from kvrelay.launch.state_files import find_record
from kvrelay.pids import ProcessHandle
from load_test.report.schema import load_report
from load_test.simulator.profiles import load_profiles
from tests.compatibility.surface import surface

RELEASED = Path(__file__).with_name("released")
RUNS = [RELEASED / f"{name}-v1.json" for name in ("run", "search", "chaos")]


def only_keys_of(saved, loaded):
    """`loaded` without the keys that were added after `saved` was written, at any depth."""
    if isinstance(saved, dict):
        return {key: only_keys_of(saved[key], loaded[key]) for key in saved}
    if isinstance(saved, list):
        return [only_keys_of(*pair) for pair in zip(saved, loaded, strict=True)]
    return loaded


def assert_whole(saved, loaded):
    assert only_keys_of(saved, json.loads(msgspec.json.encode(loaded))) == saved


def test_every_released_name_is_still_offered():
    released = set((RELEASED / "surface.txt").read_text().splitlines())
    assert sorted(released - surface()) == []


def test_every_released_config_key_is_read_with_its_value():
    path = RELEASED / "config.yaml"
    assert_whole(yaml.safe_load(path.read_text()), make_settings(read_config(path)).flat())


def test_a_clusters_settings_are_flat_and_read_only():
    released = yaml.safe_load((RELEASED / "config.yaml").read_text()) | {"detach": False}
    settings = Cluster(**released).settings
    assert {key: getattr(settings, key) for key in released} == released

    settings = Cluster("org/name", prefill=2, api_key="sesame").settings
    assert (settings.model, settings.model_name) == ("org/name", "org/name")
    assert (settings.prefill, settings.decode, settings.api_key) == (2, 1, "sesame")
    assert Cluster("org/name", served_model_name="short").settings.model_name == "short"
    assert (settings.worker_bounds, settings.ranks("decode")) == ((1, 2048), 1)
    assert (settings.proposers, settings.joining_timeout, settings.asks_for_split) == (
        [],
        1800,
        True,
    )
    levers = msgspec.structs.replace(settings.levers, itl_target=5.0)
    assert settings.with_levers(levers).itl_target == 5.0
    with pytest.raises(AttributeError):
        settings.prefill = 3


@pytest.mark.parametrize("path", RUNS, ids=lambda path: path.stem)
def test_a_saved_run_opens_whole(path):
    assert_whole(json.loads(path.read_text()), load_report(path))


def test_saved_runs_can_be_compared(tmp_path, capsys):
    page = tmp_path / "runs.html"
    assert main(["bench", "--compare", *map(str, RUNS), "--html", str(page)]) == 0
    for shown in (capsys.readouterr().out, page.read_text()):
        assert all(path.stem in shown for path in RUNS)


def test_a_profile_opens_whole_and_drives_a_simulation(capsys):
    path = RELEASED / "profile-v1.json"
    assert_whole(json.loads(path.read_text())["workers"], load_profiles(path))
    traffic = ["--requests", "5", "--rate", "1", "--length-scale", "0.1"]
    assert main(["simulate", "--profile", str(path), *traffic, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["completed"] == 5


def install_released_record(pid, tmp_path, monkeypatch):
    """A record counts only while its process runs, so it is given the pid of one that does."""
    saved = json.loads((RELEASED / "cluster-v1.json").read_text()) | {"pid": list(pid)}
    (tmp_path / "kvrelay").mkdir()
    (tmp_path / "kvrelay" / "cluster.json").write_text(json.dumps(saved))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return saved


def test_the_record_of_a_detached_cluster_opens_whole(tmp_path, monkeypatch):
    assert_whole(install_released_record(ProcessHandle.own(), tmp_path, monkeypatch), find_record())


def test_down_ends_the_process_that_a_released_record_names(tmp_path, monkeypatch):
    with subprocess.Popen(["sleep", "60"]) as process:
        install_released_record(ProcessHandle.of(process.pid), tmp_path, monkeypatch)
        assert main(["down"]) == 0
        assert process.poll() == -signal.SIGTERM
