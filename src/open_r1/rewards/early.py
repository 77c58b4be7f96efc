"""Calling rewards on the groups that have ended, while the others still decode."""

import functools
import math
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from open_r1.rewards import builtin
from open_r1.rewards.calling import Values, is_bonus
from open_r1.rewards.lookup import Reward, is_function

Log = Callable[[str, Any], None]
# (completions, `log_metric`, `log_extra`) -> the values of each reward, by its name
Call = Callable[[Sequence[Any], Log, Log], Mapping[str, Values]]


def grades_early(reward: Reward) -> bool:
    """Whether a reward may be called on any part of a batch, and off the main thread. A user's has to say so."""
    if not is_function(reward) or is_bonus(reward):
        return False
    function = reward.func if isinstance(reward, functools.partial) else reward
    return getattr(function, "grades_early", False) or getattr(function, "__module__", None) == builtin.__name__


class EarlyCalls:
    """One batch's calls. They run on a thread, one at a time, each with all the groups that are waiting by then."""

    def __init__(self, names: Sequence[str], call: Call) -> None:
        self.names, self._call = names, call
        self._waiting: queue.SimpleQueue[Mapping[Any, Any] | None] = queue.SimpleQueue()
        self._done: Future[None] = Future()
        self._values: dict[Any, dict[str, float | None]] = {}  # by completion
        self._columns: dict[str, dict[Any, Any]] = defaultdict(dict)
        self._metrics: dict[str, list[tuple[float, int]]] = defaultdict(list)  # each with its number of completions
        threading.Thread(target=self._work, name="early rewards", daemon=True).start()  # so that none holds up an exit

    def add(self, group: Mapping[Any, Any]) -> None:
        """Take a group's completions, each under a key of its own."""
        self._waiting.put(group)

    def close(self) -> None:
        self._waiting.put(None)

    def values(self, name: str, keys: Sequence[Any]) -> Values:
        """Wait for all calls, and return one reward's values. A call's error is raised here."""
        self._done.result()
        return [self._values[key][name] for key in keys]

    def replay_logs(self, keys: Sequence[Any], log_metric: Log, log_extra: Log) -> None:
        """Log what the calls have logged, as one call on these completions would."""
        for name, parts in self._metrics.items():
            mean = math.fsum(value * count for value, count in parts) / sum(count for _, count in parts)
            log_metric(name, round(mean, 12))  # or it would depend on which groups ended together
        for name, by_key in self._columns.items():
            log_extra(name, [by_key.get(key) for key in keys])

    def _work(self) -> None:
        try:
            is_closed = False
            while not is_closed:
                groups = [self._waiting.get(), *(self._waiting.get() for _ in range(self._waiting.qsize()))]
                is_closed = groups[-1] is None
                if completions := {key: one for group in filter(None, groups) for key, one in group.items()}:
                    self._grade(completions)
            self._done.set_result(None)
        except BaseException as error:  # noqa: BLE001 (`values` raises it)
            self._done.set_exception(error)

    def _grade(self, completions: Mapping[Any, Any]) -> None:
        values = self._call(
            list(completions.values()),
            lambda name, value: self._metrics[name].append((float(value), len(completions))),
            lambda name, column: self._columns[name].update(zip(completions, column, strict=True)),
        )
        for index, key in enumerate(completions):
            self._values[key] = {name: own[index] for name, own in values.items()}
