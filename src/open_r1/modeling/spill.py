"""Keeping a large batch's pixels in a temporary file, so that memory does not grow with its prompts.

Sampling, the rewards, the reference and training each need a row's images in turn. Reading them back takes a few
milliseconds, where decoding and processing them again would take longer, and could not repeat a user's augmentation.
"""

import functools
import io
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from open_r1.utils.processes import rank_logger

BYTES_IN_MEMORY = 64e6  # of a batch. What comes after these goes to the file
_LEAST_BYTES = 1 << 14  # smaller things, such as an image's grid, always stay

Read = Callable[[], bytearray]


class Spill:
    """One batch's file. It has no name, and goes with the last thing that was put into it."""

    def __init__(self) -> None:
        self._room = BYTES_IN_MEMORY
        self._file: io.BufferedRandom | None = None
        self._lock = threading.Lock()  # rows are loaded on one thread, and read on others

    def tensor(self, tensor: Tensor) -> "Tensor | SpilledTensor":
        read = self._put(tensor.nbytes, lambda: tensor.contiguous().flatten().view(torch.uint8).numpy().data)
        return tensor if read is None else SpilledTensor(read, tensor.dtype, tensor.shape)

    def inputs(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        kept = {name: self.tensor(value) if isinstance(value, Tensor) else value for name, value in inputs.items()}
        return _SpilledInputs(kept) if any(isinstance(value, SpilledTensor) for value in kept.values()) else inputs

    def image(self, image: Image.Image) -> Image.Image:
        is_plain = image.mode == "RGB" and not isinstance(image, SpilledImage)
        read = self._put(4 * image.width * image.height, image.tobytes) if is_plain else None
        return image if read is None else SpilledImage(read, image)

    def videos(self, videos: Sequence[tuple[np.ndarray, Any]]) -> Sequence[tuple[np.ndarray, Any]]:
        """Each is its frames and their metadata."""
        return videos and _SpilledVideos([(self.tensor(torch.from_numpy(frames)), data) for frames, data in videos])

    def _put(self, size: int, content: Callable[[], Any]) -> Read | None:
        """Write something of about `size` bytes, unless it is to stay in memory."""
        with self._lock:
            if size < _LEAST_BYTES or size <= self._room:
                self._room -= size
                return None
            try:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as this object)
                start, length = self._file.seek(0, 2), self._file.write(content())
                self._file.flush()
            except OSError as error:
                _warn_once(error.strerror)
                self._room = float("inf")
                return None
        return functools.partial(self._read, start, length)

    def _read(self, start: int, length: int) -> bytearray:
        assert self._file is not None
        with self._lock:
            self._file.seek(start)
            self._file.readinto(content := bytearray(length))
        return content

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()


@functools.cache
def _warn_once(cause: str) -> None:
    rank_logger.warning(
        f"A batch's images cannot be written to the temporary folder ({cause}), and stay in memory. TMPDIR sets "
        "another folder."
    )


@dataclass(frozen=True)
class SpilledTensor:
    read: Read
    dtype: torch.dtype
    shape: torch.Size


def in_memory(value: Any) -> Any:
    """Read a `SpilledTensor` back. Anything else passes."""
    if not isinstance(value, SpilledTensor):
        return value
    return torch.frombuffer(value.read(), dtype=value.dtype).view(value.shape)


@dataclass(frozen=True, eq=False)
class _SpilledInputs(Mapping[str, Any]):
    _values: Mapping[str, Any]

    def __getitem__(self, name: str) -> Any:
        return in_memory(self._values[name])

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


@dataclass(frozen=True, eq=False)
class _SpilledVideos(Sequence[tuple[np.ndarray, Any]]):
    _videos: Sequence[tuple[Any, Any]]

    def __getitem__(self, index: Any) -> Any:
        frames, metadata = self._videos[index]
        return in_memory(frames).numpy(), metadata

    def __len__(self) -> int:
        return len(self._videos)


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
