"""`open-r1 launch`: torchrun, except that a run which is told to stop gets the time to save.

torchrun kills its workers 30 s after it has passed a signal on, and torch 2.11 has no option for that time.
"""

import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import psutil
from torch.distributed import run
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from open_r1.utils.errors import UsageError

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_POLL_SECONDS = 0.1


def main(argv: Sequence[str]) -> NoReturn:
    """Take torchrun's arguments, and exit with the status of the first worker that failed."""
    parser = run.get_args_parser()
    parser.prog, parser.description = "open-r1 launch", "torchrun, which waits for the save after SIGTERM or Ctrl-C."
    parser.error = _refuse  # type: ignore[method-assign]
    flags = parser.parse_args(argv)
    ours = {number.name for number in _STOP_SIGNALS}
    flags.signals_to_handle = ",".join(name for name in flags.signals_to_handle.split(",") if name.strip() not in ours)
    for number in _STOP_SIGNALS:
        signal.signal(number, _stop)
    try:
        run.run(flags)
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode > 0:  # it has said why
            sys.exit(failure.exitcode)
        print(f"error: rank {rank} was killed by {failure.signal_name()}.", file=sys.stderr)
        sys.exit(128 - failure.exitcode)
    sys.exit(0)


def _refuse(message: str) -> NoReturn:
    raise UsageError(f"{message}. open-r1 launch takes torchrun's arguments: see open-r1 launch --help.")


def _stop(number: int, frame: object) -> NoReturn:
    """Pass the signal on, and wait for one worker to end, by when all have saved. torchrun then ends the others."""
    workers = psutil.Process().children()
    with suppress(psutil.NoSuchProcess):
        for worker in workers:
            worker.send_signal(number)
        while workers and all(worker.status() != psutil.STATUS_ZOMBIE for worker in workers):
            time.sleep(_POLL_SECONDS)
    raise SignalException(f"Stopped by {signal.Signals(number).name}", signal.Signals(number))
