"""Finding videos and choosing their frames. Training, evaluation and vLLM get their frames from here alone."""

import importlib.util
import io
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from types import ModuleType
from typing import Any

from PIL import Image

from open_r1.data.columns import IMAGE_SUFFIXES
from open_r1.data.images import ImageSource, image_size, image_sources, load_image, located
from open_r1.errors import UsageError
from open_r1.flags import Parser, flag

Size = tuple[int, int]  # width and height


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


VideoSource = Path | bytes | tuple[ImageSource, ...]  # a file, or its frames


@dataclass
class VideoOptions:
    """The video flags, which a training config inherits."""

    video_fps: float = flag(2.0, "Frames taken from each second of a video. A list of frames is read at this rate.")
    max_frames: int = flag(32, "A video that would have more frames gets this many, evenly spread.")
    max_frame_pixels: int | None = flag(None, "The largest area of a frame. Default: 768 tokens', within --max_pixels.")
    max_video_seconds: float = flag(3600.0, "A longer video is a bad row.")


class VideoSettings(VideoOptions):
    """The values of `VideoOptions`, checked."""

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
        return settings

    def shape(self, source: VideoSource) -> ClipShape:
        """The clip's size and frame count, found without decoding more than a file's first frame."""
        if isinstance(source, tuple):
            shape = self._shape(image_size(source[0]), len(source) / self.video_fps)
            for frame in self._chosen(source, shape)[1:]:
                image_size(frame)
            return shape
        return self._shape(*_video_files().measure(source, self.max_video_seconds))

    def load(self, source: VideoSource, seen_size: Callable[[Size], Size] = lambda size: size) -> Clip:
        """Decode the clip. Each frame is resized as it comes, since a whole clip at its own size can take gigabytes."""
        shape = self.shape(source)
        if isinstance(source, tuple):
            frames: Any = map(load_image, self._chosen(source, shape))
        else:
            frames = _video_files().frames_at(source, [place * shape.seconds_apart for place in range(shape.frames)])
        size = seen_size(shape.size)
        return Clip([frame.resize(size, Image.Resampling.BICUBIC) for frame in frames], shape.seconds_apart)

    def _shape(self, size: Size, seconds: float) -> ClipShape:
        pairs = max(math.ceil(seconds * self.video_fps / 2 - 1e-6), 1)
        if 2 * pairs <= self.max_frames:
            return ClipShape(size, 2 * pairs, 1 / self.video_fps)
        count = self.max_frames // 2 * 2
        # Positions are multiples of this, rounded down. With 8 bits, no engine's arithmetic rounds them differently.
        fraction, exponent = math.frexp(seconds / count)
        return ClipShape(size, count, math.ldexp(math.floor(fraction * 256), exponent - 8))

    def _chosen(self, frames: tuple[ImageSource, ...], shape: ClipShape) -> list[ImageSource]:
        places = (int(place * shape.seconds_apart * self.video_fps + 1e-6) for place in range(shape.frames))
        return [frames[min(place, len(frames) - 1)] for place in places]


def add_video_flags(parser: Parser, default: str = "") -> None:
    """Add the video flags, which stay None unless they are given."""
    for option in fields(VideoOptions):
        kind = float if isinstance(option.default, float) else int
        parser.add_argument(f"--{option.name}", type=kind, help=f"{option.metadata['help']} {default}")


def video_sources(cell: Any, folder: Path) -> tuple[VideoSource, ...]:
    """The videos that a cell names or holds. A list of images is one video, and any other list is several."""
    if isinstance(cell, list | tuple):
        if cell and all(map(_is_frame, cell)):
            return (image_sources(cell, folder),)
        return tuple(source for item in cell for source in video_sources(item, folder))
    if isinstance(cell, Mapping) and cell.keys() & {"bytes", "path", "video"}:
        return video_sources(cell.get("bytes") or cell.get("path") or cell.get("video"), folder)
    if isinstance(cell, bytes):
        return (cell,)
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        return ()
    if isinstance(cell, str | Path):
        return (located(str(cell).strip(), folder, "video"),)
    raise UsageError(f"a video must be a path, bytes or a list of frames, not {cell!r:.60}")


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
