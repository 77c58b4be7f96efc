"""`open-r1 compare`: evaluations of the same rows in one table."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from open_r1.evaluation import results
from open_r1.evaluation.compare import compared, display_names
from open_r1.evaluation.table import FORMATS, format_of, save
from open_r1.runs.provenance import training_of_evaluation
from open_r1.utils.errors import UsageError
from open_r1.utils.flags import REQUIRED, flag
from open_r1.utils.parser import parse

logger = logging.getLogger(__name__)


@dataclass
class CompareFlags:
    """Compare evaluations of the same rows with the first one."""

    folders: list[Path] = flag(
        REQUIRED, "Folders that open-r1 eval wrote. Seeds of one run are averaged.", positional=True
    )
    format: str | None = flag(None, "For printing. Default: that of --output, or markdown.", choices=list(FORMATS))
    output: Path | None = flag(None, "A .md, .csv or .tex file to write the table to, as well as printing it.")
    hide_seeds: bool = flag(False, "Give the seeds' mean and spread, without a line for each.", action="store_true")


def main(argv: Sequence[str]) -> str:
    flags = parse(CompareFlags, argv, "compare")
    if len(folders := flags.folders) < 2:
        raise UsageError("Name two or more folders that open-r1 eval wrote.")
    saved_as = flags.output and format_of(flags.output, "--output")
    style = flags.format or saved_as or "markdown"
    predictions, settings = zip(*map(results.load, folders), strict=True)
    trainings = list(map(training_of_evaluation, settings, folders))
    evaluations = list(zip(display_names(folders), predictions, strict=True))
    lines, notes = compared(evaluations, settings, trainings, flags.hide_seeds)
    if style == "csv":  # which has no place for them
        for note in notes:
            logger.warning(note)
    if flags.output and saved_as:
        save(flags.output, f"{FORMATS[saved_as](lines, notes)}\n", "--output")
    return FORMATS[style](lines, notes)
