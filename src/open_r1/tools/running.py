"""Running users' code beside decoding, so that nothing it does can stop a run."""

import asyncio
import functools
import inspect
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any, TypeVar

from PIL import Image

from open_r1.data.images import load_image
from open_r1.data.turns import Turn
from open_r1.utils.errors import describe_failure
from open_r1.utils.importing import running_event_loop
from open_r1.utils.processes import rank_logger

Result = TypeVar("Result")

_LONGEST_ERROR = 500  # characters
_SECONDS_FOR_A_LOOP_TO_ANSWER = 1.0

# Not the rewards' loop, which a tool that blocks would take with it.
_event_loop = functools.cache(lambda process: running_event_loop("async tools"))


def start(function: Callable[[], Result]) -> Future[Result]:
    """Start a call on the event loop if it is async, or else on a daemon thread, which lets the process exit."""
    if inspect.iscoroutinefunction(function):
        return asyncio.run_coroutine_threadsafe(_guarded(function), _event_loop(os.getpid()))
    future = Future[Result]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:  # noqa: BLE001 (whoever reads the future gets it)
            future.set_exception(error)

    threading.Thread(target=run, name="tool", daemon=True).start()
    return future


async def _guarded(function: Callable[[], Any]) -> Any:
    try:
        return await function()
    except SystemExit as error:  # it would end the loop's thread
        raise RuntimeError(f"it called exit({error.code})") from error


def _leave_a_blocked_loop() -> None:
    """Give later calls a new event loop if an async function is blocking the current one."""
    loop, answered = _event_loop(os.getpid()), threading.Event()
    loop.call_soon_threadsafe(answered.set)
    if not answered.wait(_SECONDS_FOR_A_LOOP_TO_ANSWER) and loop is _event_loop(os.getpid()):
        _event_loop.cache_clear()


@dataclass
class Failures:
    """Turns a failure into a message for the model, and logs the first of each kind."""

    timeout: float
    _logged: set[tuple[str, type]] = field(default_factory=set)

    def result(self, future: Future[Result], seconds_gone: float = 0) -> Result:
        if not wait([future], max(self.timeout - seconds_gone, 0)).done:
            if future.cancel():  # it is async. A thread cannot be stopped, and runs on
                _leave_a_blocked_loop()
            raise TimeoutError(f"No answer within {self.timeout:g} seconds.")
        return future.result()

    def turn(self, role: str, name: str | None, error: BaseException, source: str) -> Turn:
        """Turn an error into a message in TRL's form. `source` names the code, never a name the model made up."""
        if (source, type(error)) not in self._logged:
            self._logged.add((source, type(error)))
            rank_logger.warning(
                f"{source} gave the model an error: {whole_characters(describe_failure(error)):.300}. "
                "More of this kind are only counted, in tools/failure_frequency."
            )
        message = str({"error": (str(error) or type(error).__name__)[:_LONGEST_ERROR]})
        return Turn(role, (message,), name and whole_characters(name), is_error=True)


def parts_of(result: Any, takes_any: bool) -> tuple[Any, ...]:
    """Split a result into text and images. It may be either, or a list of them or of TRL's parts.

    With `takes_any`, anything else is shown as its `str`, and so is a list of plain strings, such as a search's.
    """
    given = list(result) if isinstance(result, list | tuple) else [result]
    items = list(map(_content, given))
    images = [item for item in items if isinstance(item, Image.Image)]
    are_parts = all(isinstance(item, str | Image.Image) for item in items)
    if takes_any and not images and (not are_parts or all(isinstance(item, str) for item in given)):
        items = [str(result)]
    elif not are_parts:
        raise TypeError(f"{result!r:.60} is not text, an image or a list of those.")
    if any(0 in image.size for image in images):
        raise ValueError("The image is empty.")
    return tuple(whole_characters(item) if isinstance(item, str) else load_image(item) for item in items)


def whole_characters(text: str) -> str:
    """Replace halves of characters, which could not be tokenized."""
    return text.encode(errors="replace").decode()


def _content(item: Any) -> Any:
    is_part = isinstance(item, Mapping) and item.get("type") in ("text", "image") and item["type"] in item
    return item[item["type"]] if is_part else item
