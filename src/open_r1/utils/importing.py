"""Users' functions: importing the one that a flag names, and an event loop for those that are async."""

import asyncio
import hashlib
import importlib
import importlib.util
import inspect
import logging
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from open_r1.utils.errors import UsageError, describe_failure, suggestion

logger = logging.getLogger(__name__)


def import_function(name: str, flag: str) -> Callable[..., Any]:
    """Import a function named `path/to/file.py:function` or `package.module:function`.

    The name may come from a config, a mix or a stranger's run.json, so this says what it runs before it does.
    """
    location, _, function = name.rpartition(":")
    try:
        module = _load_file(Path(location).expanduser(), flag) if location.endswith(".py") else _import(location, flag)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{flag}: cannot import {location}: {describe_failure(error)}") from error
    if not callable(getattr(module, function, None)):
        raise UsageError(f"{flag}: {location} has no function {function}.{suggestion(function, vars(module))}")
    return getattr(module, function)


def function_name(function: Any) -> str:
    """Return a function's name as a flag would give it."""
    if isinstance(function, str):
        return function
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}:{named.__qualname__}"


def takes_keyword(signature: inspect.Signature, name: str) -> bool:
    """Whether a function names this parameter, or takes `**kwargs`."""
    return any(one.name == name or one.kind is one.VAR_KEYWORD for one in signature.parameters.values())


def code_digest(functions: Iterable[Any]) -> str:
    """A hash of the files that define these functions or classes, and of the imported files in their folders."""
    modules = {inspect.getmodule(inspect.unwrap(function)) for function in functions}
    files = {Path(file).resolve() for module in modules if (file := getattr(module, "__file__", None))}
    folders = {file.parent for file in files if not file.is_relative_to(Path(__file__).resolve().parents[1])}
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")  # a lazy module would load what it is asked for
        if file and "site-packages" not in file and not folders.isdisjoint(Path(file).resolve().parents):
            files.add(Path(file).resolve())
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files) if file.is_file())).hexdigest()


def _load_file(path: Path, flag: str) -> ModuleType:
    name = f"reward file {path.resolve()}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if not path.is_file() or spec is None or spec.loader is None:
            raise UsageError(f"{flag}: the file {path} does not exist.")
        logger.info(f"{flag}: importing {path}, which runs its code.")
        sys.path.append(str(path.resolve().parent))  # so that it can import the files beside it
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _import(name: str, flag: str) -> ModuleType:
    if name not in sys.modules:
        logger.info(f"{flag}: importing {name}, which runs its code.")
    if "" not in sys.path:  # as under `python -m`, whichever way the command was started
        sys.path.insert(0, "")
    return importlib.import_module(name)


def running_event_loop(name: str) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=name, daemon=True).start()
    return loop
