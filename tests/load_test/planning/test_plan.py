"""`kvrelay plan`, and the estimates and shapes that it chooses from."""

import json
import shlex
from xml.etree import ElementTree

import pytest
from msgspec import structs

from benchmarks.cluster.models import DEEPSEEK_V3_CONFIG, LLAMA_70B_CONFIG, MODELS
from kvrelay import config
from kvrelay.cli import hardware
from kvrelay.cli.main import build_parser, main
from kvrelay.cli.plan_answer import PlanAnswer
from load_test.planning.catalog import CalculatedCatalog, MeasuredCatalog, Pins
from load_test.planning.deployments import NO_WORKERS, Deployment, Workers
from load_test.planning.estimates import Estimator
from load_test.planning.fit import check_fit
from load_test.planning.question import Question
from load_test.planning.search import PRECISION, Result, Search
from load_test.simulator.gpus import GPUS
from load_test.simulator.profiles import save_profiles
from load_test.simulator.roofline import Parallelism
from load_test.simulator.trial import Verdict
from load_test.workloads import synthetic as workloads
from load_test.workloads.traffic import PromptSegment, SampleRequest
from relay_protocol.settings import Settings
from relay_protocol.step_time import LONE_STEP, StepTime
from tests.support.simulated import H100

CHAT = workloads.generate("chat", 500)


def question(model="Llama 8B", traffic=CHAT, pins=None, **flags):
    settings = Settings.from_flat(model=model, **flags)
    catalog = CalculatedCatalog(MODELS[model], GPUS["h100"], settings.worker, pins or {})
    return Question(settings, catalog, traffic)


