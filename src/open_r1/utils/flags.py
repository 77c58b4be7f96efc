"""Declaring flags. A flag is a dataclass field, and commands and configs share flags by inheriting their dataclass."""

import json
from collections.abc import Mapping
from dataclasses import MISSING, field, fields
from typing import Any, TypeVar

from open_r1.utils.errors import UsageError

Options = TypeVar("Options")

REQUIRED: Any = MISSING


class AddressFromFile(str):
    """An address that `--config` set, and the command line did not. No key may be sent to it."""


def flag(default: Any, help: str, **options: Any) -> Any:
    """Declare a field that is also a flag. Its annotation says whether it is a switch, a list or one value.

    `options` are those of argparse, such as `choices`, or one of `aliases`, `positional` and `convert`, which is a
    function from the typed text to the value.
    """
    metadata = {"help": help, **options}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def json_object(name: str, given: Any, example: str = '{"name": 1}') -> dict[str, Any]:
    """Read a flag that takes a JSON object. A config or a caller may give the object itself."""
    try:
        value = json.loads(given) if isinstance(given, str) else given
    except ValueError:
        value = None
    if not isinstance(value, Mapping):  # and not quoted, since it may hold a key
        raise UsageError(f"--{name} takes a JSON object, such as '{example}'.")
    return dict(value)


def build(kind: type[Options], flags: Any, **overrides: Any) -> Options:
    """Make a dataclass from the attributes of `flags` that have its fields' names."""
    dataclass: Any = kind
    return kind(**{f.name: getattr(flags, f.name) for f in fields(dataclass) if f.init} | overrides)
