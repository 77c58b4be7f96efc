"""A table of scores, with the mean and spread of seeds, as Markdown, CSV or LaTeX."""

import csv
import io
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from open_r1.evaluation.score import ACCURACY, Score, common_metric, left_out
from open_r1.utils.errors import UsageError
from open_r1.utils.files import markdown_text, write_text

FORMAT_OF_SUFFIX = {".md": "markdown", ".csv": "csv", ".tex": "latex"}
TASK_MEAN = "mean over tasks"
SEEDS_KEY = "± is the sample standard deviation over seeds, in points."
_NUMBERS = "accuracy std seeds low high correct total format_failures cut_off change gained lost p"
_NUMBERS += " score failed left_out"
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "…": r"\dots{}",
}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
_LATEX |= {sign: f"\\{sign}" for sign in "&%$#_{}"}


@dataclass(frozen=True)
class Line:
    """One evaluation, one of its tasks, or the mean of several seeds. What does not apply is None."""

    name: str
    score: float
    task: str | None = None
    correct: int | None = None
    total: int | None = None
    format_failures: int | None = None
    cut_off: int | None = None
    seeds: int | None = None  # how many it is the mean of
    std: float | None = None  # over those
    # Against the table's first line
    change: float | None = None
    gained: int | None = None
    lost: int | None = None
    p: float | None = None
    about: Mapping[str, str] = field(default_factory=dict)  # further columns
    metric: str = ACCURACY
    failed: int = 0  # bad rows that count as wrong
    left_out: int = 0  # bad or unscored rows that are not in the total

    @property
    def accuracy(self) -> float | None:
        return self.score if self.metric == ACCURACY else None

    @property
    def low(self) -> float | None:
        return Score(self.metric, self.score, self.total).interval[0] if self.total else None

    @property
    def high(self) -> float | None:
        return Score(self.metric, self.score, self.total).interval[1] if self.total else None

    @property
    def label(self) -> str:
        name = f"{self.name} ({self.seeds} seeds)" if self.seeds else self.name
        return name if self.task is None else f"{name}: {self.task}"

    def cells(self, heading: str = ACCURACY) -> dict[str, str]:
        """The text of each column. The score's is under `heading`, and names its metric if that is another."""
        spread = "" if self.std is None else f" ± {100 * self.std:.1f}"
        rows = f"{self.total} rows" if self.accuracy is None else f"{self.correct}/{self.total}"
        counts = "" if self.total is None else f" ({rows})"
        metric = "" if self.metric == heading else f"{self.metric} "
        return {
            "": self.label,
            **self.about,
            heading: f"{metric}{self.score:.1%}{spread}{counts}",
            "95% interval": "" if self.total is None else f"{self.low:.1%} to {self.high:.1%}",
            "format failures": _text(self.format_failures),
            "cut off": _text(self.cut_off),
            "bad rows counted as wrong": _text(self.failed or None),
            "left out": _text(self.left_out or None),
            "change": "" if self.change is None else f"{100 * self.change:+.1f}",
            "gained": _text(self.gained),
            "lost": _text(self.lost),
            "p": _text(self.p, ".2g"),
        }


def mean_of_seeds(name: str, by_seed: Sequence[Sequence[Line]]) -> list[Line]:
    """Average the seeds' lines, which are of the same tasks, and give their sample standard deviation."""
    means = []
    for lines in zip(*by_seed, strict=True):
        first, scores = lines[0], [line.score for line in lines]
        about = {
            key: text if all(line.about[key] == text for line in lines) else "" for key, text in first.about.items()
        }
        mean = Line(name, statistics.fmean(scores), first.task, seeds=len(lines), std=statistics.stdev(scores))
        failed, outside = max(line.failed for line in lines), max(line.left_out for line in lines)
        means.append(replace(mean, about=about, metric=first.metric, failed=failed, left_out=outside))
    return means


def mean_of_tasks(tasks: Sequence[Line]) -> Line:
    mean, metric = statistics.fmean(task.score for task in tasks), common_metric(task.metric for task in tasks)
    return Line(tasks[0].name, mean, TASK_MEAN, about=tasks[0].about, metric=metric)


