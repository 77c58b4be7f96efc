"""`open-r1 compare`: evaluations in one table."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from open_r1.evaluation import results
from open_r1.evaluation.compare import compared, display_names
from open_r1.evaluation.table import FORMATS, Line, format_of, save
from open_r1.evaluation.wide_table import Scored, WideTable
from open_r1.report.evaluations import find_evaluations, for_the_wide_table
from open_r1.report.reading import read_run
from open_r1.runs.folder import RunFolder
from open_r1.runs.provenance import training_of_evaluation
from open_r1.utils.errors import UsageError
from open_r1.utils.files import read_mapping, settings_of
from open_r1.utils.flags import REQUIRED, flag
from open_r1.utils.parser import parse

logger = logging.getLogger(__name__)

_DEEPEST = 4  # as in sweep/run/eval/model/benchmark


@dataclass
class CompareFlags:
    """Test evaluations of the same rows against the first, or list models by benchmarks."""

    folders: list[Path] = flag(
        REQUIRED,
        "Folders that open-r1 eval wrote, folders of those, or runs. Seeds of one run are averaged.",
        positional=True,
    )
    format: str | None = flag(None, "For printing. Default: that of --output, or markdown.", choices=list(FORMATS))
    output: Path | None = flag(None, "A .md, .csv or .tex file to write the table to, as well as printing it.")
    hide_seeds: bool = flag(False, "Give the seeds' mean and spread, without a line for each.", action="store_true")
    wide: bool = flag(False, "List models by benchmarks even where all have the same rows.", action="store_true")


def main(argv: Sequence[str]) -> str:
    flags = parse(CompareFlags, argv, "compare")
    saved_as = flags.output and format_of(flags.output, "--output")
    style = flags.format or saved_as or "markdown"
    if flags.wide or not _can_be_paired(flags.folders):
        table = WideTable.of([scored for folder in flags.folders for scored in _evaluations_in(folder)])
        texts, notes = {name: table.formatted(name) for name in FORMATS}, table.notes
    else:
        lines, notes = _paired(flags.folders, flags.hide_seeds)
        texts = {name: write(lines, notes) for name, write in FORMATS.items()}
    if style == "csv":  # which has no place for them
        for note in notes:
            logger.warning(note)
    if flags.output and saved_as:
        save(flags.output, f"{texts[saved_as]}\n", "--output")
    return texts[style]


def _is_one_evaluation(path: Path) -> bool:
    has_files = any((path / name).is_file() for name in results.FILES)
    return not path.is_dir() or (has_files and not RunFolder(path).run.is_file() and not _results_inside(path)[1:])


def _can_be_paired(paths: Sequence[Path]) -> bool:
    """Whether each path is one evaluation by our rewards, and no two say that their rows differ."""
    if not all(map(_is_one_evaluation, paths)):
        return False
    files = [(path if path.is_dir() else path.parent) / "results.json" for path in paths]
    recorded = [Scored(settings_of(read_mapping(file), file)) for file in files if file.is_file()]
    if any("benchmark" in one.results for one in recorded):
        return False
    graded = [one for one in recorded if results.has_a_score(one.results)]
    return len(graded) < len(paths) or all(one.is_of_the_same_rows(graded[0]) for one in graded)


def _paired(folders: Sequence[Path], hides_seeds: bool) -> tuple[list[Line], list[str]]:
    if len(folders) < 2:
        raise UsageError("Name two or more folders that open-r1 eval wrote.")
    predictions, settings = zip(*map(results.load, folders), strict=True)
    trainings = list(map(training_of_evaluation, settings, folders))
    return compared(list(zip(display_names(folders), predictions, strict=True)), settings, trainings, hides_seeds)


def _results_inside(folder: Path) -> list[Path]:
    """Find the results under a folder, without those that were set aside."""
    files = (file for depth in range(_DEEPEST + 1) for file in sorted(folder.glob("*/" * depth + "results.json")))
    return [file for file in files if not any(part.startswith("earlier-") for part in file.relative_to(folder).parts)]


def _evaluations_in(path: Path) -> list[Scored]:
    """Read a run's evaluations and its last validation, or else the runs and the other results under a folder."""
    if RunFolder(path).run.is_file():
        found = _of_run(path)
    else:
        files = _results_inside(path) if path.is_dir() else [path.with_name("results.json")]
        inner = {folder for file in files for folder in file.parents if path in folder.parents}
        runs = sorted(folder for folder in inner if RunFolder(folder).run.is_file())
        found = _of_files([file for file in files if not any(map(file.is_relative_to, runs))])
        found += [scored for run in runs for scored in _of_run(run)]
    if not found:
        raise UsageError(f"{path} holds no results.json with a score. Name a folder that open-r1 eval wrote.")
    return found


def _of_run(folder: Path) -> list[Scored]:
    run = read_run(folder, folder.name, with_rollouts=False)
    found = for_the_wide_table(find_evaluations([run], ()), [run])
    for note in run.notes:  # such as an evaluation that was left out
        logger.warning(note)
    return found


def _of_files(files: Sequence[Path]) -> list[Scored]:
    found = []
    for file in filter(Path.is_file, files):
        record = settings_of(read_mapping(file), file)
        if results.has_a_score(record) or "benchmark" in record:
            found.append(Scored(record, training_of_evaluation(record, file.parent)))
        else:
            logger.warning(f"{file} has no graded rows.")
    return found
