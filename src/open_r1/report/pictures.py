"""Thumbnails of a row's images and videos, as data URIs. One that cannot be had is said to be missing."""

import base64
import functools
import io
import time
from pathlib import Path
from typing import Any

from PIL import Image

from open_r1.data.examples import Examples
from open_r1.data.images import load_image
from open_r1.data.turns import Turn
from open_r1.data.videos import VideoSettings, video_sources
from open_r1.report.reading import RunRecords
from open_r1.runs.reopening import reopen_data
from open_r1.utils.errors import UsageError
from open_r1.utils.files import Record

_SIDE = 320
_MAX_THUMBNAILS = 4  # images, or frames of a video
_SECONDS = 10  # for a whole page


class Pictures:
    def __init__(self, run: RunRecords, dataset_name: str | None, image_folder: str | None, share: float) -> None:
        self.missing: dict[int, str] = {}  # by row, why
        self.crops: list[str] = []
        self._crop_indexes: dict[Path, int] = {}
        self._run, self._moved = run, (dataset_name, image_folder)
        self._seconds_left = _SECONDS * share

    @property
    def has_time(self) -> bool:
        return self._seconds_left > 0

    def of(self, prompt: Record) -> list[str]:
        began, thumbnails = time.monotonic(), []
        try:
            images, videos = self._sources(prompt)
            for image in images[:_MAX_THUMBNAILS]:
                thumbnails.append(_thumbnail(load_image(image), _SIDE))
            for video in videos[:1]:
                clip = VideoSettings(max_frames=_MAX_THUMBNAILS, max_video_seconds=float("inf")).load(video)
                thumbnails += [_thumbnail(frame, _SIDE // 2) for frame in clip.frames]
        except UsageError as error:
            self.missing[prompt["row"]] = str(error).partition(". Relative paths")[0]
        self._seconds_left -= time.monotonic() - began
        return thumbnails

    def of_turn(self, turn: Turn, row: int) -> list[int]:
        """Return a turn's indexes in `crops`, which holds each image of the run's turns once."""
        began, indexes = time.monotonic(), []
        for file in turn.images[:_MAX_THUMBNAILS]:
            try:
                if file not in self._crop_indexes:
                    self.crops.append(_thumbnail(load_image(file), _SIDE // 2))
                    self._crop_indexes[file] = len(self.crops) - 1
                indexes.append(self._crop_indexes[file])
            except UsageError as error:
                self.missing.setdefault(row, str(error).partition(". Relative paths")[0])
        self._seconds_left -= time.monotonic() - began
        return indexes

    def _sources(self, prompt: Record) -> tuple[Any, Any]:
        images, videos = ([_file(entry) for entry in prompt.get(kind) or ()] for kind in ("images", "videos"))
        if not (images or videos) or not (None in images + videos or any(self._moved)):
            return images, videos
        # The records do not hold what the data embeds.
        if isinstance(examples := self._examples, UsageError):
            raise examples
        example = examples[prompt["row"]] if prompt["row"] <= examples.rows[-1] else None
        recorded = prompt["question"], str(prompt["solution"])
        if example is None or (example.question, str(example.solution)) != recorded:
            raise UsageError(f"{examples.name} has changed since the run")
        return example.images, example.videos

    @functools.cached_property
    def _examples(self) -> Examples | UsageError:
        began = time.monotonic()
        try:
            return reopen_data(self._run.settings, *self._moved)
        except UsageError as error:
            return error
        finally:
            self._seconds_left += time.monotonic() - began  # it is done once, and is no picture's cost


def _file(whereabouts: Any) -> Any:
    """Return a path, a tuple of frames' paths, or None."""
    if not isinstance(whereabouts, dict):
        return Path(str(whereabouts))
    if "frames" in whereabouts:
        frames = tuple(map(_file, whereabouts["frames"]))
        return None if None in frames else frames
    if "path" in whereabouts and "video_start" in whereabouts:
        return video_sources(whereabouts, Path())[0]
    return Path(whereabouts["path"]) if "path" in whereabouts else None


def _thumbnail(image: Image.Image, side: int) -> str:
    image.thumbnail((side, side))
    image.save(file := io.BytesIO(), "JPEG", quality=75)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
