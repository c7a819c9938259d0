"""One HTML file with the figures and their plots. It loads nothing and runs nothing."""

import io
from collections.abc import Mapping
from pathlib import Path

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from safeserve.tools.evaluation.examples import Scored
from safeserve.tools.evaluation.measures import Figures, decisions, reliability
from safeserve.tools.evaluation.summary import sections

_MOST_ROWS = 20
_POINTS = 200  # of a curve


def render(figures: Figures, models: Mapping[str, Scored]) -> str:
    """`models` are by their names in the legends."""
    template = jinja2.Template(Path(__file__).with_name("report.html").read_text(encoding="utf-8"), autoescape=True)
    plots = [_as_svg(_plot_coverage(models)), _as_svg(_plot_reliability(models))]
    return template.render(sections=sections(figures, _MOST_ROWS), plots=plots)


def _plot_coverage(models: Mapping[str, Scored]) -> Axes:
    axes = _axes("Accuracy when the least sure rows are held back", "Rows answered", "Accuracy of those")
    for name, scored in models.items():
        right = scored.right[np.argsort(-scored.confidence, kind="stable")]
        counts = np.unique(np.linspace(max(1, len(right) // 50), len(right), _POINTS).astype(int))
        axes.plot(counts / len(right), right.cumsum()[counts - 1] / counts, label=name)
    return axes


def _plot_reliability(models: Mapping[str, Scored]) -> Axes:
    axes = _axes("Does a score say how often it is right?", "Score", "Accuracy at that score")
    axes.plot([0, 1], [0, 1], linestyle=":", color="gray", label="a perfect calibration")
    for name, scored in models.items():
        counts, scores, accuracies = reliability(*decisions(scored)).T
        [line] = axes.plot(scores, accuracies, label=name)
        axes.scatter(scores, accuracies, s=8 + 200 * counts / counts.sum(), color=line.get_color())
    return axes


def _axes(title: str, x: str, y: str) -> Axes:
    axes = Figure(figsize=(5.2, 3.8), layout="constrained").subplots()
    axes.set(title=title, xlabel=x, ylabel=y)
    axes.grid(alpha=0.25)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return axes


def _as_svg(axes: Axes) -> str:
    axes.legend()
    drawn = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": axes.get_title()}):  # so that equal figures give equal bytes
        assert isinstance(axes.figure, Figure)
        axes.figure.savefig(drawn, format="svg", metadata={"Date": None})
    return drawn.getvalue()[drawn.getvalue().index("<svg") :]
