"""vLLM's command lines and config files."""

import shlex
from functools import cache

import pytest

from kvrelay import Cluster, config
from kvrelay.cli.commands import serve
from kvrelay.cli.main import build_parser, main
from kvrelay.config import vllm_tables
from kvrelay.config.values import SETTINGS
from kvrelay.controller.resources import rank_resources
from relay_protocol.errors import SettingsError
from relay_protocol.settings import StepLimits

parser = cache(build_parser)

YAML = """model: org/name
port: 9000
tensor_parallel_size: 2
max-model-len: 32K
served-model-name: [big, default]
enable-prefix-caching: true
enable-sleep-mode: false
allowed-origins: '["*"]'
compilation-config:
  pass_config: {fuse_norm: true}
speculative-config:
  model: org/small
  num_speculative_tokens: 3
"""


def all_settings(line):
    args = parser().parse_args(["serve", *shlex.split(line)])
    return config.make_all_settings(config.from_file_and_flags(args))


def settings(line):
    [only] = all_settings(line)
    return only


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "c.yaml").write_text(text)
        return f"--config {tmp_path / 'c.yaml'}"

    return write


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--model m --port=1 --max_num_seqs 3", "m --http-port 1 --max-batch-size 3"),
        ("m -tp 2", "m --prefill 0 --prefill-tp 2 --decode-tp 2"),
        ("m -tp=2 --prefill 1", "m --prefill 1 --prefill-tp 2 --decode-tp 2"),
        ("m -dp 3 -pp 1 -asc 2", "m --prefill 0 --decode 3 --routers 2"),
        ("m --max-model-len 8k", "m --max-model-len 8000"),
        ("m --max-model-len 8K", "m --max-model-len 8192"),
        ("m --max-model-len 25.6k", "m --max-model-len 25600"),
        ("m --max_model_len=1M", "m --max-model-len 1048576"),
        ("m --max-model-len -1", "m"),
        ("m --max-model-len auto --load-format auto -q awq_marlin", "m"),
        ("m --dtype half --kv-cache-dtype fp8_e4m3", "m --dtype float16 --kv-cache-dtype fp8"),
        ("m --tool-call-parser llama3_json --enable-auto-tool-choice", "m --tool-format llama3"),
        ("m --tool-call-parser mistral --reasoning-parser qwen3", "m"),
        ("m --served-model-name a b a c --aliases d", "m --served-model-name a --aliases b,c,d"),
        ("m --api-key a b --api-key c", "m --api-key a --api-key b --api-key c"),
        ("m --ssl-keyfile k --ssl-certfile c", "m --tls-key k --tls-cert c"),
        ("""m --allowed-origins '["http://a", "*"]'""", "m --allowed-origins http://a,*"),
        ("m --no-async-scheduling --kv-offloading-size 1.5", "m --no-overlap --swap-host-mib 1536"),
        ("""m --speculative-config '{"method": "ngram"}'""", "m --speculative ngram"),
        (
            "m -sc.model d -sc.num_speculative_tokens=2",
            "m --speculative draft --draft-model d --num-drafts 2",
        ),
        ("m -sc.method qwen3_next_mtp", "m --speculative mtp"),
        ("m -sc.method mtp -sc.num_speculative_tokens=2", "m --speculative mtp --num-drafts 2"),
        (
            "m -sc.method dflash -sc.model d -sc.num_speculative_tokens=15",
            "m --speculative dflash --draft-model d",
        ),
        ("--trust-remote-code m --seed 0 -O3 -cc.mode=3 --enable-prefix-caching", "m"),
        ("--disable-log-requests m --no-enable-sleep-mode --disable-lora", "m"),
        ("m --enable-log-requests", "m --log-level INFO"),
        ("m --model m --port 1 --http-port 1", "m --http-port 1"),
    ],
)
def test_a_flag_of_vllms_means_what_it_does_there(theirs, ours):
    assert settings(theirs) == settings(ours)


@pytest.mark.parametrize(("flags", "gpus"), [("-tp 1", 1), ("-tp 8", 8), ("-tp 2 -dp 2", 4)])
def test_a_command_takes_as_many_gpus_as_vllm_would(flags, gpus):
    given = settings(f"m {flags}")
    assert given.model.ranks_of((given.model.prefill, given.model.decode)) == gpus
    assert rank_resources(given, 64, gpus).gpu_share == 1


def test_a_prompt_may_fill_the_whole_token_budget():
    limits = StepLimits.of(settings("m --max-num-batched-tokens 32K").worker, gpu=True)
    assert (limits.max_prefill_tokens, limits.max_batch_tokens) == (32768, 32768)


