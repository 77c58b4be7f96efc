"""The stretch of a video that a row asks about."""

import itertools
import math
import re
from typing import Any

from open_r1.data.columns import Cells, ColumnNames
from open_r1.data.videos import Segment, VideoSource, seconds_in
from open_r1.grading.solutions import as_text
from open_r1.utils.errors import UsageError

_TIME = re.compile(r"\d{1,6}(?::\d\d){0,2}(?:\.\d+)?")
_ASKS_FOR_TIMES = re.compile(r"time ?stamps?|start(?:ing)? and end|time (?:span|range|period|interval)", re.I)
_ROUNDING = 0.51  # seconds by which a solution may differ from the columns


def cut(
    videos: tuple[VideoSource, ...], cells: Cells, names: ColumnNames, question: str, solution: Any
) -> tuple[tuple[VideoSource, ...], list[str]]:
    """Return the row's video cut to its segment, and the columns that gave the times.

    Unless a flag names the columns, a list of frames stays whole, as does a video whose times are the answer.
    """
    pairs = (pair for pair in names.segments if all(cells.has([name]) for name in pair) and cells.filled(pair))
    if not videos or (pair := next(pairs, None)) is None:
        return videos, []
    video, *others = videos
    if isinstance(video, tuple | Segment) and not names.segment_columns:
        return videos, []
    if others or isinstance(video, tuple | Segment):
        raise UsageError(f"its {' and '.join(pair)} can cut only one whole video file. Pass --segment_columns none")
    filled = cells.filled(pair)
    start = seconds_in(filled.get(pair[0], 0), pair[0])
    end = seconds_in(filled[pair[1]], pair[1]) if pair[1] in filled else math.inf
    if not names.segment_columns and _are_the_answer(start, end, question, solution):
        return videos, []
    return (Segment(video, start, end),), list(filled)


def _are_the_answer(start: float, end: float, question: str, solution: Any) -> bool:
    """Whether the task is to find these times, as in temporal grounding."""
    if solution is None:
        return bool(_ASKS_FOR_TIMES.search(question))
    times = [seconds_in(time, "solution") for time in _TIME.findall(as_text(solution))]
    neighbours = itertools.pairwise(times)
    return any(abs(first - start) < _ROUNDING and abs(second - end) < _ROUNDING for first, second in neighbours)
