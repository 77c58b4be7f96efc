"""What answers one completion's turns: its tools, or a user's class."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from open_r1.data.turns import Turn
from open_r1.modeling.tool_format import Call
from open_r1.tools.context import ToolContext
from open_r1.tools.functions import Tool
from open_r1.tools.results import Shrink, Transition, WrongType, parts_of, read_step
from open_r1.tools.running import CallTimedOut, Runner

_MOST_FAILURES_IN_A_ROW = 3  # of `step`, after which its episode ends


@dataclass(frozen=True)
class Answer:
    turns: Sequence[Turn] = ()  # that the model reads
    ends: bool = False
    reward: float | None = None  # of the turn that it answers
    success: bool | None = None  # of the episode, if it ended here
    fault: str | None = None  # why the run cannot go on


class Environment(Protocol):
    def respond(self, text: str, calls: Sequence[Call], is_last: bool) -> Future[Answer] | None:
        """Start on the answer to a turn. None, or an answer to the last turn, ends the episode."""


@dataclass
class Toolbox:
    tools: Mapping[str, tuple[Tool, Callable[..., Any]]]
    context: ToolContext
    runner: Runner
    shrink: Shrink
    has_hung: bool = False

    def respond(self, text: str, calls: Sequence[Call], is_last: bool) -> Future[Answer] | None:
        return self.runner.start(self._answer(calls)) if calls and not is_last else None

    async def _answer(self, calls: Sequence[Call]) -> Answer:
        """Run a turn's calls: async ones together, and others in order, since they may share an object's state."""
        started = [asyncio.create_task(self._result(call)) if self._is_async(call) else None for call in calls]
        return Answer([await (task or self._result(call)) for call, task in zip(calls, started, strict=True)])

    def _is_async(self, call: Call) -> bool:
        return call.name in self.tools and inspect.iscoroutinefunction(self.tools[call.name][1])

    async def _result(self, call: Call) -> Turn:
        try:
            if call.flaw or call.name not in self.tools:
                raise ValueError(call.flaw or f"Tool {call.name:.80} not found.")
            tool, function = self.tools[call.name]
            bound = functools.partial(function, **tool.arguments(call.arguments, self.context))
            parts = await self.runner.call(bound, lambda result: parts_of(result, self.shrink, takes_any=True))
            return Turn("tool", parts, call.name)
        except Exception as error:  # noqa: BLE001 (the model gets it, and it is counted)
            self.has_hung |= isinstance(error, CallTimedOut)
            source = f"The tool {call.name}" if call.name in self.tools else "A call of no known tool"
            return self.runner.error_turn("tool", call.name[:80], error, source)


@dataclass
class Stepper:
    """Answers each turn with the `step` of a user's `--environment`."""

    instance: Any
    runner: Runner
    shrink: Shrink
    has_answered: bool = False
    error: Exception | None = None  # the latest
    _failures_in_a_row: int = 0
    _said_success: bool | None = None

    @property
    def name(self) -> str:
        return f"{type(self.instance).__name__}.step"

    def respond(self, text: str, calls: Sequence[Call], is_last: bool) -> Future[Answer]:
        return self.runner.start(self._answer(text))

    async def _answer(self, text: str) -> Answer:
        try:
            step = functools.partial(self.instance.step, text)
            read = functools.partial(read_step, shrink=self.shrink)
            transition: Transition = await self.runner.call(step, read, owner=self.instance)
        except WrongType as error:
            forms = "an observation, (observation, reward, done) or (observation, reward, terminated, truncated, info)"
            return Answer(ends=True, fault=f"{self.name} must return None, {forms}. {error}")
        except Exception as error:  # noqa: BLE001 (the model gets it, and it is counted)
            self.error, self._failures_in_a_row = error, self._failures_in_a_row + 1
            turn = self.runner.error_turn("user", None, error, self.name)
            return Answer([turn], ends=self._failures_in_a_row == _MOST_FAILURES_IN_A_ROW)
        self.has_answered, self._failures_in_a_row = True, 0
        turns = [] if transition.parts is None else [Turn("user", transition.parts)]
        return Answer(turns, not turns, transition.reward, self._success(transition))

    def _success(self, transition: Transition) -> bool:
        """What the environment last said of that, or else whether the game has ended on a reward."""
        if transition.success is not None:
            self._said_success = transition.success
        if self._said_success is not None:
            return self._said_success
        return transition.is_terminal and (transition.reward or 0) > 0