@pytest.mark.parametrize(
    ("line", "names", "keys"),
    [
        ("--served-model-name x m", ["x"], []),
        ("--served-model-name x y m", ["x", "y"], []),
        ("--served-model-name y --served-model-name x --api-key k m", ["x"], ["k"]),
        ("--api-key k m --api-key l", ["m"], ["k", "l"]),
        ("--api-key=-k --api-key -l -- m", ["m"], ["-k", "-l"]),
        ("--served-model-name x y --model m", ["x", "y"], []),
    ],
)
def test_the_model_may_follow_a_flag_that_takes_a_list(line, names, keys):
    given = settings(line)
    assert (given.model.name_or_path, given.model.names, given.server.own_keys) == (
        "m",
        names,
        keys,
    )


@pytest.mark.parametrize(
    ("flags", "meant"),
    [
        ("--api-key a b", "org/m --api-key a --api-key b"),
        ("--api-key a b/c=", "org/m --api-key a --api-key b/c="),
        ("--served-model-name x y", "org/m --served-model-name x --aliases y"),
        ("--served-model-name x y org/z", "org/m --served-model-name x --aliases y,org/z"),
        ("--allowed-media-domains a.org b.org", "org/m --allowed-media-domains a.org,b.org"),
        ("--lora-modules a=org/a b=org/b", "org/m --lora-modules a=org/a --lora-modules b=org/b"),
        ("--api-key a org/other", "org/other --api-key a"),
        ("--served-model-name x .", ". --served-model-name x"),
    ],
)
def test_beside_a_config_a_second_value_is_the_model_only_if_it_looks_like_one(file, flags, meant):
    assert settings(f"{file('model: org/m')} {flags}") == settings(meant)


def test_the_model_to_add_may_follow_its_name_beside_a_config():
    line = "models add --config c.yaml --served-model-name x org/m"
    args = parser().parse_args(line.split())
    assert (args.name, args.served_model_name) == ("org/m", ["x"])


@pytest.fixture
def failed_start(monkeypatch, capsys):
    """Run `serve` as far as finding the model, and return what it has printed."""

    def start(models, progress):
        progress(f"Finding {models[0].model.name_or_path}")
        raise SettingsError(f"the model {models[0].model.name_or_path!r} is not a folder")

    def run(line):
        assert main(["serve", "--detach", *line.split()]) == 1
        return capsys.readouterr().err

    monkeypatch.setattr(serve, "start_detached", start)
    monkeypatch.setattr(serve, "interrupt_once", lambda: None)
    monkeypatch.setattr(serve.logs, "configure", lambda *_: None)
    monkeypatch.delenv(config.API_KEY_VARIABLE, raising=False)
    return run


def test_a_key_that_is_taken_for_the_model_is_not_shown(failed_start, file):
    for line in "--api-key a sesame", f"{file('model: m')} --api-key a open/sesame":
        shown = failed_start(line)
        assert shown.count("<last word of --api-key>") == 2 and "sesame" not in shown
    assert "Finding org/m" in failed_start("org/m --api-key a b")


def test_a_server_that_vllms_variable_would_have_closed_warns_that_it_is_open(
    failed_start, monkeypatch
):
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    assert "calls will need no key" in (shown := failed_start("m")) and "sesame" not in shown
    assert "Warning" not in failed_start("m --api-key k")


def test_a_config_of_vllms_is_read_and_flags_win_under_either_name(file):
    expected = (
        "org/name --prefill 0 --prefill-tp 2 --decode-tp 2 --allowed-origins '*'"
        " --speculative draft --draft-model org/small --num-drafts 3"
    )
    rest = "--http-port 9000 --max-model-len 32768 --served-model-name big --aliases default"
    assert settings(file(YAML)) == settings(f"{expected} {rest}")
    flags = "--http-port 1 --max-model-len auto --served-model-name=x"
    assert settings(f"{file(YAML)} {flags}") == settings(f"{expected} {flags}")
    assert settings(f"m {file('http-port: 1')} --port 2").server.http_port == 2


def test_a_written_count_of_prefill_workers_beats_the_one_that_tp_implies(file):
    assert settings(f"m {file('prefill: 2')} -tp 2").model.prefill == 2
    models = "models: [{model: a, tensor-parallel-size: 2}, {model: b}]"
    assert [each.model.prefill for each in all_settings(file(models))] == [0, 1]
    assert [each.model.prefill for each in all_settings(file(f"prefill: 2\n{models}"))] == [2, 2]


def test_keywords_take_the_same_names():
    given = Cluster("m", port=9, tensor_parallel_size=2, served_model_name=["a", "b"]).settings
    assert (given.http_port, given.decode_tp, given.prefill, given.aliases) == (9, 2, 0, "b")
    added = config.make_model_settings({}, {"model": "m", "max_num_seqs": 3}, [])
    assert added.worker.max_batch_size == 3
    with pytest.raises(SettingsError, match="http_port belongs to the whole cluster"):
        config.make_model_settings({}, {"model": "m", "port": 3}, [])


