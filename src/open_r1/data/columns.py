"""Finding the question, the solution, the images and the videos among a row's columns. Each is recognised by itself."""

import ast
import functools
import json
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from open_r1.data.layouts import LAYOUT_VERSION, Role, names_of, series_in
from open_r1.data.limits import excess
from open_r1.utils.errors import UsageError

_ASKING = (Role.PROMPT, Role.CHAT, Role.QUESTION, Role.DIALOGUE)
_ANSWERING = (Role.SOLUTION, Role.FINAL_ANSWER)
DIALOGUE_COLUMNS = names_of(Role.DIALOGUE)
QUESTION_COLUMNS = names_of(*_ASKING)
SOLUTION_COLUMNS = names_of(*_ANSWERING)
SIZE_COLUMNS = ("original_image_sizes", "seen_image_sizes")  # not read from the data, but added for reward functions

ROWS_TO_FIND_ANSWERS = 100
_WITHHELD = ("", "?", "-1", "hidden")  # what benchmarks publish in place of their test split's answers

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff")
# How PNG, JPEG, GIF, WebP and BMP files start in base64.
BASE64_IMAGE = re.compile(r"(?:iVBORw0KGg|/9j/|R0lGOD|UklGR|Qk[0-3])[\w+/]{50}", re.ASCII)
_VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".flv", ".wmv")
SEGMENT_KEYS = ("video_start", "video_end")  # of a video that is given as an object, or as a part of a chat
SUFFIXES_OF = {"image": IMAGE_SUFFIXES, "video": _VIDEO_SUFFIXES}
_CHOICES = {
    "first_option_number": ("0", "1"),
    "box_format": ("xyxy", "xywh"),
    "binary_solutions": ("yes_no", "numbers"),
    "layout_version": tuple(str(version + 1) for version in range(LAYOUT_VERSION)),
}


@dataclass(frozen=True)
class ColumnNames:
    """What the user said of the columns, in place of what is recognised.

    A dot reaches into a nested object, and "none" reads no column in a role that a row can do without.
    """

    question_column: str | None = None
    solution_column: str | None = None
    image_column: str | None = None
    video_column: str | None = None
    options_column: str | None = None
    task_column: str | None = None
    first_option_number: str | None = None  # of option A, where solutions are the options' numbers
    passage_column: str | None = None  # several have commas between them
    system_column: str | None = None
    segment_columns: str | None = None  # the start's and the end's, with a comma between them
    box_format: str | None = None
    binary_solutions: str | None = None
    layout_version: int | str | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) is not None and str(value) not in choices:
                raise UsageError(f"--{name} must be {' or '.join(choices)}, not {value}.")
        if any(len(pair) != 2 or not all(pair) for pair in self.segments):
            raise UsageError(
                f"--segment_columns takes two names, as in start,end, or none. Not {self.segment_columns}."
            )

    @property
    def version(self) -> int:
        return int(self.layout_version or LAYOUT_VERSION)

    def _names(self, given: str | None, *roles: Role) -> Sequence[str]:
        if given == "none":
            return ()
        return (given,) if given else names_of(*roles, version=self.version)

    @functools.cached_property
    def question(self) -> Sequence[str]:
        return [self.question_column] if self.question_column else self._names(None, *_ASKING)

    @functools.cached_property
    def solution(self) -> Sequence[str]:
        return [self.solution_column] if self.solution_column else self._names(None, *_ANSWERING)

    @functools.cached_property
    def images(self) -> Sequence[str]:
        names = self._names(self.image_column, Role.IMAGES)
        return [name for name in names if self.image_column or name != self.video_column]

    @functools.cached_property
    def videos(self) -> Sequence[str]:
        return self._names(self.video_column, Role.VIDEOS)

    @functools.cached_property
    def options(self) -> Sequence[str]:
        return self._unclaimed(self.options_column, Role.OPTIONS)

    @functools.cached_property
    def task(self) -> Sequence[str]:
        return self._names(self.task_column, Role.TASK)

    @functools.cached_property
    def passages(self) -> Sequence[str]:
        return [
            name.strip() for names in self._unclaimed(self.passage_column, Role.PASSAGE) for name in names.split(",")
        ]

    @functools.cached_property
    def system(self) -> Sequence[str]:
        return self._unclaimed(self.system_column, Role.SYSTEM)

    @functools.cached_property
    def segments(self) -> Sequence[Sequence[str]]:
        return [[name.strip() for name in pair.split(",")] for pair in self._names(self.segment_columns, Role.SEGMENT)]

    @functools.cached_property
    def known(self) -> set[str]:
        return {name.lower() for name in (*self.question, *self.solution, *self.images, *self.videos)}

    def _unclaimed(self, given: str | None, role: Role) -> Sequence[str]:
        """Return a role's names, without those that a flag gives another role."""
        flags = (self.question_column, self.solution_column, self.image_column, self.options_column, self.task_column)
        claimed = {name.lower() for name in (*flags, self.passage_column, self.system_column) if name}
        return [name for name in self._names(given, role) if given or name not in claimed]


