"""`open-r1 compare`: evaluations of the same rows in one table, each tested against the first."""

import os
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from open_r1.errors import UsageError
from open_r1.evaluation import results
from open_r1.evaluation.predictions import Prediction
from open_r1.evaluation.stats import mcnemar_p, wilson_interval
from open_r1.flags import Parser
from open_r1.rewards.solutions import solution_text

_HEADER = ["", "accuracy", "95% interval", "format failures", "cut off", "change", "gained", "lost", "p"]
_HOW_IT_WAS_ASKED = (
    "question_template",
    "system_prompt",
    "chat_template_kwargs",
    "task_templates",
    "min_pixels",
    "max_pixels",
    "max_completion_length",
    "tools",
    "environment",
    "max_turns",
    "max_turn_length",
    "video_fps",
    "max_frames",
    "max_frame_pixels",
    "reward_funcs",
    "correct_threshold",
)


def main(argv: Sequence[str]) -> str:
    parser = Parser(prog="open-r1 compare", description="Compare evaluations of the same rows with the first one.")
    parser.add_argument("folders", nargs="+", type=Path, help="folders that open-r1 eval wrote")
    folders = parser.parse_flags(argv).folders
    if len(folders) < 2:
        raise UsageError("Name two or more folders that open-r1 eval wrote.")
    predictions, settings = zip(*map(results.load, folders), strict=True)
    return table(list(zip(short_names(folders), predictions, strict=True)), settings)


def short_names(paths: Sequence[str | Path]) -> list[str]:
    """The paths without the beginning that they share."""
    parts = [Path(path).absolute().parts if Path(path).exists() else Path(path).parts for path in paths]
    for kept in range(1, max(map(len, parts)) + 1):
        if len(set(names := ["/".join(path_parts[-kept:]).lstrip(os.sep) for path_parts in parts])) == len(paths):
            return names
    return [f"{path_parts[-1]}-{number}" for number, path_parts in enumerate(parts, start=1)]


def table(evaluations: Sequence[tuple[str, Sequence[Prediction]]], settings: Sequence[Mapping[str, Any]] = ()) -> str:
    """A markdown table. The test is McNemar's exact one, on the rows where the two differ.

    With each evaluation's `settings`, a note under it names those that were not asked as the first was.
    """
    judged = [(label, _by_row(label, predictions)) for label, predictions in evaluations]
    (first_label, first), lines = judged[0], [_HEADER, ["---"] * len(_HEADER)]
    tasks = {name: [p["row"] for p in in_task] for name, in_task in results.by_task(first.values()).items()}
    for label, by_row in judged:
        _check_same_rows(first_label, first, label, by_row)
        lines.append(_line(label, list(by_row), by_row, first))
        if len(tasks) > 1:
            lines += [_line(f"{label}: {name}", rows, by_row, first) for name, rows in tasks.items()]
            mean, change = _task_mean(tasks, by_row), _task_mean(tasks, by_row) - _task_mean(tasks, first)
            cells = [f"{mean:.1%}", "", "", "", "" if by_row is first else f"{100 * change:+.1f}", "", "", ""]
            lines.append([_cell(f"{label}: mean over tasks"), *cells])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in lines)
    notes = [
        f"{label} was not asked as {first_label} was: {'; '.join(differences)}."
        for (label, _), asked in zip(judged, settings, strict=False)
        if (differences := _differences(asked, settings[0]))
    ]
    return "\n\n".join([text, *notes])


def _line(
    label: str, rows: Sequence[int], by_row: Mapping[int, Prediction], first: Mapping[int, Prediction]
) -> list[str]:
    correct = sum(by_row[row]["correct"] for row in rows)
    low, high = wilson_interval(correct, len(rows))
    cells = [_cell(label), f"{correct / len(rows):.1%} ({correct}/{len(rows)})", f"{low:.1%} to {high:.1%}"]
    cut_off = sum(bool(by_row[row].get("cut_off")) for row in rows)
    ill_formed = sum(results.is_format_failure(by_row[row]) for row in rows)
    gained = sum(by_row[row]["correct"] and not first[row]["correct"] for row in rows)
    lost = sum(first[row]["correct"] and not by_row[row]["correct"] for row in rows)
    change = [f"{100 * (gained - lost) / len(rows):+.1f}", str(gained), str(lost), f"{mcnemar_p(gained, lost):.2g}"]
    return [*cells, str(ill_formed), str(cut_off), *([""] * 4 if by_row is first else change)]


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def _task_mean(tasks: Mapping[str, Sequence[int]], by_row: Mapping[int, Prediction]) -> float:
    return statistics.fmean(statistics.fmean(by_row[row]["correct"] for row in rows) for rows in tasks.values())


def _differences(other: Mapping[str, Any], first: Mapping[str, Any]) -> list[str]:
    def value(settings: Mapping[str, Any], name: str) -> str:
        given = settings.get(name) or ("think" if name == "question_template" else None)
        return "unset" if given is None else repr(given)

    known = [name for name in _HOW_IT_WAS_ASKED if name in other and name in first]
    return [
        f"{name} is {value(other, name):.80}, not {value(first, name):.80}"
        for name in known
        if value(other, name) != value(first, name)
    ]


def _by_row(label: str, predictions: Sequence[Prediction]) -> dict[int, Prediction]:
    judged = {prediction["row"]: prediction for prediction in predictions if prediction.get("correct") is not None}
    if not judged:
        raise UsageError(f"{label} has no graded row. open-r1 regrade grades saved predictions.")
    return judged


def _check_same_rows(
    first_label: str, first: Mapping[int, Prediction], label: str, by_row: Mapping[int, Prediction]
) -> None:
    def identity(prediction: Prediction | None) -> object:
        return prediction and (
            prediction.get("question"),
            prediction.get("image_digest"),
            solution_text(prediction["solution"]),
        )

    for row in sorted(first.keys() | by_row.keys()):
        if identity(first.get(row)) != identity(by_row.get(row)):
            raise UsageError(
                f"{first_label} and {label} were not scored on the same rows (row {row} differs), "
                "so they cannot be compared in pairs."
            )
