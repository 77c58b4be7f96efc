"""`open-r1 report`: an HTML page with runs' curves, findings and rollouts."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from open_r1.evaluation.compare import display_names
from open_r1.evaluation.table import FORMATS, format_of, save
from open_r1.report.evaluations import beats_its_start, find_evaluations, results_around
from open_r1.report.findings import findings_of, too_short_to_judge
from open_r1.report.page import render, score_lines, wide_table, without_reloading
from open_r1.report.pictures import Pictures
from open_r1.report.reading import read_run
from open_r1.report.selection import select
from open_r1.runs.folder import RunFolder
from open_r1.runs.reopening import MovedDataFlags
from open_r1.utils.errors import UsageError
from open_r1.utils.flags import REQUIRED, flag
from open_r1.utils.parser import parse

logger = logging.getLogger(__name__)

MOST_RUNS = 10  # each needs a colour of its own


@dataclass(kw_only=True)
class ReportFlags(MovedDataFlags):
    """Write one HTML page about finished or running jobs."""

    run_dirs: list[Path] = flag(
        REQUIRED, "A training run's --output_dir. Several are compared.", positional=True, metavar="RUN_DIR"
    )
    output: Path | None = flag(None, "Default: report.html in the first run's folder.")
    evaluations: list[Path] = flag([], "Folders of open-r1 eval, beyond those in or beside a run.")
    table: Path | None = flag(None, "A .md, .csv or .tex file to write the table of evaluations to.")
    watch: bool = flag(False, "Keep the page current until Ctrl-C. It reloads itself.", action="store_true")
    watch_seconds: float = flag(30.0, "How often --watch looks for changes.")


def main(argv: Sequence[str]) -> str:
    flags = parse(ReportFlags, argv, "report")
    folders = list({folder.resolve(): folder for folder in flags.run_dirs}.values())
    if len(folders) > MOST_RUNS:
        raise UsageError(f"A report compares at most {MOST_RUNS} runs, and {len(folders)} were named.")
    if flags.watch_seconds != ReportFlags.watch_seconds and not (flags.watch and flags.watch_seconds > 0):
        raise UsageError("--watch_seconds goes with --watch, and must be above 0.")
    output = flags.output or RunFolder(folders[0]).report
    findings = _watch(flags, folders, output) if flags.watch else _write(flags, folders, output)
    return "\n".join([*findings, f"The report is in {output}"])


def _write(flags: ReportFlags, folders: Sequence[Path], output: Path) -> list[str]:
    """Write the page, and return its findings."""
    runs = list(map(read_run, folders, display_names([folder.resolve() for folder in folders])))
    evaluations = find_evaluations(runs, flags.evaluations)
    if flags.table and evaluations:
        style = format_of(flags.table, "--table")
        wide = wide_table(evaluations, runs) if any(one.is_benchmark for one in evaluations) else None
        text = wide.formatted(style) if wide else FORMATS[style]([row.line for row in score_lines(evaluations, runs)])
        save(flags.table, f"{text}\n", "--table")
    elif flags.table and not flags.watch:
        raise UsageError("--table has no evaluation to list. Run open-r1 eval, or name some with --evaluations.")
    share = 1 / (sum(bool(run.groups) for run in runs) or 1)
    selections = [select(run, Pictures(run, flags.dataset_name, flags.image_folder, share), share) for run in runs]
    findings = [findings_of(run, beats_its_start(index, evaluations)) for index, run in enumerate(runs)]
    page = render(runs, selections, evaluations, findings, flags.watch_seconds if flags.watch else None)
    save(output, page, "--output")
    found = [f"{run.name}: {one.title}. {one.advice}" for run, own in zip(runs, findings, strict=True) for one in own]
    return found + [f"{run.name}: {reason}" for run in runs if (reason := too_short_to_judge(run))]


def _watch(flags: ReportFlags, folders: Sequence[Path], output: Path) -> list[str]:
    """Write the page whenever its files have changed, and log each finding as it appears."""
    seen, findings = _stamps(folders, flags.evaluations), _write(flags, folders, output)
    logger.info("\n".join([*findings, f"Keeping {output} current. Press Ctrl-C to stop."]))
    with suppress(KeyboardInterrupt):
        while True:
            time.sleep(flags.watch_seconds)
            if (now := _stamps(folders, flags.evaluations)) == seen:
                continue
            try:
                seen, earlier, findings = now, findings, _write(flags, folders, output)
            except (UsageError, OSError, ValueError) as error:  # a job that resumes or starts again cuts its files
                logger.warning(f"The page stays as it was, for now: {error}")
                continue
            for finding in findings:
                if finding not in earlier:
                    logger.info(finding)
    save(output, without_reloading(output.read_text(encoding="utf-8")), "--output")
    return findings


def _stamps(folders: Sequence[Path], evaluations: Sequence[Path]) -> dict[Path, tuple[int, int]]:
    runs, stamps = map(RunFolder, folders), {}
    files = [file for run in runs for file in (run.run, run.metrics, run.eval_metrics, run.rollouts)]
    for file in (*files, *results_around([*folders, *evaluations])):
        with suppress(FileNotFoundError):
            stamps[file] = (status := file.stat()).st_size, status.st_mtime_ns
    return stamps
