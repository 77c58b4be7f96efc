"""Calling a run's reward functions on a batch. Training, validation, `eval` and `regrade` all do it here."""

import asyncio
import functools
import inspect
import itertools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from open_r1.rewards.guards import DECIDING, guarded, is_bonus
from open_r1.rewards.lookup import ABOUT_FORM, Reward
from open_r1.rewards.watchdog import watching
from open_r1.utils.errors import UsageError
from open_r1.utils.event_loop import running_event_loop
from open_r1.utils.flags import flag

Values = list[float | None]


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
    ) -> dict[str, Values]:
        """Call each function, and return its values by its name. `rows` names each completion's row.

        A function gets only the completions that it `applies` to. Async ones run together, after the others.
        Those that take `deciding_reward` run last.
        """
        masks = {name: applies[name] if applies else [True] * len(rows) for name in rewards}
        bonuses = {name: reward for name, reward in rewards.items() if is_bonus(reward)}
        values = self._call({name: rewards[name] for name in rewards if name not in bonuses}, arguments, rows, masks)
        if bonuses:
            deciding = [name for name in values if not name.startswith(ABOUT_FORM)]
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