def plan(capsys, *arguments):
    assert main(["plan", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def folder_of(tmp_path, values):
    (tmp_path / "config.json").write_text(json.dumps(values))
    return str(tmp_path)


@pytest.mark.parametrize(("model", "gpus"), [("Llama 70B", 12), ("DeepSeek-V3", 48)])
def test_every_candidate_fits_and_is_one_that_serve_accepts(model, gpus):
    asked = question(model)
    ranked = [each.deployment for each in Estimator(asked).ranked(gpus)]
    assert {each.is_split for each in ranked} == {True, False}
    for deployment in ranked:
        assert gpus - deployment.decode.shape.gpus < deployment.gpus <= gpus
        settings = config.make_settings({"model": model} | deployment.flags).model
        for role in ("prefill", "decode") if deployment.is_split else ("decode",):
            assert asked.catalog.shape_of(settings, role) == getattr(deployment, role).shape
        assert asked.catalog.hardware(settings).devices


def test_a_given_size_is_kept():
    ranked = Estimator(question(pins={"decode": Pins(tp=2)})).ranked(8)
    assert {each.deployment.decode.shape.tp for each in ranked} == {2}
    assert {each.deployment.prefill.shape.tp for each in ranked} == {1, 2, 4}


def test_the_estimates_favour_a_split_only_at_a_tight_target():
    best = [Estimator(question("Llama 70B", itl_target=ms)).ranked(16)[0] for ms in (20, 100)]
    assert [each.deployment.is_split for each in best] == [True, False]


def test_a_large_cluster_is_simulated_as_fewer_whole_workers_in_the_same_proportion():
    whole = Deployment(Workers(32, Parallelism()), Workers(157, Parallelism()))
    setup = question().trial_setup(whole, 5000)
    assert str(setup.sample) == "1 × tp1 + 5 × tp1" and setup.requests(5000) < 8000
    wide = Deployment(NO_WORKERS, Workers(1, Parallelism(2, 32, True)))
    assert question("DeepSeek-V3").trial_setup(wide, 500).sample == wide


@pytest.mark.slow
def test_one_gpu_may_be_enough_and_a_thousand_may_not():
    estimator = Estimator(question())
    assert estimator.smallest(1, is_split=False).deployment.gpus == 1
    assert estimator.smallest(1e6, is_split=False) is None


def test_prompts_alone_are_estimated_by_their_arithmetic():
    asked = question(traffic=[SampleRequest(n, (PromptSegment(n, 1000),), 1) for n in range(50)])
    assert 25 < Estimator(asked).ranked(1)[0].rate < 45


def test_the_command_lifts_the_limits_that_would_hold_the_cluster_back(tmp_path):
    (path := tmp_path / "c.yaml").write_text("planner: true\nmax_workers: 2\n")
    cluster = hardware.load(build_parser().parse_args(["plan", "--config", str(path)]))
    best = Result(Deployment(NO_WORKERS, Workers(64, Parallelism())), 1700, 1700, None)
    values = PlanAnswer(cluster, question(), 64, [best], best, None, None).config()
    served = config.make_settings(values | {"model": "any"})
    assert (served.model.max_workers, served.server.address) == (64, "auto")
    assert served.server.max_requests > 64 * 256 and served.server.routers > 8


def test_a_profile_alone_gives_its_own_shape(tmp_path, capsys):
    measured = structs.replace(question().catalog.roofline(Parallelism(4)).profile, tp=4, dp=1)
    save_profiles(path := tmp_path / "profile.json", {"decode-0": measured})
    cluster = hardware.load(build_parser().parse_args(["plan", "--profile", str(path)]))
    assert cluster.catalog.shapes("decode") == [Parallelism(4)]
    assert main(["plan", "--gpus", "4", "--profile", str(path), "--decode-tp", "2"]) == 1
    assert "the profile is of --decode-tp 4" in capsys.readouterr().err


@pytest.mark.parametrize("share", [0.6, 1.0, 1.4])
def test_the_fewest_gpus_are_found_however_far_off_the_estimates_are(share):
    asked = question(pins={role: Pins(tp=1) for role in ("prefill", "decode")})
    estimator = Estimator(asked)

    def trial(setup, rate):
        return Verdict(rate <= share * estimator.rate(setup.deployment))

    best = Search(asked, trial).fewest_gpus(150)[0]
    assert best.rate >= 150
    assert share * estimator.ranked(best.deployment.gpus - 1)[0].rate < 150 * (1 + PRECISION)


@pytest.mark.parametrize(
    ("values", "flags", "said"),
    [
        (
            LLAMA_70B_CONFIG,
            "--gpus 1",
            "GPUs, as tp2. It would fit with --quantization int4 on 1, or --gpu b200 on 1",
        ),
        (
            DEEPSEEK_V3_CONFIG,
            "--gpus 8",
            "16 of these GPUs, as tp8 dp2 ep. It would fit with --gpu rtx-pro-6000 on 8",
        ),
        (
            DEEPSEEK_V3_CONFIG,
            "--gpus 64 --no-enable-expert-parallel",
            "no worker of these GPUs that the flags allow",
        ),
    ],
)
def test_a_model_that_cannot_fit_gets_the_least_that_would(tmp_path, capsys, values, flags, said):
    assert main(["plan", folder_of(tmp_path, values), *flags.split()]) == 1
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "give --gpus"),
        ("--gpus 2 --save-config c.yaml", "needs a model"),
        ("--gpus 2 --html /nowhere/plan.html", "cannot be written"),
    ],
)
def test_a_bad_question_is_refused_before_any_simulation(capsys, flags, cause):
    assert main(["plan", *flags.split()]) == 1
    assert cause in (said := capsys.readouterr().err) and "Estimating" not in said


@pytest.mark.parametrize("command", ["plan --gpus 2", "simulate"])
def test_prompts_over_the_context_are_named_as_the_cause(capsys, command):
    assert main(f"{command} --workload long-document --max-model-len 512".split()) == 1
    cause = capsys.readouterr().err
    assert "prompt" in cause and "context" in cause and "512 tokens" in cause


def test_a_few_prompts_over_the_context_are_only_counted():
    calls = [SampleRequest(0, (PromptSegment(0, tokens),), 1) for tokens in [511] * 9 + [512]]
    said = check_fit(question(traffic=calls, max_model_len=512), gpus=1)
    assert said.startswith("1 of 10 prompts do not fit the context of 512")


