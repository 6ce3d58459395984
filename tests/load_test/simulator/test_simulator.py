import json

import pytest
from msgspec import structs

from kvrelay.cli.main import main
from load_test.outcomes import summarize
from load_test.simulator.gpus import GPUS
from load_test.simulator.hardware import Drafting, Overheads
from load_test.simulator.profiles import load_profiles, save_profiles
from load_test.simulator.roofline import Parallelism, Roofline
from load_test.simulator.simulation import Simulation
from load_test.simulator.trial import Trial, Window
from load_test.workloads import synthetic as workloads
from load_test.workloads.traffic import PromptSegment, SampleRequest, at_rate
from model_engine.models.gemma import Gemma3Text
from model_engine.models.qwen_next import Qwen35Text
from relay_protocol import wire
from relay_protocol.settings import Settings, WorkerSettings
from relay_protocol.step_time import StepTime
from relay_protocol.v1 import router_pb2 as pb
from relay_protocol.views import Profile
from tests.support.models import MODEL
from tests.support.simulated import H100, hardware_of, linear_gpu
from tests.support.threaded import ThreadedCluster

SIZES = {"vocab_size": 9, "hidden_size": 2048, "intermediate_size": 8, "num_hidden_layers": 12}
SIZES |= {"num_attention_heads": 16, "num_key_value_heads": 2, "sliding_window": 512}


def simulation(seed=0, profile=H100, counts_rows=True, hardware=None, **settings):
    settings = Settings.from_flat(model="8B", **settings)
    return Simulation(settings, hardware or hardware_of(profile), seed, counts_rows)


def profile_of(family):
    return Roofline(family.read(SIZES), GPUS["h100"], Parallelism(), WorkerSettings()).profile


