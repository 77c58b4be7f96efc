"""math-verify, in processes that can be killed.

Its own timeout is a Python signal handler, which needs the main thread and cannot interrupt a long integer
operation. Here a server imports it once and forks a worker for each concurrent caller, and the kernel ends a worker
that runs over.
"""

import atexit
import functools
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection

SECONDS_FOR_A_CHECK = 0.8
_WORKER_BYTES = 4 << 30
_WARM_UP = [("x^{2}+2x+1", "(x+1)^{2}"), (r"\frac{\sqrt{3}}{2}y", r"\sin(\pi/3)y"), ("(1,2]", "y=2x-1"), ("x<1", "3!")]


class CheckStopped(Exception):
    """A comparison ran out of time or memory."""


@functools.lru_cache(maxsize=65536)
def same_formula(answer: str, solution: str) -> bool:
    """Whether two LaTeX formulas are equal. The first call also starts the server, which takes about a second.

    Raises `CheckStopped` if it runs over. That is not cached: the machine may only have been busy.
    """
    worker = _workers.take()
    try:
        worker.send((answer, solution))
        verdict = worker.recv() if worker.poll(SECONDS_FOR_A_CHECK) else None
    except (EOFError, OSError):  # it was killed
        verdict = None
    if verdict is None:
        worker.close()
        raise CheckStopped
    _workers.idle.append(worker)
    return verdict


class _Workers:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.idle: list[Connection] = []
        self._lock = threading.Lock()
        self._server: subprocess.Popen[bytes] | None = None

    def take(self) -> Connection:
        with self._lock:
            if self.idle:
                return self.idle.pop()
            if self._server is None or self._server.poll() is not None:
                self._start_server()
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self._control, [b"+"], [theirs.fileno()])
            return Connection(ours.detach())

    def stop(self) -> None:
        if self._server is not None:
            self._server.kill()
            self._server.wait()

    def _start_server(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            # -P keeps this folder off the path. A session of its own keeps Ctrl-C from printing a second traceback.
            command = [sys.executable, "-P", __file__, str(theirs.fileno())]
            self._server = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], stdout=subprocess.DEVNULL, start_new_session=True
            )
        if not self._control.recv(1):
            raise RuntimeError("math-verify did not start, so formulas cannot be graded. Its error is above.")


_workers = _Workers()
os.register_at_fork(after_in_child=_workers.reset)
atexit.register(_workers.stop)


def _verify(answer: str, solution: str) -> bool:
    import math_verify
    from latex2sympy2_extended import NormalizationConfig

    # Its removal of units would read `3h` as 3, and its fallbacks would grade a fragment of what it cannot parse.
    whole = math_verify.LatexExtractionConfig(
        normalization_config=NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True)
    )
    gold, given = (
        math_verify.parse(f"${text}$", [whole], "no_fallback", "first_match", parsing_timeout=None)
        for text in (solution, answer)
    )
    return bool(math_verify.verify(gold, given, float_rounding=12, timeout_seconds=None))


def _serve(control: socket.socket) -> None:
    """Fork a worker for each connection that arrives, until the parent is gone."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timeout is off
    for pair in _WARM_UP:
        _verify(*pair)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control.send(b"+")
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        if os.fork() == 0:
            control.close()
            _work(Connection(descriptors[0]))
            os._exit(0)
        os.close(descriptors[0])


def _work(caller: Connection) -> None:
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_WORKER_BYTES, _WORKER_BYTES))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    try:
        while True:
            request = caller.recv()
            signal.setitimer(signal.ITIMER_REAL, SECONDS_FOR_A_CHECK)
            verdict = _verify(*request)
            signal.setitimer(signal.ITIMER_REAL, 0)
            caller.send(verdict)
    except (EOFError, ConnectionError):  # the caller has gone
        return


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
