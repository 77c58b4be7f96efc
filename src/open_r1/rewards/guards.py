"""Calling a reward function so that its mistakes stop the run with its name and the row."""

import asyncio
import functools
import inspect
import itertools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from open_r1.data.columns import SIZE_COLUMNS
from open_r1.rewards.judge_server import JudgeUnavailable
from open_r1.rewards.lookup import ABOUT_FORM, Reward
from open_r1.utils.errors import RewardFailed, UsageError, describe_failure

_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_IMAGE_ARGUMENTS = ("images", "videos", *SIZE_COLUMNS)
DECIDING = "deciding_reward"
# Not given to a function that has no place for them.
_OPTIONAL_ARGUMENTS = ("question_text", "option_texts", "group_index", "task", "box_order", DECIDING)
_LARGEST = 1e18  # rewards are squared in float32


def reward_names(rewards: Iterable[Any]) -> list[str]:
    """The rewards' names as TRL logs them, made distinct."""
    return distinct([getattr(_unwrapped(reward), "__name__", type(_unwrapped(reward)).__name__) for reward in rewards])


def distinct(names: Sequence[str]) -> list[str]:
    """Number the names that repeat. Two lambdas would otherwise be logged as one reward."""
    return [f"{name}_{names[:i].count(name) + 1}" if name in names[:i] else name for i, name in enumerate(names)]


def is_bonus(reward: Reward) -> bool:
    """Whether it builds on what the deciding reward paid."""
    return DECIDING in inspect.signature(reward).parameters


def check_signatures(rewards: Sequence[Reward], column_names: Sequence[str]) -> None:
    """Refuse a reward that asks for a column which the data lacks.

    It would otherwise fail only after the first rollout.
    """
    if taken := {"prompts", "completions"}.intersection(column_names):
        raise UsageError(
            f"The data has a column {min(taken)}, which reward functions already get as an argument. Rename it."
        )
    columns = [name for name in column_names if name not in ("prompt", "completion")]
    given = dict.fromkeys([*_ARGUMENTS, *_IMAGE_ARGUMENTS, *_OPTIONAL_ARGUMENTS, *columns])
    named = list(zip(rewards, reward_names(rewards), strict=True))
    has_deciding = any(not is_bonus(reward) and not name.startswith(ABOUT_FORM) for reward, name in named)
    for reward, name in named:
        if is_bonus(reward) and not has_deciding:
            raise UsageError(
                f"The reward function {name} takes {DECIDING}. Add one to --reward_funcs, such as accuracy."
            )
        try:
            inspect.signature(reward).bind(**_taken(reward, given))
        except TypeError as error:
            raise UsageError(
                f"The reward function {name} cannot be called: {error}. It is given {', '.join(given)}, "
                "and should take those that it does not use as **kwargs."
            ) from error


def guarded(reward: Reward, name: str, rows: Sequence[object]) -> Reward:
    """Wrap `reward` in checks, for one call. `rows` names each completion's row. An async function stays one."""

    def call(**arguments: Any) -> list[float | None]:
        arguments = _taken(reward, arguments)
        try:
            values = reward(**arguments)
            values = list(values) if inspect.isgenerator(values) else values
        except Exception as error:
            raise _failure(reward, name, rows, arguments, error) from error
        return _checked(values, name, rows)

    async def call_async(**arguments: Any) -> list[float | None]:
        arguments, loop = _taken(reward, arguments), asyncio.get_running_loop()

        def blocking(**some: Any) -> Any:
            return asyncio.run_coroutine_threadsafe(reward(**some), loop).result()

        try:
            values = await reward(**arguments)
        except Exception as error:
            raise await asyncio.to_thread(_failure, blocking, name, rows, arguments, error) from error
        return _checked(values, name, rows)

    function: Any = _unwrapped(reward)
    return call_async if any(map(inspect.iscoroutinefunction, (function, function.__call__))) else call


def _taken(reward: Reward, arguments: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(reward).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    unwanted = () if takes_all else [name for name in _OPTIONAL_ARGUMENTS if name not in parameters]
    return {name: value for name, value in arguments.items() if name not in unwanted}


def _unwrapped(reward: Reward) -> Reward:
    return _unwrapped(reward.func) if isinstance(reward, functools.partial) else reward


def _failure(
    reward: Reward, name: str, rows: Sequence[object], arguments: Mapping[str, Any], error: Exception
) -> RewardFailed:
    """The error to raise for a failed call. It finds the row at fault by calling the function with each."""
    if isinstance(error, JudgeUnavailable):  # no row's fault, and it has had its retries
        return RewardFailed(str(error))
    start = 0
    for row, completions in itertools.groupby(rows):
        span = slice(start, start := start + len(list(completions)))
        try:
            reward(**{key: value[span] if isinstance(value, list) else value for key, value in arguments.items()})
        except Exception as alone:  # noqa: BLE001 (it is compared, and the first error is raised either way)
            if type(alone) is type(error):
                return RewardFailed(f"The reward function {name} failed on {row}: {describe_failure(alone)}")
    return RewardFailed(f"The reward function {name} failed on {_all_of(rows)}: {describe_failure(error)}")


def _checked(values: Any, name: str, rows: Sequence[object]) -> list[float | None]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or len(values) != len(rows):
        returned = f"{len(values)} values" if isinstance(values, list | tuple) else f"{values!r:.60}"
        raise RewardFailed(
            f"The reward function {name} returned {returned} for {len(rows)} completions ({_all_of(rows)}). "
            "It must return a list with a number or None for each."
        )
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    for value, row in zip(values, rows, strict=True):
        if value is not None and not (isinstance(value, numbers.Real) and abs(float(value)) < _LARGEST):
            raise RewardFailed(
                f"The reward function {name} returned {value!r:.60} for {row}. "
                "It must return a finite number, or None where it does not apply."
            )
    return [None if value is None else float(value) for value in values]


def _all_of(rows: Sequence[object]) -> str:
    named = list(dict.fromkeys(map(str, rows)))
    return "; ".join(named[:4]) + (f" and {len(named) - 4} more rows" if len(named) > 4 else "")
