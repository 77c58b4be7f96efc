"""A PIL image whose pixels wait in a batch's temporary file. Rewards and tools get it as they would any image."""

import functools
from typing import Any

from PIL import Image

from open_r1.modeling.spill import Read, Spill


def spilled_image(image: Image.Image, spill: Spill) -> Image.Image:
    is_plain = image.mode == "RGB" and not isinstance(image, SpilledImage)
    read = spill.put(4 * image.width * image.height, image.tobytes) if is_plain else None
    return image if read is None else SpilledImage(read, image)


class SpilledImage(Image.Image):
    """An RGB image that reads its pixels whenever they are used. Once it is changed in place, it keeps them."""

    def __init__(self, read: Read, original: Image.Image) -> None:
        super().__init__()
        self._read, self._mode, self._size, self.info = read, "RGB", original.size, original.info
        self.readonly = 1  # so that Pillow copies the pixels before it writes to them

    @property
    def im(self) -> Any:
        return _pixels(self._read, self._size) if self._im is None else self._im

    @im.setter
    def im(self, pixels: Any) -> None:
        self._im = pixels

    def load(self) -> Any:
        return self.im.pixel_access(self.readonly)

    def __eq__(self, other: object) -> bool:
        """Pillow's own is false for images of different classes."""
        return self.copy() == (other.copy() if isinstance(other, SpilledImage) else other)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Image.Image, (), self.__getstate__()


@functools.lru_cache(maxsize=2)  # one call of Pillow's asks for them several times
def _pixels(read: Read, size: tuple[int, int]) -> Any:
    return Image.frombytes("RGB", size, read()).im
