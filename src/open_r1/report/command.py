"""`open-r1 report`."""

from collections.abc import Sequence
from pathlib import Path

from open_r1.errors import UsageError
from open_r1.evaluation.compare import short_names
from open_r1.flags import Parser
from open_r1.report.evaluations import find_evaluations
from open_r1.report.findings import findings_of
from open_r1.report.page import render
from open_r1.report.pictures import Pictures
from open_r1.report.reading import read_run
from open_r1.report.selection import select
from open_r1.runs.files import write_text
from open_r1.runs.folder import RunFolder

MOST_RUNS = 10  # each needs a colour of its own


def main(argv: Sequence[str]) -> str:
    parser = Parser(prog="open-r1 report", description="Write one HTML page about finished or running jobs.")
    add = parser.add_argument
    add("run_dirs", nargs="+", type=Path, metavar="RUN_DIR", help="a training run's --output_dir; several are compared")
    add("--output", type=Path, help="default: report.html in the first run's folder")
    add(
        "--evaluations",
        nargs="+",
        type=Path,
        default=[],
        help="folders of open-r1 eval, beyond those in or beside a run",
    )
    add("--dataset_name", help="the runs' data, if it has moved")
    add("--image_folder", help="the runs' images, if they have moved")
    flags = parser.parse_flags(argv)
    folders = list({folder.resolve(): folder for folder in flags.run_dirs}.values())
    if len(folders) > MOST_RUNS:
        raise UsageError(f"A report compares at most {MOST_RUNS} runs, and {len(folders)} were named.")

    runs = list(map(read_run, folders, short_names([folder.resolve() for folder in folders])))
    evaluations = find_evaluations(runs, flags.evaluations)
    share = 1 / (sum(bool(run.groups) for run in runs) or 1)
    selections = [select(run, Pictures(run, flags.dataset_name, flags.image_folder, share), share) for run in runs]
    output = flags.output or RunFolder(folders[0]).report
    try:
        write_text(output, render(runs, selections, evaluations))
    except OSError as error:
        raise UsageError(
            f"{output} cannot be written: {error.strerror}. Choose another place with --output."
        ) from error
    found = [f"{run.name}: {finding.title}. {finding.advice}" for run in runs for finding in findings_of(run)]
    return "\n".join([*found, f"The report is in {output}"])
