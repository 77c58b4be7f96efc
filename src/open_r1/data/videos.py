"""Finding videos and choosing their frames. Training, evaluation and vLLM get their frames from here alone."""

import importlib.util
import io
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from types import ModuleType
from typing import Any

from PIL import Image

from open_r1.data.columns import IMAGE_SUFFIXES, SEGMENT_KEYS
from open_r1.data.images import ImageSource, image_size, image_sources, is_name, load_image, located
from open_r1.utils.errors import UsageError
from open_r1.utils.flags import flag

Size = tuple[int, int]  # width and height

_OR_WHOLE = "To show whole videos, pass --segment_columns none"
_CLOCK = re.compile(r"(?:(?:(\d{1,3}):)?(\d{1,4}):)?(\d{1,9}(?:[.,]\d+)?) ?s?")
_SAME_LENGTH = 0.5  # seconds


class NoVideoDecoder(UsageError):
    """PyAV is not installed. That is no fault of a row's, so the command stops and skips nothing."""


@dataclass(frozen=True, eq=False)
class Clip:
    """The frames that the model sees. Frame i is what the video shows at `i * seconds_apart`."""

    frames: list[Image.Image]
    seconds_apart: float

    @property
    def shape(self) -> "ClipShape":
        return ClipShape(self.frames[0].size, len(self.frames), self.seconds_apart)


@dataclass(frozen=True)
class ClipShape:
    size: Size
    frames: int
    seconds_apart: float

    def blank(self, size: Size) -> Clip:
        return Clip([Image.new("RGB", size)] * self.frames, self.seconds_apart)


@dataclass(frozen=True)
class VideoSegment:
    """A stretch of a video file, in seconds from its first frame."""

    file: Path | bytes
    start: float = 0.0
    end: float = math.inf

    def __post_init__(self) -> None:
        if self.end <= self.start:
            raise UsageError(f"its segment ends at {self.end:g} s, and starts at {self.start:g} s. {_OR_WHOLE}")

    def record(self) -> dict[str, float]:
        """Return the times under the keys that `video_sources` reads."""
        return {"video_start": self.start, **({"video_end": self.end} if self.end < math.inf else {})}


VideoSource = Path | bytes | VideoSegment | tuple[ImageSource, ...]  # a file, a part of one, or frames


@dataclass
class VideoFlags:
    video_fps: float = flag(2.0, "Frames taken from each second of a video. A list of frames is read at this rate.")
    max_frames: int = flag(32, "A video that would have more frames gets this many, evenly spread.")
    max_frame_pixels: int | None = flag(None, "The largest area of a frame. Default: 768 tokens', within --max_pixels.")
    max_video_seconds: float = flag(3600.0, "A longer video is a bad row.")
    min_frames: int = flag(2, "A video file that would have fewer frames gets this many. qwen-vl-utils takes 4.")
    min_frame_pixels: int | None = flag(None, "The smallest area of a frame. Default: an image's.")


