"""Bounding boxes, as `[x1, y1, x2, y2]`."""

import re
from typing import NamedTuple

from open_r1.rewards.blocks import answer_blocks, outside_thinking
from open_r1.rewards.solutions import as_text

_COORDINATE = r"\s{0,20}(-?\d{1,9}(?:\.\d{1,20})?)\s{0,20}"
# A list, as in JSON; or two corners, as Qwen2-VL writes them.
_BOX = re.compile(rf"[\[(]{_COORDINATE},{_COORDINATE}(?:,|[\])], ?[\[(]){_COORDINATE},{_COORDINATE}[\])]")


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @property
    def area(self) -> float:
        return max(self.right - self.left, 0) * max(self.bottom - self.top, 0)

    def scaled(self, across: float, down: float) -> "Box":
        return Box(self.left * across, self.top * down, self.right * across, self.bottom * down)


def answered_box(completion: str) -> Box | None:
    """The box in the `<answer>` block or, with no block, the last one outside `<think>`. Several are none."""
    if blocks := answer_blocks(completion):
        found = {box for block in blocks for box in _boxes(block)}
        return found.pop() if len(found) == 1 else None
    return next(reversed(_boxes(outside_thinking(completion))), None)


def solution_box(solution: object) -> Box | None:
    """The one box, with an area, that a solution holds as a list or as text."""
    text = as_text(solution)
    box = answered_box(text if answer_blocks(text) else f"<answer>{text}</answer>")
    return box if box is not None and box.area > 0 else None


def intersection_over_union(one: Box, other: Box) -> float:
    shared = Box(*map(max, one[:2], other[:2]), *map(min, one[2:], other[2:])).area
    return shared / (one.area + other.area - shared) if shared else 0.0


def _boxes(text: str) -> list[Box]:
    return [Box(*map(float, corners)) for corners in _BOX.findall(text)]
