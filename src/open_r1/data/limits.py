"""The most that a row may hold. A row past these is reported, before it can exhaust the memory or the stack."""

import json
import re
from collections.abc import Iterable
from typing import Any

from open_r1.utils.errors import UsageError

MAX_CHARACTERS = 1_000_000  # about 250,000 tokens
MAX_NESTING = 100
MAX_DIGITS = 4_300  # Python's own limit
TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep"

_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.S)
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


class _LongNumber:
    """Stands for a number that Python would refuse to read, until its row is asked for."""


def refuse_long_text(texts: Iterable[str], what: str) -> None:
    if (length := sum(map(len, texts))) > MAX_CHARACTERS:
        raise UsageError(f"its {what} has {length:,} characters, and the limit is {MAX_CHARACTERS:,}")


def excess(value: Any) -> str | None:
    """Which limit on JSON the value is past, if any."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if any(isinstance(item, _LongNumber) for item in level):
            return f"it holds a number of more than {MAX_DIGITS:,} digits"
        inner = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, list | dict))
        if not (level := [item for items in inner for item in items]):
            return None
    return TOO_DEEP


def tolerant_decoder() -> json.JSONDecoder:
    """A decoder that leaves an overlong number for `excess` to find, so that it costs one row and not the file."""
    return json.JSONDecoder(parse_int=lambda text: int(text) if len(text.lstrip("-")) <= MAX_DIGITS else _LongNumber())


def pruned(text: str) -> str:
    """JSON with `null` for whatever lies far beyond `MAX_NESTING`. It parses, and `excess` still finds the rest."""
    kept, depth, start, deepest = [], 0, 0, MAX_NESTING + 10
    for token in _STRING_OR_BRACKET.finditer(text):
        if token[0] in "[{":
            depth += 1
            kept += [text[start : token.start()], "null"] if depth == deepest else []
        elif token[0] in "]}":
            start = token.end() if depth == deepest else start
            depth -= 1
    return "".join(kept) + (text[start:] if depth < deepest else "")


def refuse_half_characters(value: Any, what: str) -> None:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if _HALF_A_CHARACTER.search(text):
        raise UsageError(f"its {what} holds half of a character, such as an emoji that was cut in two")
