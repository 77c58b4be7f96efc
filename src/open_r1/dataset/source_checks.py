"""What only a whole source shows: that it lacks its images, or that its boxes are `[x, y, width, height]`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from open_r1.data.accounting import ColumnUse
from open_r1.data.columns import SUFFIXES_OF
from open_r1.data.example import Example
from open_r1.data.examples import Examples
from open_r1.data.images import image_size, is_file
from open_r1.data.sources import Source
from open_r1.data.tasks import Task
from open_r1.dataset.rehearsal import OVERHANG
from open_r1.grading.grounding import Box, written_boxes
from open_r1.rewards.lookup import BOX_REWARDS, POINT_REWARDS
from open_r1.utils.errors import UsageError

_ROWS_SAMPLED = 200  # of a source, to tell what it is as a whole
_INSIDE_OUT_SHARE = 0.5  # of the boxes, at which they are no corners whatever the images' sizes
_FITTING_SHARE = 0.95
# Of the rows. In sets of plain text, a few questions mention a figure that they do not need.
_SPEAKING_SHARE = 0.2
_SHARE_BESIDE_A_COLUMN = 0.05  # if they speak of a table, say, and a column `table` is not shown
_FILES_TRIED = 5
_VIDEO = "video|clip|footage"
_PICTURE = "image|picture|photo(?:graph)?|figure|diagram|chart|(?:sub)?plot|screenshot|table|graph|map"
_THING = rf"(?:the|this|these) (?:[\w-]+ )?({_PICTURE}|{_VIDEO})s?\b"
_SPEAKS = re.compile(
    rf"\b(?:in|from|according to|based on|see|look at|watch|describe|refer to|using|of(?= th\w+ (?:{_VIDEO}))) "
    rf"{_THING}(?! (?:of|frame|game|store|plane)\b)"
    rf"|\b{_THING} (?:shows?|depicts?|displays?|illustrates?|shown|above|below)\b"
    rf"|\b(?:this|these) ({_PICTURE}|{_VIDEO})s?[.?]"
    r"|\bas (?:shown|pictured|depicted)\b|<(image|img|video)(?:[_ ]?\d+)?>|如[下右左]?图|图中|图片中|(视频)中",
    re.I,
)
# A figure or a table that the text draws for itself.
_DRAWN = re.compile(r"\[asy\]|\\begin\{(?:tikz|tabular|array)|<(?:svg|table)|```|(?:[|\t].*\n.*){2}[|\t]")
_MEDIA_COLUMN = re.compile(
    rf"(image|img|picture|photo|figure|diagram|chart|screenshot|{_VIDEO})s?"
    r"(?:[_ -]?(?:u?id|name|file|file_?name|path|url|uri|link|key)s?)?",
    re.I,
)
_MEDIA_PART = re.compile(r"""["']type["']: ?["'](image|video)""")


@dataclass
class SourceFindings:
    """What the rows of one source have shown so far."""

    uses: dict[tuple[ColumnUse, Task], None] = field(default_factory=dict)  # each that its rows have, in order
    has_media: bool = False
    inside_out_row: int | None = None  # the first whose box cannot be corners

    def note(self, example: Example, rewards: Sequence[Any]) -> None:
        """Record what a row shows of its source, also if it then turns out to be bad."""
        self.uses[example.column_use, example.settings] = None
        self.has_media |= bool(example.images or example.videos or any(t.images for t in example.earlier_turns))
        takes_boxes = any(reward in (*BOX_REWARDS.values(), *POINT_REWARDS.values()) for reward in rewards)
        if takes_boxes and self.inside_out_row is None and any(map(_is_inside_out, written_boxes(example.solution))):
            self.inside_out_row = example.place.row

    def add(self, other: "SourceFindings") -> None:
        """Take in what another process has found in its share of the rows."""
        self.uses |= other.uses
        self.has_media |= other.has_media
        rows = [row for row in (self.inside_out_row, other.inside_out_row) if row is not None]
        self.inside_out_row = min(rows, default=None)


def sized_boxes(examples: Examples, by_source: Mapping[int, SourceFindings]) -> Iterator[tuple[str, bool]]:
    """Yield why each source's boxes are a position and a size, and whether it is refused for that."""
    for index, found in by_source.items():
        names = examples.sources[index].columns
        if found.inside_out_row is None or names.box_format is not None:
            continue
        if reason := _boxes_with_sizes(examples[found.inside_out_row], examples.sample_of(index, _ROWS_SAMPLED)):
            yield reason, names.version > 1


def blind_sources(
    examples: Examples, by_source: Mapping[int, SourceFindings], refuses: bool
) -> Iterator[tuple[str, bool]]:
    """Yield why each source that has no images or videos seems to need them, and whether it is refused for that."""
    for index, found in by_source.items():
        source = examples.sources[index]
        if not found.has_media and (reason := missing_media(source, examples.sample_of(index, _ROWS_SAMPLED))):
            yield reason, refuses and source.columns.version > 1  # a resumed run goes on as it began


def _is_inside_out(box: Box) -> bool:
    """Whether the numbers can be a position and a size, and cannot be corners."""
    return box.right > 0 and box.bottom > 0 and (box.right < box.left or box.bottom < box.top)


