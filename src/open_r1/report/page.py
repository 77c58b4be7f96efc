"""Filling in page.html: the runs' cards, the table of evaluations, the charts and the settings."""

import datetime
import json
import math
import re
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import jinja2

from open_r1.evaluation.describing import asked_in_words, data_in_words
from open_r1.evaluation.table import (
    FORMAT_OF_SUFFIX,
    FORMATS,
    Line,
    heading_of,
    line_of_results,
    mean_of_seeds,
    mean_of_tasks,
)
from open_r1.evaluation.wide_table import WideTable
from open_r1.report.charts import Chart, Series, charts_of
from open_r1.report.curves import PHASE_COLOURS, RUN_COLOURS, RUN_DASHES, plot
from open_r1.report.evaluations import Evaluation, for_the_wide_table
from open_r1.report.findings import Finding, too_short_to_judge
from open_r1.report.reading import RunRecords, seed_groups
from open_r1.report.selection import Selection, script_json
from open_r1.runs.provenance import NAMING_SETTINGS, Training, by_seed, common_name

MAX_POINTS = 1_000_000  # of all the curves in a page, which is about 13 MB
_MAIN_SETTINGS = (
    "model_name_or_path",
    "teacher_model_name_or_path",
    "dataset_name",
    "question_template",
    "reward_funcs",
    "reward_weights",
    "learning_rate",
    "beta",
    "loss_type",
    "num_generations",
    "max_completion_length",
    "seed",
)
_FORMAT_NAMES = {"markdown": "Markdown", "csv": "CSV", "latex": "LaTeX"}


class Setting(NamedTuple):
    name: str
    values: list[str | None]  # by run
    differs: bool


def render(
    runs: Sequence[RunRecords],
    selections: Sequence[Selection],
    evaluations: Sequence[Evaluation],
    findings: Sequence[Sequence[Finding]],
    reload_seconds: float | None = None,
) -> str:
    def text_of(name: str) -> str:
        return (resources.files("open_r1.report") / name).read_text(encoding="utf-8")

    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(text_of("page.html"))
    browsed = [one.data | {"notes": one.notes} for run, one in zip(runs, selections, strict=True) if run.groups]
    charts, rows, settings = charts_of(runs, evaluations), score_lines(evaluations, runs), _settings(runs)
    wide = wide_table(evaluations, runs)
    seeds = {index: indexes for indexes in seed_groups(runs) for index in indexes}
    stride = math.ceil(sum(len(one.steps) for chart in charts for one in (*chart.series, *chart.means)) / MAX_POINTS)
    main = [one for one in settings if one.differs or (one.name in _MAIN_SETTINGS and any(one.values))]
    scripts = {"view.js": True, "charts.js": charts, "browser.js": browsed}
    return template.render(
        runs=[_card(run, RUN_COLOURS[index], len(seeds[index]), findings[index]) for index, run in enumerate(runs)],
        plots=[plot(chart, runs) for chart in charts],
        charts=script_json(_chart_data(charts, runs, seeds, stride)).decode(),
        stride=stride,
        reload_seconds=reload_seconds,
        has_seeds=any(chart.means for chart in charts),
        evaluations=rows,
        score_heading=heading_of([row.line for row in rows]),
        downloads=_downloads("table", lambda style: FORMATS[style]([row.line for row in rows])) if rows else [],
        wide=wide,
        wide_downloads=_downloads("results", wide.formatted) if wide else [],
        main_settings=main,
        other_settings=sorted(one for one in settings if one not in main),
        rollouts=script_json(browsed).decode() if browsed else None,
        style=text_of("page.css"),
        scripts=[text_of(name) for name, is_needed in scripts.items() if is_needed],
        written=datetime.datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
    )


def without_reloading(page: str) -> str:
    return re.sub(r'<body data-reload="[^"]*">', "<body>", page, count=1)


def _card(run: RunRecords, colour: str, seeds: int, findings: Sequence[Finding]) -> dict[str, Any]:
    summary, planned = run.summary, run.summary.get("steps")
    facts = [
        str(summary.get("trainer", "")).upper(),
        summary.get("model") or run.settings.get("model_name_or_path"),
        f"step {run.steps_done:,}" + (f" of {planned:,}" if isinstance(planned, int) else ""),
        summary.get("completions_per_step") and run.groups and f"{summary['completions_per_step']} completions a step",
        summary.get("device") and f"{summary.get('processes')} × {summary['device']}, {summary.get('precision')}",
        seeds > 1 and f"seed {Training.of_run(run.about, None).seed}, one of {seeds} seeds",
    ]
    return {
        "name": run.name,
        "colour": colour,
        "facts": [fact for fact in facts if fact],
        "findings": findings,
        "too_short": too_short_to_judge(run),
        "notes": run.notes,
    }


