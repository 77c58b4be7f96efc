"""A table of scores, with the mean and spread of seeds, as Markdown, CSV or LaTeX."""

import csv
import io
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from open_r1.errors import UsageError
from open_r1.evaluation.stats import wilson_interval
from open_r1.runs.files import write_text

FORMAT_OF_SUFFIX = {".md": "markdown", ".csv": "csv", ".tex": "latex"}
TASK_MEAN = "mean over tasks"
_NUMBERS = "accuracy std seeds low high correct total format_failures cut_off change gained lost p"
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
_LATEX |= {sign: f"\\{sign}" for sign in "&%$#_{}"}


@dataclass(frozen=True)
class Line:
    """One evaluation, one of its tasks, or the mean of several seeds. What does not apply is None."""

    name: str
    accuracy: float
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

    @property
    def low(self) -> float | None:
        return None if self.correct is None or not self.total else wilson_interval(self.correct, self.total)[0]

    @property
    def high(self) -> float | None:
        return None if self.correct is None or not self.total else wilson_interval(self.correct, self.total)[1]

    @property
    def label(self) -> str:
        name = f"{self.name} ({self.seeds} seeds)" if self.seeds else self.name
        return name if self.task is None else f"{name}: {self.task}"

    def cells(self) -> dict[str, str]:
        spread = "" if self.std is None else f" ± {100 * self.std:.1f}"
        counts = "" if self.total is None else f" ({self.correct}/{self.total})"
        return {
            "": self.label,
            **self.about,
            "accuracy": f"{self.accuracy:.1%}{spread}{counts}",
            "95% interval": "" if self.total is None else f"{self.low:.1%} to {self.high:.1%}",
            "format failures": _text(self.format_failures),
            "cut off": _text(self.cut_off),
            "change": "" if self.change is None else f"{100 * self.change:+.1f}",
            "gained": _text(self.gained),
            "lost": _text(self.lost),
            "p": _text(self.p, ".2g"),
        }


def mean_of_seeds(name: str, by_seed: Sequence[Sequence[Line]]) -> list[Line]:
    """From each seed's lines, which are of the same tasks: their mean and sample standard deviation."""
    means = []
    for lines in zip(*by_seed, strict=True):
        first, accuracies = lines[0], [line.accuracy for line in lines]
        about = {
            key: text if all(line.about[key] == text for line in lines) else "" for key, text in first.about.items()
        }
        mean, std = statistics.fmean(accuracies), statistics.stdev(accuracies)
        means.append(Line(name, mean, first.task, seeds=len(lines), std=std, about=about))
    return means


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
    header, *rows = _grid(lines, markdown_text)
    notes = [note.replace("<", "\\<") for note in _with_key(notes, lines)]
    rows = [header, ["---"] * len(header), *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n\n".join(["\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows), *notes])


def as_latex(lines: Sequence[Line], notes: Sequence[str] = ()) -> str:
    """A tabular for the booktabs package. The notes become comments."""
    grid = _grid(lines, lambda text: "".join(_LATEX.get(sign, sign) for sign in text))
    header, *rows = (f"{' & '.join(row)} \\\\" for row in grid)
    alignment = "".join("l" if name in ("", *lines[0].about) else "r" for name in grid[0])
    comments = [f"% {' '.join(note.split())}" for note in _with_key(notes, lines)]
    body = [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*comments, rf"\begin{{tabular}}{{{alignment}}}", *body, r"\end{tabular}"])


def as_csv(lines: Sequence[Line], notes: Sequence[str] = ()) -> str:
    """Unrounded numbers, with shares from 0 to 1. It has no place for the notes."""
    writer = csv.writer(file := io.StringIO(), lineterminator="\n")
    writer.writerow(["name", "task", *(name.replace(" ", "_") for name in lines[0].about), *_NUMBERS.split()])
    for line in lines:
        # A spreadsheet would take text that starts with one of these signs for a formula.
        texts = [re.sub(r"^(?=[=+\-@\t\r])", "'", text) for text in (line.name, line.task or "", *line.about.values())]
        writer.writerow([*texts, *(getattr(line, name) for name in _NUMBERS.split())])
    return file.getvalue().removesuffix("\n")


FORMATS = {"markdown": as_markdown, "csv": as_csv, "latex": as_latex}


def markdown_text(text: str) -> str:
    """Text for one cell. An underscore inside a word needs no escape."""
    return re.sub(r"[\\|*`<\[]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _with_key(notes: Sequence[str], lines: Sequence[Line]) -> list[str]:
    has_seeds = any(line.seeds for line in lines)
    return [*["± is the sample standard deviation over seeds, in points."] * has_seeds, *notes]


def _grid(lines: Sequence[Line], escape: Callable[[str], str]) -> list[list[str]]:
    """The header and the cells, without the columns that are empty."""
    cells = [line.cells() for line in lines]
    names = [name for name in cells[0] if any(row[name] for row in cells)]
    rows = [names, *([row[name] for name in names] for row in cells)]
    return [[escape(" ".join(text.split())) for text in row] for row in rows]


def _text(number: float | None, style: str = "") -> str:
    return "" if number is None else format(number, style)
