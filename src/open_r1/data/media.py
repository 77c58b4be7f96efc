"""Which images and videos a row has, where its text puts them, and the stretch of a video that it asks about."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from open_r1.data.chats import Chat, Template, texts, with_texts
from open_r1.data.columns import IMAGE_SUFFIXES, Cells, ColumnNames, unpacked
from open_r1.data.conventions import Conventions
from open_r1.data.images import ImageSource, image_sources
from open_r1.data.layouts import Role, names_of
from open_r1.data.videos import VideoSegment, VideoSource, seconds_in, video_sources, whole_video
from open_r1.grading.solutions import as_text
from open_r1.utils.errors import UsageError

_NUMBERED_MARK = re.compile(r"<image[_ ]?(\d{1,2})>", re.I)
_IMG_TAG = re.compile(r"<img>\s*([^<>]+?)\s*</img>")
_PLACEHOLDER = re.compile("<ref-object>|<bbox>")
_TIME = re.compile(r"\d{1,6}(?::\d\d){0,2}(?:\.\d+)?")
_ASKS_FOR_TIMES = re.compile(r"time ?stamps?|start(?:ing)? and end|time (?:span|range|period|interval)", re.I)
_ROUNDING = 0.51  # seconds by which a solution may differ from the columns


class RowMedia(NamedTuple):
    images: tuple[ImageSource, ...]
    numbers: Sequence[int]  # by which marks name the images
    videos: tuple[VideoSource, ...]
    counts: dict[str, int]
    columns: set[str]  # that hold them, or could
    read: list[str]  # the columns that do


def find_media(
    cells: Cells, conventions: Conventions, inline: Mapping[str, list[Any]], tagged_images: list[str]
) -> RowMedia:
    """Find a row's images and videos: in its chat's parts, in `<img>` marks, or else in its columns."""
    names, folder = conventions.source.columns, conventions.source.image_folder
    image_cells, video_cells = _media_cells(cells, names)
    if tagged_images and inline.get("image"):
        raise UsageError("it has images both in <img> marks and in parts. Use one of the two")
    # Some datasets list a chat's own images in a column as well.
    held = inline.get("image") or tagged_images
    in_columns = [unpacked(conventions.image_named(cell, cells)) for cell in image_cells.values()]
    images = image_sources(held or in_columns, folder)
    videos = video_sources(inline.get("video") or unpacked(next(iter(video_cells.values()), None)), folder)
    if names.version == 1:
        videos = tuple(map(whole_video, videos))
    counts = {"image": len(images)}
    if "video" in inline or videos or cells.has(names.videos):  # elsewhere, <video> is text
        counts["video"] = len(videos)
    if not images and not videos:
        cells.refuse_unrecognised_media(names)
    numbered = {column: number for number, column in numbered_columns(cells, names)}
    if not held and len(image_cells) == len(images) and image_cells.keys() <= numbered.keys():
        numbers = [numbered[column] for column in image_cells]
    else:  # 0 stands for an only image, which needs no number
        numbers = [0] if len(images) == 1 else list(range(1, len(images) + 1))
    columns = {name.strip().lower() for name in (*image_cells, *video_cells, *names.images, *names.videos)}
    return RowMedia(images, numbers, videos, counts, columns, [*image_cells, *video_cells])


def with_images_placed(
    chat: Chat, option_text: str, found: RowMedia, template: Template
) -> tuple[Chat, str, tuple[ImageSource, ...]]:
    """The chat and the options with `<image>` at each numbered mark, and the images in that order."""
    asking = [turn for turn in chat if turn["role"] != "system"]
    at = 0 if re.search(r"\{options\}.*\{[qQ]uestion\}", template.text, re.S) else len(texts(asking))
    pieces = texts(asking)
    pieces.insert(at, option_text)
    pieces, order = _at_numbered_marks(pieces, found.numbers, is_one_picture=found.numbers == [0])
    option_text, marked = pieces.pop(at), iter(with_texts(asking, pieces))
    chat = [turn if turn["role"] == "system" else next(marked) for turn in chat]
    return chat, option_text, tuple(found.images[index] for index in order)


def _media_cells(cells: Cells, names: ColumnNames) -> tuple[dict[str, Any], dict[str, Any]]:
    """By column, the cells that hold the row's images, in order, and the one that holds its videos."""
    images, videos = (dict(list(cells.filled(among).items())[:1]) for among in (names.images, names.videos))
    if not names.image_column:
        numbered = cells.filled([column for _, column in sorted(numbered_columns(cells, names))])
        values = list(numbered.values())
        is_repeat = values and any(unpacked(cell) in (values, values[0]) for cell in images.values())
        images = numbered if is_repeat else images | numbered
    if images or videos or names.image_column or names.video_column:
        return images, videos
    for path_column, kind_column in (pair.split(",") for pair in names_of(Role.IMAGE_OR_VIDEO, version=names.version)):
        path, kind = cells.filled([path_column]), str(cells.get(kind_column)).lower()
        if path and kind in ("image", "video"):
            return (path, {}) if kind == "image" else ({}, path)
    return {}, {}