class VideoSettings(VideoFlags):
    """The values of `VideoFlags`, checked."""

    @classmethod
    def of(cls, *holders: Any) -> "VideoSettings":
        """Build the settings, with each value from the first object that has one."""
        names = [option.name for option in fields(cls)]
        given = {
            name: value for holder in holders[::-1] for name in names if (value := getattr(holder, name)) is not None
        }
        settings = cls(**given)
        for name, value in given.items():
            if not 0 < value < math.inf:
                raise UsageError(f"--{name} is {value}, and must be above 0.")
        if settings.max_frames < 2:
            raise UsageError("--max_frames must be at least 2: the model reads frames in pairs.")
        if settings.min_frames > settings.max_frames:
            raise UsageError(f"--min_frames {settings.min_frames} is more than --max_frames {settings.max_frames}.")
        if (settings.min_frame_pixels or 0) > (settings.max_frame_pixels or math.inf):
            raise UsageError("--min_frame_pixels is more than --max_frame_pixels.")
        return settings

    def shape(self, source: VideoSource) -> ClipShape:
        """The clip's size and frame count, found without decoding more than a file's first frame."""
        if isinstance(source, tuple):
            shape = self._shape(image_size(source[0]), len(source) / self.video_fps, is_a_file=False)
            for frame in self._chosen(source, shape)[1:]:
                image_size(frame)
            return shape
        if isinstance(source, VideoSegment):
            return self._segment_shape(source)[0]
        return self._shape(*_video_files().measure(source, self.max_video_seconds))

    def load(self, source: VideoSource, seen_size: Callable[[Size], Size] = lambda size: size) -> Clip:
        """Decode the clip. Each frame is resized as it comes, since a whole clip at its own size can take gigabytes."""
        if isinstance(source, VideoSegment):
            (shape, start, last), source = self._segment_shape(source), source.file
        else:
            shape, start, last = self.shape(source), 0.0, math.inf
        if isinstance(source, tuple):
            frames: Any = map(load_image, self._chosen(source, shape))
        else:
            times = [min(start + index * shape.seconds_apart, last) for index in range(shape.frames)]
            frames = _video_files().frames_at(source, times)
        size = seen_size(shape.size)
        return Clip([frame.resize(size, Image.Resampling.BICUBIC) for frame in frames], shape.seconds_apart)

    def _segment_shape(self, segment: VideoSegment) -> tuple[ClipShape, float, float]:
        """Return the shape, and the first and the last time in the file at which a frame may be taken."""
        size, length = _video_files().measure(segment.file, math.inf)
        start, end = segment.start, min(segment.end, length)
        if segment.end > length + _SAME_LENGTH and abs(segment.end - start - length) < _SAME_LENGTH:
            start = 0.0  # the file is the segment already, and the times are those of a longer one
        if start >= end:
            raise UsageError(f"its segment starts at {start:g} s, and its video lasts {length:.1f} s. {_OR_WHOLE}")
        if (seconds := end - start) > self.max_video_seconds:
            raise UsageError(
                f"its segment lasts {seconds:,.0f} s, and --max_video_seconds is {self.max_video_seconds:g}"
            )
        return self._shape(size, seconds), start, max(end - 0.01, start)

    def _shape(self, size: Size, seconds: float, is_a_file: bool = True) -> ClipShape:
        pairs = max(math.ceil(seconds * self.video_fps / 2 - 1e-6), 1)
        least = math.ceil(self.min_frames / 2) if is_a_file else 1
        if (count := 2 * min(max(pairs, least), self.max_frames // 2)) == 2 * pairs:
            return ClipShape(size, count, 1 / self.video_fps)
        # Positions are multiples of this, rounded down. With 8 bits, no sampler's arithmetic rounds them differently.
        fraction, exponent = math.frexp(seconds / count)
        return ClipShape(size, count, math.ldexp(math.floor(fraction * 256), exponent - 8))

    def _chosen(self, frames: tuple[ImageSource, ...], shape: ClipShape) -> list[ImageSource]:
        indexes = (int(index * shape.seconds_apart * self.video_fps + 1e-6) for index in range(shape.frames))
        return [frames[min(index, len(frames) - 1)] for index in indexes]


def video_sources(cell: Any, folder: Path) -> tuple[VideoSource, ...]:
    """The videos that a cell names or holds. A list of images is one video, and any other list is several."""
    if isinstance(cell, list | tuple):
        if cell and all(map(_is_frame, cell)):
            return (image_sources(cell, folder),)
        return tuple(source for item in cell for source in video_sources(item, folder))
    if isinstance(cell, Mapping) and cell.keys() & {"bytes", "path", "video"}:
        videos = video_sources(cell.get("bytes") or cell.get("path") or cell.get("video"), folder)
        times = {key: seconds_in(cell[key], key) for key in SEGMENT_KEYS if cell.get(key) is not None}
        start, end = times.get("video_start", 0.0), times.get("video_end", math.inf)
        return tuple(
            VideoSegment(one, start, end) if times and isinstance(one, Path | bytes) else one for one in videos
        )
    if isinstance(cell, bytes):
        return (cell,)
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        return ()
    if is_name(cell):
        return (located(str(cell).strip(), folder, "video"),)
    raise UsageError(f"a video must be a path, bytes or a list of frames, not {cell!r:.60}")


def seconds_in(cell: Any, name: str) -> float:
    """Read a time: a number of seconds, or a clock's 1:05 or 00:01:05.5."""
    with suppress(TypeError, ValueError, OverflowError):  # it may be a clock's
        if 0 <= float(cell) < 1e9:
            return float(cell)
    if not (clock := _CLOCK.fullmatch(str(cell).strip())):
        raise UsageError(f"its {name} {cell!r:.60} is not a time, such as 65.5 or 1:05.5. {_OR_WHOLE}")
    return 3600 * int(clock[1] or 0) + 60 * int(clock[2] or 0) + float(clock[3].replace(",", "."))


def whole_video(source: VideoSource) -> VideoSource:
    return source.file if isinstance(source, VideoSegment) else source


def _is_frame(item: Any) -> bool:
    if isinstance(item, Mapping):
        return _is_frame(item.get("bytes") or item.get("path") or item.get("image"))
    if isinstance(item, bytes):
        try:
            return Image.open(io.BytesIO(item)).format not in ("GIF", "MPEG")
        except (OSError, Image.DecompressionBombError):  # whatever it is, decoding it will say what is wrong
            return False
    name = str(item).strip().lower() if isinstance(item, str | Path) else ""
    is_named_so = name.startswith("data:image") or (name.endswith(IMAGE_SUFFIXES) and not name.endswith(".gif"))
    return is_named_so or isinstance(item, Image.Image)


def _video_files() -> ModuleType:
    """Import the decoder, at the first video file: PyAV takes a while to load, and nothing else needs it."""
    if importlib.util.find_spec("av") is None:
        raise NoVideoDecoder("reading a video file needs PyAV. Install it with: pip install av")
    return importlib.import_module("open_r1.data.video_files")
