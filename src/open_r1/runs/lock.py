"""One job at a time in a folder. The lock is the kernel's, so it ends with its process, however that ends."""

import datetime
import json
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from open_r1.utils.errors import UsageError
from open_r1.utils.files import make_output_dir, write_json
from open_r1.utils.processes import ONE_PROCESS, Processes

logger = logging.getLogger(__name__)

_LOCK = ".lock"
_HOLDER = ".lock.json"
_held: set[Path] = set()


@contextmanager
def locked(folder: str | Path, command: str, processes: Processes = ONE_PROCESS, nests: bool = False) -> Iterator[None]:
    """Create the folder and keep other jobs out of it. Every process calls this, and the first holds the lock.

    With `nests`, a lock that this process already has counts as this job's.
    """
    with ExitStack() as stack:
        processes.on_first(lambda: stack.enter_context(_holding(Path(folder), command, nests)))
        yield


@contextmanager
def _holding(folder: Path, command: str, nests: bool) -> Iterator[None]:
    make_output_dir(folder)
    folder = folder.resolve()
    if nests and folder in _held:
        yield
        return
    lock = FileLock(folder / _LOCK)
    try:
        if folder in _held:
            raise Timeout(lock.lock_file)
        lock.acquire(timeout=0)
    except Timeout:
        raise UsageError(
            f"--output_dir {folder} is in use by {_holder(folder)}. Wait for it to end, or choose another folder."
        ) from None
    except OSError as error:
        raise UsageError(f"--output_dir {folder} cannot be written: {error.strerror}.") from error
    _held.add(folder)
    try:
        job = {"command": command, "pid": os.getpid(), "host": socket.gethostname()}
        since = datetime.datetime.now().astimezone().isoformat(" ", "seconds")
        try:
            write_json(folder / _HOLDER, job | {"since": since, "slurm_job": os.environ.get("SLURM_JOB_ID")})
        except OSError as error:  # on a full disk, --overwrite_output_dir must still get to make room
            logger.warning(f"Could not write {folder / _HOLDER}: {error.strerror}.")
        yield
    finally:
        _held.remove(folder)
        for name in (_HOLDER, _LOCK):  # while it is held. filelock gives up a file that it finds unlinked.
            (folder / name).unlink(missing_ok=True)
        lock.release()


def _holder(folder: Path) -> str:
    try:
        job = json.loads((folder / _HOLDER).read_bytes())
    except FileNotFoundError:
        return "another job"
    slurm = f", Slurm job {job['slurm_job']}" if job["slurm_job"] else ""
    return f"open-r1 {job['command']} (process {job['pid']} on {job['host']}{slurm}, since {job['since']})"
