"""Keeping a large batch's pixels in a temporary file, so that memory does not grow with its prompts.

Sampling, the rewards, the reference and training each need a row's images in turn. Reading them back takes a few
milliseconds, where decoding and processing them again would take longer, and could not repeat a user's augmentation.
"""

import ctypes
import functools
import io
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from open_r1.utils.processes import rank_logger

BYTES_IN_MEMORY = 64e6  # of a batch. What comes after these goes to the file
_LEAST_BYTES = 1 << 14  # smaller things, such as an image's grid, always stay
_TRIMMED_EVERY = 1 << 27  # bytes that are written

Read = Callable[[], bytearray]


class Spill:
    """One batch's file. It has no name, and goes with the last thing that was put into it."""

    def __init__(self) -> None:
        self.features: dict[str, Tensor | SpilledTensor] = {}  # the tower's, by the images' digest
        self._room = BYTES_IN_MEMORY
        self._file: io.BufferedRandom | None = None
        self._lock = threading.Lock()  # rows are loaded on one thread, and read on others

    def tensor(self, tensor: Tensor) -> "Tensor | SpilledTensor":
        read = self.put(tensor.nbytes, lambda: tensor.contiguous().flatten().view(torch.uint8).numpy().data)
        return tensor if read is None else SpilledTensor(read, tensor.dtype, tensor.shape)

    def inputs(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        kept = {name: self.tensor(value) if isinstance(value, Tensor) else value for name, value in inputs.items()}
        return _SpilledInputs(kept) if any(isinstance(value, SpilledTensor) for value in kept.values()) else inputs

    def videos(self, videos: Sequence[tuple[np.ndarray, Any]]) -> Sequence[tuple[np.ndarray, Any]]:
        """Each is its frames and their metadata."""
        return videos and _SpilledVideos([(self.tensor(torch.from_numpy(frames)), data) for frames, data in videos])

    def put(self, size: int, content: Callable[[], Any]) -> Read | None:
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
        if start // _TRIMMED_EVERY < (start + length) // _TRIMMED_EVERY:
            _give_freed_memory_back()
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


def _give_freed_memory_back() -> None:
    """glibc may never use a freed tensor's block again, once a row's small objects have settled beside it."""
    if (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        trim(0)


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
