"""An error on one process ends all of them, with that error.

Left alone, the others would wait in a collective until its timeout, or report only a closed connection.
"""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from open_r1.utils.errors import UsageError, first_line

_POLL_SECONDS = 0.5
_SECONDS_TO_BE_HEARD = 10


@contextmanager
def exiting_together() -> Iterator[None]:
    """Tell the other processes of an error inside, and exit at once on hearing of theirs.

    For a command's main thread, once the process group exists.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        yield
        return
    # The launcher's key-value store, on a connection of our own. It answers while collectives are stuck.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"open_r1/{attempt}", dist.distributed_c10d._get_default_store().clone())
    is_over = threading.Event()
    listener = threading.Thread(target=_listen, args=(store, is_over), daemon=True)
    listener.start()
    try:
        try:
            yield
        finally:
            is_over.set()
            listener.join()
    except Exception as error:
        with suppress(dist.DistError):  # the store went down with another process, so there is nobody to tell
            _announce(store, error)
        raise


def _listen(store: Any, is_over: threading.Event) -> None:
    with suppress(dist.DistError):  # likewise; the main thread's next collective will say so
        while not is_over.wait(_POLL_SECONDS):
            if store.check(["error"]):
                _exit_with(store, json.loads(store.get("error")))


def _announce(store: Any, error: Exception) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the launcher must not cut the traceback off
    is_usage = isinstance(error, UsageError)
    message = str(error) if is_usage else f"{type(error).__name__}: {first_line(error)}"
    ours = {"rank": dist.get_rank(), "message": message, "status": 2 if is_usage else 1}
    first = json.loads(store.compare_set("error", "", json.dumps(ours)))
    if first != ours:  # ours is the same error, or follows from that one
        _exit_with(store, first)
    _wait_until_all_have_heard(store)


def _exit_with(store: Any, failure: dict[str, Any]) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":  # once in each node's log
        print(f"error on rank {failure['rank']}: {failure['message']}", file=sys.stderr, flush=True)
    with suppress(dist.DistError):
        store.add("heard", 1)
        _wait_until_all_have_heard(store)
    os._exit(failure["status"])


def _wait_until_all_have_heard(store: Any) -> None:
    """Wait for the others to read the error. The launcher ends them, and perhaps the store, as soon as one exits."""
    deadline = time.monotonic() + _SECONDS_TO_BE_HEARD
    while store.add("heard", 0) < dist.get_world_size() - 1 and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS / 5)
