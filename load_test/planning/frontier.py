"""The trade between each user's speed and each GPU's throughput, with and without a split."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from load_test.planning.deployments import Deployment
from load_test.planning.estimates import Estimator
from load_test.planning.question import Question
from load_test.report.axes import AxisScale, PlotAxis, fill_template
from relay_protocol.step_time import LONE_STEP

_AREA = {"left": 62, "right": 600, "top": 52, "bottom": 340}
_TARGETS = 10
_LOOSEST_GAP = 0.1  # seconds, unless the question's own target is looser


class Point(NamedTuple):
    """Both are output tokens a second. A user gets at least `per_user`."""

    per_user: float
    per_gpu: float
    deployment: Deployment

    @classmethod
    def of(cls, question: Question, gap: float, rate: float, deployment: Deployment) -> "Point":
        return cls(1 / gap, rate * question.mean_output / deployment.gpus, deployment)


class _Curve(NamedTuple):
    name: str
    colour: str
    estimated: list[Point]
    simulated: list[Point]


def gap_targets(question: Question, gpus: int) -> list[float]:
    """From a little over the fastest step that these GPUs can run, evenly in tokens a second."""
    shapes = (shape for shape in question.fitting_shapes("decode") if shape.gpus <= gpus)
    fastest = min(question.catalog.device("decode", x).step_seconds([LONE_STEP]) for x in shapes)
    loosest = max(_LOOSEST_GAP, question.gap, 3 * fastest)
    speeds = np.linspace(1 / loosest, 1 / (1.15 * fastest), _TARGETS).tolist()
    return sorted({question.gap, *(1 / speed for speed in speeds)}, reverse=True)


def estimated_points(question: Question, gpus: int, gap: float) -> list[Point]:
    """The best split and the best deployment with none, if they can meet this gap target."""
    best = {x.deployment.is_split: x for x in reversed(Estimator(question, gap).ranked(gpus))}
    return [Point.of(question, gap, *each) for each in best.values() if each.rate]


def plot(title: str, estimated: list[Point], simulated: list[Point]) -> str:
    """An SVG image, or nothing if there is no point."""

    def curve(name: str, colour: str, is_split: bool) -> _Curve:
        def own(points: Iterable[Point]) -> list[Point]:
            return sorted(each for each in points if each.deployment.is_split == is_split)

        return _Curve(name, colour, own(estimated), own(simulated))

    if not (points := estimated + simulated):
        return ""
    x_axis = PlotAxis("output tokens a second for each user, at least")
    y_axis = PlotAxis("output tokens a second for each GPU")
    return fill_template(
        "frontier.svg",
        title=title,
        area=_AREA,
        x=AxisScale(x_axis, (each.per_user for each in points), _AREA["left"], _AREA["right"]),
        y=AxisScale(y_axis, (each.per_gpu for each in points), _AREA["bottom"], _AREA["top"]),
        curves=[curve("split", "#0072b2", True), curve("no split", "#d55e00", False)],
    )
