"""Evaluations of the same rows in one table, each tested against the first."""

import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from open_r1.evaluation import results
from open_r1.evaluation.predictions import Prediction
from open_r1.evaluation.score import Score, is_graded, left_out, row_score
from open_r1.evaluation.table import Line, mean_of_seeds, mean_of_tasks
from open_r1.runs.provenance import Training, by_seed, common_name
from open_r1.utils.errors import UsageError
from open_r1.utils.intervals import mcnemar_p


def short_names(paths: Sequence[str | Path]) -> list[str]:
    """Name paths by their last parts, as few as tell them apart. `eval` names its folders so."""
    return _distinct_endings(
        [Path(path).absolute().parts if Path(path).exists() else Path(path).parts for path in paths]
    )


def display_names(folders: Sequence[Path]) -> list[str]:
    """Name folders for a reader: as `short_names`, but no name reaches up into the parents that all share."""
    shared = len(Path(os.path.commonpath([folder.absolute().parent for folder in folders])).parts)
    return _distinct_endings([folder.absolute().parts[shared:] for folder in folders])


def _distinct_endings(parts: Sequence[tuple[str, ...]]) -> list[str]:
    for kept in range(1, max(map(len, parts)) + 1):
        if len(set(names := ["/".join(path_parts[-kept:]).lstrip(os.sep) for path_parts in parts])) == len(parts):
            return names
    return [f"{path_parts[-1]}-{number}" for number, path_parts in enumerate(parts, start=1)]


def compared(
    evaluations: Sequence[tuple[str, Sequence[Prediction]]],
    settings: Sequence[Mapping[str, Any]],
    trainings: Sequence[Training | None],
    hides_seeds: bool = False,
    unnoted: Sequence[str] = (),
) -> tuple[list[Line], list[str]]:
    """A table's lines, and notes on those that were not asked as the first was.

    The test is the exact sign test on the rows where the two differ, which for verdicts is McNemar's.
    """
    judged = [(label, _by_row(label, predictions)) for label, predictions in evaluations]
    first_label, first = judged[0]
    for label, by_row in judged:
        _check_same_rows(first_label, first, label, by_row)
    groups = by_seed(
        range(len(judged)),
        lambda index: trainings[index],
        lambda one, other: not differences(settings[one], settings[other]),
    )
    lines: list[Line] = []
    baseline: list[Line] = []  # the first group's mean, or the first evaluation
    for indexes in groups:
        each = [_lines(*judged[index], first, left_out(settings[index])) for index in indexes]
        if len(indexes) == 1:
            baseline = baseline or each[0]
            lines += _against(each[0], baseline) if hides_seeds and baseline[0].seeds else each[0]
            continue
        means = mean_of_seeds(common_name([judged[index][0] for index in indexes]), each)
        lines += _against(means, baseline) if baseline else means
        lines += [] if hides_seeds else [line for of_seed in each for line in of_seed]
        baseline = baseline or means
    notes = [
        f"{label} was not asked as {first_label} was: {'; '.join(found)}."
        for (label, _), asked in zip(judged, settings, strict=True)
        if (found := differences(asked, settings[0], unnoted))
    ]
    if len(groups[0]) > 1 and not hides_seeds:
        notes.insert(0, f"A mean is compared with the first mean, and a single evaluation with {first_label}.")
    return lines, notes


def _against(lines: Sequence[Line], baseline: Sequence[Line]) -> list[Line]:
    """Give each line its change from the baseline, and no test: a paired test needs two single evaluations."""
    unpaired = [replace(line, change=None, gained=None, lost=None, p=None) for line in lines]
    return [
        replace(line, change=line.score - first.score) if line.metric == first.metric else line
        for line, first in zip(unpaired, baseline, strict=True)
    ]


def _lines(label: str, by_row: Mapping[int, Prediction], first: Mapping[int, Prediction], missing: int) -> list[Line]:
    """The whole evaluation's line and, if it has several tasks, theirs and their mean's. It lacks `missing` rows."""

    def line(task: str | None, rows: Sequence[int], missing: int = 0) -> Line:
        own = [by_row[row] for row in rows if row in by_row]
        graded = list(filter(is_graded, own))
        score, firsts = Score.of_rows(graded), Score.of_rows(first[row] for row in rows if row in first)
        if score is None or firsts is None:
            raise UsageError(f"{label} has no graded row of the task {task}, so it cannot be compared.")
        correct, cut_off = (sum(bool(p.get(name)) for p in graded) for name in ("correct", "cut_off"))
        ill_formed, failed = (sum(map(test, graded)) for test in (results.is_format_failure, results.has_failed))
        alone = Line(label, score.value, task, correct, score.total, ill_formed, cut_off, metric=score.metric)
        alone = replace(alone, failed=failed, left_out=missing + len(own) - score.total)
        if by_row is first or score.metric != firsts.metric:
            return alone
        changes = [row_score(p) - row_score(first[p["row"]]) for p in graded if is_graded(first.get(p["row"], {}))]
        gained, lost = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
        change = statistics.fmean(changes) if changes else None
        return replace(alone, change=change, gained=gained, lost=lost, p=mcnemar_p(gained, lost))

    whole = line(None, list(by_row), missing)
    by_task = results.by_task({**by_row, **first}.values())
    in_tasks = [(name, own) for name, own in by_task.items() if any(map(is_graded, own))]
    tasks = [line(name, [p["row"] for p in own]) for name, own in in_tasks]
    if len(tasks) < 2:
        return [whole]
    changes = [task.change for task in tasks if task.change is not None]
    change = statistics.fmean(changes) if len(changes) == len(tasks) else None
    return [whole, *tasks, replace(mean_of_tasks(tasks), change=change)]


def differing_settings(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """Name the settings in which two evaluations were not asked alike."""
    known = [name for name in results.HOW_IT_WAS_ASKED if name in one and name in other]
    return [name for name in known if _setting(one, name) != _setting(other, name)]


def differences(other: Mapping[str, Any], first: Mapping[str, Any], apart_from: Sequence[str] = ()) -> list[str]:
    """Describe each of those settings."""
    names = [name for name in differing_settings(other, first) if name not in apart_from]
    return [f"{name} is {_setting(other, name):.80}, not {_setting(first, name):.80}" for name in names]


def _setting(settings: Mapping[str, Any], name: str) -> str:
    given = settings.get(name) or ("think" if name == "question_template" else None)
    return "unset" if given is None else repr(given)


def _by_row(label: str, predictions: Sequence[Prediction]) -> dict[int, Prediction]:
    if not any(map(is_graded, predictions)):
        raise UsageError(f"{label} has no graded row. open-r1 regrade grades saved predictions.")
    return {prediction["row"]: prediction for prediction in predictions}


def _check_same_rows(
    first_label: str, first: Mapping[int, Prediction], label: str, by_row: Mapping[int, Prediction]
) -> None:
    for row in sorted(first.keys() | by_row.keys()):
        records = [side[row] for side in (first, by_row) if row in side]
        if any(map(results.has_failed, records)):  # a bad row's record holds no question, and may be left out
            continue
        if len(records) < 2 or results.row_identity(records[0]) != results.row_identity(records[1]):
            raise UsageError(
                f"{first_label} and {label} were not scored on the same rows (row {row} differs), "
                "so they cannot be compared in pairs."
            )