def as_json(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_seed_replays_a_run():
    calls = at_rate(workloads.generate("multi-turn", 60), 10)
    first, again, other = (simulation(seed, decode=2).run(calls) for seed in (1, 1, 2))
    assert first == again != other


def test_a_lone_request_takes_what_the_profile_says():
    slow_link = linear_gpu(link=1)
    [outcome] = simulation(profile=slow_link, disagg="always").run(
        [SampleRequest(3, (PromptSegment(0, 4096),), 50)]
    )
    step = H100.step.base + H100.step.per_row + 4120 * H100.step.per_context
    assert outcome.first_token - 3 == pytest.approx(H100.step.prefill(0, 4096, 8192), rel=0.05)
    assert outcome.gaps[0] == pytest.approx(4096 * 128 * 1024 / 1e9 + step, rel=0.01)
    assert sum(outcome.gaps[1:]) == pytest.approx(48 * step, rel=0.02)


@pytest.mark.parametrize(
    ("lengths", "seconds"),
    [
        ([1000], [6]),
        ([1000, 1000], [11, 11]),
        ([1000, 3000], [11, 21.3]),
        ([1000] * 3, [6, 11, 11]),
    ],
)
def test_workers_that_lent_each_other_cores_slow_each_other_down(lengths, seconds):
    """Two workers fill a machine. Each step has a base of 1 s, and 10 s for 1,000 tokens."""
    profile = structs.replace(H100, step=StepTime(1, 0, 0, 0.01, 0), core_multiple=2)
    cluster = simulation(profile=profile, prefill=0, decode=len(lengths), routing="round-robin")
    requests = [SampleRequest(0, (PromptSegment(*each),), 1) for each in enumerate(lengths)]
    outcomes = cluster.run(requests)
    assert sorted(x.first_token for x in outcomes) == pytest.approx(seconds, rel=0.05)
    assert cluster.targets.ttft(1000) == pytest.approx(5 * 6)


def test_tokenizing_and_each_message_take_time():
    def first_token(path, overheads):
        hardware = hardware_of(H100)._replace(overheads=overheads)
        [outcome] = simulation(hardware=hardware, disagg=path).run(
            [SampleRequest(0, (PromptSegment(0, 1000),), 1)]
        )
        return outcome.first_token

    for path, messages in ("never", 2), ("always", 4):
        added = first_token(path, Overheads(3, 0.002, 0.01)) - first_token(path, Overheads(0, 0, 0))
        assert added == pytest.approx(3 + 2 + 0.01 * messages)


def test_a_transfer_is_simulated_with_windows_and_states(tmp_path):
    layer, state = 2 * 2 * 256 * 2, 32 * (128 * 128 + 3 * 384) * 4  # bytes a token, and in all
    wanted = {Gemma3Text: layer * (2 * 4100 + 10 * 528), Qwen35Text: 3 * layer * 4100 + 9 * state}
    for family, size in wanted.items():
        profile = structs.replace(profile_of(family), link_bytes_per_second=1e7)
        save_profiles(tmp_path / "p.json", {"any": profile})
        run = simulation(profile=load_profiles(tmp_path / "p.json")["any"], disagg="always")
        [outcome] = run.run([SampleRequest(3, (PromptSegment(0, 4100),), 5)])
        assert outcome.gaps[0] == pytest.approx(size / 1e7, rel=0.01)


@pytest.mark.parametrize(
    "settings",
    [
        {"prefill": 1},
        {"prefill": 0, "decode_dp": 2, "enable_expert_parallel": True},
        {"prefill": 0, "kv_blocks": 600},  # It preempts.
        {"prefill": 1, "profile": structs.replace(profile_of(Qwen35Text), step=H100.step)},
        {"prefill": 1, "profile": structs.replace(profile_of(Gemma3Text), step=H100.step)},
    ],
    ids=["split", "lockstep", "full", "states", "windows"],
)
def test_counted_rows_give_the_figures_of_real_ones(settings):
    calls = at_rate(workloads.generate("multi-turn", 50), 3)
    runs = [simulation(counts_rows=counts, **settings) for counts in (True, False)]
    counted, real = (summarize(run.run(calls), run.targets) for run in runs)
    assert all(run.router.view(run.clock.now).clean for run in runs)
    assert [x.output_tokens for x in runs[0].outcomes] == [x.output_tokens for x in calls]
    assert counted.itl_ms.mean == pytest.approx(real.itl_ms.mean, rel=0.05)
    assert counted.ttft_ms.p50 == pytest.approx(real.ttft_ms.p50, rel=0.15)
    assert counted.cache_hit_rate == pytest.approx(real.cache_hit_rate, abs=0.03)


@pytest.mark.parametrize(("acceptance", "tokens"), [(0.0, 1), (0.5, 1.75), (1.0, 3)])
def test_drafts_make_as_many_tokens_a_step_as_their_acceptance_gives(acceptance, tokens):
    hardware = hardware_of(H100)._replace(drafting=Drafting(acceptance, 0.0))
    run = simulation(hardware=hardware, speculative="ngram", num_drafts=2)
    [outcome] = run.run([SampleRequest(0, (PromptSegment(0, 10),), 2000)])
    assert outcome.output_tokens == 2000 and run.router.view(run.clock.now).clean
    assert outcome.last_token == pytest.approx(2000 / tokens * H100.step.base, rel=0.06)


def test_stopping_early_gives_the_verdict_of_the_whole_run():
    calls, verdicts = workloads.generate("chat", 100), []
    for rate in (10, 30, 45, 60, 200):
        whole, window = simulation(prefill=0), Window(at_rate(calls, rate), warm_up=0)
        share = summarize(whole.run(window.requests), whole.targets).within_target
        verdicts.append(Trial(simulation(prefill=0), window, whole.targets).run().holds)
        assert verdicts[-1] == (share >= 0.9)
    assert verdicts[0] and not verdicts[-1]


def test_a_trial_judges_the_tail_of_the_gaps():
    """Whole chunks stall every stream now and then, although the mean gap stays on target."""
    calls = [SampleRequest(n / 3, (PromptSegment(n, 4000),), 60) for n in range(40)]
    runs = [simulation(prefill=0, scheduler=x, itl_target=30) for x in ("slai", "fifo")]
    sliced, whole = (Trial(run, Window(calls, 5), run.targets).run() for run in runs)
    assert sliced.holds and not whole.holds
    assert whole.summary.within_target == 1


def test_a_trial_fails_while_its_queue_grows_although_no_request_is_late():
    def verdict(load):
        gap = H100.step.prefill(0, 8192, 8192) / 32 / load
        calls = [SampleRequest(n * gap, (PromptSegment(n, 256),), 1) for n in range(1200)]
        run = simulation(prefill=0, ttft_target=60_000, block_size=256)
        return Trial(run, Window(calls, 100), run.targets).run()

    assert verdict(0.9).holds
    assert (over := verdict(1.3)).summary.within_target == 1 and not over.holds


def test_short_traffic_is_played_again_with_new_content():
    calls = workloads.generate("multi-turn", 100)
    window = Window.of(calls, rate=50, seconds=30)
    assert (window.warm_up, len(window.requests)) == (1500, 2500)
    assert window.requests[-1].at == pytest.approx(2499 / 50)
    first, second = (
        {s.id for x in window.requests[n : n + 100] for s in x.segments} for n in (0, 100)
    )
    assert len(first) == len(second) and first.isdisjoint(second)


def test_simulate_plays_a_trace(tmp_path, capsys):
    lines = [(0, 1024, [1, 2]), (5000, 1100, [1, 2, 3]), (6000, 200_000, [])]
    keys = ("timestamp", "input_length", "hash_ids")
    rows = (json.dumps(dict(zip(keys, line, strict=True), output_length=9)) for line in lines)
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(rows))
    result = as_json(capsys, "simulate", "--trace", trace, "--prefill", 2, "--disagg", "always")
    assert (result["simulated"], result["requests"], result["completed"]) == (True, 3, 2)
    assert (result["errors"], result["paths"]) == ({"the prompt is too long": 1}, {"remote": 2})
    assert result["cache_hit_rate"] == 1024 / 2124
    assert result["goodput"] == pytest.approx(2 / 6)
    assert {"mean", "p50", "p99"} <= result["ttft_ms"].keys() & result["itl_ms"].keys()
    assert main(["simulate", "--trace", str(trace)]) == 0
    assert "simulated" in capsys.readouterr().out


