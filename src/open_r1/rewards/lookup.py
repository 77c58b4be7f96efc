"""From the names in `--reward_funcs` to functions, and what those need of a solution."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from open_r1.errors import UsageError, describe_failure, suggestion
from open_r1.rewards import builtin
from open_r1.rewards.grounding import solution_box
from open_r1.rewards.solutions import flaw_of

Reward = Callable[..., Any]

BOX_REWARDS: dict[str, Reward] = {
    "iou": builtin.iou_reward,
    "iou_1000": builtin.iou_1000_reward,
    "iou_unscaled": builtin.iou_unscaled_reward,
}
BUILT_IN: dict[str, Reward] = {"accuracy": builtin.accuracy_reward, "format": builtin.format_reward, **BOX_REWARDS}
DEFAULT_REWARDS = ("accuracy", "format")
REWARD_FUNCS_HELP = (
    f"{', '.join(BUILT_IN)}, length, length:FREE_TOKENS, path/to/file.py:function, module:function, "
    "or a reward model's folder."
)

_FREE_SHARE = 0.8  # of the longest completion, where `length` starts to bite


def find_rewards(names: Sequence[str], max_completion_length: int | None = None) -> list[Reward]:
    return [_find(name, max_completion_length) for name in names]


def is_built_in(name: str) -> bool:
    """Whether finding this reward imports nobody's code."""
    location, _, free_tokens = name.rpartition(":")
    return name in (*BUILT_IN, "length", "length_penalty") or (location == "length" and free_tokens.isdecimal())


def solution_check(rewards: Sequence[object]) -> Callable[[Any], str | None] | None:
    """A function that says why these rewards cannot grade a solution. None if no built-in one reads solutions."""
    if builtin.accuracy_reward in rewards:
        return flaw_of
    if any(reward in BOX_REWARDS.values() for reward in rewards):
        return lambda solution: None if solution_box(solution) else "it is not one box [x1, y1, x2, y2] with an area"
    return None


def needs_solution(rewards: Sequence[object]) -> bool:
    return solution_check(rewards) is not None


def _find(name: str, max_completion_length: int | None) -> Reward:
    if name in BUILT_IN:
        return BUILT_IN[name]
    location, colon, function = name.rpartition(":")
    if is_built_in(name):
        return _length_penalty(name, int(function) if colon else None, max_completion_length)
    if (folder := Path(name).expanduser()).is_dir():
        from open_r1.rewards.model import RewardModel  # it loads torch

        return RewardModel(folder)
    if not colon or not location:
        raise UsageError(
            f"--reward_funcs: unknown reward {name}.{suggestion(name, [*BUILT_IN, 'length'])} Use {REWARD_FUNCS_HELP}"
        )
    try:
        module = _load_file(Path(location).expanduser()) if location.endswith(".py") else _import(location)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"--reward_funcs: cannot import {location}: {describe_failure(error)}") from error
    if not callable(getattr(module, function, None)):
        raise UsageError(f"--reward_funcs: {location} has no function {function}.{suggestion(function, vars(module))}")
    return getattr(module, function)


def _length_penalty(name: str, free_tokens: int | None, most_tokens: int | None) -> Reward:
    if most_tokens is None or (free_tokens or 0) >= most_tokens:
        raise UsageError(f"--reward_funcs {name} needs a --max_completion_length above {free_tokens or 0}.")
    return builtin.length_penalty(int(_FREE_SHARE * most_tokens) if free_tokens is None else free_tokens, most_tokens)


def _load_file(path: Path) -> ModuleType:
    name = f"reward file {path.resolve()}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if not path.is_file() or spec is None or spec.loader is None:
            raise UsageError(f"--reward_funcs: the file {path} does not exist.")
        sys.path.append(str(path.resolve().parent))  # so that it can import the files beside it
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _import(name: str) -> ModuleType:
    if "" not in sys.path:  # as under `python -m`, whichever way the command was started
        sys.path.insert(0, "")
    return importlib.import_module(name)
