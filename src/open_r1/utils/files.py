"""Reading and writing text, JSON and JSONL files, and their format's version."""

import codecs
import json
import math
import os
import platform
import re
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from open_r1.utils.errors import UsageError

FORMAT_VERSION = 2  # of run.json, checkpoint.json, final_model.json and results.json
PROMPT_SETTINGS_FILE = "prompt_settings.json"
REWARD_MODEL_FILE = "reward_model.json"
_NOT_SETTINGS = ("format_version", "versions", "summary", "changes")
_PACKAGES = ("open-r1", "torch", "transformers", "trl", "accelerate", "datasets", "peft", "math-verify", "pillow")
_EXTRAS = ("deepspeed", "flash-attn", "vllm")

Record = Mapping[str, Any]


def settings_of(content: Record, path: Path) -> dict[str, Any]:
    """The settings in a `--config` file, which may be a `run.json`."""
    version = content.get("format_version")
    if version is None:
        return dict(content)
    if version not in range(1, FORMAT_VERSION + 1):
        raise UsageError(f"{path} has format_version {version}, and this release reads {FORMAT_VERSION}. Upgrade it.")
    return {name: value for name, value in content.items() if name not in _NOT_SETTINGS}


def package_versions() -> dict[str, str]:
    installed = {name: found.version for name in _PACKAGES + _EXTRAS for found in metadata.distributions(name=name)}
    return {"python": platform.python_version(), **installed}


def make_output_dir(path: str | Path) -> None:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--output_dir {path} cannot be created: {error.strerror}.") from error


def write_text(path: Path, text: str) -> None:
    _replace(path, [text])


def write_json(path: Path, content: Record) -> None:
    write_text(path, _to_json(content, indent=2) + "\n")


def write_records(path: Path, records: Iterable[Record]) -> None:
    _replace(path, (_to_json(record) + "\n" for record in records))


def append_records(path: Path, records: Iterable[Record]) -> None:
    """Add all of the records or, if the disk fills up, none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write("".join(_to_json(record) + "\n" for record in records))
    except OSError:
        if path.is_file():
            os.truncate(path, size)
        raise


def read_whole_records(path: Path) -> Iterable[Record]:
    if path.exists():
        with path.open(encoding="utf-8") as file:
            # A line without its end is one that a killed run was writing.
            yield from (json.loads(line) for line in file if line.endswith("\n"))


def keep_records(path: Path, wanted: Callable[[Record], bool]) -> None:
    if path.exists():
        write_records(path, filter(wanted, read_whole_records(path)))


def _replace(path: Path, lines: Iterable[str]) -> None:
    """Write a file atomically: a reader sees the old file or the new one, never a part of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(lines)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def as_recorded(content: Any) -> Any:
    """The content as it reads once it has been written."""
    return json.loads(_to_json(content))


def _to_json(content: Any, indent: int | None = None) -> str:
    return json.dumps(_finite(content), indent=indent, default=str)


def _finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with null."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_text(path: Path) -> str:
    """Read UTF-8 with or without a byte-order mark, or UTF-16 with one."""
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_mapping(path: Path) -> dict[str, Any]:
    """Read a YAML or JSON file whose top level maps names to values."""
    text = read_text(path)
    try:
        content = json.loads(text) if path.suffix.lower() == ".json" else yaml.safe_load(text)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot parse {path}: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} must map names to values, as in `name: value`.")
    return content


def markdown_text(text: str) -> str:
    """Escape text for a table's cell. An underscore inside a word needs no escape."""
    return re.sub(r"[\\|*`<\[]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
