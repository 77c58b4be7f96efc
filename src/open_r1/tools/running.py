"""Running users' code beside decoding: a bounded number of calls at once, each within its time."""

import asyncio
import contextlib
import functools
import inspect
import os
import threading
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any, TypeVar

from open_r1.data.turns import Turn
from open_r1.tools.results import whole_characters
from open_r1.utils.errors import describe_failure
from open_r1.utils.importing import running_event_loop
from open_r1.utils.processes import rank_logger

Result = TypeVar("Result")

_LONGEST_ERROR = 500  # characters
_SECONDS_FOR_A_LOOP_TO_ANSWER = 1.0
_SLOW_ANSWER = 0.1  # seconds
_LEAST_TIMEOUTS = 16  # in a row, before a batch's further calls are given up

# Users' async functions have a loop to themselves, since one that blocks would take the timeouts with it.
_users_loop = functools.cache(lambda process: running_event_loop("async tools"))
_own_loop = functools.cache(lambda process: running_event_loop("tool calls"))


class Runner:
    """Runs a process's calls. One that waits for a place holds no thread, and its time has not begun."""

    def __init__(self, timeout: float, concurrency: int) -> None:
        self.timeout, self.concurrency = timeout, concurrency
        self._waited = threading.local()
        self._seconds_to_answer = 0.0  # a moving average
        self._places = asyncio.Semaphore(concurrency)
        self._timeouts_in_a_row = 0
        self._logged: set[tuple[str, type]] = set()
        self._under_way: dict[int, Future[Any]] = {}  # by the `id` of their owner

    @property
    def seconds_waited(self) -> float:
        """The time in which this thread could do nothing else."""
        return getattr(self._waited, "seconds", 0.0)

    @property
    def seconds_worth_hiding(self) -> float:
        """What a turn waits for its answer, or 0 if that is too short to be worth starting before an update."""
        return self._seconds_to_answer if self._seconds_to_answer >= _SLOW_ANSWER else 0.0

    def time_answer(self, answer: Future[Any]) -> None:
        began = time.perf_counter()

        def note(_: Future[Any]) -> None:
            seconds = time.perf_counter() - began
            self._seconds_to_answer = 0.9 * (self._seconds_to_answer or seconds) + 0.1 * seconds

        answer.add_done_callback(note)

    def try_again(self) -> None:
        """Forget the timeouts. After many in a row, calls fail at once: each would take long and leave a thread."""
        self._timeouts_in_a_row = 0

    def start(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Start a coroutine that awaits `call`."""
        return asyncio.run_coroutine_threadsafe(work, _own_loop(os.getpid()))

    async def call(
        self,
        function: Callable[[], Any],
        read: Callable[[Any], Any] | None = None,
        is_timed: bool = True,
        owner: object = None,
    ) -> Any:
        """Call a user's function once a place is free. `read` takes its result, on a thread and in the same place.

        Calls with one `owner` take turns, so that a run that stops closes no environment in the middle of a step.
        """
        async with self._places:
            if is_timed and self._timeouts_in_a_row >= max(2 * self.concurrency, _LEAST_TIMEOUTS):
                raise CallTimedOut(f"The last calls had no answer within {self.timeout:g} seconds.")
            if (earlier := self._under_way.get(id(owner))) is not None:
                await _ends_within(earlier, self.timeout)
            future = _begin(function)
            if owner is not None:
                self._under_way[id(owner)] = future
            has_ended = await _ends_within(future, self.timeout if is_timed else None)
            if self._under_way.get(id(owner)) is future:  # it stays if this wait was cancelled
                del self._under_way[id(owner)]
            self._timeouts_in_a_row = 0 if has_ended else self._timeouts_in_a_row + 1
            if not has_ended:
                if future.cancel():  # it is async. A thread cannot be stopped, and runs on
                    await _ends_within(_begin(_leave_a_blocked_loop), None)
                raise CallTimedOut(f"No answer within {self.timeout:g} seconds.")
            if read is not None and future.exception() is None:
                await _ends_within(future := _begin(functools.partial(read, future.result())), None)
            return future.result()

    def results(self, work: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
        """Run coroutines together, and wait for all. The first error is raised, and what has not begun never does."""
        with self.waiting():
            futures = list(map(self.start, work))
            try:
                done, _ = wait(futures, return_when=FIRST_EXCEPTION)
                return [future.result() for future in futures if future in done]
            finally:
                for future in futures:
                    future.cancel()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self._waited.seconds = self.seconds_waited + time.perf_counter() - began

    def error_turn(self, role: str, name: str | None, error: BaseException, source: str) -> Turn:
        """Turn an error into a message in TRL's form. `source` names the code, never a name the model made up."""
        self.warn_once(source, error, "gave the model an error", "counted, in tools/failure_frequency")
        message = str({"error": (str(error) or type(error).__name__)[:_LONGEST_ERROR]})
        return Turn(role, (message,), name and whole_characters(name), is_error=True)

    def warn_once(self, source: str, error: BaseException, what: str, others: str) -> None:
        if (source, type(error)) not in self._logged:
            self._logged.add((source, type(error)))
            described = whole_characters(describe_failure(error))
            rank_logger.warning(f"{source} {what}: {described:.300}. More of this kind are only {others}.")


class CallTimedOut(TimeoutError):
    """The call may still be running."""


def _begin(function: Callable[[], Result]) -> Future[Result]:
    """Start a call on the users' loop if it is async, or else on a thread."""
    if inspect.iscoroutinefunction(function):
        return asyncio.run_coroutine_threadsafe(_guarded(function), _users_loop(os.getpid()))
    return on_a_thread(function)


def on_a_thread(function: Callable[[], Result]) -> Future[Result]:
    """Start a call on a daemon thread, which lets the process exit."""
    future = Future[Result]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:  # noqa: BLE001 (whoever reads the future gets it)
            future.set_exception(_as_exception(error))

    threading.Thread(target=run, name="tool", daemon=True).start()
    return future


async def _guarded(function: Callable[[], Any]) -> Any:
    try:
        return await function()
    except (SystemExit, KeyboardInterrupt) as error:
        raise _as_exception(error) from error


def _as_exception(error: BaseException) -> Exception:
    """An exit or an interrupt would end an event loop's thread, and `StopIteration` cannot leave a coroutine."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    return RuntimeError(f"it raised {error!r}").with_traceback(error.__traceback__)


async def _ends_within(future: Future[Any], seconds: float | None) -> bool:
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    future.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.set))
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(ended.wait(), seconds)
    return future.done()


def _leave_a_blocked_loop() -> None:
    """Give later calls a new event loop if an async function is blocking the current one."""
    loop, answered = _users_loop(os.getpid()), threading.Event()
    loop.call_soon_threadsafe(answered.set)
    if not answered.wait(_SECONDS_FOR_A_LOOP_TO_ANSWER) and loop is _users_loop(os.getpid()):
        _users_loop.cache_clear()