def test_the_flags_reach_the_speeds(capsys):
    def gap(*flags):
        return as_json(capsys, "simulate", "--requests", 3, "--prefill", 0, *flags)["itl_ms"][
            "mean"
        ]

    usual = gap()
    assert gap("--gpu", "L4") > 8 * usual and gap(MODEL) < usual / 4
    assert gap("--gpu-bandwidth", 6700) == pytest.approx(gap("--quantization", "fp8"), rel=0.15)
    assert 0.5 * usual < gap("--decode-tp", 2) < 0.8 * usual
    assert usual / 2 < gap("--speculative", "self", "--draft-acceptance", 0.9) < 0.9 * usual
    assert gap("--speculative", "ngram", "--draft-acceptance", 0.9) < usual / 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--speculative ngram", "--draft-acceptance"),
        ("--speculative mtp --draft-acceptance 0.8", "next-token layers"),
        ("--decode-tp 16", "cannot span machines"),
        ("--decode-tp 3", "--decode-tp cannot be 3"),
        ("--gpu-memory 10", "no room for KV"),
    ],
)
def test_what_cannot_be_simulated_is_refused_by_name(capsys, flags, cause):
    assert main(["simulate", *flags.split()]) == 1
    assert cause in capsys.readouterr().err


def test_a_profile_saved_from_a_server_of_the_first_release_opens(tmp_path):
    message = wire.to_message(H100, pb.Profile)
    for field in pb.Profile.DESCRIPTOR.fields[7:]:
        message.ClearField(field.name)
    save_profiles(path := tmp_path / "profile.json", {"any": wire.to_struct(message, Profile)})
    assert load_profiles(path) == {"any": Profile(**dict(list(structs.asdict(H100).items())[:7]))}


def test_a_saved_profile_times_the_simulator(tmp_path, capsys):
    save = ["status", "--save-profile", str(path := tmp_path / "profile.json"), "--grpc-port"]
    with ThreadedCluster(simulated_time_scale=3) as cluster, cluster.client() as client:
        assert main([*save, str(cluster.grpc_port)]) == 1
        assert "under load first" in capsys.readouterr().err
        client.generate([7] * 100, max_tokens=5)
        assert main([*save, str(cluster.grpc_port)]) == 0
        reported = {worker.id: worker.profile for worker in cluster.view().workers}
    assert load_profiles(path) == reported
    capsys.readouterr()
    result = as_json(capsys, "simulate", "--profile", path, "--requests", 1, "--length-scale", 0.2)
    assert result["itl_ms"]["p50"] == pytest.approx(1000 * reported["decode-0"].step.base, rel=0.1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"version": 2}', "version 2"), ('{"version": 1, "workers": {}}', "a worker"), ("", "trunc")],
)
def test_a_bad_profile_is_refused(tmp_path, capsys, text, cause):
    (path := tmp_path / "profile.json").write_text(text)
    assert main(["simulate", "--profile", str(path)]) == 1
    assert cause in capsys.readouterr().err
