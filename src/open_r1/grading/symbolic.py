"""math-verify, in a process of its own, with a bound on its CPU time.

Its own timeout needs the main thread, cannot interrupt a long call into C, and counts wall time, which would make a
verdict depend on the machine's load. loky starts the process without importing the caller's main script again.
"""

import functools
import logging
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from collections import defaultdict
from typing import Any

CPU_SECONDS = 3.0  # for one comparison
_WORKER_BYTES = 4 << 30
_LATEX = str.maketrans({"≠": "\\neq ", "≤": "\\leq ", "≥": "\\geq ", "±": "\\pm ", "∞": "\\infty ", "\n": " "})
_locks: dict[int, threading.Lock] = defaultdict(threading.Lock)


class CheckStopped(Exception):
    """A comparison ran out of CPU time or memory."""


@functools.lru_cache(maxsize=65536)
def same_formula(answer: str, solution: str) -> bool:
    """Whether two LaTeX formulas are equal. The first call starts the process, which takes a second or two."""
    from loky import BrokenProcessPool

    with _locks[os.getpid()]:  # one at a time, so that a check that ends the process takes no other with it
        pool = _pool(os.getpid())
        try:
            return pool.submit(_verify_within, CPU_SECONDS, answer, solution).result()
        except (BrokenProcessPool, MemoryError) as error:
            _pool.cache_clear()
            raise CheckStopped from error


def verify(answer: str, solution: str) -> bool:
    import math_verify
    from latex2sympy2_extended import NormalizationConfig

    # Its removal of units would read `3h` as 3, and its fallbacks would grade a fragment of what it cannot parse.
    whole = math_verify.LatexExtractionConfig(
        normalization_config=NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True)
    )
    gold, given = (
        math_verify.parse(f"${text.translate(_LATEX)}$", [whole], "no_fallback", "first_match", parsing_timeout=None)
        for text in (solution, answer)
    )
    return bool(math_verify.verify(gold, given, float_rounding=12, timeout_seconds=None))


@functools.cache
def _pool(process_id: int) -> Any:
    """This process's pool. A forked child cannot use its parent's."""
    from loky import ProcessPoolExecutor

    multiprocessing.current_process().daemon = False  # a daemon may start no process, though this one ends with it
    pool = ProcessPoolExecutor(max_workers=1)
    pool.submit(_prepare_worker, process_id).result()  # so that a failure to start is an error, and no verdict
    return pool


def _prepare_worker(parent_id: int) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent_id:
            time.sleep(0.5)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    os.setpgrp()  # away from Ctrl-C and SIGTERM: a run that is stopped still grades its last step
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timeout is off
    verify(r"x^2 < \frac{\log 3}{2}", "(1, 2]")  # its imports are no part of a check's time
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_WORKER_BYTES, _WORKER_BYTES))


def _verify_within(cpu_seconds: float, answer: str, solution: str) -> bool:
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # the kernel then ends the process
    verdict = verify(answer, solution)
    signal.setitimer(signal.ITIMER_PROF, 0)
    return verdict