def test_plan_names_a_target_that_an_idle_cluster_misses(capsys):
    answer = plan(
        capsys,
        *["--gpus", "1", "--length-scale", "0.05", "--requests", "20", "--itl-target", "0.1"],
    )
    assert answer["best"] is None and "--itl-target" in answer["cause"]


def test_a_plan_lifts_the_default_bound_on_the_queue_and_keeps_a_given_one():
    assert question().settings.server.max_requests > 64 * 256
    assert question(max_requests=9).settings.server.max_requests == 9


def test_cpu_workers_that_borrow_many_cores_get_an_estimate_and_the_simulators_targets():
    cpu = structs.replace(
        H100, device="cpu", step=StepTime(0.01, 1e-3, 0, 1e-3, 0), core_multiple=8
    )
    catalog = MeasuredCatalog({"any": cpu}, {"prefill": Parallelism(), "decode": Parallelism()})
    asked = Question(Settings.from_flat(model=""), catalog, CHAT)
    deployment = Deployment(NO_WORKERS, Workers(8, Parallelism()))
    assert Estimator(asked).rate(deployment) > 1
    assert asked.targets.ttft(1) == asked.simulation(deployment).targets.ttft(1)
    assert asked.targets.ttft(1) == pytest.approx(5 * (0.0101 + 0.0013 + 2 * 0.001), rel=0.01)


def test_a_profile_of_one_shape_corrects_the_speeds_of_all(tmp_path):
    calculated = question().catalog
    own = calculated.roofline(Parallelism(2)).profile
    slower = StepTime(*(2 * term for term in structs.astuple(own.step)))
    measured = structs.replace(own, step=slower, tp=2, dp=1)
    save_profiles(path := tmp_path / "profile.json", {"decode-0": measured})
    args = build_parser().parse_args(["plan", "--gpu", "h100", "--profile", str(path)])
    for work in LONE_STEP, LONE_STEP.with_chunk(0, 4096):
        corrected, plain = (
            each.device("decode", Parallelism(4)).step_seconds([work])
            for each in (hardware.load(args).catalog, calculated)
        )
        assert corrected == pytest.approx(2 * plain, rel=0.15)


@pytest.mark.parametrize("suffix", [".yaml", ".toml"])
def test_a_written_config_reads_back_and_keeps_a_key_private(tmp_path, suffix):
    values = {
        "model": 'a "b": \\é #c',
        "api_key": ["k1", "k2"],
        "itl_target": 1e-05,
        "watchdog": True,
    }
    config.write_config(path := tmp_path / f"config{suffix}", values)
    assert config.read_config(path) == values and path.stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_plan_names_the_split_that_sustains_the_most(tmp_path, capsys):
    """Remote prefill is forced and replies are short, so the answer is known."""
    (model := tmp_path / "<b>").mkdir()
    small = LLAMA_70B_CONFIG | {"num_hidden_layers": 16}
    flags = "--gpus 3 --workload long-document --length-scale 0.03 --disagg always --decode-tp 1"
    outputs = "--save-config", tmp_path / "plan.toml", "--html", tmp_path / "plan.html"
    answer = plan(capsys, folder_of(model, small), *flags.split(), "--prefill-tp", 1, *outputs)
    rates = {(split["prefill"], split["decode"]): split["rate"] for split in answer["splits"]}
    assert list(rates) == [(0, 3), (1, 2), (2, 1)]
    assert rates[2, 1] > 1.5 * rates[1, 2] > 0
    assert answer["best"]["rate"] == max(rates.values())

    served = build_parser().parse_args(shlex.split(answer["command"])[1:])
    by_flags = config.make_settings(config.from_file_and_flags(served))
    assert by_flags == config.make_settings(config.read_config(tmp_path / "plan.toml"))
    assert (by_flags.model.prefill, by_flags.model.disagg) == (answer["best"]["prefill"], "always")
    page = (tmp_path / "plan.html").read_text()
    plot = ElementTree.fromstring(page[page.index("<svg") : page.index("</svg>") + 6])
    assert "<b>" not in page and len(plot.findall(".//{*}polyline")) == 2
    assert len([dot for dot in plot.findall(".//{*}circle") if dot.get("r") == "4.5"]) == 2
