"""The axes of the plots in HTML pages, and the templates that draw them."""

import math
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import NamedTuple

import jinja2

_MIN_LOG_VALUE = 0.01  # Tokens that arrive together have a gap of 0, which has no logarithm.


class PlotAxis(NamedTuple):
    title: str
    log: bool = False
    top: float | None = None  # None makes the axis end at the greatest value.
    # A target is drawn as a dashed line. It is a value and its run, or None if all runs share it.
    targets: Sequence[tuple[float, int | None]] = ()
    target_legend: str = ""


class AxisScale:
    """Maps the values on an axis to coordinates from `start` to `stop`."""

    def __init__(self, axis: PlotAxis, values: Iterable[float], start: int, stop: int) -> None:
        self.axis, self._start, self._stop = axis, start, stop
        levels = [self._level(value) for value in (*values, *(at for at, _ in axis.targets))]
        if axis.log:
            low = math.floor(min(levels))
            high = max(math.ceil(max(levels)), low + 1)
            steps = (1, 2, 5) if high - low <= 2 else (1,)
            ticks = [s * 10.0**e for e in range(low, high) for s in steps] + [10.0**high]
        else:
            top = axis.top or max(*levels, 1e-3)
            unit = 10.0 ** math.floor(math.log10(top / 5))
            step = next(s * unit for s in (1, 2, 5, 10, 20) if top <= 5 * s * unit)
            ticks = [step * index for index in range(math.ceil(top / step) + 1)]
        self._low, self._high = self._level(ticks[0]), self._level(ticks[-1])
        self.ticks = [(self(tick), _tick_label(tick)) for tick in ticks]

    def __call__(self, value: float) -> float:
        share = (self._level(value) - self._low) / (self._high - self._low)
        return round(self._start + share * (self._stop - self._start), 1)

    def _level(self, value: float) -> float:
        return math.log10(max(value, _MIN_LOG_VALUE)) if self.axis.log else value


def fill_template(name: str, **values: object) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = files("load_test.report").joinpath(name).read_text("utf-8")
    return environment.from_string(template).render(**values)


def _tick_label(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"
