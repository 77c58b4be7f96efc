"""The evaluations that belong to a run. They are known by the weights' digest, wherever the folders have moved."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from open_r1.evaluation.compare import differences
from open_r1.evaluation.describing import data_in_words
from open_r1.evaluation.results import has_a_score
from open_r1.evaluation.score import Score
from open_r1.evaluation.wide_table import Scored
from open_r1.modeling.weight_files import weight_files, weights_digest
from open_r1.report.reading import RunRecords
from open_r1.runs.folder import RunFolder
from open_r1.runs.privacy import revealed
from open_r1.runs.provenance import Training, step_by_path
from open_r1.utils.errors import UsageError
from open_r1.utils.files import Record, read_mapping, settings_of


@dataclass(frozen=True)
class Evaluation:
    label: str
    run: int | None  # the index of the run whose model was scored; None for a baseline
    results: Record
    step: int | None = None  # of that run
    start_of: tuple[int, ...] = ()  # the runs that started from a baseline's model

    @property
    def is_validation(self) -> bool:
        return "step" in self.results

    @property
    def is_benchmark(self) -> bool:
        """Whether lmms-eval scored it. Then it has no verdicts for an interval, and its score may be no share."""
        return "benchmark" in self.results

    @property
    def has_a_share(self) -> bool:
        return not self.is_benchmark or (self.results["score"] is not None and bool(self.results["full_score"]))

    def training(self, runs: Sequence[RunRecords]) -> Training | None:
        if (recorded := Training.of_record(self.results.get("training"))) or self.run is None or self.step is None:
            return recorded
        return Training.of_run(runs[self.run].about, self.step)

    def is_like(self, other: "Evaluation") -> bool:
        """Whether both are of the same data, asked in the same way."""
        is_alike = _have_the_same_rows(self.results, other.results) and self.is_validation == other.is_validation
        is_alike &= not self.is_benchmark or self.results["metric"] == other.results.get("metric")
        return is_alike and not differences(self.results, other.results)

    @property
    def score(self) -> Score:
        return Score.of_results(self.results)

    @property
    def tasks(self) -> list["Evaluation"]:
        """Its graded tasks, if it has several."""
        by_task = self.results.get("by_task")
        tasks = (
            [Evaluation(name, self.run, totals) for name, totals in by_task.items() if has_a_score(totals)]
            if isinstance(by_task, dict)
            else []
        )
        return tasks if len(tasks) > 1 else []


def find_evaluations(runs: Sequence[RunRecords], named: Sequence[Path]) -> list[Evaluation]:
    """Find each run's evaluations, with the baselines first and then by step.

    They are those in its folder, its first and last validation, those of its weights beside it, and those of its
    starting model on the same data.
    """
    found: dict[Path, Evaluation] = {}
    for run in runs:
        folder = run.folder.resolve()
        validations = RunFolder(folder).validation
        steps = sorted(map(_step, validations.glob("step-*")))
        ends = steps[:1] + steps[-1:]
        inside = [f for f in _results_in(folder, depth=3) if f.parent.parent != validations or _step(f.parent) in ends]
        # Others' files are not ours to judge.
        beside = _readable([f for f in _results_in(folder.parent, depth=3) if not f.is_relative_to(folder)], notes=[])
        beside = {file: record for file, record in beside.items() if not _is_another_runs(file, record, run)}
        own = _readable(inside, run.notes)
        own |= {f: record for f, record in beside.items() if _names(record, run) or _saved_as(record) in run.weights}
        sources = [record.get("sources") for record in own.values()]
        own |= {
            file: record
            for file, record in beside.items()
            if _scored_the_start(record, run)
            if record.get("sources") in sources or any(_have_the_same_rows(record, other) for other in own.values())
        }
        for file, record in own.items():
            evaluation = _attributed(file, record, _label(file, folder), runs)
            if evaluation.run is None and not evaluation.start_of and _is_outdated(file, record, run):
                run.notes.append(f"{evaluation.label} is left out: it scored other weights than this run's.")
            else:
                found.setdefault(file, evaluation)
    for folder in named:
        problems: list[str] = []
        if not (results := _readable(_results_in(folder.resolve(), depth=2), problems)) or problems:
            raise UsageError(f"--evaluations: {problems[0] if problems else f'{folder} holds no results.json.'}")
        for file, record in results.items():
            found.setdefault(file, _attributed(file, record, _label(file, folder.resolve()), runs))
    return sorted(found.values(), key=_order)


def beats_its_start(run: int, evaluations: Sequence[Evaluation]) -> bool:
    """Whether a model of that run scores above the 95% interval of its starting model, on the same rows."""
    with_intervals = [one for one in evaluations if not one.is_benchmark]
    return any(
        one.run == run and run in start.start_of and one.is_like(start) and one.score.value > start.score.interval[1]
        for one in with_intervals
        for start in with_intervals
    )


def for_the_wide_table(evaluations: Sequence[Evaluation], runs: Sequence[RunRecords]) -> list[Scored]:
    """Leave out each run's validations before its last, and spell out the settings that a model's manifest hides."""

    def training(one: Evaluation) -> Training | None:
        found = one.training(runs)
        return found and replace(found, settings=revealed(found.settings, [run.about for run in runs]))

    last = {one.run: one.step for one in evaluations if one.is_validation}
    kept = [one for one in evaluations if not one.is_validation or one.step == last[one.run]]
    return [Scored(one.results, training(one)) for one in kept]


def _order(one: Evaluation) -> tuple[object, ...]:
    numbered = [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", one.label)]
    return (
        -1 if one.run is None else one.run,
        math.inf if one.step is None else one.step,
        not one.is_validation,
        numbered,
    )


def _attributed(file: Path, results: Record, label: str, runs: Sequence[RunRecords]) -> Evaluation:
    """Attribute results to a run, or else to a baseline. Of runs with equal weights, the one named or holding it."""
    holders = [index for index, run in enumerate(runs) if _scored_the_run(file, results, run)]
    if not holders:
        start_of = tuple(index for index, run in enumerate(runs) if _scored_the_start(results, run))
        return Evaluation(label, None, results, start_of=start_of)
    index = max(holders, key=lambda i: (_names(results, runs[i]), file.is_relative_to(runs[i].folder.resolve())))
    run, training = runs[index], Training.of_record(results.get("training"))
    step = results.get(
        "step", training.best_step or training.step if training else run.weights.get(results.get("weights") or "")
    )
    step = step_by_path(str(results.get("model_name_or_path")), run.about) if step is None else step
    evaluation = Evaluation(label, index, results, step if isinstance(step, int) else None)
    # The run's final model may since have been replaced, and a folder's name need not say which it was.
    is_earlier = evaluation.step is not None and evaluation.step < max([run.steps_done, *run.weights.values()])
    return (
        replace(evaluation, label=f"{label} (step {step})")
        if is_earlier and not label.endswith(f"-{step}")
        else evaluation
    )


def _have_the_same_rows(one: Record, other: Record) -> bool:
    """Whether two evaluations scored the same rows. Older ones have no digest, and go by file names and count."""
    if "rows_digest" in one and "rows_digest" in other:
        return one["rows_digest"] == other["rows_digest"]
    return (data_in_words(one), one.get("total")) == (data_in_words(other), other.get("total"))


def results_around(folders: Sequence[Path]) -> list[Path]:
    """List the files among which `find_evaluations` looks, in and beside the folders."""
    places = {place for folder in folders for place in (folder.resolve(), folder.resolve().parent)}
    return [file for place in places for file in _results_in(place, depth=3)]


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
        if has_a_score(record) or "benchmark" in record:
            results[file] = record
        else:
            notes.append(f"{file} has no graded rows.")
    return results


def _scored_model_in(results: Record, run: RunRecords) -> Path | None:
    """The scored model's folder, if it lies in the run's or did before that was moved.

    A relative name started wherever the command did, which was some folder above.
    """
    name, folder, first = results.get("model_name_or_path"), run.folder.resolve(), run.settings.get("output_dir")
    if not isinstance(name, str):
        return None
    models = [Path(os.path.normpath(start / name)) for start in folder.parents]
    if isinstance(first, str) and Path(name).is_relative_to(first) and not Path(first).exists():
        models.append(folder / Path(name).relative_to(first))
    return next((model for model in models if model.is_relative_to(folder)), None)


def _is_another_runs(file: Path, results: Record, run: RunRecords) -> bool:
    """Whether it is a validation, or has only a path to go by and lies in the folder of another run."""
    is_elsewhere = any(
        RunFolder(folder).run.is_file()
        for folder in file.parents[:3]
        if not run.folder.resolve().is_relative_to(folder)
    )
    return "step" in results or (is_elsewhere and not results.get("weights") and not _scored_the_start(results, run))


def _saved_as(results: Record) -> str | None:
    """The digest of the scored weights as their run saved them. A merged model's is its adapter's."""
    training = Training.of_record(results.get("training"))
    return (training and training.weights) or results.get("weights")


def _names(results: Record, run: RunRecords) -> bool:
    """Whether the scored model was named by a path in the run's folder."""
    is_as_recorded = step_by_path(str(results.get("model_name_or_path")), run.about) is not None
    return _scored_model_in(results, run) is not None or (is_as_recorded and not results.get("weights"))


