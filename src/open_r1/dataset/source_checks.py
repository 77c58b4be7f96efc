"""What only a whole source shows: that it lacks its images, or that its boxes are `[x, y, width, height]`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from open_r1.data.accounting import ColumnUse
from open_r1.data.example import Example
from open_r1.data.examples import Examples
from open_r1.data.images import image_size
from open_r1.data.missing_media import missing_media
from open_r1.data.tasks import Task
from open_r1.dataset.rehearsal import OVERHANG
from open_r1.grading.grounding import Box, written_boxes
from open_r1.rewards.lookup import BOX_REWARDS, POINT_REWARDS
from open_r1.utils.errors import UsageError

_ROWS_SAMPLED = 200  # of a source, to tell what it is as a whole
_INSIDE_OUT_SHARE = 0.5  # of the boxes, at which they are no corners whatever the images' sizes
_FITTING_SHARE = 0.95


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
