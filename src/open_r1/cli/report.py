"""`open-r1 report`: an HTML page with runs' curves, findings and rollouts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from open_r1.evaluation.compare import display_names
from open_r1.evaluation.table import FORMATS, format_of, save
from open_r1.report.evaluations import find_evaluations
from open_r1.report.findings import findings_of, too_short_to_judge
from open_r1.report.page import render, score_lines, wide_table
from open_r1.report.pictures import Pictures
from open_r1.report.reading import read_run
from open_r1.report.selection import select
from open_r1.runs.folder import RunFolder
from open_r1.runs.reopening import MovedDataFlags
from open_r1.utils.errors import UsageError
from open_r1.utils.flags import REQUIRED, flag
from open_r1.utils.parser import parse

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


def main(argv: Sequence[str]) -> str:
    flags = parse(ReportFlags, argv, "report")
    folders = list({folder.resolve(): folder for folder in flags.run_dirs}.values())
    if len(folders) > MOST_RUNS:
        raise UsageError(f"A report compares at most {MOST_RUNS} runs, and {len(folders)} were named.")

    runs = list(map(read_run, folders, display_names([folder.resolve() for folder in folders])))
    evaluations = find_evaluations(runs, flags.evaluations)
    if flags.table:
        if not evaluations:
            raise UsageError("--table has no evaluation to list. Run open-r1 eval, or name some with --evaluations.")
        style = format_of(flags.table, "--table")
        wide = wide_table(evaluations, runs) if any(one.is_benchmark for one in evaluations) else None
        text = wide.formatted(style) if wide else FORMATS[style]([row.line for row in score_lines(evaluations, runs)])
        save(flags.table, f"{text}\n", "--table")
    share = 1 / (sum(bool(run.groups) for run in runs) or 1)
    selections = [select(run, Pictures(run, flags.dataset_name, flags.image_folder, share), share) for run in runs]
    output = flags.output or RunFolder(folders[0]).report
    save(output, render(runs, selections, evaluations), "--output")
    found = [f"{run.name}: {finding.title}. {finding.advice}" for run in runs for finding in findings_of(run)]
    found += [f"{run.name}: {reason}" for run in runs if (reason := too_short_to_judge(run))]
    return "\n".join([*found, f"The report is in {output}"])
