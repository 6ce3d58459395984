"""Renders reports as one self-contained HTML page, with line plots that the template draws."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from load_test.report import comparison
from load_test.report.axes import AxisScale, PlotAxis, fill_template
from load_test.report.schema import BenchReport
from load_test.search import REQUIRED_SHARE
from relay_protocol.step_time import SLOWDOWN

_AREA = {"left": 58, "right": 464, "top": 10, "bottom": 226}  # the edges of the plotting area

_Series = Iterable[Sequence[tuple[float, float | None]]]  # the points of each run


class _LinePlot(NamedTuple):
    title: str
    x: AxisScale
    y: AxisScale
    lines: list[list[tuple[float, float]]]  # the coordinates of each run's points
    dots: bool


def render(reports: Mapping[str, BenchReport]) -> str:
    runs = list(reports.values())
    return fill_template(
        "report.html",
        reports=reports,
        warnings=list(comparison.warnings(runs)),
        differences=comparison.differences(runs),
        rows=comparison.metrics(runs),
        plots=list(filter(None, _plots(runs))),
        area=_AREA,
    )


def _plots(reports: list[BenchReport]) -> Iterator[_LinePlot | None]:
    required, legend = [(100 * REQUIRED_SHARE, None)], f"target: {REQUIRED_SHARE:.0%}"
    rate = PlotAxis("requests a second", log=True)
    within = PlotAxis("% of requests", top=100, targets=required, target_legend=legend)
    trials = (sorted((t.rate, 100 * t.within_target) for t in report.trials) for report in reports)
    yield _plot("Within both targets, by rate", rate, within, trials, dots=True)
    ttft = _latency_axis([report.ttft_targets_ms for report in reports], "target")
    itl = _latency_axis([[r.setup.itl_target_ms] for r in reports], "target for the mean gap")
    for title, axis, percentiles in (
        ("First-token time", ttft, [report.ttft_percentiles_ms for report in reports]),
        ("Token gaps", itl, [report.itl_percentiles_ms for report in reports]),
    ):
        lines = ([(ms, share) for share, ms in enumerate(each)] for each in percentiles)
        yield _plot(title, axis, PlotAxis("% at or under", top=100), lines, dots=False)
    throughput = PlotAxis("output tokens a second")
    for title, axis, field in (
        ("First-token time over the run, p99", ttft, "ttft_p99_ms"),
        ("Token gaps over the run, p99", itl, "itl_p99_ms"),
        ("Throughput over the run", throughput, "output_tokens_per_second"),
    ):
        timelines = ([(b.at, getattr(b, field)) for b in report.timeline] for report in reports)
        yield _plot(title, PlotAxis("seconds into the run"), axis, timelines, dots=True)


def _latency_axis(by_run: list[list[float]], name: str) -> PlotAxis:
    """The axis has each run's targets. If all runs share them, they are drawn once."""
    if any(len(targets) > 1 for targets in by_run):
        name += f" of the quickest and slowest prompt, at {SLOWDOWN:g} times its unloaded time"
    axis = PlotAxis("ms", log=True)
    if all(targets == by_run[0] for targets in by_run):
        values = " and ".join(f"{round(ms, 1):,.10g}" for ms in by_run[0])
        shared = [(ms, None) for ms in by_run[0]]
        return axis._replace(targets=shared, target_legend=f"{name}: {values} ms")
    own = [(ms, run) for run, targets in enumerate(by_run) for ms in targets]
    return axis._replace(targets=own, target_legend=f"each run's {name}")


def _plot(title: str, x: PlotAxis, y: PlotAxis, runs: _Series, dots: bool) -> _LinePlot | None:
    """Points with no y value are left out. Return None if no point remains."""
    known = [[(a, b) for a, b in line if b is not None] for line in runs]
    if not any(known):
        return None
    xs, ys = zip(*(point for line in known for point in line), strict=True)
    x_scale = AxisScale(x, xs, _AREA["left"], _AREA["right"])
    y_scale = AxisScale(y, ys, _AREA["bottom"], _AREA["top"])
    lines = [[(x_scale(a), y_scale(b)) for a, b in line] for line in known]
    return _LinePlot(title, x_scale, y_scale, lines, dots)
