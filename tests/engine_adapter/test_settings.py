"""The flags that choose another engine, and the settings that cannot go with one."""

import pytest

from engine_adapter.urls import API_KEY_VARIABLE, api_key_for
from kvrelay.cli.main import main
from kvrelay.config import make_settings, read_config
from relay_protocol.errors import SettingsError

TWO = {"attached-0": "http://a:8000", "attached-1": "https://b/llm"}
URL = {"attach": "http://a"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "model: m\nattach:\n  - http://a:8000\n  - https://b/llm\n"),
        ("a.yaml", "\ufeffModel: m\r\n\r\nAttach: [HTTP://A:8000/v1/, 'https://b/llm/v1']\r\n"),
        ("a.yaml", "model: m\nattach: http://a:8000/, https://b/llm\n"),
        ("a.toml", 'model = "m"\nattach = ["http://a:8000/v1", "https://b/llm/"]'),
    ],
)
def test_attached_servers_are_read_as_people_write_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    model = make_settings(read_config(tmp_path / name)).model
    assert (model.attached, model.prefill, model.decode) == (TWO, 0, 0)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"attach": "a:8000"}, "use a URL such as http://HOST:PORT"),
        ({"attach": "http://a:port"}, "use a URL such as"),
        ({"attach": ["http://a", "http://a/v1"]}, "names http://a twice"),
        ({"attach": [f"http://h{n}" for n in range(1025)]}, "1 to 1024 URLs"),
        ({"decode": 0}, "--decode cannot be 0"),
        (URL | {"prefill": 1}, "--decode cannot be 0"),
        (URL | {"planner": True}, "--planner cannot go with --attach"),
        (URL | {"engine": "simulated"}, "--attach cannot go with simulated workers"),
        (URL | {"speculative": "ngram"}, "--speculative has no effect on --attach servers"),
        ({"engine_args": "--seed 1"}, "--engine-args needs --engine vllm"),
        ({"engine": "vllm", "swap_host_mib": 5}, "--swap-host-mib cannot go with --engine vllm"),
        ({"engine": "vllm", "adaptive_sampling": True}, "--adaptive-sampling cannot go with"),
        ({"engine": "vllm", "engine_args": "--host=0.0.0.0"}, "cannot have --host"),
        ({"engine": "vllm", "engine_args": "-tp 2"}, "use --prefill-tp and --decode-tp"),
        ({"engine": "vllm", "engine_args": "--kv_transfer_config.kv_role x"}, "cannot have --kv-t"),
        ({"engine": "vllm", "engine_args": "--x 'open"}, "cannot be split into words"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_name(values, cause):
    with pytest.raises(SettingsError, match=cause):
        make_settings({"model": "m"} | values)


@pytest.mark.parametrize("url", ["http://me:secret@a", "http://a?key=secret"])
def test_a_url_with_a_secret_is_refused_and_not_quoted(url, capsys):
    assert main(["serve", "m", "--attach", url]) != 0
    said = capsys.readouterr().err
    assert API_KEY_VARIABLE in said and "secret" not in said


def test_engine_args_may_begin_with_a_dash(capsys):
    assert main(["serve", "m", "--engine", "vllm", "--engine-args", "--grpc"]) != 0
    assert "--engine-args cannot have --grpc" in capsys.readouterr().err


def test_the_simulator_refuses_other_engines(tmp_path, capsys):
    (tmp_path / "a.yaml").write_text("engine: vllm")
    assert main(["simulate", "--config", str(tmp_path / "a.yaml")]) != 0
    assert "neither --engine vllm nor --attach" in capsys.readouterr().err


def test_a_server_has_its_own_key_or_else_the_shared_one(monkeypatch):
    assert api_key_for("attached-0") is None
    monkeypatch.setenv(API_KEY_VARIABLE, "shared\n")
    monkeypatch.setenv(f"{API_KEY_VARIABLE}_1", "own")
    assert [api_key_for(name) for name in TWO] == ["shared", "own"]
    monkeypatch.setenv(API_KEY_VARIABLE, "two\nlines")
    with pytest.raises(
        SettingsError, match=f"^{API_KEY_VARIABLE} must be printable ASCII, with no"
    ):
        api_key_for("attached-0")
