"""Recognising a source that has lost its images or videos, on which a vision model would be trained blind."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from open_r1.data.columns import SUFFIXES_OF
from open_r1.data.example import Example
from open_r1.data.images import is_file
from open_r1.data.sources import Source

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
