"""Finding the training rows that are also held out: the same question, on pictures that show the same."""

import functools
import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import xxhash
from PIL import Image, ImageChops, ImageFilter
from tqdm import tqdm

from open_r1.data.example import Example, Place
from open_r1.data.images import load_image
from open_r1.data.recorded import recorded_columns
from open_r1.data.videos import VideoSettings
from open_r1.dataset.checking import CheckedRows
from open_r1.utils.errors import UsageError
from open_r1.utils.processes import ONE_PROCESS, Processes

logger = logging.getLogger(__name__)

_THUMBNAIL, _SKETCH = (12, 12), (128, 128)  # the first rules pictures out, and the second ranks those that are left
_LOOKS_ALIKE = 16  # of 255: the most by which any pixel of two thumbnails differs
_NEAREST_TRIED = 3
_LARGEST_SIDE = 2048  # at which two pictures are compared
# Likewise. Resizing and JPEG down to quality 30 stay below these, and another digit of 11 pixels does not.
_SAME_BRIGHTNESS, _SAME_COLOUR = 30, 60
_FRAMES = VideoSettings(max_frames=4, max_video_seconds=float("inf"))
_ROWS_NAMED = 5


class Overlap(NamedTuple):
    trained: Place
    held_out: Place

    def __str__(self) -> str:
        return f"{self.trained} is {self.held_out}"


def find_overlap(
    training: CheckedRows, held_out: CheckedRows, processes: Processes = ONE_PROCESS, by_columns: bool = False
) -> list[Overlap]:
    """List the training rows that are held out too. `by_columns` tells rows without pictures apart by their columns."""
    by_question: dict[int, _SameQuestion] = defaultdict(lambda: _SameQuestion(held_out, []))
    for row in held_out.usable:
        by_question[_question_key(held_out.examples[row], by_columns)].rows.append(row)
    mine = []
    rows = processes.share(training.usable)
    for row in tqdm(rows, desc="Checking the split", unit="row", delay=3, leave=False, disable=processes.rank > 0):
        with suppress(UsageError):  # its pixels are damaged, which training reports when it comes to the row
            example = training.examples[row]
            if (same := by_question.get(_question_key(example, by_columns))) and (twin := same.twin_of(example)):
                mine.append(Overlap(example.place, twin))
    return sorted((found for share in processes.gather(mine) for found in share), key=lambda found: found.trained.row)


def overlap_in_words(overlap: Sequence[Overlap], held_out: CheckedRows) -> str:
    count = len({found.held_out.row for found in overlap})
    return (
        f"{len(overlap):,} training rows are also among those to validate on, "
        f"where they are {count:,} of {len(held_out.usable):,}."
    )


def refusal_of(overlap: Sequence[Overlap], held_out: CheckedRows) -> str:
    return (
        f"{overlap_in_words(overlap, held_out)} Train without them with --held_out_overlap skip, or on them all the "
        "same with --held_out_overlap keep."
    )


def kept_apart(
    training: CheckedRows, held_out: CheckedRows, policy: str, processes: Processes, by_columns: bool
) -> CheckedRows:
    """Return the training rows under --held_out_overlap: refuse, skip or keep those that are held out."""
    if not (overlap := find_overlap(training, held_out, processes, by_columns)):
        return training
    listed = "The first are:" + "".join(f"\n  {found}" for found in overlap[:_ROWS_NAMED])
    if policy == "refuse":
        raise UsageError(f"{refusal_of(overlap, held_out)} {listed}")
    if policy == "keep":
        logger.warning(f"{overlap_in_words(overlap, held_out)} Validation will flatter the model. {listed}")
        return training
    skipped = {found.trained.row for found in overlap}
    if len(skipped) == len(training.usable):
        raise UsageError(f"Every training row is also in {held_out.examples.name}. Validate on other rows.")
    logger.warning(f"{overlap_in_words(overlap, held_out)} Training skips them. {listed}")
    return replace(training, usable=[row for row in training.usable if row not in skipped])


def _question_key(example: Example, by_columns: bool) -> int:
    """Hash what a row asks, whatever its case and spacing, with the number of its pictures."""
    texts = [example.question, *example.fields.values()]
    if not (example.images or example.videos) and (by_columns or not example.question):
        texts.append(str(sorted(recorded_columns(example).items())))  # a level, which its seed may be all of
    words = "".join("".join(texts).casefold().split())
    return xxhash.xxh3_64_intdigest(ascii([words, len(example.images), len(example.videos)]).encode())


@dataclass
class _SameQuestion:
    """Held-out rows with one question. A dataset may have only one, so thumbnails narrow them down."""

    held_out: CheckedRows
    rows: list[int]

    @functools.cached_property
    def _previews(self) -> tuple[np.ndarray, ...]:
        """The thumbnails and the sketches, each as (rows, pixels)."""
        previews = (_previews(_pictures(self.held_out.examples[row])) for row in self.rows)
        return tuple(map(np.stack, zip(*previews, strict=True)))

    def twin_of(self, example: Example) -> Place | None:
        if not (pictures := _pictures(example)):
            return self.held_out.examples[self.rows[0]].place
        (thumbnail, sketch), (thumbnails, sketches) = _previews(pictures), self._previews
        alike = np.flatnonzero(_distances(thumbnails, thumbnail) <= _LOOKS_ALIKE)
        for index in alike[np.argsort(_distances(sketches[alike], sketch), kind="stable")[:_NEAREST_TRIED]]:
            other = self.held_out.examples[self.rows[index]]
            if all(map(show_the_same, pictures, _pictures(other))):
                return other.place
        return None


def _distances(previews: np.ndarray, one: np.ndarray) -> np.ndarray:
    """Return the largest difference of a pixel in each preview. Unsigned numbers need the larger one first."""
    return (np.maximum(previews, one) - np.minimum(previews, one)).max(axis=1)


def _pictures(example: Example) -> list[Image.Image]:
    """Return the row's images, and four frames of each video."""
    clips = (_FRAMES.load(video).frames for video in example.videos)
    frames = (clip[min(index, len(clip) - 1)] for clip in clips for index in range(_FRAMES.max_frames))
    return [*map(load_image, example.images), *frames]


def _previews(pictures: Sequence[Image.Image]) -> tuple[np.ndarray, np.ndarray]:
    sketches = [picture.resize(_SKETCH, Image.Resampling.BILINEAR) for picture in pictures]
    thumbnails = [np.asarray(sketch.resize(_THUMBNAIL, Image.Resampling.BILINEAR)).ravel() for sketch in sketches]
    return np.concatenate(thumbnails), np.concatenate([np.asarray(sketch.convert("L")).ravel() for sketch in sketches])


def show_the_same(one: Image.Image, other: Image.Image) -> bool:
    """Whether two pictures differ nowhere, at the smaller's size, by more than resizing or saving again would."""
    width, height = (min(*sides, _LARGEST_SIDE) for sides in zip(one.size, other.size, strict=True))
    size, blur = (width, height), ImageFilter.GaussianBlur(1)
    first, second = (picture.resize(size, Image.Resampling.BILINEAR).filter(blur) for picture in (one, other))
    brightness = ImageChops.difference(first.convert("L"), second.convert("L"))
    colour = ImageChops.difference(first.reduce(4), second.reduce(4))  # JPEG keeps it at half the resolution
    return np.asarray(brightness).max() <= _SAME_BRIGHTNESS and np.asarray(colour).max() <= _SAME_COLOUR
