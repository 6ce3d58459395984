"""Carries out `kvrelay plan`."""

import argparse
import sys
from functools import partial
from itertools import chain

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table

from kvrelay import config
from kvrelay.cli import hardware, traffic
from kvrelay.cli.plan_answer import PlanAnswer
from load_test.planning import frontier
from load_test.planning.deployments import MAX_GPUS, NO_WORKERS, Deployment, Workers
from load_test.planning.fit import check_fit
from load_test.planning.question import Question, TrialSetup
from load_test.planning.search import Search
from load_test.planning.trial_pool import TrialPool
from load_test.report.axes import fill_template
from load_test.report.files import check_outputs, write_atomically
from load_test.simulator.trial import Verdict
from load_test.workloads.traffic import mean_rate
from relay_protocol.errors import SettingsError
from relay_protocol.step_time import LONE_STEP

_MIN_REQUESTS = 1500  # in a trial, unless --requests is given
_TRACE_REQUESTS = 20_000  # that are read of a trace, likewise


def run_plan(args: argparse.Namespace) -> None:
    cluster = hardware.load(args)
    outputs = {"--html": args.html, "--save-config": args.save_config}
    inputs = filter(None, (args.config, args.profile, args.trace))
    check_outputs({flag: path for flag, path in outputs.items() if path}, inputs)
    if args.save_config and not cluster.has_model:
        raise SettingsError("--save-config needs a model")
    if args.save_config and args.save_config.suffix.lower() not in (".yaml", ".yml", ".toml"):
        raise SettingsError("the name after --save-config must end in .yaml, .yml or .toml")
    question, offered = _question(args, cluster)
    if warning := check_fit(question, args.gpus or MAX_GPUS):
        print(warning, file=sys.stderr)
    print("Estimating every shape, and then simulating the best.", file=sys.stderr)
    with TrialPool(question, _print_progress) as pool:
        answer = _answer(cluster, question, Search(question, pool.run_trial), args.gpus, offered)
        command = answer.command(config.given_flags(args), args.config)
        if args.json:
            print(msgspec.json.encode(answer.as_json() | {"command": command}).decode())
        else:
            _print(answer, command)
        if args.save_config and answer.best:
            config.write_config(args.save_config, answer.config())
        if args.html:
            write_atomically(args.html, _page(args, answer, command, pool).encode())


def _question(
    args: argparse.Namespace, cluster: hardware.SimulatedCluster
) -> tuple[Question, float | None]:
    """The question, and the traffic's own rate if it has one."""
    min_requests = args.requests or _MIN_REQUESTS
    args.requests = args.requests or (_TRACE_REQUESTS if args.trace else _MIN_REQUESTS)
    trace = traffic.load(args)
    traffic.print_notes(args, trace)
    requests = trace.requests
    offered = mean_rate(requests) if trace.timed or args.rate or len(requests) < 2 else None
    if not (args.gpus or offered):
        raise SettingsError(
            "give --gpus for the most traffic on that many, or --rate for the fewest that serve it"
        )
    parts = cluster.settings, cluster.catalog, requests, args.seed, cluster.drafting
    return Question(*parts, min(min_requests, len(requests))), offered


def _answer(
    cluster: hardware.SimulatedCluster,
    question: Question,
    search: Search,
    gpus: int | None,
    offered: float | None,
) -> PlanAnswer:
    needed = 0.0 if gpus else offered or 0.0
    results = search.most_traffic(gpus) if gpus else search.fewest_gpus(needed)
    best = next((each for each in results if each.rate and each.rate >= needed), None)
    cause = None if best else question.idle_miss_reason(_fastest_worker(question, gpus or MAX_GPUS))
    return PlanAnswer(cluster, question, gpus, results, best, offered, cause)


def _fastest_worker(question: Question, gpus: int) -> Deployment:
    shapes = (shape for shape in question.fitting_shapes("decode") if shape.gpus <= gpus)
    fastest = min(
        shapes, key=lambda x: question.catalog.device("decode", x).step_seconds([LONE_STEP])
    )
    return Deployment(NO_WORKERS, Workers(1, fastest))


def _print_progress(setup: TrialSetup, rate: float, verdict: Verdict) -> None:
    outcome = "keeps up" if verdict.holds else "misses the targets"
    sys.stderr.write(f"  {setup.deployment}: {outcome} at {rate:,.2f} requests/s\n")


def _print(answer: PlanAnswer, command: str | None) -> None:
    titles, *rows = answer.table()
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in titles:
        table.add_column(title, justify="right", no_wrap=title in ("prefill", "decode"))
    for result, cells in zip(answer.results, rows, strict=True):
        table.add_row(*cells, style="bold" if result is answer.best else None)
    if rows:
        Console().print(table)
    method, *findings = answer.sentences()
    print("", method, "", *findings, *(("", command) if command else ()), sep="\n")


def _page(
    args: argparse.Namespace, answer: PlanAnswer, command: str | None, pool: TrialPool
) -> str:
    question = answer.question
    gpus = args.gpus or (answer.best.deployment.gpus if answer.best else question.reference.gpus)
    card = "measured workers" if args.profile and not args.gpu else (args.gpu or "h100").upper()
    title = f"{question.settings.model.name} on {gpus} × {card}, {traffic.name(args)}"
    points = partial(frontier.estimated_points, question, gpus)
    estimated = list(chain(*pool.map(points, frontier.gap_targets(question, gpus))))
    best = {each.deployment.is_split: each for each in reversed(answer.results) if each.rate}
    simulated = [
        frontier.Point.of(question, question.gap, x.rate, x.deployment) for x in best.values()
    ]
    rows = [
        [f"{1000 / x.per_user:,.1f} ms", *map(str, x.deployment), f"{x.per_gpu:,.0f}"]
        for x in estimated
    ]
    tables = {
        "Simulated": answer.table(),
        "Estimated: the best with and without a split, at each gap target": [
            ["gap target", "prefill", "decode", "tokens/s a GPU"],
            *rows,
        ],
    }
    plot = frontier.plot(title, estimated, simulated)
    values = {"sentences": answer.sentences(), "command": command, "plot": plot, "tables": tables}
    return fill_template("plan.html", title=title, **values)
