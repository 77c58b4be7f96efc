"""Reading text files as people save them, and escaping text for Markdown."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

import yaml

from open_r1.utils.errors import UsageError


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
