"""Which images and videos a row has, and where its text puts them."""

import re
from collections.abc import Sequence
from typing import Any

from open_r1.data.columns import IMAGE_SUFFIXES, Cells, ColumnNames, unpacked
from open_r1.data.layouts import Role, names_of
from open_r1.utils.errors import UsageError

_NUMBERED_MARK = re.compile(r"<image[_ ]?(\d{1,2})>", re.I)
_IMG_TAG = re.compile(r"<img>\s*([^<>]+?)\s*</img>")
_PLACEHOLDER = re.compile("<ref-object>|<bbox>")


def media_cells(cells: Cells, names: ColumnNames) -> tuple[dict[str, Any], dict[str, Any]]:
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


def at_numbered_marks(
    texts: Sequence[str], numbers: Sequence[int], is_one_picture: bool
) -> tuple[list[str], list[int]]:
    """Turn marks such as `<image 2>` into `<image>`. Also gives the images' places in `numbers`, in their new order.

    A later mention of an image becomes the words "image 2", and an image that no mark names leads the text. With
    `is_one_picture`, the row's only image is all of its figures, as in MATH-Vision.
    """
    named = [int(number) for text in texts for number in _NUMBERED_MARK.findall(text)]
    if not (named and numbers):
        return list(texts), list(range(len(numbers)))
    if any("<image>" in text for text in texts):  # those place the images, and these only refer to them
        return [_NUMBERED_MARK.sub(r"image \1", text) for text in texts], list(range(len(numbers)))
    numbers = named[:1] if is_one_picture else range(len(numbers)) if 0 in named and 0 not in numbers else numbers
    for number in sorted(set(named) - set(numbers)) if not is_one_picture else ():
        raise UsageError(f"its question names image {number}, which the row does not hold")
    order = [place for place, number in enumerate(numbers) if number not in named]
    leading = "<image>" * len(order)

    def placed(mark: re.Match[str]) -> str:
        if int(mark[1]) not in numbers:
            return ""
        if (place := numbers.index(int(mark[1]))) in order:
            return f"image {order.index(place) + 1}"
        order.append(place)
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
