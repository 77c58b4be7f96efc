"""The flags of several turns, in every command that has them."""

from dataclasses import dataclass, fields
from typing import Any

from open_r1.utils.errors import UsageError
from open_r1.utils.flags import flag

MAX_TURNS = 10
MAX_TOOL_IMAGES = 16
TOOL_TIMEOUT = 60.0
NO_TOOLS = "none"


@dataclass
class ToolFlags:
    tools: list[str] | None = flag(None, "zoom, FILE.py:function or module:function. See docs/tools.md.")
    environment: str | None = flag(None, "FILE.py:Class, whose `step` answers each of the model's turns.")


@dataclass
class TurnFlags(ToolFlags):
    max_turns: int | None = flag(None, f"The most turns that the model writes. Default: {MAX_TURNS}.")
    max_turn_length: int | None = flag(None, "The most tokens in each. Default: what the completion has left.")
    max_tool_images: int | None = flag(None, f"The most images that one completion gets. Default: {MAX_TOOL_IMAGES}.")
    tool_timeout: float | None = flag(None, f"Seconds that a tool or a `step` may take. Default: {TOOL_TIMEOUT:g}.")


@dataclass
class TurnOptions(TurnFlags):
    """The values of `TurnFlags`, checked."""

    @classmethod
    def of(cls, *sources: Any) -> "TurnOptions":
        """Each option from the first of `sources` that sets it."""
        given = {f.name: [getattr(source, f.name, None) for source in sources] for f in fields(cls)}
        values: dict[str, Any] = {
            name: next((v for v in among if v is not None), None) for name, among in given.items()
        }
        return cls(**values)

    def __post_init__(self) -> None:
        for name, value in self.limits.items():
            if not value > 0:
                raise UsageError(f"--{name} is {value}, and must be above 0.")

    @property
    def limits(self) -> dict[str, Any]:
        """Those that are set."""
        return {name: value for name, value in vars(self).items() if isinstance(value, int | float)}
