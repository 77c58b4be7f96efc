"""Calling a run's reward functions on a batch, so that a mistake stops the run with the function's name and the row.

Training, validation, `eval` and `regrade` all call them here.
"""

import asyncio
import functools
import inspect
import itertools
import numbers
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from open_r1.data.columns import SIZE_COLUMNS
from open_r1.rewards.judge_server import JudgeUnavailable
from open_r1.rewards.lookup import ABOUT_FORM, Reward
from open_r1.rewards.watchdog import watching
from open_r1.utils.errors import RewardFailed, UsageError, describe_failure
from open_r1.utils.flags import flag
from open_r1.utils.importing import running_event_loop, takes_keyword

Values = list[float | None]
_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_IMAGE_ARGUMENTS = ("images", "videos", *SIZE_COLUMNS)
DECIDING = "deciding_reward"
# Not given to a function that has no place for them.
_OPTIONAL_ARGUMENTS = ("question_text", "option_texts", "group_index", "task", "box_order", DECIDING)
_LARGEST_REWARD = 1e18  # rewards are squared in float32


@dataclass
class TimeoutFlags:
    reward_timeout: float | None = flag(None, "Seconds that one call of a reward function may take. Default: no limit.")


@dataclass(frozen=True)
class RewardCaller:
    timeout: float | None = None
    is_terminating: Callable[[], bool] = lambda: False

    def __post_init__(self) -> None:
        if self.timeout is not None and not self.timeout > 0:
            raise UsageError(f"--reward_timeout is {self.timeout}, and must be above 0.")

    def __call__(
        self,
        rewards: Mapping[str, Reward],
        arguments: Mapping[str, Any],
        rows: Sequence[object],
        applies: Mapping[str, Sequence[bool]] | None = None,
        under_way: Mapping[str, Callable[[], Values]] | None = None,
    ) -> dict[str, Values]:
        """Call each function, and return its values by its name. `rows` names each completion's row.

        A function gets only the completions that it `applies` to. Async ones run together, after the others.
        Those that take `deciding_reward` run last. One that is `under_way` is not called, but waited for.
        """
        masks = {name: applies[name] if applies else [True] * len(rows) for name in rewards}
        bonuses = {name: reward for name, reward in rewards.items() if is_bonus(reward)}
        plain = {name: rewards[name] for name in rewards if name not in bonuses and name not in (under_way or {})}
        values = self._call(plain, arguments, rows, masks)
        for name, wait in (under_way or {}).items():
            with watching(name, self.timeout, self.is_terminating, began=time.monotonic()):
                values[name] = wait()
        if bonuses:
            deciding = [name for name in rewards if name in values and not name.startswith(ABOUT_FORM)]
            paid = [next((values[name][i] for name in deciding if masks[name][i]), None) for i in range(len(rows))]
            values |= self._call(bonuses, {**arguments, DECIDING: paid}, rows, masks)
        return {name: values[name] for name in rewards}

    def _call(
        self,
        rewards: Mapping[str, Reward],
        arguments: Mapping[str, Any],
        rows: Sequence[object],
        masks: Mapping[str, Sequence[bool]],
    ) -> dict[str, Values]:
        calls = {
            name: functools.partial(
                guarded(reward, name, _kept(rows, masks[name])), **_narrowed(arguments, masks[name])
            )
            for name, reward in rewards.items()
            if any(masks[name])
        }
        values: dict[str, Values] = {}
        for name, call in calls.items():
            if not inspect.iscoroutinefunction(call):
                with watching(name, self.timeout, self.is_terminating, began=time.monotonic()):
                    values[name] = call()
        began = time.monotonic()
        started: dict[str, Future[Values]] = {
            name: asyncio.run_coroutine_threadsafe(calls[name](), _event_loop(os.getpid()))
            for name in calls
            if name not in values
        }
        try:
            for name, future in started.items():
                with watching(name, self.timeout, self.is_terminating, began):
                    values[name] = future.result()
        finally:
            for future in started.values():
                future.cancel()
        return {name: _spread(values.get(name, ()), masks[name]) for name in rewards}


def _narrowed(arguments: Mapping[str, Any], mask: Sequence[bool]) -> dict[str, Any]:
    if all(mask):
        return dict(arguments)
    kept = {name: _kept(value, mask) if isinstance(value, list) else value for name, value in arguments.items()}
    return kept | {"log_extra": lambda name, values: arguments["log_extra"](name, _spread(values, mask))}


def _kept(values: Sequence[Any], mask: Sequence[bool]) -> list[Any]:
    return list(itertools.compress(values, mask))


def _spread(values: Sequence[Any], mask: Sequence[bool]) -> list[Any]:
    given = iter(values)
    return [next(given, None) if is_kept else None for is_kept in mask]


@functools.cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """The event loop for async rewards.

    It lasts as long as the process, since an async function's clients belong to the loop that first used them.
    """
    return running_event_loop("async rewards")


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
    signature = inspect.signature(reward)
    unwanted = [name for name in _OPTIONAL_ARGUMENTS if not takes_keyword(signature, name)]
    if "log_part" not in signature.parameters:  # it is no keyword of users' rewards
        unwanted.append("log_part")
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
        if value is not None and not (isinstance(value, numbers.Real) and abs(float(value)) < _LARGEST_REWARD):
            raise RewardFailed(
                f"The reward function {name} returned {value!r:.60} for {row}. "
                "It must return a finite number, or None where it does not apply."
            )
    return [None if value is None else float(value) for value in values]


def _all_of(rows: Sequence[object]) -> str:
    named = list(dict.fromkeys(map(str, rows)))
    return "; ".join(named[:4]) + (f" and {len(named) - 4} more rows" if len(named) > 4 else "")
