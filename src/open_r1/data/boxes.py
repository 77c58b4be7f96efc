"""Recognising a source whose boxes are `[x, y, width, height]`, though many of them would pass for corners."""

from collections.abc import Sequence
from contextlib import suppress

from open_r1.data.example import Example
from open_r1.data.images import image_size
from open_r1.grading.grounding import Box, written_boxes
from open_r1.utils.errors import UsageError

_INSIDE_OUT_SHARE = 0.5  # of the boxes, at which they are no corners whatever the images' sizes
_FITTING_SHARE = 0.95
_OVERHANG = 1.02  # of an image's sides, for boxes that were drawn a little beyond its edge


def is_inside_out(box: Box) -> bool:
    """Whether the numbers can be a place and a size, and cannot be corners."""
    return box.right > 0 and box.bottom > 0 and (box.right < box.left or box.bottom < box.top)


def boxes_with_sizes(odd: Example, examples: Sequence[Example]) -> str | None:
    """Say why a source's boxes are a place and a size, if they are. `odd` is a row with a box that is inside out.

    Corners, when read as a size, run over the edge of their image unless the box is centred in its top left quarter.
    """
    boxes, fits = [], []
    for example in examples:
        boxes += (written := written_boxes(example.solution))
        with suppress(UsageError):  # screening reports it with its row
            for image in example.images[:1]:
                size = image_size(image)
                fits += [_fits(box, size) for box in written]
    are_inside_out = sum(map(is_inside_out, boxes)) > max(_INSIDE_OUT_SHARE * len(boxes), 1)
    if not (are_inside_out or (len(fits) > 1 and sum(fits) >= _FITTING_SHARE * len(fits))):
        return None
    box = next(filter(is_inside_out, written_boxes(odd.solution)))
    return (
        f"The boxes of {odd.place.source} are [x, y, width, height], it seems, and rewards take corners: row "
        f"{odd.place.source_row} has [{', '.join(f'{value:g}' for value in box)}], which cannot be corners. "
        "Pass --box_format xywh. If they are corners, --box_format xyxy skips such rows as bad."
    )


def _fits(box: Box, size: tuple[int, int]) -> bool:
    width, height = (1, 1) if box.is_relative else size
    return box.left + box.right <= _OVERHANG * width and box.top + box.bottom <= _OVERHANG * height