def _scored_the_run(file: Path, results: Record, run: RunRecords) -> bool:
    folder, weights = run.folder.resolve(), results.get("weights")
    if "step" in results:
        return file.parent.parent == RunFolder(folder).validation
    if _scored_the_start(results, run) and not _names(results, run):
        return False
    if _saved_as(results) in run.weights:
        return True
    if weights is None and run.is_version_1:  # neither says more than a path
        tail, name = (
            Path(str(results.get("model_name_or_path"))).parts[-2:],
            Path(str(run.settings.get("output_dir"))).name,
        )
        return _names(results, run) or (file.is_relative_to(folder) and not {name, folder.name}.isdisjoint(tail))
    model = _scored_model_in(results, run) or (folder if file.is_relative_to(folder) and weights else None)
    return model is not None and RunFolder(folder).holds(model) and _has_the_scored_weights(model, file, results)


def _is_outdated(file: Path, results: Record, run: RunRecords) -> bool:
    """Whether it scored a model in the run's folder that is no longer there, such as an overwritten run's."""
    return _names(results, run) and not _has_the_scored_weights(_scored_model_in(results, run), file, results)


def _scored_the_start(results: Record, run: RunRecords) -> bool:
    scored, first = results.get("weights"), run.summary.get("origin", {}).get("weights")
    if scored and first:
        return scored == first
    return results.get("model_name_or_path") == run.settings.get("model_name_or_path")


def _has_the_scored_weights(model: Path | None, file: Path, results: Record) -> bool:
    """Whether a model is the one that was scored. Results of version 1 have no digest, and must be newer than it."""
    if model is None:
        return False
    if results.get("weights"):
        return weights_digest(model) == results["weights"]
    written = [weights.stat().st_mtime for weights in weight_files(model)]
    return bool(written) and max(written) <= file.stat().st_mtime


def _step(folder: Path) -> int:
    digits = folder.name.removeprefix("step-").partition("_")[0]
    return int(digits) if digits.isdecimal() else -1


def _label(file: Path, folder: Path) -> str:
    return str(file.parent.relative_to(folder.parent))
