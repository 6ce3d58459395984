"""The highest rate that `auto` and its rivals sustain on simulated H100s, each at its best.

    python -m benchmarks.cluster.policies WORKLOAD_OR_TRACE ... [--only TEXT]

Shapes and thresholds are chosen on the first seed: each is tried in turn, and is searched only if
it sustains more than the best so far. The winners are then measured on every seed. Each seed plays
another part of a trace. Every figure is simulated.
"""

import argparse
import gc
import math
import multiprocessing
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any, NamedTuple

from msgspec import structs

from benchmarks.cluster.models import MODELS
from benchmarks.figures import print_header, print_row
from load_test.planning.catalog import CalculatedCatalog
from load_test.planning.deployments import Deployment
from load_test.planning.estimates import Estimator
from load_test.planning.question import Question
from load_test.search import highest_rate
from load_test.simulator.gpus import GPUS
from load_test.workloads import synthetic as workloads
from load_test.workloads.traces import read_trace
from load_test.workloads.traffic import MAX_REQUESTS, SampleRequest
from relay_protocol.settings import Settings

SEEDS, PRECISION, REQUESTS = range(3), 0.03, 6000
# Each has its GPUs, and a loose and a tight gap target in ms.
CLUSTERS = {"Llama 8B": (4, 50, 10), "Llama 70B": (16, 80, 20), "DeepSeek-V3": (64, 100, 50)}

Flags = dict[str, Any]
KV: Flags = {"routing": "kv"}
BOUNDING = KV | {"disagg": "isl-bounding"}
# A ratio over 1 lets a short prompt bypass even if none of it is cached.
THRESHOLDS = [BOUNDING | {"bypass_tokens": n, "bypass_ratio": 2} for n in (256, 512, 1024, 2048)]
THRESHOLDS += [KV | {"disagg": "isl-or-load", "prefill_busy_threshold": x} for x in (0.1, 0.25, 1)]
THRESHOLDS += [THRESHOLDS[1] | THRESHOLDS[5], KV | {"disagg": "always"}]
CHUNKS = [{"max_prefill_tokens": tokens} for tokens in (2048, 1024)]


class Case(NamedTuple):
    source: str
    model: str
    gpus: int
    itl_target: int

    def question(self, seed: int, **flags: Any) -> Question:
        given = {"model": self.model, "itl_target": self.itl_target, "block_size": 64} | flags
        settings = Settings.from_flat(**given)
        catalog = CalculatedCatalog(MODELS[self.model], GPUS["h100"], settings.worker)
        question = Question(settings, catalog, traffic(self.source, seed), seed)
        question.max_requests = MAX_REQUESTS  # Every worker is simulated.
        return question

    def shapes(self, is_split: bool, count: int, **flags: Any) -> list[Deployment]:
        ranked = Estimator(self.question(0, **flags)).ranked(self.gpus)
        return [x.deployment for x in ranked if x.rate and x.deployment.is_split == is_split][
            :count
        ]

    def __str__(self) -> str:
        return f"{Path(self.source).stem}, {self.model} on {self.gpus}, {self.itl_target} ms"


class Entry(NamedTuple):
    deployment: Deployment
    flags: Flags
    rate: float = 0.0

    def __str__(self) -> str:
        flags = "".join(f", {key} {value}" for key, value in self.flags.items() if key != "routing")
        return f"{self.deployment}{flags}"


