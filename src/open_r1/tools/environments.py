"""What answers one completion's turns: its tools, or a user's class."""

import functools
import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from open_r1.data.turns import Turn
from open_r1.modeling.tool_format import Call
from open_r1.tools.context import ToolContext
from open_r1.tools.functions import Tool
from open_r1.tools.running import Failures, parts_of, start

Response = Future[list[Turn]]  # no turns end the episode


class Environment(Protocol):
    def respond(self, text: str, calls: Sequence[Call], is_last: bool) -> Response | None:
        """Start on the answer to a turn. None, or an answer to the last turn, ends the episode."""


@dataclass
class Toolbox:
    tools: Mapping[str, tuple[Tool, Callable[..., Any]]]
    context: ToolContext
    failures: Failures
    has_hung: bool = False

    def respond(self, text: str, calls: Sequence[Call], is_last: bool) -> Response | None:
        return start(functools.partial(self._results, calls)) if calls and not is_last else None

    def _results(self, calls: Sequence[Call]) -> list[Turn]:
        """Run a turn's calls: async ones together, and others in order, since they may share an object's state."""
        started = {index: self._start(call) for index, call in enumerate(calls) if self._is_async(call)}
        return [self._result(call, *started.get(index) or self._start(call)) for index, call in enumerate(calls)]

    def _is_async(self, call: Call) -> bool:
        return call.name in self.tools and inspect.iscoroutinefunction(self.tools[call.name][1])

    def _start(self, call: Call) -> tuple[Future[Any], float]:
        try:
            if call.flaw or call.name not in self.tools:
                raise ValueError(call.flaw or f"Tool {call.name:.80} not found.")
            tool, function = self.tools[call.name]
            future = start(functools.partial(function, **tool.arguments(call.arguments, self.context)))
        except ValueError as error:
            (future := Future[Any]()).set_exception(error)
        return future, time.monotonic()

    def _result(self, call: Call, future: Future[Any], began: float) -> Turn:
        try:
            return Turn("tool", parts_of(self.failures.result(future, time.monotonic() - began), True), call.name)
        except BaseException as error:  # noqa: BLE001 (the model gets it, and it is counted)
            self.has_hung |= not future.done()
            source = f"The tool {call.name}" if call.name in self.tools else "A call of no known tool"
            return self.failures.turn("tool", call.name[:80], error, source)


@dataclass
class Stepper:
    """Answers each turn with the `step` of a user's `--environment`."""

    instance: Any
    failures: Failures

    def respond(self, text: str, calls: Sequence[Call], is_last: bool) -> Response:
        return start(functools.partial(self._step, text))

    def _step(self, text: str) -> list[Turn]:
        try:
            result = self.failures.result(start(functools.partial(self.instance.step, text)))
            return [] if result is None else [Turn("user", parts_of(result, takes_any=False))]
        except BaseException as error:  # noqa: BLE001 (the model gets it, and it is counted)
            return [self.failures.turn("user", None, error, f"{type(self.instance).__name__}.step")]
