"""A row's own columns in the records of `prompts/` and `predictions.jsonl`, and back."""

from collections.abc import Mapping
from typing import Any

from open_r1.data.columns import DIALOGUE_COLUMNS, SIZE_COLUMNS, kind_of
from open_r1.data.example import Example

SHADOWED = "shadowed_columns"  # those whose names a record uses for something else
_RECORD_KEYS = frozenset(
    "row source source_row question option_texts solution images videos asks_for_tags image_digest completion "
    f"completion_ids answer correct well_formed cut_off stopped rewards samples reward_funcs {SHADOWED}".split()
).union(SIZE_COLUMNS, ["not_asked"])


def recorded_columns(example: Example) -> dict[str, Any]:
    """The row's columns that JSON can hold, without images, videos and chats."""
    left_out = {*example.media_columns, *DIALOGUE_COLUMNS, "prompt", "solution"}
    return {
        name: value
        for name, value in example.columns.items()
        if name.strip().lower() not in left_out and _is_plain(value) and not (len(str(value)) > 500 and kind_of(value))
    }


def with_columns(record: Mapping[str, Any], columns: Mapping[str, Any]) -> dict[str, Any]:
    shadowed = {name: value for name, value in columns.items() if name in _RECORD_KEYS}
    free = {name: value for name, value in columns.items() if name not in _RECORD_KEYS}
    return {**record, **free, **({SHADOWED: shadowed} if shadowed else {})}


def columns_of(record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name not in _RECORD_KEYS} | record.get(SHADOWED, {})


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)