def numbered_columns(cells: Cells, names: ColumnNames) -> list[tuple[int, str]]:
    """The numbered image columns, such as `image_2`, with their numbers."""
    return [(int(number), column) for number, column in cells.series(Role.IMAGE, "{n}", names)]


def without_img_tags(texts: Sequence[str]) -> tuple[list[str], list[str]]:
    """The texts with `<image>` for each `<img>path</img>`, and those paths."""
    paths: list[str] = []

    def marked(tag: re.Match[str]) -> str:
        if not tag[1].lower().endswith(IMAGE_SUFFIXES) and not re.match(r"data:|https?:|\S*[/\\]|\S{100}", tag[1]):
            return tag[0]
        paths.append(tag[1])
        return "<image>"

    return [_IMG_TAG.sub(marked, text) for text in texts], paths


def _at_numbered_marks(
    texts: Sequence[str], numbers: Sequence[int], is_one_picture: bool
) -> tuple[list[str], list[int]]:
    """Turn marks such as `<image 2>` into `<image>`. Also gives the images' indexes in `numbers`, in their new order.

    A later mention of an image becomes the words "image 2", and an image that no mark names leads the text. With
    `is_one_picture`, the row's only image is all of its figures, as in MATH-Vision.
    """
    named = [int(number) for text in texts for number in _NUMBERED_MARK.findall(text)]
    if not (named and numbers):
        return list(texts), list(range(len(numbers)))
    if any("<image>" in text for text in texts):  # those place the images, and these only refer to them
        return [_NUMBERED_MARK.sub(r"image \1", text) for text in texts], list(range(len(numbers)))
    numbers = named[:1] if is_one_picture else range(len(numbers)) if 0 in named and 0 not in numbers else numbers
    if not is_one_picture and (lacking := set(named) - set(numbers)):
        raise UsageError(f"its question names image {min(lacking)}, which the row does not hold")
    order = [index for index, number in enumerate(numbers) if number not in named]
    leading = "<image>" * len(order)

    def placed(mark: re.Match[str]) -> str:
        if int(mark[1]) not in numbers:
            return ""
        if (index := numbers.index(int(mark[1]))) in order:
            return f"image {order.index(index) + 1}"
        order.append(index)
        return "<image>"

    first, *others = (_NUMBERED_MARK.sub(placed, text) for text in texts)
    return [leading + first, *others], order


def with_objects(texts: Sequence[str], objects: Any) -> list[str]:
    """Fill ms-swift's `<ref-object>` and `<bbox>` from the lists in the row's `objects`, in order."""
    # With a closing tag, <bbox> is the form that an answer is asked for in.
    if not isinstance(objects := unpacked(objects), dict) or any("</bbox>" in text for text in texts):
        return list(texts)
    values = {"<ref-object>": iter(objects.get("ref") or ()), "<bbox>": iter(objects.get("bbox") or ())}

    def filled(mark: re.Match[str]) -> str:
        if (value := next(values[mark[0]], None)) is None:
            raise UsageError(f"it has more {mark[0]} marks than its objects fill")
        return str(value)

    return [_PLACEHOLDER.sub(filled, text) for text in texts]


def cut_to_segment(
    videos: tuple[VideoSource, ...], cells: Cells, names: ColumnNames, question: str, solution: Any
) -> tuple[tuple[VideoSource, ...], list[str]]:
    """Return the row's video cut to its segment, and the columns that gave the times.

    Unless a flag names the columns, a list of frames stays whole, as does a video whose times are the answer.
    """
    pairs = (pair for pair in names.segments if all(cells.has([name]) for name in pair) and cells.filled(pair))
    if not videos or (pair := next(pairs, None)) is None:
        return videos, []
    video, *others = videos
    if isinstance(video, tuple | VideoSegment) and not names.segment_columns:
        return videos, []
    if others or isinstance(video, tuple | VideoSegment):
        raise UsageError(f"its {' and '.join(pair)} can cut only one whole video file. Pass --segment_columns none")
    filled = cells.filled(pair)
    start = seconds_in(filled.get(pair[0], 0), pair[0])
    end = seconds_in(filled[pair[1]], pair[1]) if pair[1] in filled else math.inf
    if not names.segment_columns and _are_the_answer(start, end, question, solution):
        return videos, []
    return (VideoSegment(video, start, end),), list(filled)


def _are_the_answer(start: float, end: float, question: str, solution: Any) -> bool:
    """Whether the task is to find these times, as in temporal grounding."""
    if solution is None:
        return bool(_ASKS_FOR_TIMES.search(question))
    times = [seconds_in(time, "solution") for time in _TIME.findall(as_text(solution))]
    neighbours = itertools.pairwise(times)
    return any(abs(first - start) < _ROUNDING and abs(second - end) < _ROUNDING for first, second in neighbours)
