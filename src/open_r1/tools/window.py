"""A window on the history: which of an episode's turns and images the model is shown next."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from open_r1.data.turns import Turn
from open_r1.tools.results import Shrink, WrongType, parts_of
from open_r1.utils.errors import FunctionFailed, UsageError, describe_failure
from open_r1.utils.importing import function_name, import_function, takes_keyword

_ROLES = ("assistant", "user", "tool")


@dataclass(frozen=True)
class Window:
    keep_images: int | None
    history_func: "HistoryFunction | None"

    def shown(self, turns: Sequence[Turn], columns: Mapping[str, Any]) -> list[Turn]:
        shown = self.history_func(turns, columns) if self.history_func and turns else list(turns)
        return shown if self.keep_images is None else with_newest_images(shown, self.keep_images)


def with_newest_images(turns: Sequence[Turn], count: int) -> list[Turn]:
    """Leave out all but the last `count` images. All text stays."""
    older = sum(len(turn.images) for turn in turns) - count
    shown = []
    for turn in turns:
        if older > 0 and turn.images:
            numbers = itertools.count()
            parts = tuple(part for part in turn.parts if isinstance(part, str) or next(numbers) >= older)
            older, turn = older - len(turn.images), replace(turn, parts=parts)
        shown.append(turn)
    return shown


class HistoryFunction:
    """A user's `--history_func`. It takes and returns turns as reward functions get them."""

    def __init__(self, given: Callable[..., Any] | str, shrink: Shrink) -> None:
        if isinstance(given, str) and not given.rpartition(":")[0]:
            raise UsageError(f"--history_func cannot be {given}. Use path/to/file.py:function or module:function.")
        self.function = import_function(given, "--history_func") if isinstance(given, str) else given
        self._name, self._shrink = f"--history_func {function_name(given)}", shrink
        signature = inspect.signature(self.function)
        self._takes_columns = takes_keyword(signature, "columns")
        try:
            signature.bind([], **self._context({}))
        except TypeError as error:
            raise UsageError(f"{self._name} cannot be called: {error}. It is given turns, and columns.") from error

    def __call__(self, turns: Sequence[Turn], columns: Mapping[str, Any]) -> list[Turn]:
        given = [turn.described() for turn in turns]
        originals = {id(described): turn for described, turn in zip(given, turns, strict=True)}
        try:
            returned = self.function(list(given), **self._context(columns))
        except Exception as error:
            raise FunctionFailed(f"{self._name} failed: {describe_failure(error)}") from error
        try:
            if not isinstance(returned, list | tuple):
                raise WrongType(f"{returned!r:.60} is no list.")
            shown = list(_joined([self._turn(entry, originals.get(id(entry)), turns) for entry in returned]))
        except (WrongType, ValueError) as error:
            raise FunctionFailed(f"{self._name} must return a list of {{role, text, images}}. {error}") from error
        if shown and shown[-1].role == "assistant":
            raise FunctionFailed(f"{self._name} ended on a turn of the model's, which then has nothing to answer.")
        return shown

    def _context(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        return {"columns": columns} if self._takes_columns else {}

    def _turn(self, entry: Any, original: Turn | None, turns: Sequence[Turn]) -> Turn:
        """Read a returned turn. One whose text is unchanged keeps its sampled tokens, or its images' places."""
        if not isinstance(entry, Mapping) or entry.get("role") not in _ROLES or entry.keys() & {"content"}:
            raise WrongType(f"{entry!r:.60} is not one, with a role of {', '.join(_ROLES)}.")
        role, text, images = entry["role"], entry.get("text", ""), entry.get("images") or []
        if not isinstance(text, str) or not isinstance(images, list | tuple) or (images and role == "assistant"):
            raise WrongType("A text must be a string, and images a list, which the model's own turns cannot have.")
        if any(isinstance(image, str) for image in images):
            raise WrongType(f"Its images are {images!r:.60}, and a path is not an image.")
        for turn in [original] if original else reversed(turns):
            if (turn.role, turn.text) == (role, text) and (parts := _with_only(turn, images)) is not None:
                return turn if len(parts) == len(turn.parts) else replace(turn, parts=parts)
        return Turn(role, parts_of([*images, text], self._shrink), entry.get("name"))


def _with_only(turn: Turn, images: Sequence[Any]) -> tuple[Any, ...] | None:
    """The turn's text with these of its own images, if they are that and in their order."""
    waiting, parts = list(images), []
    for part in turn.parts:
        if isinstance(part, str):
            parts.append(part)
        elif waiting and part is waiting[0]:
            parts.append(waiting.pop(0))
    return None if waiting else tuple(parts)


def _joined(turns: Sequence[Turn]) -> Iterator[Turn]:
    """Join neighbours of one role with a line break, since chat templates want the roles to alternate."""
    for role, run in itertools.groupby(turns, lambda turn: turn.role):
        first, *others = run
        if role == "tool" or not others:
            yield from (first, *others)
        else:
            yield Turn(role, (*first.parts, *(part for turn in others for part in ("\n", *turn.parts))))