class Cells:
    """A row whose columns are looked up in any case."""

    def __init__(self, row: Mapping[str, Any]) -> None:
        self.row = row
        self._cells = {name.strip().lower(): value for name, value in row.items()}

    def has(self, names: Sequence[str]) -> bool:
        return any(name.lower() in self._cells or name.lower().partition(".")[0] in self._cells for name in names)

    def filled(self, names: Sequence[str]) -> dict[str, Any]:
        """The cells among `names` that have a value, in order."""
        present = [name for name in names if name.lower() in self._cells or "." in name]  # most are not
        return {name: value for name in present if not _is_blank(value := self.get(name))}

    def first(self, names: Sequence[str]) -> tuple[str | None, Any]:
        return next(iter(self.filled(names).items()), (None, None))

    def series(self, role: Role, mark: str, names: ColumnNames) -> Sequence[tuple[str, str]]:
        """Return the columns such as `image_2` or `option_b`, each after its number or its capital letter."""
        return series_in(tuple(self.row), role, mark, names.version)

    def unread_media(self, read: Collection[str]) -> dict[str, str]:
        """The columns outside `read` that hold media, each with its kind: "image" or "video"."""
        unread = {column: cell for column, cell in self.row.items() if column.strip().lower() not in read}
        firsts = {column: cell[0] if isinstance(cell, list) and cell else cell for column, cell in unread.items()}
        return {column: kind for column, first in firsts.items() if (kind := kind_of(first))}

    def refuse_unrecognised_media(self, names: ColumnNames) -> None:
        """Refuse a misnamed image or video column, which would otherwise train the model blind, without a word."""
        for name, kind in self.unread_media(names.known).items():
            column, read_from = name.strip().lower(), names.videos if kind == "video" else names.images
            if not self.has(read_from) and "none" not in (names.image_column, names.video_column):
                raise UsageError(
                    f"its column {column!r} holds {'a video' if kind == 'video' else 'an image'}, but {kind}s are read "
                    f"from {' or '.join(read_from)}. Pass --{kind}_column {column}, or --{kind}_column none "
                    "if the model should not see it"
                )

    def get(self, name: str) -> Any:
        key = name.lower()
        if key not in self._cells:
            outer, dot, inner = key.partition(".")
            nested = unpacked(self._cells.get(outer)) if dot else None
            return Cells(nested).get(inner) if isinstance(nested, Mapping) else None
        if len(self._cells) < len(self.row):
            twins = [column for column in self.row if column.strip().lower() == key]
            if name in twins and name != key:
                return self.row[name]
            if len(twins) > 1:
                raise UsageError(f"it has columns named {' and '.join(map(repr, twins))}. Rename one of them")
        return self._cells[key]


def has_answers(rows: Iterable[Cells], columns: Sequence[str]) -> bool:
    """Whether any row has a solution that is more than a stand-in for one that is withheld."""
    outer = {column.lower().partition(".")[0] for column in columns}
    for whole in rows:
        # A cell at a time, since a row with two columns of one name is for `RowChecker` to report.
        cells = (Cells({name: cell}) for name, cell in whole.row.items() if name.strip().lower() in outer)
        if not all(is_withheld(cell.first(columns)[1]) for cell in cells):
            return True
    return False


def is_withheld(solution: Any) -> bool:
    solution = unpacked(solution)
    items = solution if isinstance(solution, list) else [solution]
    return all(_is_blank(item) or str(item).strip().lower() in _WITHHELD for item in items)


def unpacked(cell: Any) -> Any:
    """Parse a list or an object that was saved as text, as JSON or as pandas writes it. Anything else stays."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        cell = re.sub(r"'\s+'", "', '", cell) if cell.startswith("['") else cell  # numpy writes no commas
        for parse in (json.loads, ast.literal_eval):
            try:
                parsed = parse(cell.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # the last is the parser's stack
                continue
            return cell if excess(parsed) else parsed
    return cell


def kind_of(value: Any) -> str | None:
    """Return "image" or "video" if a cell names or holds one."""
    name = value.get("path") if isinstance(value, dict) else value
    if isinstance(name, str) and name.lower().endswith(_VIDEO_SUFFIXES):
        return "video"
    is_path = isinstance(value, str) and value.lower().endswith(IMAGE_SUFFIXES)
    is_path = is_path or (isinstance(value, str) and bool(BASE64_IMAGE.match(value)))
    return "image" if is_path or hasattr(value, "getpixel") or (isinstance(value, dict) and "bytes" in value) else None


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, list) and not value) or (isinstance(value, float) and math.isnan(value))
