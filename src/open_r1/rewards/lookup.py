"""From the names in `--reward_funcs` to functions, and what those need of a solution."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from open_r1.data.turns import ENVIRONMENT, environment_reward
from open_r1.grading.grounding import solution_boxes
from open_r1.grading.solutions import flaw_of
from open_r1.rewards import builtin
from open_r1.rewards.compute_score import with_trl_signature
from open_r1.rewards.judge import Judge
from open_r1.utils.errors import UsageError, suggestion
from open_r1.utils.importing import import_function

Reward = Callable[..., Any]

BOX_REWARDS: dict[str, Reward] = {
    "iou": builtin.iou_reward,
    "iou_1000": builtin.iou_1000_reward,
    "iou_unscaled": builtin.iou_unscaled_reward,
}
POINT_REWARDS: dict[str, Reward] = {
    "point": builtin.point_reward,
    "point_1000": builtin.point_1000_reward,
    "point_unscaled": builtin.point_unscaled_reward,
}
TEXT_REWARDS: dict[str, Reward] = {
    "accuracy": builtin.accuracy_reward,
    "relaxed": builtin.relaxed_reward,
    "anls": builtin.anls_reward,
    "vqa": builtin.vqa_reward,
}
FORMAT_REWARDS: dict[str, Reward] = {"format": builtin.format_reward, "boxed_format": builtin.boxed_format_reward}
BUILT_IN: dict[str, Reward] = {**TEXT_REWARDS, **FORMAT_REWARDS, **BOX_REWARDS, **POINT_REWARDS}
DEFAULT_REWARDS = ("accuracy", "format")
ABOUT_FORM = ("format", "boxed_format", "length")  # how the names start of rewards that do not say what is right
KNOWN_REWARDS = (
    f"{', '.join(BUILT_IN)}, environment, judge, length, length:FREE_TOKENS, path/to/file.py:function, "
    "module:function, or a reward model's folder."
)

_FREE_SHARE = 0.8  # of the longest completion, where `length` starts to bite
CORRECT_THRESHOLD = 0.5


def find_rewards(names: Sequence[str], max_completion_length: int | None = None, judge: Any = None) -> list[Reward]:
    """Find the function for each of the names in `--reward_funcs`. `judge` has the fields of `JudgeFlags`."""
    return [_named(Judge(judge), name) if name == "judge" else _find(name, max_completion_length) for name in names]


def is_built_in(name: str) -> bool:
    """Whether this reward runs nobody's code, and sends nothing anywhere."""
    location, _, free_tokens = name.rpartition(":")
    return name in (*BUILT_IN, ENVIRONMENT, "length", "length_penalty") or (
        location == "length" and free_tokens.isdecimal()
    )


def solution_check(rewards: Sequence[object]) -> Callable[[Any], str | None] | None:
    """A function that says why these rewards cannot grade a solution. None if no built-in one reads solutions."""
    if any(reward in TEXT_REWARDS.values() for reward in rewards):
        return flaw_of
    if any(reward in (*BOX_REWARDS.values(), *POINT_REWARDS.values()) for reward in rewards):
        return _flaw_as_boxes
    if any(isinstance(reward, Judge) and reward.reads_solution for reward in rewards):
        return lambda solution: "it is empty" if solution is None else None
    return None


def is_metric(reward: object) -> bool:
    """Whether it is a built-in reward that says if an answer is right."""
    return isinstance(reward, Judge) or (reward in BUILT_IN.values() and reward not in FORMAT_REWARDS.values())


def scoring_reward(rewards: Sequence[Any]) -> Any:
    """Return the reward that a run's model is scored by: `accuracy`, or else its first metric, or else `accuracy`."""
    accuracy = builtin.accuracy_reward
    return accuracy if accuracy in rewards else next(filter(is_metric, rewards), accuracy)


def own_metric(names: Sequence[str]) -> str | None:
    """Return the name of the `scoring_reward` among a run's built-in rewards, if it is one of them."""
    named = {BUILT_IN[name]: name for name in names if name in BUILT_IN}
    return named.get(scoring_reward(list(named)))


def deciding_reward(rewards: Sequence[Any]) -> Any:
    """Return the reward that says if an answer is right: the first that is not about its form or its length."""
    return next((reward for reward in rewards if not is_about_form(reward)), rewards[0])


def is_about_form(reward: object) -> bool:
    return getattr(reward, "__name__", "").startswith(ABOUT_FORM)


def needs_solution(rewards: Sequence[object]) -> bool:
    return solution_check(rewards) is not None


def _flaw_as_boxes(solution: Any) -> str | None:
    is_sound = solution_boxes(solution) is not None
    return None if is_sound else "it is not one box [x1, y1, x2, y2] with an area, a list of those, or []"


def _named(reward: Any, name: str) -> Reward:
    """Note the name that a reward was found by, so that a task that names it too gets the same object."""
    reward.found_as = name
    return reward


def _find(name: str, max_completion_length: int | None) -> Reward:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if name == ENVIRONMENT:
        return environment_reward
    location, colon, function = name.rpartition(":")
    if is_built_in(name):
        return _named(_length_penalty(name, int(function) if colon else None, max_completion_length), name)
    if (folder := Path(name).expanduser()).is_dir():
        from open_r1.rewards.model import RewardModel  # it loads torch

        return _named(RewardModel(folder), name)
    if not colon or not location:
        raise UsageError(
            f"--reward_funcs: unknown reward {name}.{suggestion(name, [*BUILT_IN, 'judge', 'length'])} "
            f"Use {KNOWN_REWARDS}"
        )
    adapted = with_trl_signature(found := import_function(name, "--reward_funcs"))
    return found if adapted is found else _named(adapted, name)


def _length_penalty(name: str, free_tokens: int | None, max_tokens: int | None) -> Reward:
    if max_tokens is None or (free_tokens or 0) >= max_tokens:
        raise UsageError(f"--reward_funcs {name} needs a --max_completion_length above {free_tokens or 0}.")
    return builtin.length_penalty(int(_FREE_SHARE * max_tokens) if free_tokens is None else free_tokens, max_tokens)


def is_function(reward: Any) -> bool:
    """Whether a reward is a function, and not a reward model or the name of one."""
    return callable(reward) and not hasattr(reward, "named_parameters")  # this module imports no torch
