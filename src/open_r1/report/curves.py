"""The report's plots, as SVG."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from open_r1.report.reading import Run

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
PHASE_COLOURS = {
    "loading": "#cbd5e1",
    "sampling": "#38bdf8",
    "rewards": "#fbbf24",
    "reference": "#a78bfa",
    "critic": "#f472b6",
    "update": "#334155",
}
_MAX_POINTS = 300
_MAX_TASKS = 12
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
class _Panel:
    metric: str
    title: str
    hint: str = ""
    is_share: bool = False


_PANELS = (
    _Panel("eval_accuracy", "Validation accuracy", "held-out rows", is_share=True),
    _Panel("eval_loss", "Validation loss", "held-out rows"),
    _Panel("mean_token_accuracy", "Token accuracy", is_share=True),
    _Panel("rewards/accuracies", "Pairs ranked right", is_share=True),
    _Panel("accuracy", "Pairs ranked right", is_share=True),
    _Panel("rewards/margins", "Reward margin"),
    _Panel("frac_reward_zero_std", "Groups with no signal", "equal rewards teach nothing", is_share=True),
    _Panel("entropy", "Entropy", "nats for each token"),
    _Panel("completions/mean_length", "Completion length", "tokens"),
    _Panel("completions/clipped_ratio", "Cut off", "at the length limit", is_share=True),
    _Panel("tools/use_ratio", "Tool use", "completions with at least one call", is_share=True),
    _Panel("eval_tool_use_ratio", "Validation tool use", "held-out rows", is_share=True),
    _Panel("tools/call_frequency", "Tool calls", "for each completion"),
    _Panel("tools/failure_frequency", "Tool errors", "the share of calls", is_share=True),
    _Panel("kl", "KL", "from the reference"),
    _Panel("loss", "Loss"),
    _Panel("value_loss", "Value loss"),
    _Panel("grad_norm", "Gradient norm", "before clipping"),
    _Panel("learning_rate", "Learning rate"),
    _Panel("vllm/logprob_gap", "vLLM's log-prob gap"),
    _Panel("vllm/dropped_ratio", "Tokens dropped", "the share, by vLLM's importance correction"),
)


@dataclass(frozen=True)
class Plot:
    title: str
    hint: str
    svg: str
    legend: Sequence[tuple[str, str]] = ()  # each a label and its colour


def plots(runs: Sequence[Run]) -> list[Plot]:
    names = dict.fromkeys(name for run in runs for name in run.reward_names)
    rewards = [_Panel(f"rewards/{name}/mean", name, "mean") for name in names]
    if len(rewards) != 1:
        rewards.insert(0, _Panel("reward", "Reward", "the weighted sum"))
    rewards += _task_panels(runs)
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        curves = [_curve(runs, panel) for panel in (*rewards, *_PANELS) if any(r.series(panel.metric)[0] for r in runs)]
        return curves + list(_time_plots(runs))


def _task_panels(runs: Sequence[Run]) -> list[_Panel]:
    logged = {name for run in runs for record in run.metrics for name in record}
    tasks = sorted(
        {found[1] for name in logged if (found := re.fullmatch("(?:eval_)?tasks/(.*)/accuracy", name, re.S))}
    )
    shown = "" if len(tasks) <= _MAX_TASKS else f", of which the first {_MAX_TASKS} follow"
    return [
        panel
        for prefix, where in (("", "in training"), ("eval_", "held out"))
        for panel in (
            _Panel(
                f"{prefix}task_mean_accuracy", "Mean accuracy over tasks", f"{where}; {len(tasks)} tasks{shown}", True
            ),
            *(
                _Panel(f"{prefix}tasks/{task}/accuracy", task, f"accuracy {where}, with its 95% interval", True)
                for task in tasks[:_MAX_TASKS]
            ),
        )
        if len(tasks) > 1
    ]


def _curve(runs: Sequence[Run], panel: _Panel) -> Plot:
    axes = _axes(runs)
    for run, colour in zip(runs, RUN_COLOURS, strict=False):
        logged_at, logged = run.series(panel.metric)
        steps, values = _binned(logged_at), _binned(logged)
        low, high = (run.series(f"{panel.metric}_{end}")[1] for end in ("low", "high"))
        if len(low) == len(high) == len(logged) > 0:
            axes.fill_between(steps, _binned(low), _binned(high), color=colour, alpha=0.12, linewidth=1)
        if len(steps) < _SMOOTHED_FROM or panel.metric.startswith(("eval_", "learning_rate")):
            axes.plot(steps, values, color=colour, linewidth=1.8, marker="o" if len(steps) < 20 else "", markersize=3.5)
        else:
            axes.plot(steps, values, color=colour, linewidth=0.9, alpha=0.25)
            axes.plot(steps, _smoothed(values), color=colour, linewidth=1.8)
    if panel.is_share:
        axes.set_ylim(-0.03, 1.03)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    elif panel.metric == "loss" and axes.dataLim.height < 1e-5:  # GRPO's without a KL term is 0 but for rounding
        axes.set_ylim(axes.dataLim.y0 - 0.01, axes.dataLim.y0 + 0.01)
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{round(value, 4) + 0:g}"))
    hint = "GRPO's starts at 0" if panel.metric == "loss" and any(run.groups for run in runs) else panel.hint
    return Plot(panel.title, hint, _svg(axes))


def _time_plots(runs: Sequence[Run]) -> Iterator[Plot]:
    for run in runs:
        steps = run.series("seconds/step")[0]
        phases = {name: run.series(f"seconds/{name}")[1] for name in PHASE_COLOURS}
        phases = {name: values for name, values in phases.items() if len(values) == len(steps) and sum(values) > 0}
        if not phases:
            continue
        axes, total = _axes([run]), sum(map(sum, phases.values()))
        edges = [steps[0] - 0.5, steps[0] + 0.5] if len(steps) == 1 else _binned(steps)
        heights = [np.resize(_binned(values), len(edges)) for values in phases.values()]
        axes.stackplot(edges, *heights, colors=[PHASE_COLOURS[name] for name in phases], linewidth=0)
        shares = {name: sum(values) / total for name, values in phases.items()}
        legend = [(f"{name} {share:.0%}", PHASE_COLOURS[name]) for name, share in shares.items() if share >= 0.005]
        yield Plot(
            "Where a step's time went", f"{run.name}, seconds" if len(runs) > 1 else "seconds", _svg(axes), legend
        )


def _axes(runs: Sequence[Run]) -> Axes:
    axes = Figure(figsize=(3.9, 2.15)).add_axes((0.135, 0.125, 0.835, 0.835))
    last = max(1, *(run.steps_done for run in runs))
    axes.set_xlim(-0.02 * last, 1.02 * last + 0.01)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.4g}".replace("e-0", "e-")))
    return axes


def _binned(values: Sequence[float]) -> np.ndarray:
    if len(values) <= _MAX_POINTS:
        return np.array(values)
    return np.array([part.mean() for part in np.array_split(np.array(values, dtype=float), _MAX_POINTS)])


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