def traffic(source: str, seed: int) -> list[SampleRequest]:
    if source in workloads.WORKLOADS:
        return workloads.generate(source, REQUESTS, seed)
    whole = read_trace(Path(source), None)
    part = whole[seed * len(whole) // len(SEEDS) :][:REQUESTS]
    return [structs.replace(each, at=each.at - part[0].at) for each in part]


def holds(question: Question, entry: Entry, rate: float) -> bool:
    gc.collect()
    return question.run_trial(
        question.trial_setup(entry.deployment, rate, **entry.flags), rate
    ).holds


def measure(question: Question, entry: Entry, guess: float, known: float = 0.0) -> Entry:
    """`known` is a rate that the entry is known to sustain."""

    def is_sustained(rate: float) -> bool:
        return rate <= known or (rate > guess / 8 and holds(question, entry, rate))

    return entry._replace(rate=highest_rate(is_sustained, guess, PRECISION, 1.06))


def best_of(question: Question, entries: Iterable[Entry], best: Entry | None = None) -> Entry:
    for entry in entries:
        if best is None or not best.rate:
            best = measure(question, entry, 0.85 * Estimator(question).rate(entry.deployment))
        elif entry[:2] != best[:2] and holds(
            question, entry, better := best.rate * (1 + PRECISION)
        ):
            best = measure(question, entry, better, better)
    assert best is not None
    return best


def tune(case: Case) -> dict[str, Entry]:
    question, splits, others = case.question(0), case.shapes(True, 4), case.shapes(False, 2)
    ours = best_of(question, (Entry(each, {}) for each in splits))
    remote = dict.fromkeys([*case.shapes(True, 3, disagg="always"), ours.deployment])
    default = best_of(question, (Entry(each, BOUNDING) for each in remote))
    rival = best_of(question, (Entry(default.deployment, flags) for flags in THRESHOLDS), default)
    rival = best_of(
        question, (Entry(x, rival.flags) for x in dict.fromkeys([*splits, *remote])), rival
    )
    if rival.deployment != default.deployment:
        rival = best_of(question, (Entry(rival.deployment, flags) for flags in THRESHOLDS), rival)
    rival = best_of(question, (Entry(each, KV) for each in others), rival)
    rival = best_of(question, (Entry(rival.deployment, rival.flags | x) for x in CHUNKS), rival)
    alone = best_of(question, (Entry(each, {}) for each in others))
    return {"default": default, "rival": rival, "split": ours, "no split": alone}


def run(case: Case) -> tuple[dict[str, Entry], dict[str, list[float]]]:
    """The winners, and their rates by seed. The ceiling is an estimate with no TTFT target."""
    gc.disable()
    winners = tune(case)
    rates = {name: [entry.rate] for name, entry in winners.items()}
    ceilings = [Estimator(case.question(x), ttft=math.inf).ranked(case.gpus)[0].rate for x in SEEDS]
    for seed in SEEDS[1:]:
        question, scale = case.question(seed), ceilings[seed] / ceilings[0]
        for name, entry in winners.items():
            rates[name].append(entry.rate and measure(question, entry, entry.rate * scale).rate)
    return winners, rates | {"ceiling": ceilings}


def gain(ours: list[float], theirs: list[float]) -> tuple[float, str]:
    """The ratio of the mean rates, and that with the range of each seed's."""
    ratios = [a / b if b else math.inf for a, b in zip(ours, theirs, strict=True)]
    ratio = fmean(ours) / fmean(theirs) if any(theirs) else math.inf
    return ratio, f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--only", default="", help="run the rows whose names have this text")
    parser.add_argument("--processes", type=int)
    args = parser.parse_args()
    cases = [
        Case(source, model, gpus, target)
        for source in args.sources
        for model, (gpus, *targets) in CLUSTERS.items()
        for target in targets
    ]
    cases, gains = [case for case in cases if args.only in str(case)], []
    names = "isl-bounding", "best rival", "auto, split", "auto, no split", "ceiling"
    print_header("requests/s", *names, "over isl-bounding", "over the best rival", "split / none")
    with multiprocessing.Pool(args.processes) as pool:
        for case, (winners, rates) in zip(cases, pool.imap(run, cases), strict=True):
            auto = rates[max("split", "no split", key=lambda name: winners[name].rate)]
            pairs = (
                (auto, rates["default"]),
                (auto, rates["rival"]),
                (rates["split"], rates["no split"]),
            )
            ratios, texts = zip(*(gain(*pair) for pair in pairs), strict=True)
            gains.append(ratios)
            cells = [f"{fmean(rates[name]):.3g} ({entry})" for name, entry in winners.items()]
            print_row(case, *cells, f"{fmean(rates['ceiling']):.3g}", *texts)
    means = (f"{geometric_mean(column):.2f}" for column in zip(*gains, strict=True))
    print_row("geometric mean", *[""] * len(names), *means)


if __name__ == "__main__":
    main()
