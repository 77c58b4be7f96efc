"""Keeping access tokens out of every file that a run writes."""

import json
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from open_r1.utils.patching import replaced

_SECRET = re.compile(r"((hub|hf|use_auth|auth|access|api)[_-])?token|api[_-]key|password|authorization", re.I)


class _Unpicklable(str):
    """Text that works as any other, and that is pickled as None."""

    def __reduce_ex__(self, protocol: Any) -> tuple[type, tuple[()]]:
        return type(None), ()


def without_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    return _with_secrets(settings, None)


def secrets_unpicklable(args: Any) -> AbstractContextManager[None]:
    """Let transformers save `training_args.bin` without the tokens, while it can still upload with them."""
    settings = {name: value for name, value in vars(args).items() if isinstance(value, dict | str)}
    holding = {name: value for name, value in settings.items() if without_secrets({name: value}) != {name: value}}
    return replaced(args, **_with_secrets(holding, _Unpicklable))


def command_line_without_secrets() -> AbstractContextManager[None]:
    """For a library that records `sys.argv`."""
    words = []
    for before, word in zip(["", *sys.argv], sys.argv, strict=False):
        flag, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
        name = (flag or (before if before.startswith("--") else "")).removeprefix("--")
        words.append(flag + equals + (value and without_secrets({name: value}).get(name, "…")))
    return replaced(sys, argv=words)


def _with_secrets(settings: Mapping[str, Any], hide: Callable[[str], str] | None) -> dict[str, Any]:
    """A copy in which each secret, at any depth, has gone through `hide` or else is left out."""
    copy: dict[str, Any] = {}
    for name, value in settings.items():
        if not _SECRET.fullmatch(str(name)):
            copy[name] = _within(value, hide)
        elif hide is not None:
            copy[name] = hide(value) if isinstance(value, str) else value
    return copy


def _within(value: Any, hide: Callable[[str], str] | None) -> Any:
    if type(value) is dict:
        return _with_secrets(value, hide)
    if isinstance(value, str) and value.startswith("{") and _SECRET.search(value):  # a flag's JSON
        try:
            given = json.loads(value)
        except ValueError:  # a template, such as "{question} Explain each token."
            return value
        return value if (kept := without_secrets(given)) == given else json.dumps(kept)
    return value