def line_of_results(name: str, results: Mapping[str, Any], about: Mapping[str, str], task: str | None = None) -> Line:
    """Make a line from a `results.json` that has graded rows, or from one of its tasks."""
    metric, score, total = Score.of_results(results)
    counts = results.get("correct"), total, results.get("format_failures"), results.get("cut_off")
    failed, outside = results.get("failed_rows") or 0, left_out(results) + (results.get("unscored") or 0)
    return Line(name, score, task, *counts, about=about, metric=metric, failed=failed, left_out=outside)


def heading_of(lines: Sequence[Line]) -> str:
    return common_metric(line.metric for line in lines)


def format_of(file: Path, flag: str) -> str:
    if file.suffix.lower() not in FORMAT_OF_SUFFIX:
        raise UsageError(f"{flag} {file} must end in {', '.join(FORMAT_OF_SUFFIX)}, which says its format.")
    return FORMAT_OF_SUFFIX[file.suffix.lower()]


def save(file: Path, text: str, flag: str) -> None:
    try:
        write_text(file, text)
    except OSError as error:
        raise UsageError(f"{file} cannot be written: {error.strerror}. Choose another place with {flag}.") from error


def as_markdown(lines: Sequence[Line], notes: Sequence[str] = ()) -> str:
    return markdown_of(_grid(lines), _with_key(notes, lines))


def as_latex(lines: Sequence[Line], notes: Sequence[str] = ()) -> str:
    grid = _grid(lines)
    return latex_of(grid, sum(name in ("", *lines[0].about) for name in grid[0]), _with_key(notes, lines))


def as_csv(lines: Sequence[Line], notes: Sequence[str] = ()) -> str:
    """Write unrounded numbers, with shares from 0 to 1. It has no place for the notes."""
    numbers = [*_NUMBERS.split(), "metric"]
    header = ["name", "task", *(name.replace(" ", "_") for name in lines[0].about), *numbers]
    rows = ([one.name, one.task, *one.about.values(), *(getattr(one, name) for name in numbers)] for one in lines)
    return csv_of([header, *rows])


FORMATS = {"markdown": as_markdown, "csv": as_csv, "latex": as_latex}


def markdown_of(grid: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    header, *rows = _escaped(grid, markdown_text)
    rows = [header, ["---"] * len(header), *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
    return "\n\n".join([table, *(note.replace("<", "\\<") for note in notes)])


def latex_of(grid: Sequence[Sequence[str]], text_columns: int, notes: Sequence[str]) -> str:
    """Write a tabular for the booktabs package, whose first columns are text. The notes become comments."""
    escaped = _escaped(grid, lambda text: "".join(_LATEX.get(sign, sign) for sign in text))
    header, *rows = (f"{' & '.join(row)} \\\\" for row in escaped)
    alignment = ("l" * text_columns).ljust(len(grid[0]), "r")
    comments = [f"% {' '.join(note.split())}" for note in notes]
    body = [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*comments, rf"\begin{{tabular}}{{{alignment}}}", *body, r"\end{tabular}"])


def csv_of(rows: Sequence[Sequence[Any]]) -> str:
    writer = csv.writer(file := io.StringIO(), lineterminator="\n")
    for row in rows:  # a spreadsheet would take text that starts with one of these signs for a formula
        writer.writerow(re.sub(r"^(?=[=+\-@\t\r])", "'", cell) if isinstance(cell, str) else cell for cell in row)
    return file.getvalue().removesuffix("\n")


def _escaped(grid: Sequence[Sequence[str]], escape: Callable[[str], str]) -> list[list[str]]:
    return [[escape(" ".join(text.split())) for text in row] for row in grid]


def _with_key(notes: Sequence[str], lines: Sequence[Line]) -> list[str]:
    if any(line.seeds for line in lines):
        return [SEEDS_KEY, *notes]
    return list(notes)


def _grid(lines: Sequence[Line]) -> list[list[str]]:
    """The header and the cells, without the columns that are empty."""
    heading = heading_of(lines)
    cells = [line.cells(heading) for line in lines]
    names = [name for name in cells[0] if any(row[name] for row in cells)]
    return [names, *([row[name] for name in names] for row in cells)]


def _text(number: float | None, style: str = "") -> str:
    return "" if number is None else format(number, style)
