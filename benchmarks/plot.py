"""Draws what `benchmarks.step --save` wrote: `python -m benchmarks.plot RESULTS.json… PICTURE.png`."""

import argparse
import json
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import tables
from benchmarks.measure import Measurement

_COLOURS = {"trl": "#9aa0a6", "trl-vllm": "#5f6368", "unshared": "#a8c7fa", "ours": "#0b57d0"}


def load(file: Path) -> dict[str, tables.Result]:
    return {
        name: {side: [run and Measurement(**run) for run in runs] for side, runs in result.items()}
        for name, result in json.loads(file.read_text()).items()
    }


def draw(results: Mapping[str, tables.Result], picture: Path) -> None:
    """Each bar is a share of its workload's longest, since the workloads differ by far more than the sides."""
    figure = Figure(figsize=(9, 1 + 0.75 * len(results)), layout="constrained")
    times, memories = figure.subplots(1, 2, sharey=True)
    _bars(times, results, lambda runs: statistics.median(own) if (own := tables.seconds(runs)) else None, "s")
    _bars(memories, results, tables.working_gb, "GB")
    times.set_title("A whole step", loc="left")
    memories.set_title("Memory above weights, gradients and optimizer", loc="left")
    times.set_yticks(range(len(results)), list(results))
    times.invert_yaxis()
    labelled = dict(zip(*times.get_legend_handles_labels()[::-1], strict=True))
    figure.legend(labelled.values(), labelled.keys(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(picture, dpi=110)


def _bars(
    axes: Axes, results: Mapping[str, tables.Result], measure: Callable[[tables.Runs], float | None], unit: str
) -> None:
    sides = tables.sides_in(results)
    step = 0.81 / len(sides)
    for row, result in enumerate(results.values()):
        values = {side: measure(runs) for side, runs in result.items()}
        longest = max(filter(None, values.values()), default=1)
        for side, value in values.items():
            place = row + step * (sides.index(side) - (len(sides) - 1) / 2)
            bar = axes.barh(
                place, (value or 0) / longest, 0.93 * step, color=_COLOURS[side], label=tables.SIDE_NAMES[side]
            )
            axes.bar_label(bar, [f"{value:.1f} {unit}" if value else "out of memory"], padding=3, fontsize=9)
    axes.set(xlim=(0, 1.2), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("picture", type=Path)
    flags = parser.parse_args()
    draw({name: result for file in flags.results for name, result in load(file).items()}, flags.picture)
