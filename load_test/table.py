"""Summaries in the terminal, a column for each run."""

from collections.abc import Iterator, Mapping

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from load_test.outcomes import Spread, Summary


def print_summaries(console: Console, runs: Mapping[str, Summary]) -> None:
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False)
    for name in runs:
        table.add_column(Text(printable(name)), justify="right", overflow="fold")
    columns = [dict(figures(summary)) for summary in runs.values()]
    for title in dict.fromkeys(title for column in columns for title in column):
        table.add_row(Text(printable(title)), *(column.get(title, "-") for column in columns))
    console.print(table)


def figures(summary: Summary) -> Iterator[tuple[str, str]]:
    yield "completed", f"{summary.completed:,} of {summary.requests:,}"
    yield "seconds", f"{summary.seconds:,.1f}"
    yield "requests/s", f"{summary.requests_per_second:,.2f}"
    yield "output tokens/s", f"{summary.output_tokens_per_second:,.0f}"
    yield "within both targets", f"{summary.within_target:.1%}"
    yield "goodput, requests/s", f"{summary.goodput:,.2f}"
    yield "cache hit rate", f"{summary.cache_hit_rate:.1%}"
    yield from _spread("first token", summary.ttft_ms)
    yield from _spread("token gap", summary.itl_ms)
    yield from _spread("handoff gap", summary.handoff_gap_ms)
    for kind, counts in (("path", summary.paths), ("error", summary.errors)):
        for name, count in sorted(counts.items()):
            yield f"{kind}: {name}", f"{count:,}"


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)


def _spread(title: str, spread: Spread) -> Iterator[tuple[str, str]]:
    if spread.mean is not None:
        values = spread.mean, spread.p50, spread.p99
        yield f"{title}, ms: mean / p50 / p99", " / ".join(f"{value:,.1f}" for value in values)