def _boxes_with_sizes(odd: Example, examples: Sequence[Example]) -> str | None:
    """Say why a source's boxes are a position and a size, if they are. `odd` is a row with a box that is inside out.

    Corners, when read as a size, run over the edge of their image unless the box is centred in its top left quarter.
    """
    boxes, fits = [], []
    for example in examples:
        boxes += (written := written_boxes(example.solution))
        with suppress(UsageError):  # `RowChecker` reports it
            if example.images:
                size = image_size(example.images[0])
                fits += [_fits(box, size) for box in written]
    are_inside_out = sum(map(_is_inside_out, boxes)) > max(_INSIDE_OUT_SHARE * len(boxes), 1)
    if not (are_inside_out or (len(fits) > 1 and sum(fits) >= _FITTING_SHARE * len(fits))):
        return None
    box = next(filter(_is_inside_out, written_boxes(odd.solution)))
    return (
        f"The boxes of {odd.place.source} are [x, y, width, height], it seems, and rewards take corners: row "
        f"{odd.place.source_row} has [{', '.join(f'{value:g}' for value in box)}], which cannot be corners. "
        "Pass --box_format xywh. If they are corners, --box_format xyxy skips such rows as bad."
    )


def _fits(box: Box, size: tuple[int, int]) -> bool:
    width, height = (1, 1) if box.is_relative else size
    return box.left + box.right <= OVERHANG * width and box.top + box.bottom <= OVERHANG * height


def missing_media(source: Source, examples: Sequence[Example]) -> str | None:
    """Say why these rows, of a source that has no image or video, seem to need one. None if they are plain text."""
    if "none" in (source.columns.image_column, source.columns.video_column):
        return None
    cells = _unread_cells(examples)
    named = {column: kind for column, values in cells.items() if (kind := _named_kind(column, values))}
    found = {column: kind for column, values in cells.items() if (kind := _kind_on_disk(values, source.image_folder))}
    speaking = [(example, words) for example in examples if (words := _mention(example, source))]

    # Any column of small numbers names files in a folder of 0.png, 1.png and so on.
    naming = named | {column: kind for column, kind in found.items() if not str(cells[column][0]).isdecimal()}
    spoken_of = {word for _, words in speaking for word in words.lower().split() if re.fullmatch(_PICTURE, word)}
    as_text = next((column for column in cells if column.lower() in spoken_of and column not in naming), None)
    if speaking and len(speaking) >= (_SHARE_BESIDE_A_COLUMN if as_text else _SPEAKING_SHARE) * len(examples):
        example, words = speaking[0]
        kind = "video" if re.search(f"{_VIDEO}|视频", words, re.I) else "image"
        cause = f"{len(speaking)} of {len(examples)} questions tried speak of one, such as row "
        cause += f"{example.place.source_row} ({words!r})"
    elif naming:
        column, kind = next(iter(naming.items()))
        cause = f"its column {column} names such files"
    else:
        return None

    if found:
        column = next((column for column in found if column in naming), next(iter(found)))
        advice = f"Pass --{found[column]}_column {column}."
    elif named:
        column, kind = next(iter(named.items()))
        advice = _advice(column, kind, cells[column][0])
    else:
        advice = f"Name the column of files or ids with --{kind}_column, and their folder with --image_folder."
    if as_text:
        advice += f" To show its {as_text} as text instead, pass --passage_column {as_text}."
    return (
        f"No row of {source.name} has an image or a video, but {cause}. {advice} "
        "To use the text alone, pass --image_column none (from Python, set allow_missing_media)."
    )


def _advice(column: str, kind: str, cell: Any) -> str:
    if _MEDIA_PART.search(str(cell)):
        return f"Pass --question_column {column}."
    if str(cell).startswith(("http://", "https://")):
        return f"{column} holds addresses, which are not fetched: download them, and put their paths in `{kind}`."
    return f"Pass --{kind}_column {column}, with --image_folder if the files are not beside the data."


def _mention(example: Example, source: Source) -> str | None:
    """Return the words with which a question speaks of a picture, unless it or its passage holds that as text."""
    words = _SPEAKS.search(example.question)
    has_passage = any(column.lower() in source.columns.passages for column in example.column_use.shown)
    if not words or _DRAWN.search(example.question) or (has_passage and "table" in words[0].lower()):
        return None
    return words[0]


def _unread_cells(examples: Sequence[Example]) -> dict[str, list[Any]]:
    """Return the filled cells of each column that is neither shown nor graded against. Of a list, its first item."""
    cells = defaultdict(list)
    for example in examples:
        use = example.column_use
        for column in (column for column in use.columns if column not in use.shown + use.graded):
            cell = example.columns[column]
            if isinstance(cell, list) and cell and isinstance(cell[0], str | int):
                cell = cell[0]
            if cell not in (None, "", []) and not isinstance(cell, bool | float):
                cells[column].append(cell)
    return cells


def _named_kind(column: str, values: Sequence[Any]) -> str | None:
    """Return "image" or "video" for a column that is named for those and holds ids, or whose chats hold them."""
    if part := _MEDIA_PART.search(str(values[0])):
        return part[1]
    name = _MEDIA_COLUMN.fullmatch(column.strip())
    if not name or any(len(str(value).split()) > 1 for value in values):
        return None
    if {str(value).lower() for value in values} <= {"yes", "no", "true", "false", "none", "nan", "n/a", "[]"}:
        return None
    return "video" if re.fullmatch(_VIDEO, name[1], re.I) else "image"


def _kind_on_disk(values: Sequence[Any], folder: Path) -> str | None:
    """Return "image" or "video" if the cells are the names of such files, without their suffix."""
    tried = values[:_FILES_TRIED]
    if not all(isinstance(value, str | int) for value in tried):
        return None
    for kind, suffixes in SUFFIXES_OF.items():
        if all(any(is_file(folder / f"{value}{suffix}") for suffix in suffixes) for value in tried):
            return kind
    return None
