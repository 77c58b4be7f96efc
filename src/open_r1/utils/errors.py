"""The ways that a command ends without a traceback."""

import difflib
import errno
import sysconfig
import traceback
from collections.abc import Iterable


class UsageError(ValueError):
    """A wrong flag, file or row. Commands print its message without a traceback and exit with status 2."""


class CannotContinue(UsageError):
    """A run must stop, though its finished steps are sound. It saves them first."""


class RewardFailed(CannotContinue):
    """A reward function raised, returned what is no reward, or had to be stopped."""


class FunctionFailed(RewardFailed):
    """A function that changes the algorithm raised, or returned what it must not. The run saves as for a reward."""


class CheckFailed(Exception):
    """A command's result is a no. It is printed as any result is, and the exit status is 1."""


class Terminated(BaseException):
    """A run got SIGTERM, and has saved a checkpoint. Commands exit with status 143, as if the signal had ended them."""


class Interrupted(Terminated, KeyboardInterrupt):
    """A run got Ctrl-C, and has saved a checkpoint. Commands exit with status 130."""


def suggestion(typed: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name closest to a mistyped one, or nothing."""
    closest = difflib.get_close_matches(typed, list(known), n=1)
    return f" Did you mean {closest[0]}?" if closest else ""


def first_line(error: BaseException) -> str:
    """What a library's error says, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def is_out_of_space(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("can't allocate memory", "out of memory", "bad_alloc")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def describe_failure(error: BaseException) -> str:
    """Describe an error in a user's code, with the line of theirs that it came through."""
    ours = __file__.removesuffix("utils/errors.py")
    not_theirs = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), ours, "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(not_theirs)]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {first_line(error)}{where}"
