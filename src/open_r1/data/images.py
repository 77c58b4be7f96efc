"""Finding and decoding images. Training and evaluation get their pixels from here alone."""

import base64
import io
import os
import re
import struct
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from PIL import ExifTags, Image, ImageOps

from open_r1.data.columns import BASE64_IMAGE, SUFFIXES_OF
from open_r1.utils.errors import UsageError

ImageSource = Path | bytes | Image.Image

MOST_PIXELS = 80_000_000

_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that swap width and height
_UNREADABLE = (OSError, SyntaxError, ValueError, EOFError, struct.error)
_FILE_ENDINGS = {"PNG": b"IEND\xaeB`\x82", "JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "GIF": b"\x00;"}


def image_sources(cell: Any, folder: Path) -> tuple[ImageSource, ...]:
    """The images that a cell names or holds, not yet decoded. Relative paths start at `folder`."""
    if isinstance(cell, list | tuple):
        return tuple(source for item in cell for source in image_sources(item, folder))
    if isinstance(cell, Mapping) and cell.keys() & {"bytes", "path", "image"}:
        return image_sources(cell.get("bytes") or cell.get("path") or cell.get("image"), folder)
    if isinstance(cell, bytes | Image.Image):
        return (cell,)
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        return ()
    if is_name(cell):
        return (located(str(cell).strip(), folder),)
    raise UsageError(f"an image must be a path, bytes or a PIL image, not {cell!r:.60}")


def is_name(cell: Any) -> bool:
    """Whether a cell can name a file: by its path, or by an id, which may be a number."""
    return isinstance(cell, str | Path | int) and not isinstance(cell, bool)


def image_size(source: ImageSource) -> tuple[int, int]:
    """The upright width and height. Only a file that does not end as its format should is decoded, to test it."""
    with _opened(source) as image:
        # A PNG's own getexif() decodes the whole image to look behind the pixels; the base class reads the header.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        size = (image.height, image.width) if orientation in _QUARTER_TURNS else image.size
        ending, file = _FILE_ENDINGS.get(image.format or ""), getattr(image, "fp", None)
        if ending and file and not _ends_with(file, ending):
            image.load()
        return size


def load_image(source: ImageSource) -> Image.Image:
    """An upright RGB copy, with transparent parts on white."""
    with _opened(source) as image:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):
            image = _in_8_bits(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def located(name: str, folder: Path, what: str = "image") -> Path | bytes:
    """The file that a cell's text names, or the bytes that it holds."""
    if name.startswith(("data:image", "data:video")) or (BASE64_IMAGE.match(name) and "." not in name):
        try:
            return base64.b64decode(name.rpartition(",")[2])
        except ValueError as error:
            raise UsageError(f"its {what} is not valid base64 ({error})") from error
    if name.startswith(("http://", "https://")):
        raise UsageError(f"its {what} {name:.200} is a URL. Download it, and give its path")
    name = name.removeprefix("file://").replace("\\", "/")
    if re.match("/?[A-Za-z]:/", name):  # from Windows: the longest end of the path that exists here
        parts = name.lstrip("/").split("/")
        tails = (folder.joinpath(*parts[start:]) for start in range(1, len(parts)))
        return next((path for path in tails if os.access(path, os.F_OK)), Path(name))
    path = Path(name).expanduser() if name.startswith("~/") else folder / name
    if not name.lower().endswith(SUFFIXES_OF[what]) and not is_file(path):
        path = _with_suffix(path, what)
    if name.isascii():
        return path
    spellings = (Path(unicodedata.normalize(form, str(path))) for form in ("NFC", "NFD"))  # macOS splits accents off
    return next((spelling for spelling in (path, *spellings) if os.access(spelling, os.F_OK)), path)


def is_file(path: Path | str) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (a Path raises where the name is too long)


def _with_suffix(path: Path, what: str) -> Path:
    """Return the one file that an id stands for, or the path as it is if there is none."""
    suffixes = (spelling for suffix in SUFFIXES_OF[what] for spelling in (suffix, suffix.upper()))
    found: dict[str, str] = {}  # a file system that ignores case finds a file under both spellings
    for suffix in suffixes:
        if is_file(f"{path}{suffix}"):
            found.setdefault(suffix.lower(), f"{path}{suffix}")
    if len(found) > 1:
        raise UsageError(f"its {what} could be {' or '.join(found.values())}. Write the suffix too")
    return Path(next(iter(found.values()), path))


@contextmanager
def _opened(source: ImageSource) -> Iterator[Image.Image]:
    name = f"the image {source!s:.300}" if isinstance(source, Path) else "its embedded image"
    too_large = f"{name} has more than {MOST_PIXELS:,} pixels. Scale it down"
    image = None
    try:
        if isinstance(source, Image.Image):
            image = source
        else:
            image = Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        yield image
    except Image.DecompressionBombError as error:
        raise UsageError(too_large) from error
    except FileNotFoundError as error:
        raise UsageError(
            f"{name} does not exist. Relative paths start at the data file, or at --image_folder"
        ) from error
    except Image.UnidentifiedImageError as error:
        raise UsageError(f"{name} cannot be read (it is corrupt, or not an image)") from error
    except _UNREADABLE as error:
        raise UsageError(f"{name} cannot be read ({error!s:.200})") from error
    finally:
        if image is not None and image is not source:
            image.close()


def _ends_with(file: IO[bytes], ending: bytes) -> bool:
    file.seek(-len(ending), io.SEEK_END)
    return file.read() == ending


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Scale a deep image to 8 bits.

    convert() would clip everything above 255 to white. Only 16-bit modes state their range.
    """
    values = image.convert("F")
    brightest: Any = 65535 if image.mode.startswith("I;16") else values.getextrema()[1]
    ranges = (1, 255, 65535) if image.mode == "F" else (255, 65535)
    white = next((top for top in ranges if brightest <= top), brightest)
    return values.point(lambda value: value * (255 / white) + 0.5).convert("L")