def test_flags_that_are_ignored_are_named_in_one_warning(caplog):
    settings("m --seed 1 --enable-prefix-caching --trust-remote-code")
    assert caplog.messages == [
        "These flags of vLLM's have no effect here: --seed, --trust-remote-code"
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--port 1 --http-port 2", "--port and --http-port disagree"),
        ("-tp 2 --decode-tp 4", "--tensor-parallel-size and --decode-tp disagree"),
        ("--port 70000", "--port: --http-port cannot be '70000'"),
        ("--max-model-len 1.5K", "Did you mean 1.5k"),
        ("--max-model-len 8kb", "--max-model-len cannot be '8kb'"),
        ("--kv-cache-dtype fp8_e5m2", "cannot be 'fp8_e5m2': use auto, fp8, int8"),
        ("--tool-call-parser pythonic", "cannot be 'pythonic': use deepseek_v3"),
        ("--reasoning-parser granite", "cannot be 'granite': kvrelay finds thinking in <think>"),
        ("--no-enable-prefix-caching", "cannot be turned off: send each request a cache_salt"),
        ("--enable-prefix-caching=2", "is a switch"),
        ("-sc.method eagle3", "cannot have the method 'eagle3'"),
        ("-sc.method deepseek_mtp -sc.model d", "cannot give mtp a model"),
        ("-sc.method dflash", "or a draft model"),
        ("-sc {", "must be JSON"),
        ("--kv-offloading-size inf", "use GiB"),
        ("--allowed-origins [*]", "a JSON list"),
        ("--served-model-name a b,c", "cannot have a comma"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(flags, cause):
    with pytest.raises(SettingsError, match=cause):
        settings(f"m {flags}")


def test_every_refused_flag_gets_its_own_line_and_no_secret_is_shown(file, capsys, monkeypatch):
    monkeypatch.setattr("kvrelay.cli.commands.serve.interrupt_once", lambda: None)
    in_file = file("download-dir: /x\nhf-overrides: {a: 1}")
    flags = f"m --hf-token sesame -pp 2 --cudagraph-capture-sizes 1 2 --enable-sleep-mode {in_file}"
    assert main(["serve", *flags.split()]) == 1
    lines = capsys.readouterr().err.splitlines()
    advice = "HF_HUB_CACHE", "serve a folder", "HF_TOKEN", "use -tp", "--engine-args", "rollout"
    assert all(words in line for words, line in zip(advice, lines, strict=True))
    assert "c.yaml: --hf-overrides" in lines[1] and "sesame" not in str(lines)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("serve m --tensor-paralel-size 2", "did you mean --tensor-parallel-size?"),
        ("serve m --apikey sesame", "there is no flag --apikey; did you mean --api-key?"),
        ("serve m --api-key=a sesame", "they are not shown"),
        ("serve m --api-key a -sesame", "if it is a key, write --api-key=KEY"),
        ("serve m --api-key a --omni", "there is no flag --omni"),
        ("--api-key sesame status", "flags go after the command"),
        ("serve m --model n", "both as an argument and with --model"),
        ("serve m --port", "--port: expected one argument"),
        ("status --wacth", "did you mean --watch?"),
        ("status --port 1", "there is no flag --port"),
    ],
)
def test_a_mistyped_command_gets_a_suggestion(line, cause, capsys):
    with pytest.raises(SystemExit):
        main(line.split())
    assert cause in (shown := capsys.readouterr().err) and "sesame" not in shown


def test_a_message_that_looks_like_a_flag_is_still_a_message():
    assert parser().parse_args(["chat", "--x=1 means what?"]).message == "--x=1 means what?"
    assert parser().parse_args(["chat", "--", "--x"]).message == "--x"


def test_each_flag_is_in_one_table_and_every_translation_is_valid():
    tables = (
        *(SETTINGS, vllm_tables.RENAMED, vllm_tables.ALWAYS_ON, vllm_tables.ADVICE),
        *(vllm_tables.IGNORED_SWITCHES, vllm_tables.IGNORED_OPTIONS),
    )
    keys = [key for table in tables for key in table]
    assert len(set(keys)) == len(keys)
    assert vllm_tables.USUAL_VALUES.keys() <= vllm_tables.ADVICE.keys()
    for name, meant in vllm_tables.TOOL_FORMATS.items():
        assert settings(f"m --tool-call-parser {name}").model.tool_format == meant
    for key, spellings in vllm_tables.VALUE_SPELLINGS.items():
        assert all(config.convert(key, word) == meant for word, meant in spellings.items())
