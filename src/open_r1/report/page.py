"""Filling in page.html."""

import datetime
import json
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2

from open_r1.report.curves import RUN_COLOURS, plots
from open_r1.report.evaluations import Evaluation
from open_r1.report.findings import FEWEST_STEPS_FOR_A_TREND, findings_of
from open_r1.report.reading import Run
from open_r1.report.selection import Selection, script_json

_MAIN_SETTINGS = ("dataset_name", "learning_rate", "beta", "loss_type", "num_generations", "max_completion_length")
_NOT_COMPARED = ("output_dir", "run_name", "resume_from_checkpoint", "local_rank")


def render(runs: Sequence[Run], selections: Sequence[Selection], evaluations: Sequence[Evaluation]) -> str:
    files = resources.files("open_r1.report")
    texts = {name: (files / name).read_text(encoding="utf-8") for name in ("page.html", "page.css", "browser.js")}
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(texts["page.html"])
    browsed = [
        selection.data | {"notes": selection.notes}
        for run, selection in zip(runs, selections, strict=True)
        if run.groups
    ]
    return template.render(
        runs=[_card(run, colour) for run, colour in zip(runs, RUN_COLOURS, strict=False)],
        plots=plots(runs),
        evaluations=evaluations,
        settings=_settings(runs),
        rollouts=script_json(browsed).decode() if browsed else None,
        style=texts["page.css"],
        script=texts["browser.js"],
        written=datetime.datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
    )


def _card(run: Run, colour: str) -> dict[str, Any]:
    summary, planned = run.summary, run.summary.get("steps")
    facts = [
        str(summary.get("trainer", "")).upper(),
        summary.get("model") or run.settings.get("model_name_or_path"),
        f"step {run.steps_done:,}" + (f" of {planned:,}" if isinstance(planned, int) else ""),
        summary.get("completions_per_step") and run.groups and f"{summary['completions_per_step']} completions a step",
        summary.get("device") and f"{summary.get('processes')} × {summary['device']}, {summary.get('precision')}",
    ]
    return {
        "name": run.name,
        "colour": colour,
        "facts": [fact for fact in facts if fact],
        "findings": findings_of(run),
        "is_short": len(run.series("loss")[0]) < FEWEST_STEPS_FOR_A_TREND,
        "notes": run.notes,
    }


def _settings(runs: Sequence[Run]) -> list[tuple[str, list[str], bool]]:
    """The main settings, and all that differ between the runs."""
    lines = []
    for name in dict.fromkeys([*_MAIN_SETTINGS, *(name for run in runs for name in run.settings)]):
        values = [run.settings.get(name) for run in runs]
        differs = any(value != values[0] for value in values) and name not in _NOT_COMPARED
        if differs or (name in _MAIN_SETTINGS and values[0] is not None):
            shown = [
                "" if value is None else value if isinstance(value, str) else json.dumps(value) for value in values
            ]
            lines.append((name, [text[:500] for text in shown], differs))
    return lines
