"""The flags of several turns, in every command that has them."""

from dataclasses import dataclass, fields
from typing import Any

from open_r1.data.examples import Examples
from open_r1.data.levels import DEFAULT_LEVELS
from open_r1.utils.errors import UsageError
from open_r1.utils.flags import flag, json_object

MAX_TURNS = 10
TOOL_TIMEOUT = 60.0
TOOL_CONCURRENCY = 32
NO_TOOLS = "none"
GYM_PREFIX = "gym:"

_IMAGES_FOR_A_TURN, _LEAST_IMAGES = 4, 16
_TEXT_TOKENS, _IMAGE_TOKENS = 256, 2048  # that an observation is given by default


class DefaultLength(int):
    """A `--max_completion_length` that nobody chose. With several turns it becomes the limit of each."""


DEFAULT_LENGTH = DefaultLength(512)


@dataclass
class ToolFlags:
    tools: list[str] | None = flag(None, "zoom, FILE.py:function or module:function. See docs/tools.md.")
    environment: str | None = flag(
        None, "FILE.py:Class, whose `step` answers each of the model's turns, or gym:ID. See docs/agents.md."
    )
    environment_kwargs: dict[str, Any] | str | None = flag(None, "The environment's arguments, as a JSON object.")


@dataclass
class TurnFlags(ToolFlags):
    max_turns: int | None = flag(None, f"The most turns that the model writes. Default: {MAX_TURNS}.")
    max_turn_length: int | None = flag(None, "The most tokens in each. Default: what the completion has left.")
    max_tool_images: int | None = flag(
        None, f"The most images that one completion gets. Default: {_IMAGES_FOR_A_TURN} for each turn."
    )
    keep_images: int | None = flag(None, "Show only the newest so many of the environment's or the tools' images.")
    history_func: str | None = flag(None, "Chooses the turns that the model is shown next: FILE.py:function.")
    tool_timeout: float | None = flag(None, f"Seconds that a tool or a `step` may take. Default: {TOOL_TIMEOUT:g}.")
    tool_concurrency: int | None = flag(
        None, f"Calls, steps and resets that run at once in a process. Default: {TOOL_CONCURRENCY}."
    )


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
        if self.environment_kwargs is not None:
            self.environment_kwargs = json_object("environment_kwargs", self.environment_kwargs, '{"size": 4}')

    @property
    def limits(self) -> dict[str, Any]:
        """Those that are set."""
        return {name: value for name, value in vars(self).items() if isinstance(value, int | float)}

    @property
    def turns(self) -> int:
        return self.max_turns or MAX_TURNS

    @property
    def images(self) -> int:
        """The most images that a completion gets."""
        return self.max_tool_images or max(_IMAGES_FOR_A_TURN * self.turns, _LEAST_IMAGES)

    def default_lengths(self) -> tuple[int, int | None]:
        """Return the limits of a completion and of a turn, where `--max_completion_length` is not given."""
        if not (has_environment(self) or self.max_turns):
            return int(DEFAULT_LENGTH), self.max_turn_length
        turn, images = self.max_turn_length or int(DEFAULT_LENGTH), min(self.keep_images or self.turns, self.turns)
        return self.turns * (turn + _TEXT_TOKENS) + images * _IMAGE_TOKENS, turn


def has_environment(flags: Any) -> bool:
    return getattr(flags, "environment", None) not in (None, "", NO_TOOLS)


def is_paid_by_environment(flags: Any, rows: Examples) -> bool:
    """Whether no reward is added by default: the environment is gymnasium's, or there are no solutions to grade by."""
    return has_environment(flags) and (str(flags.environment).startswith(GYM_PREFIX) or not rows.has_solutions)


def default_to_levels(flags: Any) -> None:
    """Give a command that has an environment and no data its levels from seeds."""
    if has_environment(flags) and not (flags.dataset_name or flags.data_file_paths):
        flags.dataset_name = DEFAULT_LEVELS