def _chart_data(charts: Sequence[Chart], runs: Sequence[RunRecords], seeds: dict[int, list[int]], stride: int) -> Any:
    """What charts.js reads. With a `stride`, a long curve keeps its last point and every so many before it."""

    def compact(series: Series) -> dict[str, Any]:
        kept = slice((len(series.steps) - 1) % stride, None, stride) if len(series.steps) > 1000 else slice(None)
        numbers = {name: getattr(series, name)[kept] for name in ("values", "low", "high")}
        rounded = {name: [value and float(f"{value:.6g}") for value in values] for name, values in numbers.items()}
        return vars(series) | rounded | {"steps": series.steps[kept]}

    styles = [
        {"name": run.name, "colour": RUN_COLOURS[index], "dashes": RUN_DASHES[index], "seeds": seeds[index]}
        | {"nameOfSeeds": f"{common_name([runs[other].name for other in seeds[index]])} ({len(seeds[index])} seeds)"}
        for index, run in enumerate(runs)
    ]
    return {
        "charts": [
            vars(c) | {"series": list(map(compact, c.series)), "means": list(map(compact, c.means))} for c in charts
        ],
        "runs": styles,
        "phaseColours": PHASE_COLOURS,
        "lastStep": max([1, *(one.steps[-1] for chart in charts for one in chart.series)]),
    }


def _downloads(stem: str, formatted: Callable[[str], str]) -> list[tuple[str, str, str]]:
    """For each format: its name, a file's name, and the table as an address."""
    return [
        (
            _FORMAT_NAMES[name],
            f"{stem}{suffix}",
            "data:text/plain;charset=utf-8," + quote(formatted(name) + "\n", "", errors="replace"),
        )
        for suffix, name in FORMAT_OF_SUFFIX.items()
    ]


def _settings(runs: Sequence[RunRecords]) -> list[Setting]:
    """Every setting, the main ones first. A run from Python has no flag for its rewards, and its records name them."""
    by_run = [({"reward_funcs": run.reward_names} if run.reward_names else {}) | run.settings for run in runs]
    settings = []
    for name in dict.fromkeys([*_MAIN_SETTINGS, *(name for given in by_run for name in given)]):
        values = [given.get(name) for given in by_run]
        if any(name in given for given in by_run):
            shown = [v if v is None or isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values]
            settings.append(Setting(name, shown, any(v != values[0] for v in values) and name not in NAMING_SETTINGS))
    return settings


def wide_table(evaluations: Sequence[Evaluation], runs: Sequence[RunRecords]) -> WideTable | None:
    """Make the table of models and benchmarks, unless all were scored by our rewards on the same rows."""
    scored = for_the_wide_table(evaluations, runs)
    is_wide = any("benchmark" in one.results or not one.is_of_the_same_rows(scored[0]) for one in scored)
    return WideTable.of(scored) if is_wide else None


class ScoreLine(NamedTuple):
    line: Line
    run: int | None  # None for a baseline


def score_lines(evaluations: Sequence[Evaluation], runs: Sequence[RunRecords]) -> list[ScoreLine]:
    """Each evaluation by our rewards, with its tasks. Those of a run's seeds stand under their mean."""

    def are_alike(one: Evaluation, other: Evaluation) -> bool:
        return one.is_like(other) and [task.label for task in one.tasks] == [task.label for task in other.tasks]

    rows = []
    for group in by_seed(
        [one for one in evaluations if not one.is_benchmark], lambda one: one.training(runs), are_alike
    ):
        each = list(map(_lines, group))
        if len(group) > 1:
            means = mean_of_seeds(common_name([one.label for one in group]), each)
            rows += [ScoreLine(line, group[0].run) for line in means]
        rows += [ScoreLine(line, one.run) for one, lines in zip(group, each, strict=True) for line in lines]
    return rows


def _lines(whole: Evaluation) -> list[Line]:
    results = whole.results
    model = Path(str(results.get("model_name_or_path", "")))
    about = {
        "model": "/".join(model.parts[-2:]) + ("" if whole.step is None else f", step {whole.step}"),
        "data": data_in_words(results),
        "template and limits": asked_in_words(results),
    }
    tasks = [line_of_results(whole.label, task.results, dict.fromkeys(about, ""), task.label) for task in whole.tasks]
    return [line_of_results(whole.label, results, about), *tasks, *([mean_of_tasks(tasks)] if tasks else [])]
