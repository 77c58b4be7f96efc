"""Naming a reward function that hangs, and stopping it.

The function stays on the main thread, where those that use `signal.alarm`, as math-verify does, have to run. A second
thread watches the clock, and interrupts the first with a signal. A regular expression that backtracks lets no thread
run, so a timer on CPU time sends the same signal.
"""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from open_r1.utils.errors import RewardFailed

logger = logging.getLogger(__name__)

SECONDS_UNTIL_NAMED = 30.0
SECONDS_AFTER_SIGTERM = 5.0  # for a call to end by itself, so that its step is not lost
_POLL_SECONDS = 0.1
_CPU_SECONDS = 1.0


class _Interrupted(BaseException):
    """Stops a reward function that runs over. Not an `Exception`, which reward functions often catch whole."""


class _Call:
    def __init__(self, name: str, timeout: float | None, is_terminating: Callable[[], bool], began: float) -> None:
        self.is_over = threading.Event()
        self.failure: str | None = None
        self._name, self._timeout, self._is_terminating, self._began = name, timeout, is_terminating, began
        self._named_after, self._last_calm = SECONDS_UNTIL_NAMED, time.monotonic()

    def must_stop(self) -> bool:
        now, subject = time.monotonic(), f"The reward function {self._name}"
        self._last_calm = self._last_calm if self._is_terminating() else now
        if now - self._began > (seconds := self._named_after):
            self._named_after *= 4
            # An error, since the other ranks log nothing less.
            logger.error(f"{subject} has run for {seconds:g} s. --reward_timeout bounds a call.")
        if self._timeout is not None and now - self._began > self._timeout:
            self.failure = f"{subject} did not return within --reward_timeout {self._timeout:g} s."
        elif now - self._last_calm > SECONDS_AFTER_SIGTERM:
            self.failure = f"{subject} was still running after SIGTERM or Ctrl-C."
        return self.failure is not None

    def watch(self, thread: int | None) -> None:
        while not self.is_over.wait(_POLL_SECONDS):
            if self.must_stop() and thread is not None:  # again and again, in case a bare `except` swallows it
                signal.pthread_kill(thread, signal.SIGVTALRM)

    def interrupt(self, *signal_details: object) -> None:
        if not self.is_over.is_set() and self.must_stop():
            raise _Interrupted


@contextmanager
def watching(name: str, timeout: float | None, is_terminating: Callable[[], bool], began: float) -> Iterator[None]:
    """Raise `RewardFailed` if the body lasts beyond `timeout` seconds after `began`, or long after SIGTERM.

    Off the main thread, where no signal can be handled, the body is named but runs to its end.
    """
    call, is_main = _Call(name, timeout, is_terminating, began), threading.current_thread() is threading.main_thread()
    with _interruptible(call) if is_main else nullcontext():
        threading.Thread(target=call.watch, args=[threading.get_ident() if is_main else None], daemon=True).start()
        try:
            try:
                yield
            finally:
                call.is_over.set()
        except _Interrupted:
            call.is_over.set()  # the interruption may have come inside the `finally`
    if call.failure is not None:
        raise RewardFailed(call.failure)


@contextmanager
def _interruptible(call: _Call) -> Iterator[None]:
    previous = signal.signal(signal.SIGVTALRM, call.interrupt)
    timer = signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS, _CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
        if callable(previous):  # by default, a signal that is still on its way would end the process
            signal.signal(signal.SIGVTALRM, previous)
