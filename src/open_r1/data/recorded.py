"""What records keep of a row: its own columns, in `prompts/` and `predictions.jsonl`, and a digest of its content."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from open_r1.data.columns import DIALOGUE_COLUMNS, SIZE_COLUMNS, kind_of
from open_r1.data.example import Example
from open_r1.data.videos import VideoSegment

SHADOWED = "shadowed_columns"  # those whose names a record uses for something else
_RECORD_KEYS = frozenset(
    "row source source_row question option_texts solution images videos asks_for_tags image_digest completion "
    f"completion_ids answer correct well_formed cut_off stopped rewards samples reward_funcs {SHADOWED}".split()
).union(SIZE_COLUMNS, ["not_asked", "reward_parts", "turns", "generated"])
_SAMPLE = 16_384  # bytes at a file's start, middle and end. Whole files would take as long as an epoch to read.


def recorded_columns(example: Example) -> dict[str, Any]:
    """The row's columns that JSON can hold, without images, videos and chats."""
    left_out = {*example.media_columns, *DIALOGUE_COLUMNS, "prompt", "solution"}
    return {
        name: value
        for name, value in example.columns.items()
        if name.strip().lower() not in left_out and is_plain(value) and not (len(str(value)) > 500 and kind_of(value))
    }


def with_columns(record: Mapping[str, Any], columns: Mapping[str, Any]) -> dict[str, Any]:
    shadowed = {name: value for name, value in columns.items() if name in _RECORD_KEYS}
    free = {name: value for name, value in columns.items() if name not in _RECORD_KEYS}
    return {**record, **free, **({SHADOWED: shadowed} if shadowed else {})}


def columns_of(record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name not in _RECORD_KEYS} | record.get(SHADOWED, {})


def is_plain(value: Any) -> bool:
    """Whether JSON can hold the value."""
    if isinstance(value, list | dict):
        return all(map(is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)


def row_digest(example: Example) -> int:
    """Digest what a row asks and shows, wherever its files lie. The rows' digests add up to their dataset's."""
    texts = [example.place.row, example.question, str(example.solution), *example.replies]
    texts += [(turn.role, turn.text, _of_media(tuple(turn.images))) for turn in example.earlier_turns]
    if "system" in example.asked:
        texts.append(example.asked["system"])
    return xxhash.xxh3_64_intdigest(ascii([*texts, _of_media(example.images), _of_media(example.videos)]).encode())


def _of_media(source: Any) -> Any:
    if isinstance(source, tuple):
        return list(map(_of_media, source))
    if isinstance(source, VideoSegment):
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
    except (OSError, ValueError):  # `RowChecker` reads it next, and reports the row
        return None
    return size, digest.intdigest()
