"""Bounding boxes, as `[x1, y1, x2, y2]`, and points, as `[x, y]`."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from open_r1.grading.finding import answer_blocks, outside_thinking
from open_r1.grading.solutions import as_text

Size = tuple[int, int]  # width and height

GRID = (1000, 1000)
_ON_GRID: tuple[str, ...] = ("qwen2_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "glm4v", "internvl")
_ON_GRID += ("gemma3", "gemma4", "gemma4_unified")
# By model type, where it has a habit: whether it writes on that grid, or in the pixels that it sees.
WRITES_ON_GRID = dict.fromkeys(_ON_GRID, True) | {"qwen2_5_vl": False}
_MAX_BOXES = 1000  # in an answer
_BOX_START, _BOX_END = "<|begin_of_box|>", "<|end_of_box|>"

_COORDINATE = r"\s{0,20}(-?\d{1,9}(?:\.\d{1,20})?)\s{0,20}"
# A list, as in JSON; or two corners, as Qwen2-VL writes them.
_BOX = re.compile(rf"[\[(]{_COORDINATE},{_COORDINATE}(?:,|[\])], ?[\[(]){_COORDINATE},{_COORDINATE}[\])]")
_POINT = re.compile(rf"[\[(]{_COORDINATE},{_COORDINATE}[\])]")
_NO_BOX = re.compile(r"\W*(?:json\s*)?(?:\[\s*\]|none|no objects?)\W*", re.I)
_LABEL = re.compile(r"""["']label["']\s*:\s*["']([^"']*)""")


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @property
    def area(self) -> float:
        return max(self.right - self.left, 0) * max(self.bottom - self.top, 0)

    @property
    def is_relative(self) -> bool:
        """Whether it is in shares of the image's sides, from 0 to 1."""
        return max(self) <= 1

    def transposed(self) -> "Box":
        """The box whose numbers were written with y before x."""
        return Box(self.top, self.left, self.bottom, self.right)

    def scaled(self, across: float, down: float) -> "Box":
        return Box(self.left * across, self.top * down, self.right * across, self.bottom * down)


class Frames(NamedTuple):
    """The sizes that coordinates refer to."""

    solution: Size
    answer: Size

    def in_pixels(self, box: Box, written_in: Size) -> Box:
        width, height = (1, 1) if box.is_relative else written_in
        return box.scaled(self.solution[0] / width, self.solution[1] / height)


Labelled = dict[Box, str | None]


def box_score(completion: str, solution: object, frames: Frames | None, is_y_first: bool = False) -> float | None:
    """The summed IoU of the best one-to-one matching, over the larger number of boxes. No box for none scores 1."""
    targets, answers = solution_boxes(solution), answered_boxes(completion)
    if targets is None:
        return None
    if not (targets and answers):
        return float(answers == targets)
    labels_matter = len(set(targets.values())) > 1

    def overlap(answer: Box, target: Box) -> float:
        if labels_matter and answers[answer] != targets[target]:
            return 0.0
        if is_y_first:
            answer = answer.transposed()
        if frames is not None:
            answer, target = frames.in_pixels(answer, frames.answer), frames.in_pixels(target, frames.solution)
        return intersection_over_union(answer, target)

    overlaps = [[overlap(answer, target) for target in targets] for answer in answers]
    return _best_matching(overlaps) / max(len(answers), len(targets))


def point_score(completion: str, solution: object, frames: Frames | None, is_y_first: bool = False) -> float | None:
    """Whether the answer is one point, and lies in a box of the solution or on its edge."""
    if (targets := solution_boxes(solution)) is None:
        return None
    text = _answer_text(completion)
    if not targets:
        return float(bool(_NO_BOX.fullmatch(text[:100])))
    points = [(float(x), float(y)) for x, y in _POINT.findall(text)]
    if len(set(points := points if _is_marked(completion) else points[-1:])) != 1:
        return 0.0
    point, boxes = Box(*points[0], *points[0]), list(targets)
    if is_y_first:
        point = point.transposed()
    if frames is not None:
        point, boxes = frames.in_pixels(point, frames.answer), [frames.in_pixels(box, frames.solution) for box in boxes]
    return float(any(box.left <= point.left <= box.right and box.top <= point.top <= box.bottom for box in boxes))


def answered_boxes(completion: str) -> Labelled | None:
    """The boxes in the `<answer>` block or, with no block, the last list of them outside `<think>`.

    Empty if it says that there are none. None if it gives no answer, or boxes with "or" between them.
    """
    text = _answer_text(completion)
    if not _is_marked(completion):
        # Words that stand outside a JSON object end a list.
        lists = re.split(r"(?<=[\])}])[^\[({\"']{0,200}?\b[a-zA-Z]{4}", text)
        text = next((part for part in reversed(lists) if _BOX.search(part)), text)
    if len(text) < 100 and _NO_BOX.fullmatch(text):
        return {}
    boxes = _labelled_boxes(text)
    is_hedged = len(boxes) > 1 and re.search(r"[\])}],? or\b", text)
    return boxes if 0 < len(boxes) <= _MAX_BOXES and not is_hedged else None


def solution_boxes(solution: object) -> Labelled | None:
    """The boxes that a solution holds, as lists or as text. None unless each has an area."""
    text = as_text(solution)
    boxes = answered_boxes(text if answer_blocks(text) else f"<answer>{text}</answer>")
    return None if solution is None or boxes is None or not all(box.area > 0 for box in boxes) else boxes


def written_boxes(solution: object) -> list[Box]:
    """Return each run of four numbers in a solution, whether or not they are the corners of a box."""
    return list(_labelled_boxes(as_text(solution)))


def xywh_as_corners(solution: Any) -> Any:
    """Return the solution with corners in the place of each `[x, y, width, height]`."""

    def corners(box: re.Match[str]) -> str:
        x, y, width, height = map(float, box.groups())
        values = (round(value, 6) for value in (x, y, x + width, y + height))
        return str([int(value) if value.is_integer() else value for value in values])

    if isinstance(solution, list | tuple | dict):
        return json.loads(_BOX.sub(corners, as_text(solution)))
    return _BOX.sub(corners, solution) if isinstance(solution, str) else solution


def intersection_over_union(one: Box, other: Box) -> float:
    shared = Box(*map(max, one[:2], other[:2]), *map(min, one[2:], other[2:])).area
    return shared / (one.area + other.area - shared) if shared else 0.0


def _answer_text(completion: str) -> str:
    text = " or ".join(dict.fromkeys(answer_blocks(completion))) or outside_thinking(completion)
    return _between_box_tokens(text) or text


def _between_box_tokens(text: str) -> str:
    """Return the text from GLM-V's first box token to its last, without them."""
    marked = text.partition(_BOX_START)[2].rpartition(_BOX_END)[0]
    return marked.replace(_BOX_START, "").replace(_BOX_END, "")


def _is_marked(completion: str) -> bool:
    return bool(answer_blocks(completion) or _between_box_tokens(outside_thinking(completion)))


def _labelled_boxes(text: str) -> Labelled:
    boxes: Labelled = {}
    for part in re.split("[{}]", text):
        label = _LABEL.search(part)
        boxes |= {Box(*map(float, corners)): label and label[1].strip().casefold() for corners in _BOX.findall(part)}
    return boxes


def _best_matching(overlaps: Sequence[Sequence[float]]) -> float:
    if len(overlaps) == 1 or len(overlaps[0]) == 1:
        return max(map(max, overlaps))
    from scipy.optimize import linear_sum_assignment  # it takes half a second to load

    return sum(overlaps[i][j] for i, j in zip(*linear_sum_assignment(overlaps, True), strict=True))
