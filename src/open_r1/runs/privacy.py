"""Keeping this machine's paths, a user's free text and access tokens out of the files that are handed on."""

import hashlib
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from open_r1.utils.patching import replaced

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_DATA_FILE = re.compile(r".*\.(jsonl?|parquet|arrow|csv|tsv|ya?ml|gz|zst)")
_HUB_CACHE = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/\w+/?")
_KEY_OF_PATH = re.compile(r".*_(path|file|dir)|tools|environment|reward_funcs|sources")
_PLAIN_WORD = re.compile(r"[\w.+,:-]*")
_HIDDEN = "hidden:"
_SECRET = re.compile(r"((hub|hf|use_auth|auth|access|api)[_-])?token|api[_-]key|password|authorization", re.I)


def is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not _DATA_FILE.fullmatch(name) and not Path(name).exists()


def without_folders(name: str) -> str:
    """Return a path's last part. A name on the Hub stays, and a folder of the Hub's cache becomes its name there."""
    if cached := _HUB_CACHE.fullmatch(name):
        return f"{cached[1]}/{cached[2]}"
    is_on_the_hub = is_hub_name(name.partition("[")[0])  # a dataset's split follows in brackets
    return name if is_on_the_hub and not Path(name).exists() else Path(name).name


def without_paths(content: Any, key: str = "") -> Any:
    """Copy JSON content, with each path shortened to its last part. Templates and tokens keep their slashes."""
    if isinstance(content, Mapping):
        return {name: without_paths(value, str(name)) for name, value in content.items()}
    if isinstance(content, list | tuple):
        return [without_paths(value, key) for value in content]
    if isinstance(content, str) and (_KEY_OF_PATH.fullmatch(key) or _is_in_a_folder_here(content)):
        return without_folders(content)
    return content


def hidden(settings: Any, key: str = "") -> Any:
    """Copy settings, with a digest in the place of each path, address and free text.

    Hiding twice changes nothing, so settings that may be hidden are compared by hiding both.
    """
    if isinstance(settings, Mapping):
        return {name: hidden(value, key if name in ("was", "now") else str(name)) for name, value in settings.items()}
    if isinstance(settings, list | tuple):
        return [hidden(value, key) for value in settings]
    if not isinstance(settings, str) or settings.startswith(_HIDDEN):
        return settings
    return settings if _PLAIN_WORD.fullmatch(settings) and not key.endswith("_host") else _digest(settings)


def revealed(content: Any, known: Any) -> Any:
    """Undo `hidden` for each text that occurs anywhere in `known`."""
    texts = {_digest(text): text for text in _texts(known)}

    def reveal(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: reveal(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(reveal, value))
        return texts.get(value, value) if isinstance(value, str) else value

    return reveal(content)


def _is_in_a_folder_here(text: str) -> bool:
    """`/no_think` and `/` are prompts and tokens, so a path needs a first folder that exists."""
    match = re.fullmatch(r"(/[\w.-]{1,255})/\S+", text)
    return match is not None and Path(match[1]).is_dir()


def _digest(text: str) -> str:
    return _HIDDEN + hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]


def _texts(content: Any) -> Iterator[str]:
    if isinstance(content, str):
        yield content
    elif isinstance(content, Mapping | list):
        for value in content.values() if isinstance(content, Mapping) else content:
            yield from _texts(value)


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
    """Temporarily hide the secrets in `sys.argv`, for a library that records it."""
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
