"""Reading text files as people save them."""

import codecs
import json
from pathlib import Path
from typing import Any

import yaml

from open_r1.errors import UsageError


def read_text(path: Path) -> str:
    """UTF-8 with or without a byte-order mark, or UTF-16 with one."""
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_mapping(path: Path) -> dict[str, Any]:
    """A YAML or JSON file whose top level maps names to values."""
    text = read_text(path)
    try:
        content = json.loads(text) if path.suffix.lower() == ".json" else yaml.safe_load(text)
    except (json.JSONDecodeError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot parse {path}: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} must map names to values, as in `name: value`.")
    return content


def read_records(path: Path) -> list[dict[str, Any]]:
    """The objects of a JSON list, or of a file with one object to a line."""
    text = read_text(path)
    if text.lstrip().startswith("["):
        labelled = [(f"item {index}", item) for index, item in enumerate(_parse(text, path, 1))]
    else:
        # Not splitlines(): it also breaks at characters that JSON allows inside strings.
        lines = enumerate(text.split("\n"), start=1)
        labelled = [(f"line {number}", _parse(line, path, number)) for number, line in lines if line.strip()]
    for label, record in labelled:
        if not isinstance(record, dict):
            raise UsageError(f"{path}, {label}: expected a JSON object, found {record!r:.60}.")
    return [record for _, record in labelled]


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}). "
            "The file must hold one JSON object on each line, or one list of objects."
        ) from error
