"""What a tool may know of the row that it is called for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from open_r1.grading.grounding import GRID, Box, Frames, Size

CORNERS = {"xy": "[x1, y1, x2, y2]", "yx": "[y1, x1, y2, x2]"}


@dataclass(frozen=True)
class ToolContext:
    """The row that a tool is called for. A tool asks for it with a parameter of this type, unseen by the model."""

    images: Sequence[Image.Image]  # the row's, at their full resolution
    columns: Mapping[str, Any]  # as reward functions get them
    seen_sizes: Sequence[Size] | None = None  # for a model that writes in the pixels that it sees, and not on a grid
    box_order: str = "xy"  # "yx" for a model that writes y first

    def in_pixels(self, box: Sequence[float], image: int = 0) -> Box:
        """Convert a box that the model wrote to the pixels of one of `images`, x first."""
        frames = Frames(self.images[image].size, GRID if self.seen_sizes is None else self.seen_sizes[image])
        return frames.in_pixels(Box(*box).transposed() if self.box_order == "yx" else Box(*box), frames.answer)
