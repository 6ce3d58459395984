"""Reports as one HTML page that needs nothing else."""

from collections.abc import Iterator, Mapping
from importlib.resources import files

import jinja2

from load_test import report_plots
from load_test.report import Report
from load_test.report_plots import Axis, Plot, plot
from load_test.search import SHARE
from load_test.table import figures

_TIME, _MS = Axis("seconds into the run"), Axis("ms")


def render(reports: Mapping[str, Report]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = files("load_test").joinpath("report.html").read_text("utf-8")
    columns = [dict(figures(report)) for report in reports.values()]
    titles = dict.fromkeys(title for column in columns for title in column)
    return environment.from_string(template).render(
        reports=reports,
        rows={title: [column.get(title, "-") for column in columns] for title in titles},
        plots=list(filter(None, _plots(list(reports.values())))),
        area=report_plots,
    )


def _plots(reports: list[Report]) -> Iterator[Plot | None]:
    yield plot(
        "Within both targets, by rate",
        Axis("requests a second", log=True),
        Axis("% of requests", top=100),
        (sorted((t.rate, 100 * t.within_target) for t in report.trials) for report in reports),
        dots=True,
        mark=100 * SHARE,
    )
    for title, percentiles in (
        ("First-token time", [report.ttft_percentiles_ms for report in reports]),
        ("Token gaps", [report.itl_percentiles_ms for report in reports]),
    ):
        lines = ([(ms, share) for share, ms in enumerate(each)] for each in percentiles)
        yield plot(title, Axis("ms", log=True), Axis("% at or under", top=100), lines)
    for title, axis, field in (
        ("First-token time over the run, p99", _MS, "ttft_p99_ms"),
        ("Token gaps over the run, p99", _MS, "itl_p99_ms"),
        ("Throughput over the run", Axis("output tokens a second"), "output_tokens_per_second"),
    ):
        timelines = ([(s.at, getattr(s, field)) for s in report.timeline] for report in reports)
        yield plot(title, _TIME, axis, timelines, dots=True)
