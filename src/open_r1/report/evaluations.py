"""The evaluations that belong to a run."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from open_r1.data.textfiles import read_mapping
from open_r1.errors import UsageError
from open_r1.evaluation.stats import wilson_interval
from open_r1.report.reading import Run
from open_r1.runs.files import Record, settings_of
from open_r1.runs.folder import RunFolder
from open_r1.runs.weights import ADAPTER_WEIGHTS, MODEL_WEIGHTS, files_named, weights_digest


@dataclass(frozen=True)
class Evaluation:
    label: str
    run: int | None  # the place of the run whose model was scored
    results: Record

    @property
    def accuracy(self) -> float:
        return self.results["correct"] / self.results["total"]

    @property
    def interval(self) -> tuple[float, float]:
        return wilson_interval(self.results["correct"], self.results["total"])

    @property
    def tasks(self) -> list["Evaluation"]:
        """Its graded tasks, if it has several."""
        by_task = self.results.get("by_task")
        tasks = (
            [Evaluation(name, self.run, totals) for name, totals in by_task.items() if _is_graded(totals)]
            if isinstance(by_task, dict)
            else []
        )
        return tasks if len(tasks) > 1 else []


def find_evaluations(runs: Sequence[Run], named: Sequence[Path]) -> list[Evaluation]:
    """Find each run's evaluations.

    They are those in its folder, its first and last validation, those of its model beside it, and their baselines.
    """
    found: dict[Path, Evaluation] = {}
    for place, run in enumerate(runs):
        folder = run.folder.resolve()
        beside = _readable([*_results_in(folder.parent, depth=2)], notes=[])  # others' files are not ours to judge
        of_run = {file: record for file, record in beside.items() if _scored_model_in(record, folder)}
        sources = [record.get("sources") for record in of_run.values()]
        for file, record in beside.items():
            if _scored_the_start(record, run) and record.get("sources") in sources and not file.is_relative_to(folder):
                found.setdefault(file, Evaluation(_label(file, folder), None, record))
        validations = RunFolder(folder).validation
        steps = sorted(map(_step, validations.glob("step-*")))
        ends = steps[:1] + steps[-1:]
        inside = [f for f in _results_in(folder, depth=3) if f.parent.parent != validations or _step(f.parent) in ends]
        for file, record in (_readable(inside, run.notes) | of_run).items():
            model = _scored_model_in(record, folder)
            if _scored_the_run(file, record, run):
                found[file] = Evaluation(_label(file, folder) + _earlier_step(record, run), place, record)
            elif _scored_the_start(record, run) or _has_the_scored_weights(model, file, record):
                found.setdefault(file, Evaluation(_label(file, folder), None, record))
            else:
                run.notes.append(f"{_label(file, folder)} is left out: it scored other weights than this run's.")
    for folder in named:
        problems: list[str] = []
        if not (results := _readable(_results_in(folder.resolve(), depth=1), problems)) or problems:
            raise UsageError(f"--evaluations: {problems[0] if problems else f'{folder} holds no results.json.'}")
        for file, record in results.items():
            found.setdefault(file, Evaluation(_label(file, folder.resolve()), None, record))
    return sorted(
        found.values(),
        key=lambda evaluation: (evaluation.run is not None, evaluation.run, evaluation.results.get("step", math.inf)),
    )


def _results_in(folder: Path, depth: int) -> list[Path]:
    return [file for level in range(depth + 1) for file in sorted(folder.glob("*/" * level + "results.json"))]


def _readable(files: Sequence[Path], notes: list[str]) -> dict[Path, Record]:
    results: dict[Path, Record] = {}
    for file in files:
        try:
            record = settings_of(read_mapping(file), file)
        except UsageError as error:
            notes.append(str(error))
            continue
        if _is_graded(record):
            results[file] = record
        else:
            notes.append(f"{file} has no graded rows.")
    return results


def _is_graded(results: object) -> bool:
    correct, total = (results.get("correct"), results.get("total")) if isinstance(results, dict) else (None, None)
    return isinstance(correct, int) and isinstance(total, int) and 0 <= correct <= total and total > 0


def _scored_model_in(results: Record, folder: Path) -> Path | None:
    """The scored model's folder, if it lies in `folder`.

    A relative name started wherever the command did, which was some folder above.
    """
    name = results.get("model_name_or_path")
    if not isinstance(name, str) or "step" in results:  # validation, which its own run lists
        return None
    models = (Path(os.path.normpath(start / name)) for start in folder.parents)
    return next((model for model in models if model.is_relative_to(folder)), None)


def _scored_the_run(file: Path, results: Record, run: Run) -> bool:
    folder, weights = run.folder.resolve(), results.get("weights")
    if file.parent.parent == RunFolder(folder).validation or weights in run.weights:
        return True
    if weights is None and run.is_version_1:  # neither says more than a path
        return True
    model = _scored_model_in(results, folder)
    if model is None:  # the folder may have moved since
        return not _scored_the_start(results, run) and _has_the_scored_weights(folder, file, results)
    return RunFolder(folder).holds(model) and _has_the_scored_weights(model, file, results)


def _earlier_step(results: Record, run: Run) -> str:
    """For the label, if the run went on after these weights. Its final model may since have been replaced."""
    step = run.weights.get(results.get("weights") or "")
    return "" if step is None or step >= max(run.steps_done, *run.weights.values()) else f" (step {step})"


def _scored_the_start(results: Record, run: Run) -> bool:
    scored, first = results.get("weights"), run.summary.get("origin", {}).get("weights")
    if scored and first:
        return scored == first
    return results.get("model_name_or_path") == run.settings.get("model_name_or_path")


def _has_the_scored_weights(model: Path | None, file: Path, results: Record) -> bool:
    """Results of version 1 have no digest, and must be newer than the weights."""
    if model is None:
        return False
    if results.get("weights"):
        return weights_digest(model) == results["weights"]
    written = [weights.stat().st_mtime for weights in files_named(model, MODEL_WEIGHTS, ADAPTER_WEIGHTS)]
    return bool(written) and max(written) <= file.stat().st_mtime


def _step(folder: Path) -> int:
    digits = folder.name.removeprefix("step-").partition("_")[0]
    return int(digits) if digits.isdecimal() else -1


def _label(file: Path, folder: Path) -> str:
    return str(file.parent.relative_to(folder.parent))
