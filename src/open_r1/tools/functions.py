"""A typed Python function as a tool: its description for the model, and the check of the model's arguments."""

import functools
import inspect
import json
import typing
from collections.abc import Callable, Mapping
from typing import Any

import pydantic
from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from open_r1.tools.context import CORNERS, ToolContext
from open_r1.tools.zooming import zoom
from open_r1.utils.errors import UsageError, first_line, suggestion
from open_r1.utils.importing import function_name, import_function

BUILT_IN_TOOLS = {"zoom": zoom}
_UNDESCRIBABLE = (
    DocstringParsingException,
    TypeHintParsingException,
    pydantic.PydanticUserError,
    AttributeError,
    NameError,
    TypeError,
)


def find_tool(given: Any) -> Callable[..., Any]:
    if callable(given):
        return given
    if given in BUILT_IN_TOOLS:
        return BUILT_IN_TOOLS[given]
    if not str(given).rpartition(":")[0]:
        raise UsageError(
            f"--tools cannot be {given}.{suggestion(str(given), BUILT_IN_TOOLS)} "
            f"Use {', '.join(BUILT_IN_TOOLS)}, path/to/file.py:function or package.module:function."
        )
    return import_function(given, "--tools")


def tool_name(function: Any) -> str:
    """Return a tool's name as `--tools` would give it."""
    return "zoom" if function is zoom else function_name(function)


class Tool:
    """A function's description for the model, and the check of its arguments. Each episode brings the function."""

    def __init__(self, function: Callable[..., Any], coordinates: str, box_order: str = "xy") -> None:
        try:
            self.name, hints = function.__name__, typing.get_type_hints(function)
            self._contexts = [name for name, hint in hints.items() if hint is ToolContext]
            self._hints = {name: hint for name, hint in hints.items() if name not in self._contexts}
            shown = [one for one in inspect.signature(function).parameters.values() if one.name not in self._contexts]
            self._signature = inspect.Signature(shown)
            schema = get_json_schema(self._as_shown(function))
            self._types = {
                one.name: pydantic.TypeAdapter(self._hints[one.name])
                for one in shown
                if one.kind is not one.VAR_KEYWORD
            }
        except _UNDESCRIBABLE as error:
            raise UsageError(
                f"The tool {tool_name(function)} cannot be described to the model: {first_line(error)}. It must be a "
                "function with a type for each parameter, and a docstring that explains each under `Args:`."
            ) from error
        described = json.dumps(schema)
        if self._contexts and "{coordinates}" in described:  # so `in_pixels` reads its boxes
            described = described.replace(CORNERS["xy"], CORNERS[box_order])
        self.schema = json.loads(described.replace("{coordinates}", coordinates))

    def arguments(self, written: Mapping[str, Any], context: ToolContext) -> dict[str, Any]:
        """Return the checked arguments of a call, or raise a `ValueError` that tells the model what is wrong."""
        try:
            self._signature.bind(**written)
        except TypeError as error:
            raise ValueError(f"{self.name}: {error!s:.200}") from error
        checked = {}
        for name, value in written.items():
            try:
                checked[name] = self._types[name].validate_python(value) if name in self._types else value
            except pydantic.ValidationError as error:
                raise ValueError(f"{self.name}: {name}: {error.errors()[0]['msg']}") from error
        return checked | dict.fromkeys(self._contexts, context)

    def _as_shown(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function without its context."""
        shown: Any = functools.wraps(function, updated=())(lambda: None)
        shown.__signature__, shown.__annotations__ = self._signature, self._hints
        return shown
