"""Reading video files with PyAV: what a file says of itself, and the frames that it shows at given times."""

import io
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
from PIL import Image

from open_r1.data.images import MOST_PIXELS
from open_r1.utils.errors import UsageError

_SECONDS_WORTH_SEEKING = 2.0
_ROUNDING = 1e-3  # Matroska keeps times in milliseconds
_SLACK = 0.25  # seconds by which a whole file's last packet may fall short of its stated length
# Before 19, PyAV refuses a file whose tags are not UTF-8, unless it is told otherwise.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}


class _Flaw(Exception):
    """What is wrong with the open file, as the rest of a sentence about it."""


def measure(source: Path | bytes, most_seconds: float) -> tuple[tuple[int, int], float]:
    """The upright size and the length, from the header, the first frame and the packets after the last key frame."""
    with _opened(source) as (container, stream):
        stated = (container.duration or 0) / av.time_base
        _refuse_longer(stated, most_seconds)
        first = _first(_decoded(container, stream))
        width, height = round(first.width * (stream.sample_aspect_ratio or 1)), first.height
        size, start = (height, width) if first.rotation % 180 else (width, height), first.time
    # Where the sound outlasts the picture, the last seconds hold none of its packets.
    for tail in (_SECONDS_WORTH_SEEKING, math.inf):
        with _opened(source) as (container, stream):
            origin = (container.start_time or 0) / av.time_base
            if stated > tail:
                _seek(container, stream, origin + stated - tail)
            picture, last = _packet_times(container, stream, None if stated else start, most_seconds)
        # Decoding order and the last frame's own length can each put a whole file's end a few frames off.
        slack = _SLACK + 3 * max((later - earlier for earlier, later in itertools.pairwise(picture)), default=0)
        if picture and last - min(origin, 0) >= stated - slack:
            return size, picture[-1] - start
    raise UsageError(f"{_name(source)} is cut off: it ends before the {stated:.1f} s that its header states")


def _packet_times(container: Any, stream: Any, start: float | None, max_seconds: float) -> tuple[list[float], float]:
    """When each of the picture's remaining packets ends, in order; and when any stream's last does.

    `start` is given for a file that states no length, such as a browser's recording, to stop at the limit.
    """
    picture, last = [], -math.inf
    for packet in container.demux():
        if (stamp := packet.dts if packet.pts is None else packet.pts) is not None and not packet.is_corrupt:
            end = float((stamp + (packet.duration or 0)) * packet.time_base)
            last = max(last, end)
            if packet.stream.index == stream.index and not packet.is_discard:  # as those past a trimmed file's end are
                picture.append(end)
            _refuse_longer(0 if start is None else end - start, max_seconds)
    return sorted(picture), last


def frames_at(source: Path | bytes, times: Sequence[float]) -> Iterator[Image.Image]:
    """What is on the screen at each of these rising times. Long stretches between them are skipped, not decoded."""
    with _opened(source) as (container, stream):
        # FFmpeg would paint over damage. But after a seek, a sound file's frames can lack their references too.
        if max(times[0], times[1] - times[0]) <= _SECONDS_WORTH_SEEKING:
            stream.codec_context.options = {"err_detect": "explode"}
        upcoming = _decoded(container, stream)
        shown = _first(upcoming)
        start, rotation, following = shown.time, shown.rotation, next(upcoming, None)
        worth_seeking = _SECONDS_WORTH_SEEKING
        for time in (start + offset + _ROUNDING for offset in times):
            if following is not None and time - following.time > worth_seeking:
                reached, upcoming = following.time, _from_key_frame(container, stream, start, time)
                following = _first(upcoming)
                if following.time <= reached:  # key frames are far apart, and seeking only went back
                    worth_seeking = 2 * (time - following.time)
            while following is not None and following.time <= time:
                shown, following = following, next(upcoming, None)
            yield shown.to_image().rotate(rotation, expand=True)


def _from_key_frame(container: Any, stream: Any, start: float, time: float) -> Iterator[Any]:
    """Frames from one at or before `time`. In a container without an index, a seek can land after it."""
    for margin in (0, *(2**power for power in range(24))):
        _seek(container, stream, time - margin)
        frames = _decoded(container, stream, True)
        if (first := next(frames, None)) is not None and first.time <= time:
            return itertools.chain([first], frames)
        if time - margin < start - _SECONDS_WORTH_SEEKING:
            break
    raise _Flaw(f"is damaged: it has no frame at {time - start:.1f} s")


def _seek(container: Any, stream: Any, time: float) -> None:
    container.seek(max(int(time / stream.time_base), 0), stream=stream)


def _decoded(container: Any, stream: Any, after_seek: bool = False) -> Iterator[Any]:
    for frame in itertools.dropwhile(lambda candidate: after_seek and candidate.is_corrupt, container.decode(stream)):
        if frame.time is None:
            raise _Flaw("has no frame times. Put it into a container, such as MP4")
        if frame.is_corrupt:
            raise _Flaw(f"is damaged near {frame.time:.1f} s")
        yield frame


def _first(frames: Iterator[Any]) -> Any:
    if (frame := next(frames, None)) is None:
        raise _Flaw("has no frame that can be decoded")
    return frame


def _refuse_longer(seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise _Flaw(f"lasts {seconds:,.0f} s or more, and --max_video_seconds is {max_seconds:g}")


def _name(source: Path | bytes) -> str:
    return f"the video {source!s:.300}" if isinstance(source, Path) else "its embedded video"


@contextmanager
def _opened(source: Path | bytes) -> Iterator[tuple[Any, Any]]:
    name = _name(source)
    try:
        # With no protocol allowed, a playlist that poses as a video cannot make FFmpeg fetch anything.
        with (
            source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file,
            av.open(file, "r", container_options={"protocol_whitelist": "none"}, **_ANY_TAGS) as container,
        ):
            stream: Any = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise _Flaw("has no picture that can be decoded")
            if stream.width * stream.height > MOST_PIXELS:
                raise _Flaw(f"has frames of more than {MOST_PIXELS:,} pixels. Scale it down")
            if container.format.name == "image2" or container.format.name.endswith("_pipe"):
                raise _Flaw("is a still image")
            yield container, stream
    except _Flaw as flaw:
        raise UsageError(f"{name} {flaw}") from flaw
    except FileNotFoundError as error:
        raise UsageError(
            f"{name} does not exist. Relative paths start at the data file, or at --image_folder"
        ) from error
    except IsADirectoryError as error:
        raise UsageError(f"{name} is a folder. Give a video file, or a list of its frames") from error
    except (av.FFmpegError, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"{name} cannot be read: it is corrupt, or not a video ({reason!s:.200})") from error
