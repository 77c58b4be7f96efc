"""The report's table of evaluations."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from open_r1.evaluation.results import asked_in_words, data_in_words
from open_r1.evaluation.table import Line, line_of_results, mean_of_seeds, mean_of_tasks
from open_r1.report.evaluations import Evaluation
from open_r1.report.reading import RunRecords
from open_r1.runs.provenance import Training, by_seed, common_name


class Row(NamedTuple):
    line: Line
    run: int | None  # None for a baseline


def rows_of(evaluations: Sequence[Evaluation], runs: Sequence[RunRecords]) -> list[Row]:
    """Each evaluation with its tasks. Those of runs that differ only in their seed stand under their mean."""

    def training(one: Evaluation) -> Training | None:
        if (recorded := Training.of_record(one.results.get("training"))) or one.run is None or one.step is None:
            return recorded
        return Training.of_run(runs[one.run].about, one.step)

    def are_alike(one: Evaluation, other: Evaluation) -> bool:
        return one.is_like(other) and [task.label for task in one.tasks] == [task.label for task in other.tasks]

    rows = []
    for group in by_seed(evaluations, training, are_alike):
        each = list(map(_lines, group))
        if len(group) > 1:
            means = mean_of_seeds(common_name([one.label for one in group]), each)
            rows += [Row(line, group[0].run) for line in means]
        rows += [Row(line, one.run) for one, lines in zip(group, each, strict=True) for line in lines]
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
