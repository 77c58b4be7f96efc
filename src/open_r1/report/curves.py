"""The report's curves as still SVG, for viewers that run no scripts, such as a notebook's preview."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from open_r1.report.charts import Chart, Series
from open_r1.report.reading import RunRecords

RUN_COLOURS = (
    "#2563eb",
    "#ea580c",
    "#059669",
    "#9333ea",
    "#db2777",
    "#0891b2",
    "#a16207",
    "#4b5563",
    "#65a30d",
    "#b91c1c",
)
# Lengths of dashes and gaps. With a mark of its own, they tell a run apart where colour does not.
RUN_DASHES = ((), (6, 4), (2, 3), (9, 3, 2, 3), (12, 5), (4, 6), (1, 5), (6, 3, 1, 3, 1, 3), (3, 2), (14, 3, 4, 3))
PHASE_COLOURS = {
    "loading": "#cbd5e1",
    "sampling": "#38bdf8",
    "environment": "#84cc16",
    "rewards": "#fbbf24",
    "reference": "#a78bfa",
    "teacher": "#34d399",
    "critic": "#f472b6",
    "update": "#334155",
    "waiting": "#f87171",
}
_MAX_POINTS = 300
_SMOOTHED_FROM = 20  # points
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": "#cbd5e1",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#eef2f6",
    "xtick.color": "#64748b",
    "ytick.color": "#64748b",
    "ytick.left": False,
}


@dataclass(frozen=True)
class Plot:
    title: str
    hint: str
    svg: str
    legend: Sequence[tuple[str, str]] = ()  # each a label and its colour


def plot(chart: Chart, runs: Sequence[RunRecords]) -> Plot:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        axes = _axes(runs)
        if chart.kind == "stacked":
            legend = _stack(axes, chart.series)
            return Plot(chart.title, chart.hint, _svg(axes), legend)
        for series in chart.series:
            _line(axes, series, is_smoothed=chart.kind == "smoothed")
        if chart.is_share:
            axes.set_ylim(-0.03, 1.03)
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        elif axes.dataLim.height < chart.min_span:
            axes.set_ylim(axes.dataLim.y0 - chart.min_span / 2, axes.dataLim.y1 + chart.min_span / 2)
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{round(value, 4) + 0:g}"))
        return Plot(chart.title, chart.hint, _svg(axes))


def _line(axes: Axes, series: Series, is_smoothed: bool) -> None:
    steps, values, colour = _binned(series.steps), _binned(series.values), RUN_COLOURS[series.run]
    style = {"color": colour, "linewidth": 1.8, "linestyle": (0, [length / 2 for length in RUN_DASHES[series.run]])}
    if series.low:
        axes.fill_between(steps, _binned(series.low), _binned(series.high), color=colour, alpha=0.12, linewidth=1)
    if is_smoothed and len(steps) >= _SMOOTHED_FROM:
        axes.plot(steps, values, color=colour, linewidth=0.9, alpha=0.25)
        values = _smoothed(values)
    marker = "o" if len(steps) < _SMOOTHED_FROM else ""
    axes.plot(steps, values, marker=marker, markersize=3.5, **style)  # type: ignore[arg-type]


def _stack(axes: Axes, phases: Sequence[Series]) -> list[tuple[str, str]]:
    """Draw the phases of a step, and return their legend."""
    steps, seconds = phases[0].steps, {str(one.phase): np.array(one.values) for one in phases}
    edges = [steps[0] - 0.5, steps[0] + 0.5] if len(steps) == 1 else _binned(steps)
    heights = [np.resize(_binned(one.values), len(edges)) for one in phases]
    axes.stackplot(edges, *heights, colors=[PHASE_COLOURS[name] for name in seconds], linewidth=0)
    shares = {name: values.sum() / sum(map(np.sum, seconds.values())) for name, values in seconds.items()}
    return [(f"{name} {share:.0%}", PHASE_COLOURS[name]) for name, share in shares.items() if share >= 0.005]


def _axes(runs: Sequence[RunRecords]) -> Axes:
    axes = Figure(figsize=(3.9, 2.15)).add_axes((0.135, 0.125, 0.835, 0.835))
    last = max(1, *(run.steps_done for run in runs))
    axes.set_xlim(-0.02 * last, 1.02 * last + 0.01)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.4g}".replace("e-0", "e-")))
    return axes


def _binned(values: Sequence[float | None]) -> np.ndarray:
    numbers = np.array(values, dtype=float)
    if len(numbers) <= _MAX_POINTS:
        return numbers
    return np.array([part.mean() for part in np.array_split(numbers, _MAX_POINTS)])


def _smoothed(values: np.ndarray) -> np.ndarray:
    """A centred mean, which does not lag."""
    window = np.hanning(2 * (len(values) // 12) + 5)
    return np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same")


def _svg(axes: Axes) -> str:
    """The drawing alone. It holds only numbers, so nothing of a user's becomes markup."""
    axes.figure.savefig(file := io.StringIO(), format="svg", transparent=True)  # type: ignore[union-attr]
    box, drawing = re.findall(r'viewBox="([^"]*)".*</metadata>(.*)', file.getvalue(), re.S)[0]
    drawing = re.sub(r"<style.*?</style>|font-family:[^;\"]*;?| id=\"[a-z][\w.]*_\d+\"", "", drawing, flags=re.S)
    return f'<svg viewBox="{box}" role="img">{drawing}'
