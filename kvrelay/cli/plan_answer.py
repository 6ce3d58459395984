"""A plan's answer: as a table and sentences, as JSON, as a command and as a config."""

import math
import shlex
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from kvrelay import config
from kvrelay.cli.hardware import SimulatedCluster
from load_test.planning.deployments import MAX_GPUS, Deployment
from load_test.planning.question import Question
from load_test.planning.search import PRECISION, Result
from load_test.search import REQUIRED_SHARE
from load_test.simulator.hardware import Overheads
from load_test.simulator.trial import TAIL_FACTOR
from relay_protocol.settings import FIELDS, MAX_ROUTERS
from relay_protocol.step_time import SLOWDOWN

_COUNTS = "prefill", "decode"
_ROUTER_TOKEN_SECONDS = 25e-6  # of a busy router's CPU, to stream a token
_ROUTER_LOAD = 0.7  # of a core


class PlanAnswer(NamedTuple):
    cluster: SimulatedCluster
    question: Question
    gpus: int | None  # None asks for the fewest.
    results: list[Result]
    best: Result | None
    offered: float | None  # the traffic's own rate, if it has one
    cause: str | None  # why even an idle cluster misses the targets

    def table(self) -> list[list[str]]:
        rows = [["prefill", "decode", "GPUs", "req/s", "tok/s/GPU", "TTFT ms", "ITL ms"]]
        for deployment, rate, _, summary in self.results:
            per_gpu = rate * self.question.mean_output / deployment.gpus
            times = (summary.ttft_ms.p50, summary.itl_ms.mean) if summary else (None, None)
            sizes = [*map(str, deployment), str(deployment.gpus), f"{rate:,.2f}", f"{per_gpu:,.0f}"]
            rows.append(sizes + ["" if ms is None else f"{ms:,.0f}" for ms in times])
        return rows

    def sentences(self) -> list[str]:
        if self.best is None:
            return [self._method(), self._failure()]
        deployment, rate, *_ = self.best
        kind = "" if deployment.is_split else " (no split: every worker does both)"
        counts = f"--prefill {deployment.prefill.number} --decode {deployment.decode.number}"
        said = [self._method(), f"Use {counts}{kind}, on {deployment.gpus} GPUs.", self._rival()]
        if self.offered is not None:
            times = rate / self.offered
            said.append(
                f"That sustains {times:.2f} times this traffic's {self.offered:,.2f} a second."
            )
        return list(filter(None, said))

    def command(self, flags: dict[str, object], config_file: Path | None) -> str | None:
        """`flags` are the settings that the user gave on the command line."""
        if self.best is None:
            return None
        words = ["kvrelay", "serve", str(self.cluster.given.get("model", "MODEL"))]
        words += ["--config", str(config_file)] if config_file else []
        for key, value in (flags | self._changes(self.best)).items():
            if isinstance(value, bool):
                words.append(config.flag(key if value else f"no_{key}"))
            elif key != "model":
                words += [
                    config.flag(key),
                    f"{value:g}" if isinstance(value, float) else str(value),
                ]
        return shlex.join(words)

    def config(self) -> dict[str, object]:
        assert self.best is not None
        return self.cluster.given | self._changes(self.best)

    def as_json(self) -> dict[str, Any]:
        """`splits` has the deployments that differ from the best only in their counts."""
        first = self.results[0].deployment if self.results else None
        alike = [x for x in self.results if first and _has_shapes_of(x.deployment, first)]
        return {
            "simulated": True,
            "best": self.best and _as_json(self.best),
            "splits": [
                _as_json(x) for x in sorted(alike, key=lambda x: x.deployment.prefill.number)
            ],
            "candidates": list(map(_as_json, self.results)),
            "offered_rate": self.offered,
            "cause": self.cause,
        }

    def _changes(self, best: Result) -> dict[str, object]:
        """The counts, and whatever else differs from the defaults or from what the user gave."""
        given, deployment = self.cluster.given, best.deployment
        changes = {
            key: value
            for key, value in deployment.flags.items()
            if key in _COUNTS or value != given.get(key, FIELDS[key].default)
        }
        model, total = self.cluster.settings.model, sum(each.number for each in deployment)
        if model.min_workers and model.min_workers > total:
            changes["min_workers"] = total
        if model.max_workers and model.max_workers < total:
            changes["max_workers"] = total
        return changes | {key: value for key, value in self._needs(best) if key not in given}

    def _needs(self, best: Result) -> Iterator[tuple[str, object]]:
        """The settings whose defaults would hold this cluster back, and that no trial checks."""
        question, traffic = self.question, self.question.traffic
        if best.deployment.gpus > question.catalog.gpus_per_machine:
            yield "address", "auto"
        prompt = round(fmean(each.prompt_tokens for each in traffic))
        lifetime = question.targets.ttft(prompt) + question.mean_output * question.gap
        if (open_requests := best.rate * lifetime) > FIELDS["max_requests"].default / 2:
            yield "max_requests", 2 ** math.ceil(math.log2(2 * open_requests))
        seconds = Overheads().before_routing(prompt) + question.mean_output * _ROUTER_TOKEN_SECONDS
        if (routers := math.ceil(best.rate * seconds / _ROUTER_LOAD)) > 1:
            yield "routers", min(routers, MAX_ROUTERS)

    def _failure(self) -> str:
        if self.cause:
            return f"No split meets the targets at any rate: even on an idle cluster, {self.cause}."
        if self.gpus:
            return "No split meets the targets at any rate."
        return f"No deployment of up to {MAX_GPUS:,} GPUs was found that sustains this rate."

    def _method(self) -> str:
        question = self.question
        first = f"{SLOWDOWN} times their time on an idle worker of {question.reference}"
        if ttft := question.settings.model.ttft_target:
            first = f"{ttft:,g} ms"
        return (
            f"These figures are simulated. At each rate, {REQUIRED_SHARE:.0%} of requests get a"
            f" first token within {first}, and a mean gap within {1000 * question.gap:,g} ms."
            f" 99% of all gaps are within {1000 * TAIL_FACTOR * question.gap:,g} ms."
        )

    def _rival(self) -> str | None:
        """Compare the best with the best of the other kind, for each GPU."""
        assert self.best is not None
        best = self.best.deployment
        rival = next((x for x in self.results if x.deployment.is_split != best.is_split), None)
        if rival is None or not rival.rate:
            return "No deployment without a split meets the targets." if best.is_split else None
        gain = self.best.rate / best.gpus / (rival.rate / rival.deployment.gpus)
        other = "with no split" if best.is_split else "in the best split"
        if abs(gain - 1) < PRECISION:
            return f"Each GPU then serves about as much as {other}."
        return f"Each GPU then serves {gain:.2f} times as much as {other}."


def _has_shapes_of(one: Deployment, other: Deployment) -> bool:
    prefill = other.prefill.shape if other.is_split else other.decode.shape
    return one.decode.shape == other.decode.shape and (
        not one.is_split or one.prefill.shape == prefill
    )


def _as_json(result: Result) -> dict[str, Any]:
    deployment, rate, estimate, summary = result
    times = {"ttft_ms": summary.ttft_ms, "itl_ms": summary.itl_ms} if summary else {}
    return deployment.flags | {"gpus": deployment.gpus, "rate": rate, "estimate": estimate} | times
