"""A digest of what a row asks and shows, wherever its files lie and however it is put to the model."""

import io
from pathlib import Path
from typing import Any

import xxhash

from open_r1.data.example import Example
from open_r1.data.videos import Segment

_SAMPLE = 16_384  # bytes at a file's start, middle and end. Whole files would take as long as an epoch to read.


def row_digest(example: Example) -> int:
    """Those of a dataset's rows add up to the dataset's."""
    texts = [example.place.row, example.question, str(example.solution), *example.replies]
    texts += [(turn.role, turn.text, _of_media(tuple(turn.images))) for turn in example.earlier_turns]
    if "system" in example.asked:
        texts.append(example.asked["system"])
    return xxhash.xxh3_64_intdigest(ascii([*texts, _of_media(example.images), _of_media(example.videos)]).encode())


def _of_media(source: Any) -> Any:
    if isinstance(source, tuple):
        return list(map(_of_media, source))
    if isinstance(source, Segment):
        return _of_media(source.file), source.start, source.end
    if not isinstance(source, bytes | Path):  # it is already decoded
        return None
    digest = xxhash.xxh3_64()
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb", buffering=0) as file:
            size = file.seek(0, io.SEEK_END)
            for start in (0,) if size <= _SAMPLE else (0, (size - _SAMPLE) // 2, size - _SAMPLE):
                file.seek(start)
                digest.update(file.read(_SAMPLE))
    except (OSError, ValueError):  # screening reads it next, and reports the row
        return None
    return size, digest.intdigest()
