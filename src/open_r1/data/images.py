"""Finding and decoding images. Training and evaluation get their pixels from here alone."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageOps

from open_r1.errors import UsageError

ImageSource = Path | bytes | Image.Image

_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that swap width and height
_UNREADABLE = (OSError, SyntaxError, Image.DecompressionBombError)


def image_sources(cell: Any, folder: Path) -> tuple[ImageSource, ...]:
    """The images that a cell names or holds, not yet decoded. Relative paths start at `folder`."""
    if isinstance(cell, list | tuple):
        return tuple(source for item in cell for source in image_sources(item, folder))
    if isinstance(cell, Mapping) and cell.keys() & {"bytes", "path"}:
        return image_sources(cell.get("bytes") or cell.get("path"), folder)
    if isinstance(cell, bytes | Image.Image):
        return (cell,)
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        return ()
    if isinstance(cell, str | Path):
        return (folder / Path(str(cell).strip().replace("\\", "/")).expanduser(),)
    raise UsageError(f"an image must be a path, bytes or a PIL image, not {cell!r:.60}")


def image_size(source: ImageSource) -> tuple[int, int]:
    """The upright width and height, from the header alone."""
    try:
        if isinstance(source, Image.Image):
            return _upright_size(source)
        with _open(source) as image:
            return _upright_size(image)
    except _UNREADABLE as error:
        raise _unreadable(source, error) from error


def load_image(source: ImageSource) -> Image.Image:
    """An upright RGB copy, with transparent parts on white."""
    try:
        if isinstance(source, Image.Image):
            return _upright_rgb(source)
        with _open(source) as image:
            return _upright_rgb(image)
    except _UNREADABLE as error:
        raise _unreadable(source, error) from error


def _open(source: Path | bytes) -> Image.Image:
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)


def _upright_size(image: Image.Image) -> tuple[int, int]:
    # A PNG's own getexif() decodes the whole image to look behind the pixels; the base class reads the header.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return (image.height, image.width) if orientation in _QUARTER_TURNS else image.size


def _upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # convert() would clip everything above 255 to white
        image = image.convert("I").point(lambda value: value / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _unreadable(source: ImageSource, error: Exception) -> UsageError:
    name = f"the image {source}" if isinstance(source, Path) else "its embedded image"
    if isinstance(error, FileNotFoundError):
        return UsageError(f"{name} does not exist. Relative paths start at the data file, or at --image_folder")
    return UsageError(f"{name} cannot be read ({error})")
