"""From the names in `--reward_funcs` to functions."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from open_r1.errors import UsageError, suggestion
from open_r1.rewards.builtin import accuracy_reward, format_reward

Reward = Callable[..., Any]

BUILT_IN: dict[str, Reward] = {"accuracy": accuracy_reward, "format": format_reward}


def find_rewards(names: Sequence[str]) -> list[Reward]:
    return [_find(name) for name in names]


def needs_solution(rewards: Sequence[object]) -> bool:
    return accuracy_reward in rewards


def _find(name: str) -> Reward:
    if name in BUILT_IN:
        return BUILT_IN[name]
    location, colon, function = name.rpartition(":")
    if not colon or not location:
        raise UsageError(
            f"--reward_funcs: unknown reward {name}.{suggestion(name, BUILT_IN)} Use {', '.join(BUILT_IN)}, "
            "path/to/file.py:function or package.module:function."
        )
    module = _load_file(Path(location)) if location.endswith(".py") else _import(location)
    if not callable(getattr(module, function, None)):
        raise UsageError(f"--reward_funcs: {location} has no function {function}.{suggestion(function, vars(module))}")
    return getattr(module, function)


def _load_file(path: Path) -> ModuleType:
    name = f"reward file {path.resolve()}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if not path.is_file() or spec is None or spec.loader is None:
            raise UsageError(f"--reward_funcs: the file {path} does not exist.")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _import(name: str) -> ModuleType:
    if "" not in sys.path:  # as under `python -m`, whichever way the command was started
        sys.path.insert(0, "")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UsageError(f"--reward_funcs: cannot import {name} ({error}).") from error
